/* With U = h - H'A^-1 k, the part of the trend's basis that kriging leaves unexplained,
 *   mean = h'b + k'A^-1 (y - H b) + U'trend_correction,
 *   cov  = variance (k(x, x') - k'A^-1 k' + U'(H'A^-1 H)^-1 U'). */
#include "gp/query.h"

#include <math.h>
#include <string.h>

#include "base/dot.h"
#include "base/linalg.h"
#include "solver/draws.h"

/* Sets the mean, and returns U L^-T, where L L' = H'A^-1 H. */
static double *compute_conditional_mean(const context *ctx, const gp_model *model,
                                        gp_conditional rows, double *mean) {
  const size_t m = rows.x.n, p = model->problem.p;
  double *u = rows.unexplained = ALLOCATE(ctx, double, m *(p + 1));
  model->solver->condition(ctx, model->state, &rows);
  for (size_t i = 0; i < m; i++) {
    double trend_term = 0;
    for (size_t j = 0; j < p; j++)
      trend_term += u[i + j * m] * model->trend_correction[j];
    mean[i] = trend_term - u[i + p * m];
  }
  solve_triangular_right(ctx, TRANSPOSED, p, model->trend_factor, p, m, u, m);
  return u;
}

void model_draw(const context *ctx, const gp_model *model, gp_conditional rows, size_t draws,
                normal_source *normals, double *out) {
  const size_t m = rows.x.n, p = model->problem.p;
  if (m == 0)
    return;
  double *mean = ALLOCATE(ctx, double, m), *trend_normals = ALLOCATE(ctx, double, p *draws);
  const double *u = compute_conditional_mean(ctx, model, rows, mean);
  solver_draw(ctx, model->solver, model->state, &model->problem, &rows, draws, normals, out);
  const double sd = sqrt(model->variance);
  normals(p * draws, trend_normals);
  multiply_matrices(ctx, PLAIN, PLAIN, m, draws, p, 1, u, m, trend_normals, p, 1, out, m);
  for (size_t j = 0; j < draws; j++)
    for (size_t i = 0; i < m; i++)
      out[i + j * m] = mean[i] + sd * out[i + j * m];
}

void model_predict(const context *ctx, const gp_model *model, gp_conditional rows, double min_sd,
                   moments out) {
  const size_t m = rows.x.n, p = model->problem.p;
  double *sd = out.sd, *covariance = out.covariance;
  if (m == 0)
    return;
  rows.variance = sd, rows.covariance = covariance;
  const double *u = compute_conditional_mean(ctx, model, rows, out.mean);
  if (!sd)
    return;
  for (size_t i = 0; i < m; i++) {
    double variance = fmax(sd[i], 0);
    for (size_t j = 0; j < p; j++)
      variance += u[i + j * m] * u[i + j * m];
    sd[i] = fmax(sqrt(model->variance * variance), min_sd);
  }
  if (!covariance)
    return;
  update_symmetric_rank_k(ctx, PLAIN, m, p, model->variance, u, m, model->variance, covariance, m);
  symmetrize_from_lower(m, covariance, m);
  for (size_t i = 0; i < m; i++)
    covariance[i + i * m] = sd[i] * sd[i];
}

/* Without a solver's own routine, the variances come from the rows' covariance matrix. */
void model_predict_sums(const context *ctx, const gp_model *model, gp_conditional rows,
                        const double *weights, moments out) {
  const bool is_direct = model->solver->compute_sum_variances || !out.sd;
  const size_t m = rows.x.n, count = out.m, columns = is_direct ? model->problem.p : m;
  double *mean = ALLOCATE(ctx, double, m), *product = ALLOCATE(ctx, double, count *columns);
  double *factor =
      is_direct ? compute_conditional_mean(ctx, model, rows, mean) : ALLOCATE(ctx, double, m *m);
  if (!is_direct)
    model_predict(ctx, model, rows, 0, (moments){m, mean, ALLOCATE(ctx, double, m), factor});
  multiply_matrices(ctx, PLAIN, PLAIN, count, 1, m, 1, weights, count, mean, m, 0, out.mean, count);
  if (!out.sd)
    return;
  memset(out.sd, 0, count * sizeof(double));
  if (is_direct)
    model->solver->compute_sum_variances(ctx, model->state, &rows, count, weights, out.sd);
  multiply_matrices(ctx, PLAIN, PLAIN, count, columns, m, 1, weights, count, factor, m, 0, product,
                    count);
  for (size_t j = 0; j < columns; j++)
    add_products(ctx->isa, count, 1, product + j * count,
                 (is_direct ? product : weights) + j * count, out.sd);
  for (size_t i = 0; i < count; i++)
    out.sd[i] = sqrt(fmax(out.sd[i], 0) * (is_direct ? model->variance : 1));
}
