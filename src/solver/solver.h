/* The interface between the Gaussian-process model and its linear solvers.
 *
 * The n rows have covariance variance * A, where A = K + D and D is the noise covariance. A solver
 * operates on the q = p + 1 columns V = [H, y - H b]: the trend basis, and the residual of the
 * least-squares trend. It computes that residual in its working precision. Trends, criteria,
 * estimation and intervals are implemented once, on top of this interface. */
#ifndef RKHS_SOLVER_SOLVER_H
#define RKHS_SOLVER_SOLVER_H

#include "kernel/kernel.h"

/* `levels` has each row's 1-based level in each grouping (0 for none), and `design` the covariates
 * that multiply the level's effects. Both have the column stride `stride`. `levels` is NULL if no
 * row has a level. */
typedef struct {
  const int *levels;
  const double *design;
  size_t stride;
} effect_rows;

/* Random effects, whose covariance is added to K. Each level of grouping k has widths[k] effects
 * with covariance L diag(v) L'. The grouping's parameters are v, followed by the strict lower
 * triangle of the unit triangular L in column-major order. */
typedef struct {
  size_t count, parameter_count;
  const int *widths;
  double *parameters;
  effect_rows rows;
  const struct gp_solver *process_solver; /* see effects/few_levels.h */
} gp_effects;

static inline size_t effects_count_parameters(size_t width) { return width * (width + 1) / 2; }

typedef struct {
  kernel *kernel;
  points x;
  size_t p;
  const double *trend, *y, *least_squares; /* H (n by p), y and b */
  /* D_i = noise_ratio[group[i]] relative_noise[i] + jitter K_ii.
   * Each derivative order is a group. */
  const double *relative_noise;
  const int *group; /* NULL if group_count is 1 */
  size_t group_count;
  double *noise_ratio, jitter;
  /* NULL, or an n by n matrix with `relative_noise` on its diagonal, which makes D dense. Requires
   * a single group. Only the dense and precise solvers support it, and without gradients. */
  const double *noise_cov;
  gp_effects effects;
  bool has_working_data; /* y, the noise and the trend may change before each `factor` */
  /* For the additive solver: the kernel's terms, and NULL or the number of data rows merged into
   * each row. */
  const struct additive_term *terms;
  size_t term_count;
  const double *row_counts;
  /* The `control` options, for the solvers that use them. */
  double budget, tolerance;
  size_t neighbours, max_rank;
} gp_problem;

static inline size_t problem_get_group(const gp_problem *problem, size_t i) {
  return problem->group ? (size_t)problem->group[i] : 0;
}

static inline double problem_get_noise(const gp_problem *problem, size_t i) {
  return problem->noise_ratio[problem_get_group(problem, i)] * problem->relative_noise[i];
}

/* D_i, given `prior_variance` = K_ii. */
static inline double problem_compute_diagonal(const gp_problem *problem, size_t i,
                                              double prior_variance) {
  return problem_get_noise(problem, i) + problem->jitter * prior_variance;
}

/* Entry (i, column) of V, in double precision. */
static inline double problem_get_entry(const gp_problem *problem, size_t i, size_t column) {
  const size_t n = problem->x.n;
  if (column < problem->p)
    return problem->trend[i + column * n];
  double residual = problem->y[i];
  for (size_t j = 0; j < problem->p; j++)
    residual -= problem->trend[i + j * n] * problem->least_squares[j];
  return residual;
}

/* Named arrays that persist after the call. A new store allocates them; the store of an existing
 * fit validates and returns them, read-only. Indices are less than `bound`. */
typedef struct store {
  double *(*doubles)(const struct store *s, const char *name, size_t count);
  int *(*indices)(const struct store *s, const char *name, size_t count, size_t bound);
  void *host;
} store;

/* If `save` is true, copies `*array` to a new store. In both cases `*array` then points into the
 * store. */
void exchange_doubles(const store *s, bool save, const char *name, size_t count, double **array);
void exchange_indices(const store *s, bool save, const char *name, size_t count, size_t bound,
                      int **array);

typedef struct {
  double log_determinant;
  double *gram;      /* V'A^-1 V, q by q */
  double operations; /* multiplications in MPFR */
} gp_whitened;

/* Error estimates for double-precision results, reported by `save`. */
typedef struct {
  double min_eigenvalue; /* an estimate, for A scaled to a unit diagonal */
  double mean_error;     /* the rounding error of a prediction, in the units of y */
} gp_accuracy;

/* The parameters are the kernel's free parameters, the noise ratios and the random-effect
 * parameters. Positive parameters are on the log scale. */
static inline size_t problem_count_parameters(const gp_problem *problem) {
  return kernel_get_gradient_size(problem->kernel) + problem->group_count +
         problem->effects.parameter_count;
}

typedef struct {
  double *gradient;     /* one per parameter */
  double *information;  /* for -2 log L, with one more row and column for the log variance */
  double rounding;      /* rounding error of the objective */
  double discontinuity; /* of the objective when an approximation changes; initially 0 */
} gp_gradient;

