#ifndef RKHS_CALL_MOMENTS_H
#define RKHS_CALL_MOMENTS_H

#include "call/context.h"

#define MOMENTS_ROUTINES(X) X(spectral_moments) X(moment_recurrence) X(interpolant_norm)
MOMENTS_ROUTINES(DECLARE_ROUTINE)

#endif
