/* The SIMD loops of shape.c. */
#include "sobolev/banded_body.h"
#include "sobolev/quadratic_program_body.h"

#define workspace ISA(workspace)

typedef struct {
  banded data; /* shared between threads unless the variants modify a site */
  quadratic_program program;
} workspace;

/* Rows whose sum of squares is |g - P b|^2; the quadrature is exact. */
ISA_TARGET static void ISA(add_norm)(const context *ctx, const shape_problem *problem,
                                     const banded *r) {
  const spline_space *s = &problem->space;
  const size_t width = s->degree + 1;
  double nodes[MAX_DEGREE + 1][MAX_DEGREE + 1], weights[MAX_DEGREE + 1][MAX_DEGREE + 1];
  double row[MAX_DEGREE + 1], *border = allocate_zeros(ctx, problem->p + 1);
  for (size_t order = 0; order <= problem->order; order++)
    compute_gauss_legendre_rule(width - order, nodes[order], weights[order]);
  for (size_t i = 0; i < s->intervals; i++) {
    const double length = s->breaks[i + 1] - s->breaks[i];
    for (size_t order = 0; order <= problem->order; order++)
      for (size_t node = 0; node + order < width; node++) {
        const double t = s->breaks[i] + length * nodes[order][node];
        spline_evaluate_basis(s, i, t, order, row);
        for (size_t j = 0; j < problem->p; j++)
          border[j] = -evaluate_polynomial_derivative(problem->polynomials + j * width, s->degree,
                                                      t, order);
        const vec weight = vec_set(length * weights[order][node]);
        ISA(add_shared_row)(r, weight, i, width, row, border, vec_set(0));
      }
    if (i % 1024 == 0)
      ctx->poll();
  }
}

/* Adds the sites in [from, to), with the modifications of the variants starting at `first`. */
ISA_TARGET static void ISA(add_sites)(const job *work, size_t first, size_t from, size_t to,
                                      const banded *r) {
  const shape_problem *problem = work->problem;
  const shape_variants *v = work->variants;
  const spline_space *s = &problem->space;
  double row[MAX_DEGREE + 1];
  for (size_t i = from, interval = spline_find_interval(s, problem->t[from]); i < to; i++) {
    while (interval + 1 < s->intervals && s->breaks[interval + 1] <= problem->t[i])
      interval++;
    spline_evaluate_basis(s, interval, problem->t[i], 0, row);
    vec y = vec_set(problem->y[i]), variance = vec_set(problem->variances[i]);
    for (size_t k = first; v->site && k < min_size(v->count, first + LANES); k++)
      if ((size_t)v->site[k] == i)
        y[k - first] = v->site_y[k], variance[k - first] = v->site_variance[k];
    const double *border = problem->covariates ? problem->covariates + i * problem->p : NULL;
    ISA(add_shared_row)(r, 1 / (work->total_weight * variance), interval, s->degree + 1, row,
                        border, y);
  }
}

/* Trace of the smoother matrix with factor r, by a finite difference of its log determinant in the
 * weight of the data. Overwrites `scratch`. */
ISA_TARGET static vec ISA(compute_degrees_of_freedom)(const banded *r, const banded *data,
                                                      const banded *scratch) {
  const double step = 1e-4;
  ISA(banded_merge)(r, vec_set(step), data, scratch);
  return (ISA(banded_compute_log_determinant)(scratch) - ISA(banded_compute_log_determinant)(r)) /
         step;
}

ISA_TARGET static void ISA(compute_measures)(const job *work, const quadratic_program *p,
                                             const banded *data, vec penalty_weight, vec *out) {
  const banded *norm = work->norm;
  out[MEASURE_SQUARES] = work->total_weight * ISA(banded_sum_squares)(&p->base, p->x);
  out[MEASURE_UNCONSTRAINED_SQUARES] =
      work->total_weight * ISA(banded_sum_squares)(&p->base, p->unconstrained);
  out[MEASURE_NORM2] = ISA(banded_sum_squares)(norm, p->x);
  out[MEASURE_UNCONSTRAINED_NORM2] = ISA(banded_sum_squares)(norm, p->unconstrained);
  out[MEASURE_LOG_DETERMINANT] =
      ISA(banded_compute_log_determinant)(&p->base) - (double)norm->size * vec_log(penalty_weight);
  out[MEASURE_ACTIVE] = vec_select(p->active, vec_set(1), vec_set(0));
  out[MEASURE_CONVERGED] = vec_select(p->converged, vec_set(1), vec_set(0));
  out[MEASURE_UNCONSTRAINED_EDF] = ISA(compute_degrees_of_freedom)(&p->base, data, &p->augmented);
  ISA(factorize_newton_system)(p);
  out[MEASURE_EDF] = ISA(compute_degrees_of_freedom)(&p->augmented, data, &p->base);
}

