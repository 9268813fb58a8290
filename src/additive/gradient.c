/* The gradient and the average information, from H = [X V]'A^-1 [X V] = G - Z Z'. Here G has the
 * local levels eliminated, and Z is that of the global panel with one row per column of G.
 *
 * A parameter of one term changes A by X dS X', where dS = B^-1 P dK P'B^-T. With a = X'A^-1 V b
 * for each combination b, the derivative is tr(H dS) minus the signed sum of a'dS a. For the first
 * combination dA A^-1 V b is [X V] times an "image", and the information is images' H images. */
#include <float.h>
#include <math.h>
#include <string.h>

#include "additive/system.h"
#include "base/dot.h"

typedef struct {
  const additive_system *self;
  gp_combinations combinations;
  double *z;      /* column_count by rank */
  double *scores; /* the vectors a: one row per combination */
  double *images; /* one row per parameter, then one for the variance */
  size_t image_count;
} gradient_job;

static void reduce_level(const context *ctx, const void *data, size_t level) {
  const additive_system *self = data;
  const additive_layout *layout = self->layout;
  const size_t height = layout->height, rank = layout->local.rank, width = layout->local.width;
  const double *z = self->local_z + level * rank * height;
  multiply_matrices(ctx, PLAIN, TRANSPOSED, height, width, rank, -1, z, height, z, height, 1,
                    self->reduced + level * width * layout->stride, layout->stride);
}

static double *compute_global_z(const context *ctx, const additive_system *self) {
  const additive_layout *layout = self->layout;
  const size_t count = layout->column_count, local_count = layout_get_global_column(layout);
  const size_t rank = layout->global.rank, m = layout->global.width;
  double *z = ALLOCATE(ctx, double, count *rank), *cross = ALLOCATE(ctx, double, local_count *m);
  transpose_matrix(m, local_count, self->reduced + layout->local.width, layout->stride, cross,
                   local_count);
  terms_multiply_by_root(ctx, layout->global, PLAIN, local_count, cross, local_count, z, count);
  for (size_t j = 0; j < rank; j++)
    memcpy(z + local_count + j * count, self->products + j * (m + layout->q),
           (m + layout->q) * sizeof *z);
  solve_triangular_right(ctx, TRANSPOSED, rank, self->factor, rank, count, z, count);
  return z;
}

/* b'H_V., which ends with b'V'A^-1 V. */
static double *compute_scores(const context *ctx, const gradient_job *job) {
  const additive_layout *layout = job->self->layout;
  const size_t q = layout->q, count = layout->column_count, k = job->combinations.count;
  double *rows = ALLOCATE(ctx, double, q *count), *scores = ALLOCATE(ctx, double, k *count);
  double *b = ALLOCATE(ctx, double, k *q);
  copy_rows(q, count, job->self->reduced + layout->all.width, layout->stride, NULL, rows);
  multiply_matrices(ctx, PLAIN, TRANSPOSED, q, count, layout->global.rank, -1, job->z + count - q,
                    count, job->z, count, 1, rows, q);
  transpose_matrix(q, k, job->combinations.b, q, b, k);
  multiply_matrices(ctx, PLAIN, PLAIN, k, count, q, 1, b, k, rows, q, 0, scores, k);
  return scores;
}

/* The term's diagonal blocks of H minus the signed a a', summed over its levels. */
static double *sum_term_weights(const context *ctx, const gradient_job *job,
                                const additive_term *term) {
  const additive_layout *layout = job->self->layout;
  const gp_combinations c = job->combinations;
  const size_t m = term->width;
  double *weights = allocate_zeros(ctx, m * m), *score = ALLOCATE(ctx, double, m);
  for (size_t level = 0; level < term->level_count; level++) {
    const size_t column = term_get_column(layout, term, level);
    const double *block = job->self->reduced + term_get_row(term, level) + column * layout->stride;
    update_symmetric_rank_k(ctx, PLAIN, m, layout->global.rank, -1, job->z + column,
                            layout->column_count, 1, weights, m);
    for (size_t j = 0; j < m; j++)
      add_multiple(ctx->isa, m, 1, block + j * layout->stride, weights + j * m);
    for (size_t k = 0; k < c.count; k++) {
      copy_rows(1, m, job->scores + k + column * c.count, c.count, NULL, score);
      for (size_t j = 0; j < m; j++)
        add_multiple(ctx->isa, m, -combination_get_sign(c, k) * score[j], score, weights + j * m);
    }
  }
  symmetrize_from_lower(m, weights, m);
  return weights;
}

static void set_term_images(const context *ctx, const gradient_job *job, const additive_term *term,
                            const double *derivatives) {
  const additive_layout *layout = job->self->layout;
  const size_t m = term->width, levels = term->level_count, k = job->combinations.count;
  double *scores = ALLOCATE(ctx, double, 2 * levels * m), *image = scores + levels * m;
  for (size_t level = 0; level < levels; level++)
    for (size_t j = 0; j < m; j++)
      scores[level + j * levels] = job->scores[(term_get_column(layout, term, level) + j) * k];
  prior_convert_to_values(ctx, term, true, levels, scores);
  for (size_t s = 0; s < term->parameter_count; s++) {
    multiply_matrices(ctx, PLAIN, PLAIN, levels, m, m, 1, scores, levels, derivatives + s * m * m,
                      m, 0, image, levels);
    prior_interpolate_values(ctx, term, levels, image);
    for (size_t level = 0; level < levels; level++)
      for (size_t j = 0; j < m; j++)
        job->images[term->first_parameter + s +
                    (term_get_column(layout, term, level) + j) * job->image_count] =
            image[level + j * levels];
  }
}

