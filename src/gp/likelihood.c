#include "gp/likelihood.h"

#include <float.h>
#include <math.h>

#include "base/dot.h"
#include "base/linalg.h"
#include "kernel/matrix.h"

void model_open(const context *ctx, gp_model *model, const store *s) {
  const size_t p = model->problem.p, q = p + 1;
  model->whitened = (gp_whitened){.gram = allocate_zeros(ctx, q * q)};
  model->trend_factor = allocate_zeros(ctx, p * p);
  model->trend_correction = ALLOCATE(ctx, double, p);
  model->loo =
      model->method == METHOD_LOO ? ALLOCATE(ctx, double, model->problem.x.n *(p + 2)) : NULL;
  model->state = model->solver->open(ctx, &model->problem, s);
}

void model_compute_residual_weights(const context *ctx, const gp_model *model, bool diagonal,
                                    double *out) {
  const size_t n = model->problem.x.n, p = model->problem.p;
  double *alpha = out + p * n, *q_diagonal = alpha + n;
  model->solver->solve(ctx, model->state, out, diagonal ? q_diagonal : NULL);
  multiply_matrices(ctx, PLAIN, PLAIN, n, 1, p, -1, out, n, model->trend_correction, p, 1, alpha,
                    n);
  if (!diagonal)
    return;
  solve_triangular_right(ctx, TRANSPOSED, p, model->trend_factor, p, n, out, n);

  for (size_t i = 0; i < n; i++) {
    const double inverse_diagonal = q_diagonal[i];
    for (size_t j = 0; j < p; j++)
      q_diagonal[i] -= out[i + j * n] * out[i + j * n];
    if (q_diagonal[i] <
        1e-13 * inverse_diagonal) /* leverage 1: without row i the trend is not identified */
      q_diagonal[i] = 0;
  }
}

void model_compute_residuals(const context *ctx, const gp_model *model, const double *alpha,
                             double *residuals, double *noise) {
  const gp_problem *problem = &model->problem;
  const size_t n = problem->x.n;
  if (problem->jitter > 0)
    kernel_compute_diagonal(ctx, problem->kernel, problem->x, noise);
  for (size_t i = 0; i < n; i++) {
    noise[i] = problem_compute_diagonal(problem, i, problem->jitter > 0 ? noise[i] : 0);
    residuals[i] = noise[i] * alpha[i];
  }
  if (problem->noise_cov)
    multiply_matrices(ctx, PLAIN, PLAIN, n, 1, n, problem->noise_ratio[0], problem->noise_cov, n,
                      alpha, n, 0, residuals, n);
}

/* The leave-one-out residual of row i is alpha_i/Q_ii, with variance 1/Q_ii. */
static void compute_loo_criterion(const context *ctx, gp_model *model) {
  const size_t n = model->problem.x.n;
  const double *alpha = model->loo + model->problem.p * n, *q_diagonal = alpha + n;
  model_compute_residual_weights(ctx, model, true, model->loo);
  model->count = model->log_determinant = model->squares = 0;
  for (size_t i = 0; i < n; i++)
    if (q_diagonal[i] > 0) {
      model->count++;
      model->log_determinant -= log(q_diagonal[i]);
      model->squares += alpha[i] * alpha[i] / q_diagonal[i];
    }
}

void trend_compute_precision(const gp_model *model, size_t p, double *out) {
  copy_lower_triangle(p, model->whitened.gram, model->problem.p + 1, out, p);
  for (size_t j = 0; model->trend_prior && j < p; j++)
    for (size_t i = j; i < p; i++)
      out[i + j * p] += model->variance * model->trend_prior[i + j * p];
}

status trend_factorize(const context *ctx, const gp_model *model, size_t p) {
  trend_compute_precision(model, p, model->trend_factor);
  return cholesky_factorize(ctx, p, model->trend_factor, p);
}

static status estimate_trend(const context *ctx, gp_model *model) {
  const gp_problem *problem = &model->problem;
  const size_t p = problem->p, q = p + 1;
  const double *gram = model->whitened.gram;
  if (trend_factorize(ctx, model, p) != STATUS_OK)
    return STATUS_NOT_POSITIVE_DEFINITE;
  for (size_t j = 0; j < p; j++)
    model->trend_correction[j] = gram[p + j * q];
  solve_triangular_left(ctx, PLAIN, p, model->trend_factor, p, 1, model->trend_correction, p);
  const double total = gram[p + p * q],
               explained = compute_dot_product(ctx->isa, p, model->trend_correction,
                                               model->trend_correction);
  solve_triangular_left(ctx, TRANSPOSED, p, model->trend_factor, p, 1, model->trend_correction, p);

  model->count = (double)problem->x.n;
  model->log_determinant = model->whitened.log_determinant;
  model->squares = fmax(total - explained, DBL_EPSILON * total);
  if (model->method == METHOD_REML) {
    model->count -= (double)p;
    model->log_determinant += cholesky_compute_log_determinant(p, model->trend_factor, p);
  } else if (model->method == METHOD_LOO) {
    compute_loo_criterion(ctx, model);
  }
  for (size_t g = 0; g < problem->group_count; g++)
    if (model->within_count[g] + model->within_squares[g] > 0) {
      model->count += model->within_count[g];
      model->log_determinant += model->within_count[g] * log(problem->noise_ratio[g]);
      model->squares += model->within_squares[g] / problem->noise_ratio[g];
    }
  if (model->profiled)
    model->variance = model->squares / model->count;
  return isfinite(model->log_determinant + model->squares) ? STATUS_OK : STATUS_NOT_FINITE;
}

