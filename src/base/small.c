/* All routines use one register-tiled matrix product, applied to four columns at a time. The file
 * includes itself for each instruction set. */
#ifdef ISA_BODY

/* Updates a tile of `vectors` row vectors by `columns` columns; both are constants after inlining.
 * The last vector has `tail` rows. */
VEC_INLINE void ISA(multiply_tile)(size_t vectors, size_t tail, size_t columns, size_t k,
                                   double alpha, const double *a, size_t lda, matrix_view b,
                                   double *c, size_t ldc) {
  vec sums[3][PANEL] = {{{0}}};
  for (size_t l = 0; l < k; l++) {
    vec a_vectors[3];
    UNROLLED for (size_t v = 0; v < vectors; v++) a_vectors[v] =
        vec_load_first(a + v * LANES + l * lda, v + 1 < vectors ? LANES : tail);
    UNROLLED for (size_t j = 0; j < columns; j++) {
      const double b_entry = b.data[l * b.row_stride + j * b.column_stride];
      UNROLLED for (size_t v = 0; v < vectors; v++) sums[v][j] += a_vectors[v] * b_entry;
    }
  }
  UNROLLED for (size_t j = 0; j < columns; j++) {
    UNROLLED for (size_t v = 0; v < vectors; v++) {
      double *out = c + v * LANES + j * ldc;
      const size_t rows = v + 1 < vectors ? LANES : tail;
      vec_store_first(out, vec_load_first(out, rows) + alpha * sums[v][j], rows);
    }
  }
}

VEC_INLINE void ISA(multiply_tiles)(size_t m, size_t columns, size_t k, double alpha,
                                    const double *a, size_t lda, matrix_view b, double *c,
                                    size_t ldc) {
  const size_t lanes = LANES;
  for (; m >= 3 * lanes; m -= 3 * lanes, a += 3 * lanes, c += 3 * lanes)
    ISA(multiply_tile)(3, lanes, columns, k, alpha, a, lda, b, c, ldc);
  if (m > 2 * lanes)
    ISA(multiply_tile)(3, m - 2 * lanes, columns, k, alpha, a, lda, b, c, ldc);
  else if (m > lanes)
    ISA(multiply_tile)(2, m - lanes, columns, k, alpha, a, lda, b, c, ldc);
  else if (m > 0)
    ISA(multiply_tile)(1, m, columns, k, alpha, a, lda, b, c, ldc);
}

ISA_TARGET static void ISA(multiply_block)(size_t m, size_t n, size_t k, double alpha,
                                           const double *a, size_t lda, matrix_view b, double *c,
                                           size_t ldc, bool lower) {
  for (size_t j = 0, width = 0; j < n && k > 0; j += width, b.data += width * b.column_stride) {
    const size_t first_row = lower ? j : 0;
    width = j + PANEL <= n ? PANEL : 1;
    if (width == PANEL)
      ISA(multiply_tiles)(m - first_row, PANEL, k, alpha, a + first_row, lda, b,
                          c + first_row + j * ldc, ldc);
    else
      ISA(multiply_tiles)(m - first_row, 1, k, alpha, a + first_row, lda, b,
                          c + first_row + j * ldc, ldc);
  }
}

/* B = B L^-T for a diagonal block of at most PANEL columns, or B = B L^-1 if `backward`. */
VEC_INLINE void ISA(solve_panel)(size_t width, const double *l, size_t ldl, size_t rows, double *b,
                                 size_t ldb, bool backward) {
  double reciprocal[PANEL];
  for (size_t j = 0; j < width; j++)
    reciprocal[j] = 1 / l[j + j * ldl];
  for (size_t i = 0; i < rows; i += LANES) {
    const size_t count = min_size(LANES, rows - i);
    vec solved[PANEL];
    UNROLLED for (size_t step = 0; step < PANEL; step++) {
      if (step == width)
        break;
      const size_t j = backward ? width - 1 - step : step;
      vec entry = vec_load_first(b + i + j * ldb, count);
      UNROLLED for (size_t t = 0; t < step; t++) entry -=
          solved[t] * (backward ? l[width - 1 - t + j * ldl] : l[j + t * ldl]);
      solved[step] = entry * reciprocal[j];
      vec_store_first(b + i + j * ldb, solved[step], count);
    }
  }
}

