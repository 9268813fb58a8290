#include "solver/basis.h"

#include <math.h>
#include <string.h>

#include "base/dot.h"
#include "base/linalg.h"
#include "base/parallel.h"
#include "kernel/matrix.h"

pivoting pivoting_init(const context *memory, const kernel *k, points x) {
  const pivoting p = {memory,
                      k,
                      x,
                      0,
                      ALLOCATE(memory, size_t, x.n),
                      ALLOCATE(memory, double *, x.n),
                      ALLOCATE(memory, double, x.n),
                      ALLOCATE(memory, double, x.n)};
  kernel_compute_diagonal(memory, k, x, p.prior);
  memcpy(p.schur_diagonal, p.prior, x.n * sizeof *p.schur_diagonal);
  return p;
}

void add_pivot(pivoting *p, size_t pivot) {
  const context *ctx = p->memory;
  const size_t n = p->x.n;
  double *column = p->columns[p->rank] = ALLOCATE(ctx, double, n);
  kernel_fill_matrix(ctx, p->kernel, p->x, points_slice(p->x, pivot, 1), false, column, n);
  for (size_t j = 0; j < p->rank; j++)
    add_multiple(ctx->isa, n, -p->columns[j][pivot], p->columns[j], column);
  const double root = sqrt(p->schur_diagonal[pivot]), reciprocal = 1 / root;
  for (size_t i = 0; i < n; i++) {
    column[i] *= reciprocal;
    p->schur_diagonal[i] -= column[i] * column[i];
  }
  column[pivot] = root, p->schur_diagonal[pivot] = 0;
  p->pivots[p->rank++] = pivot;
  ctx->poll();
}

size_t pivoting_select_pivot(const pivoting *p, size_t count, double tolerance) {
  size_t selected = count;
  for (size_t i = 0; i < count; i++)
    if (p->schur_diagonal[i] >
        tolerance * p->prior[i] * (1 + 1e-6)) /* near ties select the first */
      tolerance = p->schur_diagonal[i] / p->prior[i], selected = i;
  return selected;
}

/* Predicts, at rank `max_rank`/8 or `max_rank`/4, whether `max_rank` pivots will fail to reach
 * `tolerance`. The residual variance decays as a power of the rank for a rough kernel, and
 * superalgebraically for a smooth one. So its log decrease over the last doubling of the rank is
 * extrapolated, with 1.25 times the observed growth. This does not apply to categorical inputs:
 * each level needs one pivot, and the residual drops to zero after the last. */
static bool is_rank_limit_expected(const pivoting *p, size_t row_count, double tolerance,
                                   size_t max_rank) {
  const bool is_eighth = p->rank == max_rank / 8;
  bool can_extrapolate =
      (is_eighth || p->rank == max_rank / 4) && p->rank >= 100 && row_count > max_rank;
  for (size_t j = 0; j < p->x.d; j++)
    can_extrapolate &= !p->kernel->categorical[j];
  if (!can_extrapolate)
    return false;
  double log_residual[3];
  for (size_t i = 0; i < 3; i++) {
    const size_t k = (p->rank >> i) - 1, pivot = p->pivots[k];
    log_residual[i] = log(p->columns[k][pivot] * p->columns[k][pivot] / p->prior[pivot]);
  }
  const double decrease = log_residual[1] - log_residual[0];
  const double growth = 1.25 * fmin(fmax(decrease / (log_residual[2] - log_residual[1]), 1), 8);
  return log_residual[0] - decrease * growth * (1 + growth * (1 + is_eighth * growth)) >
         log(tolerance);
}

static status choose_basis(const context *ctx, const kernel *k, points x, const size_t *candidates,
                           size_t count, double tolerance, size_t max_rank, basis *out) {
  const context *scratch = ctx->create_child(ctx);
  pivoting p = pivoting_init(scratch, k, points_select(scratch, x, candidates, count));
  for (size_t pivot; (pivot = pivoting_select_pivot(&p, count, tolerance)) < count;
       add_pivot(&p, pivot))
    if (p.rank == max_rank || is_rank_limit_expected(&p, x.n, tolerance, max_rank)) {
      scratch->release(scratch, 0);
      return STATUS_PRECISION;
    }
  const size_t rank = p.rank;
  *out = (basis){rank, ALLOCATE(ctx, size_t, rank), .factor = allocate_zeros(ctx, rank * rank)};
  for (size_t i = 0; i < rank; i++) {
    for (size_t j = 0; j <= i; j++)
      out->factor[i + j * rank] = p.columns[j][p.pivots[i]];
    out->rows[i] = candidates[p.pivots[i]];
  }
  out->pivots = points_select(ctx, x, out->rows, rank);
  scratch->release(scratch, 0);
  return STATUS_OK;
}