status model_factor(const context *ctx, gp_model *model, bool same_kernel) {
  const status outcome = model->solver->factor(ctx, model->state, same_kernel, &model->whitened);
  return outcome == STATUS_OK ? estimate_trend(ctx, model) : outcome;
}

status model_append(const context *ctx, gp_model *model, const void *previous) {
  if (!model->solver->append)
    return model_factor(ctx, model, false);
  const status outcome = model->solver->append(ctx, model->state, previous, &model->whitened);
  return outcome == STATUS_OK ? estimate_trend(ctx, model) : outcome;
}

double model_compute_criterion(const gp_model *model) {
  return model->count * log(model->variance) + model->log_determinant +
         model->squares / model->variance;
}

gp_combinations new_combinations(const context *ctx, const gp_model *model, size_t p,
                                 size_t negated) {
  const size_t q = model->problem.p + 1, reml_count = model->method == METHOD_REML ? p : 0;
  const gp_combinations c = {allocate_zeros(ctx, q * (1 + reml_count + negated)),
                             1 + reml_count + negated, negated};
  for (size_t j = 0; j < reml_count; j++)
    c.b[j + (j + 1) * q] = 1;
  solve_triangular_left(ctx, TRANSPOSED, p, model->trend_factor, p, reml_count, c.b + q, q);
  return c;
}

/* At the optimal trend only the Gram matrix contributes to the gradient. The residual is V
 * (-trend_correction, 1). */
static void compute_likelihood_gradient(const context *ctx, const gp_model *model,
                                        gp_gradient *out) {
  const size_t p = model->problem.p;
  const gp_combinations c = new_combinations(ctx, model, p, 0);
  for (size_t j = 0; j <= p; j++)
    c.b[j] = (j < p ? -model->trend_correction[j] : 1) / sqrt(model->variance);
  model->solver->gradient(ctx, model->state, c, out);
}

static void compute_loo_gradient(const context *ctx, const gp_model *model, gp_gradient *out) {
  const size_t n = model->problem.x.n;
  const double *alpha = model->loo + model->problem.p * n, *q_diagonal = alpha + n;
  double *c = allocate_zeros(ctx, 2 * n), *b = c + n;
  for (size_t i = 0; i < n; i++)
    if (q_diagonal[i] > 0) {
      b[i] = alpha[i] / (q_diagonal[i] * model->variance);
      c[i] = (1 + alpha[i] * b[i]) / q_diagonal[i];
    }
  model->solver->loo_gradient(ctx, model->state, &(loo_adjoint){model->loo, c, b, alpha}, out);
}

bool model_compute_gradient(const context *ctx, const gp_model *model, gp_gradient *out) {
  const gp_problem *problem = &model->problem;
  const bool is_loo = model->method == METHOD_LOO;
  if (problem->noise_cov || (problem->x.orders && model->solver->lacks_derivative_gradient) ||
      (is_loo ? !model->solver->loo_gradient : !model->solver->gradient))
    return false;
  const size_t mark = ctx->mark(ctx), last = problem_count_parameters(problem), size = last + 1;
  (is_loo ? compute_loo_gradient : compute_likelihood_gradient)(ctx, model, out);
  ctx->release(ctx, mark);

  out->gradient[last] = model->count - model->squares / model->variance;
  for (size_t g = 0; g < problem->group_count; g++) {
    if (model->within_count[g] + model->within_squares[g] == 0)
      continue;
    const size_t k = kernel_get_gradient_size(problem->kernel) + g;
    const double squares = model->within_squares[g] / (problem->noise_ratio[g] * model->variance);
    out->gradient[k] += model->within_count[g] - squares;
    for (unsigned corner = 0; !is_loo && corner < 4; corner++) /* in log(noise ratio * variance) */
      out->information[(corner & 1 ? k : last) + (corner & 2 ? k : last) * size] += squares;
  }
  return true;
}
