#include "additive/system.h"

#include <math.h>
#include <string.h>

#include "base/dot.h"

void terms_multiply_by_root(const context *ctx, term_set set, transposition trans_r, size_t rows,
                            const double *a, size_t lda, double *out, size_t ld_out) {
  EACH_TERM (term, set) {
    const size_t from = trans_r == PLAIN ? term->width : term->rank,
                 to = term->width + term->rank - from;
    for (size_t k = 0; k < term_count_blocks(term); k++, a += from * lda, out += to * ld_out)
      multiply_matrices(ctx, PLAIN, trans_r == PLAIN ? TRANSPOSED : PLAIN, rows, to, from, 1, a,
                        lda, term->loadings, term->rank, 0, out, ld_out);
  }
}

/* Sets `products` to G R for the `rows` rows of a panel, and `factor` to U. */
static status factorize_panel(const context *ctx, term_set set, size_t rows, const double *gram,
                              size_t stride, double *products, double *factor) {
  terms_multiply_by_root(ctx, set, PLAIN, rows, gram, stride, products, rows);
  size_t row = 0, feature = 0;
  EACH_TERM (term, set)
    for (size_t k = 0; k < term_count_blocks(term); k++, row += term->width, feature += term->rank)
      multiply_matrices(ctx, PLAIN, PLAIN, term->rank, feature + term->rank, term->width, 1,
                        term->loadings, term->rank, products + row, rows, 0, factor + feature,
                        set.rank);
  for (size_t j = 0; j < set.rank; j++)
    factor[j + j * set.rank] += 1;
  return cholesky_factorize(ctx, set.rank, factor, set.rank);
}

/* A failure leaves NaN in the level's factor, and so in the determinant. */
static void eliminate_level(const context *ctx, const void *job, size_t level) {
  const additive_system *self = job;
  const additive_layout *layout = self->layout;
  const size_t rank = layout->local.rank, height = layout->height;
  double *z = self->local_z + level * rank * height, *factor = system_get_local_factor(self, level);
  if (factorize_panel(ctx, layout->local, height,
                      self->reduced + level * layout->local.width * layout->stride, layout->stride,
                      z, factor) != STATUS_OK)
    factor[0] = NAN;
  solve_triangular_right(ctx, TRANSPOSED, rank, factor, rank, height, z, height);
}

/* Returns the sum of the levels' log determinants. */
static double eliminate_local_levels(const context *ctx, additive_system *self) {
  const additive_layout *layout = self->layout;
  const size_t rank = layout->local.rank, width = layout->local.width, height = layout->height;
  const size_t count = layout_count_local_features(layout);
  self->local_factors = allocate_zeros(self->memory, count * rank);
  self->local_z = ALLOCATE(self->memory, double, count *height);
  if (count == 0)
    return 0;
  parallel_run_steps(ctx, layout->level_count, 300 + 0.3 * (double)(height * width * rank),
                     eliminate_level, self);
  double *panel = layout_get_global_panel(layout, self->reduced), log_determinant = 0;
  update_symmetric_rank_k(ctx, PLAIN, height - width, count, -1, self->local_z + width, height, 1,
                          panel, layout->stride);
  symmetrize_from_lower(height - width, panel, layout->stride);
  for (size_t level = 0; level < layout->level_count; level++)
    log_determinant +=
        cholesky_compute_log_determinant(rank, system_get_local_factor(self, level), rank);
  return log_determinant;
}

void system_set_loadings(additive_system *self) {
  additive_layout *layout = self->layout;
  effects_update_roots(&layout->effects);
  layout->local.rank = layout->global.rank = 0;
  EACH_TERM (term, layout->all) {
    prior_set_loadings(self->prior_memory, term);
    (term->is_local ? &layout->local : &layout->global)->rank +=
        term->rank * term_count_blocks(term);
  }
}