/* Solves one variant per SIMD lane; unused lanes repeat the last variant. */
ISA_TARGET static void ISA(solve_batch)(const void *data, size_t index, size_t thread) {
  const job *work = data;
  const shape_variants *v = work->variants;
  workspace *thread_workspace = (workspace *)work->workspaces + thread;
  quadratic_program *p = &thread_workspace->program;
  const size_t first = index * LANES, count = min_size(LANES, v->count - first);
  const size_t unknown_count = ISA(count_unknowns)(&p->base);
  if (v->site) {
    ISA(banded_clear)(&thread_workspace->data);
    ISA(add_sites)(work, first, 0, work->problem->n, &thread_workspace->data);
  }
  vec penalty_weight = vec_set(v->penalty_weights[first + count - 1]);
  for (size_t lane = 0; lane < count; lane++)
    penalty_weight[lane] = v->penalty_weights[first + lane];
  ISA(banded_merge)(&thread_workspace->data, penalty_weight / work->total_weight, work->norm,
                    &p->base);
  for (size_t j = 0; v->noise && j < unknown_count; j++)
    for (size_t lane = 0; lane < count; lane++)
      (*ISA(get_rhs)(&p->base, j))[lane] +=
          v->noise[j + (first + lane) * unknown_count] /
          sqrt(work->total_weight * ISA(get_weight)(&p->base, j)[lane]);

  ISA(solve_program)(p, work->problem->interior_point, work->problem->tolerance);
  for (size_t lane = 0; lane < count; lane++)
    for (size_t j = 0; j < unknown_count; j++)
      work->coefficients[j + (first + lane) * unknown_count] = p->x[j][lane];
  if (!work->measures)
    return;
  vec measures[MEASURE_COUNT];
  ISA(compute_measures)(work, p, &thread_workspace->data, penalty_weight, measures);
  for (size_t k = 0; k < MEASURE_COUNT; k++)
    vec_store_first(work->measures + first + k * v->count, measures[k], count);
}

ISA_TARGET static void ISA(add_data)(const context *ctx, const job *work, const banded *r) {
  const shape_problem *problem = work->problem;
  const size_t n = problem->n, length = r->size + r->border;
  const double *whitened = problem->covariance ? build_whitened_rows(ctx, problem) : NULL;
  const size_t chunk_size = whitened ? 1 : 65536;
  for (size_t i = 0; i < n; i += chunk_size) {
    if (whitened) {
      const double *row = whitened + i * length;
      ISA(add_shared_row)(r, vec_set(1 / work->total_weight), 0, r->size, row, row + r->size,
                          vec_set(row[length - 1]));
    } else {
      ISA(add_sites)(work, 0, i, min_size(n, i + chunk_size), r);
    }
    ctx->poll();
  }
}

ISA_TARGET static void ISA(solve_variants)(const context *ctx, job *work) {
  const shape_problem *problem = work->problem;
  const shape_variants *v = work->variants;
  const size_t size = problem->space.intervals + problem->space.degree, border = problem->p + 1;
  const size_t band = problem->space.degree + 1;
  const size_t width = problem->covariance ? size : band; /* whitened rows are dense */
  const banded norm = ISA(banded_new)(ctx, size, band, border);
  ISA(add_norm)(ctx, problem, &norm);
  workspace *workspaces = ALLOCATE(ctx, workspace, (size_t)ctx->threads);
  for (int i = 0; i < ctx->threads; i++) {
    workspaces[i].data =
        i == 0 || v->site ? ISA(banded_new)(ctx, size, width, border) : workspaces[0].data;
    workspaces[i].program = ISA(new_program)(ctx, &problem->shapes, size, width, border);
  }
  if (!v->site)
    ISA(add_data)(ctx, work, &workspaces[0].data);
  work->norm = &norm, work->workspaces = workspaces;
  /* Cost model: about 15 iterations, each of which rotates every row against one band. */
  const double rows =
      15 * (double)(size + problem->shapes.count) + (v->site ? (double)problem->n : 0);
  const double cost = rows * (double)(width + border) * (double)(12 + width + border);
  parallel_for(ctx, ceil_div(v->count, LANES), cost, ISA(solve_batch), work);
}

#undef workspace
#undef quadratic_program
#undef banded