ISA_TARGET static void ISA(solve_band_backward)(size_t n, const double *l, size_t ldl, size_t rows,
                                                double *b, size_t ldb) {
  for (size_t end = n, width = 0; end > 0; end -= width) {
    width = min_size(PANEL, end);
    const size_t j = end - width;
    ISA(multiply_block)(rows, width, n - end, -1, b + end * ldb, ldb,
                        (matrix_view){l + end + j * ldl, 1, ldl}, b + j * ldb, ldb, false);
    ISA(solve_panel)(width, l + j + j * ldl, ldl, rows, b + j * ldb, ldb, true);
  }
}

ISA_TARGET static void ISA(solve_band)(size_t n, const double *l, size_t ldl, size_t rows,
                                       double *b, size_t ldb, bool upper) {
  for (size_t j = 0; j < n; j += PANEL) {
    const size_t width = min_size(PANEL, n - j),
                 active_rows = upper ? min_size(rows, j + width) : rows;
    ISA(multiply_block)(active_rows, width, j, -1, b, ldb, (matrix_view){l + j, ldl, 1},
                        b + j * ldb, ldb, false);
    ISA(solve_panel)(width, l + j + j * ldl, ldl, active_rows, b + j * ldb, ldb, false);
  }
}

ISA_TARGET static void ISA(cholesky_factorize)(size_t n, double *a, size_t lda) {
  for (size_t j = 0; j < n; j += PANEL) {
    const size_t width = min_size(PANEL, n - j);
    double *diagonal_block = a + j + j * lda;
    clear_upper_triangle(width, diagonal_block, lda);
    ISA(multiply_block)(n - j, width, j, -1, a + j, lda, (matrix_view){a + j, lda, 1},
                        diagonal_block, lda, false);
    clear_upper_triangle(width, diagonal_block, lda);
    for (size_t c = 0; c < width; c++)
      for (size_t i = c; i < width; i++) {
        double entry = diagonal_block[i + c * lda];
        for (size_t t = 0; t < c; t++)
          entry -= diagonal_block[i + t * lda] * diagonal_block[c + t * lda];
        diagonal_block[i + c * lda] = i == c ? sqrt(entry) : entry / diagonal_block[c + c * lda];
      }
    ISA(solve_panel)(width, diagonal_block, lda, n - j - width, diagonal_block + width, lda, false);
  }
}

static const small_loops ISA(loops) = {ISA(multiply_block), ISA(solve_band),
                                       ISA(solve_band_backward), ISA(cholesky_factorize)};

#else

#include "base/small.h"

#include <string.h>

#include "base/parallel.h"

/* A band of BAND rows fits in the L1 cache and is one parallel task. */
enum { PANEL = 4, BAND = 24 };

/* Below this order a factorisation takes about 20 microseconds, so threads give no speedup. */
enum { MIN_THREADED_ORDER = 120 };
static const double NANOSECONDS_PER_PRODUCT = 0.06;

typedef struct {
  void (*multiply_block)(size_t m, size_t n, size_t k, double alpha, const double *a, size_t lda,
                         matrix_view b, double *c, size_t ldc, bool lower);
  /* B = B L^-T for one band. If `upper`, B is upper triangular on entry and on return. */
  void (*solve_band)(size_t n, const double *l, size_t ldl, size_t rows, double *b, size_t ldb,
                     bool upper);
  void (*solve_band_backward)(size_t n, const double *l, size_t ldl, size_t rows, double *b,
                              size_t ldb); /* B = B L^-1 */
  void (*cholesky_factorize)(size_t n, double *a, size_t lda);
} small_loops;

static void clear_upper_triangle(size_t n, double *a, size_t lda) {
  for (size_t j = 1; j < n; j++)
    for (size_t i = 0; i < j; i++)
      a[i + j * lda] = 0;
}

#define ISA_BODY "base/small.c"
#include "base/each_isa.h"

