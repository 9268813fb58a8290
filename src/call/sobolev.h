#ifndef RKHS_CALL_SOBOLEV_H
#define RKHS_CALL_SOBOLEV_H

#include "call/context.h"

#define SOBOLEV_ROUTINES(X) X(fit_shapes) X(spline_values) X(partial_moments)
SOBOLEV_ROUTINES(DECLARE_ROUTINE)

#endif
