#include "gp/laplace_gradient.h"

#include <math.h>
#include <string.h>

#include "base/dot.h"
#include "base/linalg.h"

/* With a = alpha - u/2, the terms -alpha'dK alpha + u'dK alpha are -a'dK a + u'dK u/4. They are
 * divided by the determinant's weight, which then multiplies the whole gradient. */
static gp_combinations build_gradient_combinations(const context *ctx,
                                                   const latent_predictor *predictor) {
  const size_t q = predictor->p + 2;
  const double sd = sqrt(predictor->model->variance * predictor->determinant_weight);
  gp_combinations c = new_combinations(ctx, predictor->model, predictor->p, 1);
  double *negated = c.b + (c.count - 1) * q;
  for (size_t j = 0; j < q; j++) {
    negated[j] = predictor->t_coefficients[j] / 2 / sd;
    c.b[j] = predictor->z_coefficients[j] / sd - negated[j];
  }
  return c;
}

/* The signed sum of b'V'A^-1 V b over the combinations in [first, end). */
static double sum_signed_squares(const latent_predictor *predictor, gp_combinations c, size_t first,
                                 size_t end) {
  const size_t q = predictor->p + 2;
  double sum = 0;
  for (size_t k = first; k < end; k++)
    sum += combination_get_sign(c, k) *
           compute_quadratic_form(q, predictor->model->whitened.gram, q, c.b + k * q);
  return sum;
}

static double evaluate_predictor_surrogate(const context *ctx, const latent_predictor *predictor) {
  gp_model *model = predictor->model;
  if (model->solver->factor(ctx, model->state, false, &model->whitened) != STATUS_OK ||
      trend_factorize(ctx, model, predictor->p) != STATUS_OK)
    return INFINITY;
  const size_t mark = ctx->mark(ctx);
  const gp_combinations c = build_gradient_combinations(ctx, predictor);
  const double squares = sum_signed_squares(predictor, c, 0, 1) +
                         sum_signed_squares(predictor, c, c.count - 1, c.count);
  ctx->release(ctx, mark);
  return predictor->determinant_weight *
         (predictor_compute_log_determinant(predictor, predictor_is_reml(predictor)) + squares);
}

double laplace_evaluate_surrogate(const context *ctx, const latent *self, surrogate_scope scope) {
  double sum = 0;
  for (size_t k = 0; k < self->predictor_count; k++)
    if (scope == SURROGATE_ALL || !self->predictors[k].model->solver->gradient)
      sum += evaluate_predictor_surrogate(ctx, self->predictors + k);
  return sum;
}

static void perturb_parameter(const responses *rows, size_t i, double log_step) {
  const double lower_bound = i + 1 == rows->parameter_count ? rows->family->last_lower_bound : 0;
  rows->parameters[i] = lower_bound + (rows->parameters[i] - lower_bound) * exp(log_step);
}

/* The part of the criterion that depends on the family's parameters, after steps in the logarithms
 * of parameters i and j. The effect of the shift in the mode is `t_mean` times the change in the
 * score. */
static double evaluate_perturbed_family(const context *ctx, const latent *self, size_t i,
                                        double log_step_i, size_t j, double log_step_j,
                                        double *deviance) {
  const size_t mark = ctx->mark(ctx);
  responses rows = self->rows;
  rows.parameters = copy_doubles(ctx, rows.parameter_count, rows.parameters);
  perturb_parameter(&rows, i, log_step_i);
  perturb_parameter(&rows, j, log_step_j);
  double sum = *deviance = -2 * responses_sum_terms(ctx, &rows, self->mean, self->variance,
                                                    self->t_mean, &self->current_terms);
  for (size_t s = 0; s < self->n; s++)
    sum += self->variance[s] * site_get_precision(&self->current_terms, s) +
           self->t_mean[s] * self->current_terms.by_term[TERM_SCORE][s];
  ctx->release(ctx, mark);
  return sum;
}

/* Central differences in the family's parameters, which are cheap because they need no
 * factorisation. The curvature is computed at a fixed linear predictor. */
static void compute_family_gradient(const context *ctx, const latent *self, double *gradient,
                                    double *curvature, size_t stride) {
  const double step = 2e-4;
  double forward[MAX_CLASSES], backward, mixed;
  for (size_t i = 0; i < self->rows.parameter_count; i++) {
    gradient[i] = (evaluate_perturbed_family(ctx, self, i, step, i, 0, forward + i) -
                   evaluate_perturbed_family(ctx, self, i, -step, i, 0, &backward)) /
                  (2 * step);
    curvature[i + i * stride] = fabs(forward[i] - 2 * self->deviance + backward) / (step * step);
    for (size_t j = 0; j < i; j++) {
      evaluate_perturbed_family(ctx, self, i, step, j, step, &mixed);
      const double cross = (mixed - forward[i] - forward[j] + self->deviance) / (step * step);
      const double max_cross = 0.9 * sqrt(curvature[i + i * stride] * curvature[j + j * stride]);
      curvature[i + j * stride] = curvature[j + i * stride] =
          fmax(-max_cross, fmin(max_cross, cross));
    }
  }
}

/* Sets the predictor's `count` entries of the gradient, which start at `first`, and its diagonal
 * block of the information, whose order is `size`. */
static void set_predictor_gradient(const context *ctx, const latent_predictor *predictor,
                                   size_t first, size_t count, size_t size, gp_gradient *out) {
  const gp_model *model = predictor->model;
  const size_t mark = ctx->mark(ctx);
  gp_gradient block = {out->gradient + first, allocate_zeros(ctx, count * count), 0, 0};
  const gp_combinations c = build_gradient_combinations(ctx, predictor);
  model->solver->gradient(ctx, model->state, c, &block);
  block.gradient[count - 1] = (double)predictor->n - sum_signed_squares(predictor, c, 0, c.count);
  scale_vector(ctx->isa, count, predictor->determinant_weight, block.gradient);
  scale_vector(ctx->isa, count * count, predictor->determinant_weight, block.information);
  double *information = out->information + first * (size + 1);
  copy_lower_triangle(count, block.information, count, information, size);
  symmetrize_from_lower(count, information, size);
  out->rounding += block.rounding, out->discontinuity += block.discontinuity;
  ctx->release(ctx, mark);
}

bool laplace_compute_gradient(const context *ctx, const latent *self, gp_gradient *out) {
  const size_t size = latent_count_slots(self);
  memset(out->gradient, 0, size * sizeof(double));
  memset(out->information, 0, size * size * sizeof(double));
  out->rounding = 0, out->discontinuity = self->effective_tolerance;
  bool is_analytic = true;
  size_t first = 0;
  for (size_t k = 0; k < self->predictor_count; k++) {
    const gp_model *model = self->predictors[k].model;
    const size_t count = problem_count_parameters(&model->problem) + 1;
    if (model->solver->gradient)
      set_predictor_gradient(ctx, self->predictors + k, first, count, size, out);
    is_analytic &= model->solver->gradient != NULL;
    first += count;
  }
  compute_family_gradient(ctx, self, out->gradient + first, out->information + first * (size + 1),
                          size);
  return is_analytic;
}