/* A basis sums to 1, so this is the sum over the term's blocks of G. */
static double sum_precision(const additive_system *self, const additive_term *term) {
  const additive_layout *layout = self->layout;
  double sum = 0;
  for (size_t level = 0; level < term->level_count; level++)
    for (size_t j = 0; j < term->width; j++)
      for (size_t i = 0; i < term->width; i++)
        sum += self->reduced[term_get_row(term, level) + i +
                             (term_get_column(layout, term, level) + j) * layout->stride];
  return sum;
}

static status update_priors(const context *ctx, additive_system *self) {
  self->prior_memory->release(self->prior_memory, 0);
  EACH_TERM (term, self->layout->all) {
    term->precision = sum_precision(self, term);
    if (term->kernel && prior_factorize_kernel(ctx, self->prior_memory, term) != STATUS_OK)
      return STATUS_NOT_FINITE;
  }
  system_set_loadings(self);
  return STATUS_OK;
}

status system_factorize(const context *ctx, additive_system *self, bool same_kernel,
                        gp_whitened *out) {
  const additive_layout *layout = self->layout;
  const size_t q = layout->q, width = layout->global.width, rows = width + q;
  const double noise_ratio = layout->problem->noise_ratio[0];
  self->memory->release(self->memory, 0);
  self->has_reduced_levels = false;
  self->reduced = copy_doubles(self->memory, layout_get_arrow_size(layout), self->gram);
  scale_vector(ctx->isa, layout_get_arrow_size(layout), 1 / noise_ratio, self->reduced);
  if (!same_kernel && update_priors(ctx, self) != STATUS_OK)
    return STATUS_NOT_FINITE;
  const double local_log_determinant = eliminate_local_levels(ctx, self);

  const size_t rank = layout->global.rank, local_count = layout_count_local_features(layout);
  const double *panel = layout_get_global_panel(layout, self->reduced);
  self->products = ALLOCATE(self->memory, double, rows *rank);
  self->factor = allocate_zeros(self->memory, rank * rank);
  if (factorize_panel(ctx, layout->global, rows, panel, layout->stride, self->products,
                      self->factor) != STATUS_OK)
    return STATUS_NOT_POSITIVE_DEFINITE;
  out->log_determinant = self->log_noise + (double)layout->problem->x.n * log(noise_ratio) +
                         local_log_determinant +
                         cholesky_compute_log_determinant(rank, self->factor, rank);

  /* The rows of V in each Z are the right-hand sides after forward substitution. */
  self->features = ALLOCATE(self->memory, double, q *(local_count + rank));
  double *z = self->features + q * local_count;
  copy_rows(q, local_count, self->local_z + layout->all.width, layout->height, NULL,
            self->features);
  copy_rows(q, rank, self->products + width, rows, NULL, z);
  solve_triangular_right(ctx, TRANSPOSED, rank, self->factor, rank, q, z, q);
  copy_lower_triangle(q, panel + width * (layout->stride + 1), layout->stride, out->gram, q);
  update_symmetric_rank_k(ctx, PLAIN, q, rank, -1, z, q, 1, out->gram, q);
  system_back_substitute(ctx, self, q, self->features);
  return STATUS_OK;
}

/* u_g = z_g U_g^-1, and then u_l = (z_l - u_g R'Z_gl) U_l^-1. */
void system_back_substitute(const context *ctx, const additive_system *self, size_t rows,
                            double *features) {
  const additive_layout *layout = self->layout;
  const size_t rank = layout->local.rank, count = layout_count_local_features(layout);
  double *global = features + rows * count;
  solve_triangular_right(ctx, PLAIN, layout->global.rank, self->factor, layout->global.rank, rows,
                         global, rows);
  if (count == 0)
    return;
  const size_t mark = ctx->mark(ctx);
  const context serial = with_single_thread(ctx);
  double *coefficients = ALLOCATE(ctx, double, rows * layout->global.width);
  terms_multiply_by_root(ctx, layout->global, TRANSPOSED, rows, global, rows, coefficients, rows);
  multiply_matrices(ctx, PLAIN, PLAIN, rows, count, layout->global.width, -1, coefficients, rows,
                    self->local_z + layout->local.width, layout->height, 1, features, rows);
  for (size_t level = 0; level < layout->level_count; level++)
    solve_triangular_right(&serial, PLAIN, rank, system_get_local_factor(self, level), rank, rows,
                           features + level * rank * rows, rows);
  ctx->release(ctx, mark);
}