static const small_loops *const loops_by_isa[ISA_COUNT] = ISA_TABLE(&loops);

/* A large A is processed in blocks, each packed so that it stays in the L2 cache. */
void small_multiply(const context *ctx, size_t m, size_t n, size_t k, double alpha, const double *a,
                    size_t lda, matrix_view b, double *c, size_t ldc, bool lower) {
  enum { ROWS = 4 * BAND, DEPTH = 256 };
  const small_loops *loops = loops_by_isa[ctx->isa];
  if (m * k <= (size_t)ROWS * DEPTH || n < ROWS / 4) {
    loops->multiply_block(m, n, k, alpha, a, lda, b, c, ldc, lower);
    return;
  }
  const size_t mark = ctx->mark(ctx);
  double *packed = ALLOCATE(ctx, double, (size_t)ROWS *DEPTH);
  for (size_t l = 0; l < k; l += DEPTH)
    for (size_t i = 0; i < m; i += ROWS) {
      const size_t rows = min_size(ROWS, m - i), depth = min_size(DEPTH, k - l);
      const size_t full_columns = lower ? i : n;
      for (size_t t = 0; t < depth; t++)
        memcpy(packed + t * ROWS, a + i + (l + t) * lda, rows * sizeof *a);
      matrix_view b_block = {b.data + l * b.row_stride, b.row_stride, b.column_stride};
      loops->multiply_block(rows, full_columns, depth, alpha, packed, ROWS, b_block, c + i, ldc,
                            false);
      if (!lower)
        continue;
      b_block.data += i * b.column_stride;
      loops->multiply_block(rows, rows, depth, alpha, packed, ROWS, b_block, c + i + i * ldc, ldc,
                            true);
    }
  ctx->release(ctx, mark);
}

/* An operation on the bands of the matrix `target`, which has `rows` rows. If `upper`, the matrix
 * with `inner` columns is upper triangular. */
typedef struct {
  const small_loops *loops;
  size_t rows, inner;
  bool upper;
  double alpha;
  const double *source;
  double *target;
  size_t ld_source, ld_target;
} band_job;

static void solve_task(const void *data, size_t band,
                       size_t thread) { /* target = target source^-T */
  (void)thread;
  const band_job *job = data;
  const size_t first_row = band * BAND, first = job->upper ? first_row : 0;
  job->loops->solve_band(job->inner - first, job->source + first + first * job->ld_source,
                         job->ld_source, min_size(BAND, job->rows - first_row),
                         job->target + first_row + first * job->ld_target, job->ld_target,
                         job->upper);
}

/* target += alpha source source', or target = alpha source source' if `upper`. The longest bands
 * are scheduled first. */
static void update_gram_task(const void *data, size_t band, size_t thread) {
  (void)thread;
  const band_job *job = data;
  const size_t first_row = (ceil_div(job->rows, BAND) - 1 - band) * BAND,
               first = job->upper ? first_row : 0;
  const size_t rows = min_size(BAND, job->rows - first_row);
  const double *source = job->source + first * job->ld_source;
  for (size_t j = 0; job->upper && j < first_row + rows; j++)
    memset(job->target + first_row + j * job->ld_target, 0, rows * sizeof(double));
  job->loops->multiply_block(
      rows, first_row + rows, job->inner - first, job->alpha, source + first_row, job->ld_source,
      (matrix_view){source, job->ld_source, 1}, job->target + first_row, job->ld_target, false);
}

static void run_band_tasks(const context *ctx, task_fn *task, const band_job *job) {
  const double products = BAND * (double)(job->inner * job->inner) / (job->upper ? 6 : 2);
  parallel_for(ctx, ceil_div(job->rows, BAND), NANOSECONDS_PER_PRODUCT * products, task, job);
}

void small_solve_right(const context *ctx, transposition trans_l, size_t n, const double *l,
                       size_t ldl, size_t k, double *b, size_t ldb) {
  const small_loops *loops = loops_by_isa[ctx->isa];
  for (size_t first_row = 0; first_row < k; first_row += BAND)
    if (trans_l == TRANSPOSED)
      loops->solve_band(n, l, ldl, min_size(BAND, k - first_row), b + first_row, ldb, false);
    else
      loops->solve_band_backward(n, l, ldl, min_size(BAND, k - first_row), b + first_row, ldb);
}

