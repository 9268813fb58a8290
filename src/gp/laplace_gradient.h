/* Derivatives of the criterion of laplace.h, at the mode that laplace_find_mode() has found. */
#ifndef RKHS_GP_LAPLACE_GRADIENT_H
#define RKHS_GP_LAPLACE_GRADIENT_H

#include "gp/laplace.h"

/* The gradient in the slots of gp/parameters.h. Returns false if some predictor's solver has no
 * `gradient`; its entries are then zero. */
bool laplace_compute_gradient(const context *ctx, const latent *self, gp_gradient *out);

/* The predictors that a surrogate includes. */
typedef enum { SURROGATE_NONE, SURROGATE_WITHOUT_GRADIENT, SURROGATE_ALL } surrogate_scope;

/* A surrogate with the same gradient in the slots of those predictors, at the cost of one
 * factorisation each. The working data are fixed. Returns infinity on failure. */
double laplace_evaluate_surrogate(const context *ctx, const latent *self, surrogate_scope scope);

#endif