/* Sets the term's entries of the gradient and its images. Returns the derivative in the logarithm
 * of a factor that multiplies the term's covariance. */
static double differentiate_term(const context *ctx, const gradient_job *job,
                                 const additive_term *term, double *gradient) {
  const size_t m = term->width, mark = ctx->mark(ctx);
  double *weights = sum_term_weights(ctx, job, term), *work = ALLOCATE(ctx, double, m *m);
  multiply_matrices(ctx, PLAIN, PLAIN, term->rank, m, m, 1, term->loadings, term->rank, weights, m,
                    0, work, term->rank);
  const double scale_derivative =
      compute_dot_product(ctx->isa, term->rank * m, work, term->loadings);
  prior_convert_to_values(ctx, term, true, m, weights);
  transpose_matrix(m, m, weights, m, work, m);
  prior_convert_to_values(ctx, term, true, m, work);
  const double *derivatives = prior_compute_derivatives(ctx, term);
  for (size_t s = 0; s < term->parameter_count; s++)
    gradient[term->first_parameter + s] =
        compute_dot_product(ctx->isa, m * m, work, derivatives + s * m * m);
  set_term_images(ctx, job, term, derivatives);
  ctx->release(ctx, mark);
  return scale_derivative;
}

/* The variance has the image (0, b). That of the noise is the residual: (-coefficients, b). */
static void set_scale_images(const context *ctx, const gradient_job *job, size_t noise_index) {
  const additive_layout *layout = job->self->layout;
  const size_t q = layout->q, count = job->image_count,
               feature_count = layout_count_features(layout);
  double *features = ALLOCATE(ctx, double, feature_count);
  multiply_matrices(ctx, TRANSPOSED, PLAIN, feature_count, 1, q, -1, job->self->features, q,
                    job->combinations.b, q, 0, features, feature_count);
  double *residual = system_expand_features(ctx, job->self, 1, features, 1);
  memcpy(residual + layout->column_count - q, job->combinations.b, q * sizeof *residual);
  for (size_t j = 0; j < layout->column_count; j++) {
    job->images[noise_index + j * count] = residual[j];
    job->images[count - 1 + j * count] = j + q < layout->column_count ? 0 : residual[j];
  }
}

static void compute_information(const context *ctx, const gradient_job *job, double *out) {
  const additive_layout *layout = job->self->layout;
  const size_t count = job->image_count, columns = layout->column_count, stride = layout->stride;
  const size_t width = layout->local.width, local_count = layout_get_global_column(layout);
  const size_t rank = layout->global.rank, rows = columns - local_count;
  const double *gram = job->self->reduced, *global = job->images + local_count * count;
  /* images G, with each cross block counted twice; the result is then made symmetric */
  double *product = ALLOCATE(ctx, double, count *max_size(columns, rank));
  multiply_matrices(ctx, PLAIN, PLAIN, count, columns, rows, 1, global, count, gram + width, stride,
                    0, product, count);
  scale_vector(ctx->isa, count * local_count, 2, product);
  for (size_t j = 0; j < local_count; j += width)
    multiply_matrices(ctx, PLAIN, PLAIN, count, width, width, 1, job->images + j * count, count,
                      gram + j * stride, stride, 1, product + j * count, count);
  multiply_matrices(ctx, PLAIN, TRANSPOSED, count, count, columns, 1, product, count, job->images,
                    count, 0, out, count);
  for (size_t j = 0; j < count; j++)
    for (size_t i = j + 1; i < count; i++)
      out[i + j * count] = (out[i + j * count] + out[j + i * count]) / 2;
  multiply_matrices(ctx, PLAIN, PLAIN, count, rank, columns, 1, job->images, count, job->z, columns,
                    0, product, count);
  update_symmetric_rank_k(ctx, PLAIN, count, rank, -1, product, count, 1, out, count);
  symmetrize_from_lower(count, out, count);
}

void additive_compute_gradient(const context *ctx, void *state, gp_combinations c,
                               gp_gradient *out) {
  additive_system *self = state;
  const additive_layout *layout = self->layout;
  const gp_problem *problem = layout->problem;
  const size_t q = layout->q, noise_index = kernel_get_gradient_size(problem->kernel);
  if (!self->has_reduced_levels)
    parallel_run_steps(
        ctx, layout->level_count,
        100 + 0.2 * (double)(layout->height * layout->local.width * layout->local.rank),
        reduce_level, self);
  self->has_reduced_levels = true;
  gradient_job job = {self, c, compute_global_z(ctx, self),
                      .image_count = problem_count_parameters(problem) + 1};
  job.scores = compute_scores(ctx, &job);
  job.images = allocate_zeros(ctx, job.image_count * layout->column_count);

  /* Scaling the noise and all terms together scales A. */
  double noise_derivative = (double)problem->x.n;
  for (size_t k = 0; k < c.count; k++)
    for (size_t j = 0; j < q; j++)
      noise_derivative -= combination_get_sign(c, k) * c.b[j + k * q] *
                          job.scores[k + (layout->column_count - q + j) * c.count];
  EACH_TERM (term, layout->all)
    noise_derivative -= differentiate_term(ctx, &job, term, out->gradient);
  out->gradient[noise_index] = noise_derivative;
  set_scale_images(ctx, &job, noise_index);
  compute_information(ctx, &job, out->information);

  /* V'A^-1 V is a difference of terms of the size of V'D^-1 V. */
  const double *v_gram =
      self->gram + layout->all.width + (layout->column_count - q) * layout->stride;
  out->rounding = 16 * DBL_EPSILON * compute_quadratic_form(q, v_gram, layout->stride, c.b) /
                  problem->noise_ratio[0];
  out->discontinuity = MAX_TRUNCATION_ERROR;
}