/* With threads, the matrix is partitioned as [A 0; B C], and the operations on B run in
 * parallel. */
void small_factorize_cholesky(const context *ctx, size_t n, double *a, size_t lda) {
  const small_loops *loops = loops_by_isa[ctx->isa];
  if (n < MIN_THREADED_ORDER || ctx->threads == 1) {
    loops->cholesky_factorize(n, a, lda);
    return;
  }
  const size_t leading_order = round_up(n / 2 - BAND / 2, BAND), trailing_order = n - leading_order;
  double *b = a + leading_order, *c = b + leading_order * lda;
  small_factorize_cholesky(ctx, leading_order, a, lda);
  run_band_tasks(ctx, solve_task,
                 &(band_job){loops, trailing_order, leading_order, false, 1, a, b, lda, lda});
  for (size_t first_row = 0; first_row < trailing_order;
       first_row += BAND) /* the products also read these entries */
    clear_upper_triangle(min_size(BAND, trailing_order - first_row),
                         c + first_row + first_row * lda, lda);
  run_band_tasks(ctx, update_gram_task,
                 &(band_job){loops, trailing_order, leading_order, false, -1, b, c, lda, lda});
  small_factorize_cholesky(ctx, trailing_order, c, lda);
}

static void invert_task(const void *data, size_t band, size_t thread) { /* target = source^-T */
  const band_job *job = data;
  for (size_t j = band * BAND; j < job->inner; j++)
    memset(job->target + band * BAND + j * job->ld_target, 0, BAND * sizeof(double));
  for (size_t i = band * BAND; i < min_size(job->rows, (band + 1) * BAND); i++)
    job->target[i + i * job->ld_target] = 1;
  solve_task(job, band, thread);
}

/* A^-1 = U U' with U = L^-T. The columns of U start on cache lines, to avoid false sharing between
 * bands, and are an odd number of lines apart, to avoid cache set conflicts. */
static band_job create_inverse_root_job(const context *ctx, size_t n, const double *l, size_t ld) {
  const size_t ldu = (round_up(n, BAND) / MAX_LANES | 1) * MAX_LANES;
  return (band_job){loops_by_isa[ctx->isa],        n,  n,  true, 1, l,
                    ALLOCATE(ctx, double, ldu *n), ld, ldu};
}

void small_invert_cholesky(const context *ctx, size_t n, const double *l, double *out, size_t ld) {
  const size_t mark = ctx->mark(ctx);
  const band_job u = create_inverse_root_job(ctx, n, l, ld);
  run_band_tasks(ctx, invert_task, &u);
  run_band_tasks(ctx, update_gram_task,
                 &(band_job){u.loops, n, n, true, 1, u.target, out, u.ld_target, ld});
  ctx->release(ctx, mark);
}

typedef struct {
  band_job u; /* first member, so that run_band_tasks() can pass its address */
  double *sums;
} row_norm_job;

static void sum_squares_task(const void *data, size_t band, size_t thread) {
  const row_norm_job *job = data;
  const size_t first_row = band * BAND, n = job->u.rows;
  double sums[BAND] = {0};
  invert_task(&job->u, band, thread);
  for (const double *u = job->u.target + first_row + first_row * job->u.ld_target;
       u < job->u.target + n * job->u.ld_target; u += job->u.ld_target)
    for (size_t i = 0; i < BAND; i++)
      sums[i] += u[i] * u[i];
  memcpy(job->sums + first_row, sums, min_size(BAND, n - first_row) * sizeof *sums);
}

void small_compute_inverse_diagonal(const context *ctx, size_t n, const double *l, double *out) {
  const size_t mark = ctx->mark(ctx);
  row_norm_job job = {create_inverse_root_job(ctx, n, l, n), NULL};
  job.sums = out;
  run_band_tasks(ctx, sum_squares_task, &job.u);
  ctx->release(ctx, mark);
}

#endif