/* Linear combinations V b of the columns, where b is q by `count`. The first is the residual
 * divided by its sd. The last `negated` have weight -1 in every sum of squares. */
typedef struct {
  double *b;
  size_t count, negated;
} gp_combinations;

static inline double combination_get_sign(gp_combinations c, size_t k) {
  return k + c.negated < c.count ? 1 : -1;
}

/* The gradient of a leave-one-out criterion is tr((Q diag(c) Q - Q b alpha' - alpha b'Q) dA), where
 * Q = A^-1 - Z Z' and Z is n by p. */
typedef struct {
  const double *z, *c, *b, *alpha;
} loo_adjoint;

/* Prediction points and the requested conditional moments. Outputs that are not requested are
 * NULL. */
typedef struct {
  points x;
  const kernel *kernel; /* the problem's kernel, possibly with some terms excluded */
  const double *trend;  /* m by p */
  effect_rows effects;
  double *unexplained; /* m by q: [h, -h'b] - k'A^-1 V */
  double *variance;    /* k(x, x) - k'A^-1 k */
  double *covariance;  /* k(x, x') - k'A^-1 k between rows: m by m, lower triangle */
} gp_conditional;

typedef void normal_source(size_t count, double *out); /* i.i.d. N(0, 1) */

/* Writes A^-1 V to `weights`, and the diagonal of A^-1 to `diagonal` unless that is NULL. */
typedef void solve_fn(const context *ctx, void *self, double *weights, double *diagonal);

typedef struct gp_solver {
  const char *name;
  bool (*accepts)(const gp_problem *problem); /* NULL if every problem is supported */
  /* Allocates the solver's state for `problem`, whose parameters may change before each `factor`.
   * With a store `s`, the result of the single `factor` call that follows can be saved. */
  void *(*open)(const context *ctx, const gp_problem *problem, const store *s);
  /* Optional: queues the current parameters for a later `factor` call that needs only
   * `gp_whitened`. */
  void (*prefetch)(void *self);
  /* Factorises A and whitens V. `same_kernel` is true if only the noise has changed. */
  status (*factor)(const context *ctx, void *self, bool same_kernel, gp_whitened *out);
  /* Optional: whitens V again with the last factorisation, after only V has changed. */
  void (*whiten)(const context *ctx, void *self, gp_whitened *out);
  /* Optional: like `factor`, given the state `previous` for the leading rows of the problem. */
  status (*append)(const context *ctx, void *self, const void *previous, gp_whitened *out);
  /* `save` writes any remaining arrays to the store. `load` restores the state after `factor`. */
  void (*save)(const context *ctx, void *self, gp_accuracy *out);
  void *(*load)(const context *ctx, const gp_problem *problem, const store *s);

  solve_fn *solve;
  /* Optional, for a solver whose `solve` is more accurate than its likelihood: solves with the
   * approximate A of the likelihood. Valid only after `factor`; `diagonal` must not be NULL. */
  solve_fn *solve_approximate;
  /* Valid only after `load`. `draw` writes x.n by `draws` zero-mean values with the conditional
   * covariance. If it is NULL, draws use the conditional covariances of blocks of points. */
  void (*condition)(const context *ctx, void *self, const gp_conditional *rows);
  void (*draw)(const context *ctx, void *self, const gp_conditional *rows, size_t draws,
               normal_source *normals, double *out);
  /* Optional: the conditional variances of `count` weighted sums of values, without their
   * covariance matrix. The weights are count by x.n. */
  void (*compute_sum_variances)(const context *ctx, void *self, const gp_conditional *rows,
                                size_t count, const double *weights, double *out);
  /* Optional: nanoseconds per row of a conditional covariance. If it is set, threads may compute
   * covariances concurrently. */
  double (*row_cost)(const void *self);

  /* Optional: the gradient of log det A plus the sum of b'V'A^-1 V b. If it is NULL, estimation
   * uses finite differences. */
  void (*gradient)(const context *ctx, void *self, gp_combinations c, gp_gradient *out);
  void (*loo_gradient)(const context *ctx, void *self, const loo_adjoint *adjoint,
                       gp_gradient *out);
  bool supports_effects;   /* natively; other solvers are wrapped */
  bool uses_threaded_blas; /* for large n, so other threads should not compete with it */
  /* Cases in which `gradient` is invalid and finite differences are used: the parameter is a
   * period, or any row observes a derivative. */
  bool lacks_period_gradient, lacks_derivative_gradient;
} gp_solver;

/* Any file may define `const gp_solver NAME_solver`: ./configure lists them. */
const gp_solver *solver_find_by_name(const char *name); /* NULL if `name` is unknown */

/* Sets `unexplained` to [h, -h'b]. */
void conditional_init_unexplained(const gp_problem *problem, const gp_conditional *rows);

/* Sets `rows->covariance` to root root', rescaled to the diagonal `rows->variance`. `root` is m by
 * `columns`, and is overwritten. */
void conditional_set_covariance_from_root(const context *ctx, double *root, size_t columns,
                                          const gp_conditional *rows);

#endif
