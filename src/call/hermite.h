#ifndef RKHS_CALL_HERMITE_H
#define RKHS_CALL_HERMITE_H

#include "call/context.h"

#define HERMITE_ROUTINES(X) X(hermite) X(fit_mixture) X(mixture_posterior) X(noise_distribution)
HERMITE_ROUTINES(DECLARE_ROUTINE)

#endif
