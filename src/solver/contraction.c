/* The file includes itself for each instruction set. */
#ifdef ISA_BODY

ISA_TARGET static void ISA(contract_strip)(const void *data, const strip *s) {
  const walk_job *job = data;
  const size_t n = job->n, count = s->count, j = job->offset + s->column,
               padded = round_up(count, LANES);
  const size_t first = job->offset + s->first;
  double *sums = job->sums + s->lane * job->lane_size, *images = sums + job->images_offset;

  /* Entries below the diagonal count twice; on the diagonal dA includes the jitter term. */
  double w[STRIP_LENGTH], z_rows[STRIP_LENGTH], z_column[STRIP_LENGTH];
  vec_store(w + padded - LANES, vec_set(0));
  memcpy(w, job->weights.w + first + j * n, count * sizeof *w);
  for (size_t i = 0; i < padded; i += LANES) {
    vec entry = vec_load(w + i);
    for (size_t c = 0; c < job->weights.rank; c++)
      entry -= vec_load(job->weights.z + first + i + c * job->stride) *
               job->weights.z[j + c * job->stride];
    vec_store(w + i, 2 * entry);
    vec_store(z_rows + i, vec_load(job->weights.z + first + i));
    vec_store(z_column + i, vec_set(job->weights.z[j]));
  }
  for (size_t i = count; i < padded; i++)
    w[i] = z_rows[i] = z_column[i] = 0;
  if (first == j) {
    w[0] *= (1 + job->weights.jitter[j]) / 2;
    z_column[0] *= job->weights.jitter[j];
  }

  for (size_t k = 0; k < job->gradient_size; k++) {
    double *image = images + k * job->stride;
    vec trace = vec_set(0), column_sum = trace;
    for (size_t i = 0; i < padded; i += LANES) {
      const vec partial = vec_load(s->gradient + k * STRIP_LENGTH + i);
      trace += partial * vec_load(w + i);
      column_sum += partial * vec_load(z_rows + i);
      vec_store(image + first + i, vec_load(image + first + i) + partial * vec_load(z_column + i));
    }
    sums[k] += vec_sum(trace);
    image[j] += vec_sum(column_sum);
  }
}

#else

#include "solver/contraction.h"

#include "base/dot.h"
#include "kernel/matrix.h"

typedef struct {
  trace_weights weights;
  size_t n, stride, gradient_size;
  double *sums; /* per lane: the traces, then the vectors dA z from `images_offset` */
  size_t lane_size, images_offset;
  size_t offset; /* index of the traversal's first row and column */
} walk_job;

#define ISA_BODY "solver/contraction.c"
#include "base/each_isa.h"

contraction contract_kernel(const context *ctx, const gp_problem *problem, points x,
                            const trace_weights *weights) {
  static void (*const visitors[ISA_COUNT])(const void *, const strip *) = ISA_TABLE(contract_strip);
  const size_t stride = contraction_get_stride(x.n), count = problem_count_parameters(problem);
  const size_t kernel_parameter_count = kernel_get_gradient_size(problem->kernel),
               lanes = (size_t)ctx->threads;
  const size_t images_offset = contraction_get_stride(count),
               lane_size = images_offset + count * stride;
  double *sums = allocate_zeros(ctx, lanes * lane_size);
  walk_job job = {*weights, x.n, stride, kernel_parameter_count, sums, lane_size, images_offset, 0};
  const size_t knots = weights->knots;
  const points non_knots = points_slice(x, knots, x.n - knots);
  if (kernel_parameter_count > 0 && knots > 0)
    kernel_traverse_matrix(
        ctx, weights->knot_kernel,
        &(matrix_traversal){x, points_slice(x, 0, knots), true, true, visitors[ctx->isa], &job});
  job.offset = knots;
  if (kernel_parameter_count > 0)
    kernel_traverse_matrix(
        ctx, problem->kernel,
        &(matrix_traversal){non_knots, non_knots, true, true, visitors[ctx->isa], &job});
  for (size_t lane = 1; lane < lanes; lane++)
    add_multiple(ctx->isa, lane_size, 1, sums + lane * lane_size, sums);
  return (contraction){count, stride, sums, sums + images_offset};
}

#endif