double *system_expand_features(const context *ctx, const additive_system *self, size_t rows,
                               const double *features, size_t ld) {
  const additive_layout *layout = self->layout;
  double *coefficients = allocate_zeros(ctx, ld * (layout->column_count + SPLINE_ORDER));
  for (size_t level = 0; level <= layout->level_count; level++)
    terms_multiply_by_root(ctx, level < layout->level_count ? layout->local : layout->global,
                           TRANSPOSED, rows, features + level * layout->local.rank * rows, rows,
                           coefficients + level * layout->local.width * ld, ld);
  return coefficients;
}

/* R M^-1 R' for one panel. */
static void invert_panel(const context *ctx, term_set set, const double *factor, double *out,
                         size_t stride) {
  const size_t mark = ctx->mark(ctx), rank = set.rank;
  double *inverse = ALLOCATE(ctx, double, rank *(rank + 2 * set.width));
  double *product = inverse + rank * rank, *transposed = product + rank * set.width;
  cholesky_invert(ctx, rank, factor, inverse, rank);
  symmetrize_from_lower(rank, inverse, rank);
  terms_multiply_by_root(ctx, set, TRANSPOSED, rank, inverse, rank, product, rank);
  transpose_matrix(rank, set.width, product, rank, transposed, set.width);
  terms_multiply_by_root(ctx, set, TRANSPOSED, set.width, transposed, set.width, out, stride);
  ctx->release(ctx, mark);
}

typedef struct {
  const additive_system *self;
  double *covariance;
} covariance_job;

/* A level's coefficients depend on the global ones through -E', where E = Z_gl U_l^-1 R'. So
 * S_gl = -S_gg E, and S_ll = R M_l^-1 R' - E'S_gl. */
static void compute_level_covariance(const context *ctx, const void *data, size_t level) {
  const covariance_job *job = data;
  const additive_layout *layout = job->self->layout;
  const size_t rank = layout->local.rank, width = layout->local.width, m = layout->global.width;
  const size_t stride = layout->stride, mark = ctx->mark(ctx);
  const double *factor = system_get_local_factor(job->self, level);
  double *panel = job->covariance + level * width * stride;
  double *z = ALLOCATE(ctx, double, m *(rank + width)), *e = z + m * rank;
  copy_rows(m, rank, job->self->local_z + width + level * rank * layout->height, layout->height,
            NULL, z);
  solve_triangular_right(ctx, PLAIN, rank, factor, rank, m, z, m);
  terms_multiply_by_root(ctx, layout->local, TRANSPOSED, m, z, m, e, m);
  multiply_matrices(ctx, PLAIN, PLAIN, m, width, m, -1,
                    layout_get_global_panel(layout, job->covariance), stride, e, m, 0,
                    panel + width, stride);
  invert_panel(ctx, layout->local, factor, panel, stride);
  multiply_matrices(ctx, TRANSPOSED, PLAIN, width, width, m, -1, e, m, panel + width, stride, 1,
                    panel, stride);
  ctx->release(ctx, mark);
}

double *system_compute_covariance(const context *ctx, const additive_system *self) {
  const additive_layout *layout = self->layout;
  const covariance_job job = {self, allocate_zeros(ctx, layout_get_arrow_size(layout))};
  invert_panel(ctx, layout->global, self->factor, layout_get_global_panel(layout, job.covariance),
               layout->stride);
  parallel_run_steps(ctx, layout->level_count,
                     600 + 0.2 * (double)(layout->height * layout->height * layout->local.width),
                     compute_level_covariance, &job);
  return job.covariance;
}
