#include "gp/class_steps.h"

#include <math.h>
#include <string.h>

#include "base/dot.h"

enum { MAX_HALVINGS = 20 };

/* A vector over the sites of all classes, and its product with the prior precision. */
typedef struct {
  double *value, *dual;
} paired_vector;

/* The classes share their prior, so at the mode they sum to zero at each site. */
static void center_classes(const responses *rows, double *values) {
  const size_t n = rows->site_count, class_count = rows->location_count;
  for (size_t i = 0; i < n; i++) {
    double mean = 0;
    for (size_t k = 0; k < class_count; k++)
      mean += values[i + k * n] / (double)class_count;
    for (size_t k = 0; k < class_count; k++)
      values[i + k * n] -= mean;
  }
}

/* (K^-1 + W) v, with W at `mean`. At variance 0 the family's terms give (B - W) v. */
static double *multiply_hessian(const context *ctx, latent *self, paired_vector v) {
  double *const *terms = self->current_terms.by_term;
  responses_sum_terms(ctx, &self->rows, self->mean, allocate_zeros(ctx, self->n), v.value,
                      &self->current_terms);
  double *product = copy_doubles(ctx, self->n, v.dual);
  for (size_t i = 0; i < self->n; i++)
    product[i] += (terms[TERM_CURVATURE][i] - terms[TERM_CURVATURE_EXCESS][i]) * v.value[i] -
                  terms[TERM_COUPLING][i];
  return product;
}

/* Replaces `previous` by the Newton step in its span with `step`; by 0 if there is none. */
static void solve_in_span(const context *ctx, latent *self, const double *gradient,
                          paired_vector step, paired_vector previous) {
  const size_t n = self->n;
  const double *first = multiply_hessian(ctx, self, step);
  const double *second = multiply_hessian(ctx, self, previous);
  const double a = compute_dot_product(ctx->isa, n, first, step.value);
  const double b = compute_dot_product(ctx->isa, n, first, previous.value);
  const double c = compute_dot_product(ctx->isa, n, second, previous.value);
  const double u = compute_dot_product(ctx->isa, n, gradient, step.value);
  const double v = compute_dot_product(ctx->isa, n, gradient, previous.value);
  const bool is_definite = a > 0 && a * c - b * b > 1e-8 * a * c && c > 0;
  const double previous_weight = is_definite ? (a * v - b * u) / (a * c - b * b) : 0;
  const double step_weight = a > 0 ? (u - b * previous_weight) / a : 0;
  for (size_t i = 0; i < n; i++) {
    previous.value[i] = previous_weight * previous.value[i] + step_weight * step.value[i];
    previous.dual[i] = previous_weight * previous.dual[i] + step_weight * step.dual[i];
  }
}

/* Halves `move` until it does not lower the log posterior from its value at `start`. */
static void shorten_move(const context *ctx, latent *self, paired_vector start,
                         paired_vector move) {
  const size_t n = self->n;
  double *trial = ALLOCATE(ctx, double, n);
  for (unsigned halving = 0; halving < MAX_HALVINGS; halving++) {
    double prior_change = 0;
    for (size_t i = 0; i < n; i++) {
      trial[i] = start.value[i] + move.value[i];
      prior_change -= move.value[i] * (start.dual[i] + move.dual[i] / 2);
    }
    const double value = responses_sum_terms(ctx, &self->rows, trial, self->variance, self->t_mean,
                                             &self->current_terms);
    if (value + self->deviance / 2 + prior_change > -self->effective_tolerance)
      return;
    scale_vector(ctx->isa, n, 0.5, move.value);
    scale_vector(ctx->isa, n, 0.5, move.dual);
  }
}

/* Updates `eta` if `offset` is 0, and `t_mean` if it is n. The block step has led to `end`, where
 * the gradient of the log-likelihood is `score`. */
static void accelerate_half(const context *ctx, latent *self, size_t offset, paired_vector end,
                            double *score) {
  const size_t n = self->n;
  const paired_vector iterate = {self->eta + offset, self->conjugate.dual + offset};
  const paired_vector previous = {self->conjugate.move + offset,
                                  self->conjugate.move_dual + offset};
  const paired_vector step = {ALLOCATE(ctx, double, n), ALLOCATE(ctx, double, n)};
  center_classes(&self->rows, end.value);
  center_classes(&self->rows, end.dual);
  for (size_t i = 0; i < n; i++) {
    step.value[i] = end.value[i] - iterate.value[i];
    step.dual[i] = end.dual[i] - iterate.dual[i];
    score[i] -= end.dual[i];
  }
  if (self->conjugate.has_dual) {
    solve_in_span(ctx, self, score, step, previous);
    if (offset == 0)
      shorten_move(ctx, self, end, previous);
  }
  for (size_t i = 0; i < n; i++) {
    iterate.value[i] = end.value[i] + previous.value[i];
    iterate.dual[i] = end.dual[i] + previous.dual[i];
    previous.value[i] += self->conjugate.has_dual * step.value[i];
    previous.dual[i] += self->conjugate.has_dual * step.dual[i];
  }
}

void accelerate_class_step(const context *ctx, latent *self, double step_size) {
  const size_t n = self->n, mark = ctx->mark(ctx);
  double *const *terms = self->next_terms.by_term;
  double *dual = ALLOCATE(ctx, double, 2 * n), *score = ALLOCATE(ctx, double, 2 * n);
  if (!self->conjugate.has_dual) {
    memset(self->conjugate.move, 0, 2 * n * sizeof(double));
    memset(self->conjugate.move_dual, 0, 2 * n * sizeof(double));
  }
  for (size_t i = 0; i < n; i++) {
    const latent_predictor *predictor = self->predictors + i / self->rows.site_count;
    const double full_step = self->eta[i] + (self->mean[i] - self->eta[i]) / step_size;
    dual[i] = (1 - step_size) * self->conjugate.dual[i] +
              step_size * (self->z[i] - full_step) / self->noise[i];
    dual[n + i] = (predictor->t[i - predictor->first] - self->t_mean[i]) / self->noise[i];
    score[i] = terms[TERM_SCORE][i];
    score[n + i] = self->variance[i] * terms[TERM_CURVATURE_SLOPE][i] + terms[TERM_COUPLING][i] +
                   self->t_mean[i] * (terms[TERM_CURVATURE_EXCESS][i] - terms[TERM_CURVATURE][i]);
  }
  accelerate_half(ctx, self, 0, (paired_vector){self->mean, dual}, score);
  accelerate_half(ctx, self, n, (paired_vector){self->t_mean, dual + n}, score + n);
  self->conjugate.has_dual |= step_size == 1;
  ctx->release(ctx, mark);
}