void basis_compute_features(const context *ctx, const kernel *k, const basis *b, points x,
                            double *features, size_t leading, const double *prior,
                            double *schur_diagonal) {
  kernel_fill_matrix(ctx, k, x, b->pivots, false, features, leading);
  solve_triangular_right(ctx, TRANSPOSED, b->rank, b->factor, b->rank, x.n, features, leading);
  if (!schur_diagonal)
    return;
  memcpy(schur_diagonal, prior, x.n * sizeof *schur_diagonal);
  for (const double *column = features; column < features + b->rank * leading; column += leading)
    add_products(ctx->isa, x.n, -1, column, column, schur_diagonal);
}

/* Samples about SAMPLE_SIZE rows, and allocates `extra_capacity` more entries. Pivots concentrate
 * at the boundary of the domain, and the rows are sorted by the first input. So the sample has the
 * first and last END_ROW_COUNT rows, and each run's extremes in the other inputs. */
static size_t *sample_boundary_rows(const context *ctx, points x, size_t extra_capacity,
                                    size_t *count) {
  enum { SAMPLE_SIZE = 2500, END_ROW_COUNT = 150 };
  const size_t run_count = SAMPLE_SIZE / 2 / (2 * x.d - 1) + 1;
  size_t *rows = ALLOCATE(ctx, size_t, SAMPLE_SIZE + 2 * x.d + extra_capacity);
  *count = 0;
  for (size_t i = 0; i < min_size(x.n, x.n <= SAMPLE_SIZE ? SAMPLE_SIZE : 2 * END_ROW_COUNT); i++)
    rows[(*count)++] = x.n <= SAMPLE_SIZE || i < END_ROW_COUNT ? i : x.n - 1 - (i - END_ROW_COUNT);
  for (size_t run = 0; x.n > SAMPLE_SIZE && run < run_count; run++) {
    const size_t first = run * x.n / run_count, end = (run + 1) * x.n / run_count;
    rows[(*count)++] = first;
    for (size_t j = 1; j < x.d; j++) {
      const double *column = x.x + j * x.stride;
      size_t low = first, high = first;
      for (size_t i = first; i < end; i++) {
        low = column[i] < column[low] ? i : low;
        high = column[i] > column[high] ? i : high;
      }
      rows[(*count)++] = low;
      rows[(*count)++] = high;
    }
  }
  return rows;
}

enum { MAX_ROUNDS = 12 };

/* The tolerance for the sample is smaller by this factor, so that most other rows pass the first
 * check. */
static const double SAMPLE_MARGIN = 4;

status basis_select_pivots(const context *ctx, const context *memory, const gp_problem *problem,
                           basis_check *check, void *job, basis *out) {
  size_t count = 0, previous_count = 0;
  size_t *candidates =
      sample_boundary_rows(memory, problem->x, (size_t)MAX_ROUNDS * MAX_ADDED_PER_ROUND, &count);
  for (size_t round = 0; count > previous_count; round++) {
    previous_count = count;
    if (round == MAX_ROUNDS ||
        choose_basis(memory, problem->kernel, problem->x, candidates, count,
                     problem->tolerance / SAMPLE_MARGIN, problem->max_rank, out) != STATUS_OK)
      return STATUS_PRECISION;
    check(ctx, job, candidates, &count);
  }
  return STATUS_OK;
}

typedef struct {
  double *matrices;
  size_t rank, count;
} derivative_matrices;

static void copy_gradient(const void *data, const strip *s) {
  const derivative_matrices *target = data;
  for (size_t k = 0; k < target->count; k++)
    memcpy(target->matrices + s->first + (s->column + k * target->rank) * target->rank,
           s->gradient + k * STRIP_LENGTH, s->count * sizeof(double));
}

void basis_compute_derivatives(const context *ctx, const kernel *k, const basis *b, double *out) {
  const size_t r = b->rank, count = kernel_get_gradient_size(k);
  const context loop_ctx = with_blas_interleaving(ctx, 0);
  kernel_traverse_matrix(&loop_ctx, k,
                         &(matrix_traversal){b->pivots, b->pivots, false, true, copy_gradient,
                                             &(derivative_matrices){out, r, count}});
  for (double *e = out; e < out + count * r * r; e += r * r) {
    solve_triangular_left(ctx, PLAIN, r, b->factor, r, r, e, r);
    solve_triangular_right(ctx, TRANSPOSED, r, b->factor, r, r, e, r);
  }
}

void exchange_basis(const context *ctx, const store *s, bool save, points x, basis *b) {
  int *rank = s->indices(s, "rank", 1, x.n + 1);
  if (save)
    *rank = (int)b->rank;
  const size_t r = b->rank = (size_t)*rank;
  int *pivots = s->indices(s, "pivots", r, x.n);
  b->rows = save ? b->rows : ALLOCATE(ctx, size_t, r);
  for (size_t i = 0; i < r; i++)
    if (save)
      pivots[i] = (int)b->rows[i];
    else
      b->rows[i] = (size_t)pivots[i];
  b->pivots = points_select(ctx, x, b->rows, r);
  exchange_doubles(s, save, "factor", r * r, &b->factor);
}
