/* A latent Gaussian model: the responses follow a likelihood, given independent Gaussian processes
 * for its K linear predictors.
 *
 * At each site of each predictor, the log density is replaced by a quadratic, which is equivalent
 * to a Gaussian pseudo-observation z with noise variance 1/w. A solver receives only these working
 * data, which laplace.h and variational.h compute. Each trend has a weak normal prior centred on
 * `least_squares`, which keeps it finite under complete separation. */
#ifndef RKHS_GP_LATENT_H
#define RKHS_GP_LATENT_H

#include <math.h>

#include "base/anderson.h"
#include "family/responses.h"
#include "gp/likelihood.h"

typedef struct {
  gp_model *model;           /* on the working data, with t as an additional trend column */
  size_t first, n, p;        /* its sites are [first, first + n) in the vectors of `latent` */
  double determinant_weight; /* see family/softmax.c */
  bool is_dispersion;
  bool keeps_factor; /* its noise is unchanged since the last factorisation */
  /* A deferred variance keeps its old value. The next factorisation ends the deferral. */
  bool defers_variance, has_variance;
  double *t;
  double *weights; /* n by p + 3: A^-1 [H t z], and the diagonal of A^-1 */
  /* p + 2 each: they combine those columns into the residuals of z and of t. */
  double *z_coefficients, *t_coefficients;
  double *start_coefficients; /* the first p `z_coefficients` at `start`, or 0 if unknown */
} latent_predictor;

/* See gp/class_steps.h. A dual is a product with the prior precision. The arrays have length 2 n.
 */
typedef struct {
  double *dual, *move, *move_dual; /* of the iterate, and the last change of both */
  bool has_dual;                   /* false until a full step has been taken */
} conjugate_state;

typedef struct {
  latent_predictor *predictors;
  size_t predictor_count, n; /* n is the number of sites of all predictors */
  responses rows;
  double tolerance;               /* of the criterion */
  bool needs_gradient, is_coarse; /* a coarse criterion only ranks starting values */
  bool has_fixed_trends;          /* those not integrated out keep their `z_coefficients` */
  double *z, *noise;
  /* Set by latent_solve(): */
  double *mean, *variance; /* of the linear predictor at each site */
  double *t_mean;          /* the posterior mean for the response t; it follows `mean` in memory */
  double gaussian_criterion; /* -2 log p(z) without constants and log noise */
  double penalty;            /* its term from the trends' priors */
  double trend_decrement;    /* the remaining Newton decrement in the trends */
  /* State of the iteration for the working data: */
  double *start, *eta; /* the initial and the current linear predictors; `eta` has room for 2 n */
  site_terms current_terms, next_terms;
  anderson history;           /* of `eta` and `t_mean`, with a dispersion predictor */
  conjugate_state conjugate;  /* the same for a softmax */
  double effective_tolerance; /* `tolerance` plus the rounding error of the log densities */
  double criterion, deviance; /* -2 log L, and -2 times the log density at `mean` */
} latent;

/* Takes ownership of one model per predictor of `rows`, none of them open yet. Their y and noise
 * initialise the working data, and y also `start`. */
latent *latent_create(const context *ctx, gp_model **models, responses rows);

/* The number of parameters, in the order of gp/parameters.h. */
size_t latent_count_slots(const latent *self);

/* The curvature, bounded below to limit rounding error: a site's variance D - D^2 (A^-1)_ii has the
 * error epsilon D, and the criterion has terms score^2/w that cancel. */
static inline double compute_working_precision(double score, double curvature) {
  const double min_precision = 1e-10 + 1e-6 * fabs(score);
  return curvature > min_precision ? curvature : min_precision;
}

static inline bool predictor_is_reml(const latent_predictor *predictor) {
  return predictor->model->method == METHOD_REML;
}

/* Factorises and solves for the working data. A trend is integrated out under REML or if
 * `integrates_all`. Otherwise it is set to the stationary point of the Laplace criterion, which is
 * its estimate from z - t/2; or for a softmax, whose steps need one concave objective, to the mode.
 */
status latent_solve(const context *ctx, latent *self, bool same_kernel, bool integrates_all);

/* Writes the `z_coefficients` of that estimate from z - t/2 to `out`, which has length p. */
void predictor_estimate_trend(const context *ctx, const latent_predictor *predictor, double *out);

/* Recomputes the marginals from the last solution, for another value of `integrates_all`. */
void latent_compute_marginals(const context *ctx, latent *self, bool integrates_all);

/* Queues the current parameters with each solver that has a `prefetch`. */
void latent_prefetch(const latent *self);

/* log det of the working data's covariance at the last factorisation, plus that of the trend's
 * precision if `integrated`. */
double predictor_compute_log_determinant(const latent_predictor *predictor, bool integrated);

#endif
