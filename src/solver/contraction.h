/* Gradients are traces tr(W dA) for a symmetric W. They are accumulated strip by strip, so no
 * matrix dA is stored for any parameter. The same pass computes dA z for the average
 * information. */
#ifndef RKHS_SOLVER_CONTRACTION_H
#define RKHS_SOLVER_CONTRACTION_H

#include "solver/solver.h"

/* W = w - Z Z', where w is stored as its lower triangle. Z is the first `rank` columns of `z`,
 * which has at least one column. Each column is padded to the stride. */
typedef struct {
  const double *w, *z;
  size_t rank;
  const double *jitter; /* per point: the multiple of K_ii that is added to A_ii */
  /* Entries that involve any of the first `knots` points use `knot_kernel`. */
  size_t knots;
  const kernel *knot_kernel;
} trace_weights;

static inline size_t contraction_get_stride(size_t n) { return round_up(n, MAX_LANES) + MAX_LANES; }

/* tr(W dA) in `traces` and dA z in `images`, for each of the problem's `count` parameters. */
typedef struct {
  size_t count, stride;
  double *traces, *images;
} contraction;

/* Computes the contraction for the kernel parameters at the points `x`. */
contraction contract_kernel(const context *ctx, const gp_problem *problem, points x,
                            const trace_weights *weights);

/* Adds the noise term of `row`, which has index `i` in the contraction's points. */
static inline void contract_noise(const gp_problem *problem, const contraction *to, size_t row,
                                  size_t i, double w_diagonal, double z) {
  const size_t k = kernel_get_gradient_size(problem->kernel) + problem_get_group(problem, row);
  to->traces[k] += problem_get_noise(problem, row) * w_diagonal;
  to->images[i + k * to->stride] = problem_get_noise(problem, row) * z;
}

#endif
