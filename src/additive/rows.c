#include "additive/rows.h"

#include "base/dot.h"
#include "base/parallel.h"

/* A segment's entries, at any alignment. */
typedef double quad __attribute__((vector_size(8 * SPLINE_ORDER), aligned(8), may_alias));

typedef struct {
  void (*evaluate_splines)(const axis *a, size_t count, const double *x, const int *orders,
                           segment *out);
  void (*add_outer_products)(size_t count, const double *precision, const segment *a,
                             const segment *b, double *gram, size_t stride);
  void (*add_bilinear_forms)(size_t count, double factor, const segment *a, const segment *b,
                             const double *matrix, size_t stride, quad *sums);
  void (*subtract_fits)(size_t count, const segment *a, const double *coefficients, size_t stride,
                        segment *residuals);
} row_loops;

#define ISA_BODY "additive/rows_body.h"
#include "base/each_isa.h"

static const row_loops *get_loops(const context *ctx) {
  static const row_loops *const table[ISA_COUNT] = ISA_TABLE(&loops);
  return table[ctx->isa];
}

static void evaluate_axis(const context *ctx, const axis *a, points x, segment *out) {
  const size_t offset = a->input * x.stride;
  if (a->knots) {
    get_loops(ctx)->evaluate_splines(a, x.n, x.x + offset, x.orders ? x.orders + offset : NULL,
                                     out);
    return;
  }
  for (size_t i = 0; i < x.n; i++) {
    out->rows[i] = axis_contains(a, x.x[offset + i]) ? (size_t)x.x[offset + i] - 1 : 0;
    *(quad *)out->values[i] = (quad){1};
  }
}

/* The tensor product of the axes' bases. `rows` gets indices within one level of the term. */
static void evaluate_basis(const context *ctx, const additive_term *term, points x, segment *out) {
  evaluate_axis(ctx, term->axes, x, out);
  size_t count = 1, inner = term->axes->size;
  for (const axis *a = term->axes + 1; a < term->axes + term->axis_count; inner *= a++->size) {
    segment factors;
    evaluate_axis(ctx, a, x, &factors);
    const size_t order = a->knots ? SPLINE_ORDER : 1;
    for (size_t k = order; k-- > 0;)
      for (size_t s = 0; s < count; s++)
        for (size_t i = 0; i < x.n; i++) {
          *(quad *)out[s + k * count].values[i] = *(quad *)out[s].values[i] * factors.values[i][k];
          out[s + k * count].rows[i] = out[s].rows[i] + (factors.rows[i] + k) * inner;
        }
    count *= order;
  }
}

static void fill_grouping(const grouping *g, size_t count, effect_rows effects, segment *out) {
  for (size_t j = 0; j < round_up(g->width, SPLINE_ORDER); j++)
    for (size_t i = 0; i < count; i++) {
      segment *s = out + j / SPLINE_ORDER;
      s->rows[i] = j - j % SPLINE_ORDER;
      s->values[i][j % SPLINE_ORDER] =
          j < g->width && effects.levels
              ? effects.design[i + (g->first_design + j) * effects.stride]
              : 0;
    }
}

void rows_fill_term(const context *ctx, const additive_layout *layout, const additive_term *term,
                    points x, effect_rows effects, segment *out) {
  segment *end = out + term->segment_count;
  if (term->grouping)
    fill_grouping(term->grouping, x.n, effects, out);
  else
    evaluate_basis(ctx, term, x, out);
  if (!term->grouping && !x.orders && term->level_input == NO_INPUT &&
      term->multiplier_input == NO_INPUT) {
    const size_t row = term_get_row(term, 0), column = term_get_column(layout, term, 0);
    for (segment *s = out; s < end; s++)
      for (size_t i = 0; i < x.n; i++)
        s->columns[i] = s->rows[i] + column, s->rows[i] += row;
    return;
  }
  for (size_t i = 0; i < x.n; i++) {
    const size_t code = term_get_level(term, x, effects, i), level = code - (code > 0);
    const double multiplier = code == 0        ? 0
                              : term->grouping ? 1
                                               : term_compute_multiplier(term, x, i);
    for (segment *s = out; s < end; s++) {
      *(quad *)s->values[i] *= multiplier;
      s->columns[i] = s->rows[i] + term_get_column(layout, term, level);
      s->rows[i] += term_get_row(term, level);
    }
  }
}

/* A pass gives each lane its own blocks of rows and its own sums, so it is deterministic. */
typedef struct pass {
  const context *ctx;
  const additive_layout *layout;
  void (*visit)(const struct pass *job, size_t first, size_t count, segment *segments, size_t lane);
  double *sums; /* `sum_count` per lane */
  size_t sum_count, lane_count, first, end;
  segment *segments; /* per lane: those of X, then those of V */
  const double *coefficients, *covariance;
  double *weights, *diagonal;
} pass;

static size_t count_segments(const additive_layout *layout) {
  return layout->segment_count + ceil_div(layout->q, SPLINE_ORDER);
}

static void run_lane(const void *data, size_t lane, size_t thread) {
  (void)thread;
  const pass *job = data;
  for (size_t first = job->first + lane * ROW_BLOCK; first < job->end;
       first += job->lane_count * ROW_BLOCK)
    job->visit(job, first, min_size(ROW_BLOCK, job->end - first),
               job->segments + lane * count_segments(job->layout), lane);
}

/* Nanoseconds: per pair of segments, between interrupt polls, and per sum of one more lane. */
static const double PAIR_COST = 3, BATCH_COST = 5e7, SUM_COST = 8;

/* Visits all blocks of rows, and leaves the total of the lanes' sums in any `out`. */
static void run_pass(pass job, double *out) {
  const context *ctx = job.ctx;
  const size_t n = job.layout->problem->x.n, count = count_segments(job.layout);
  const size_t mark = ctx->mark(ctx);
  const double row_cost = PAIR_COST * (double)(count * (count + 5)) / 2;
  const double useful_lanes = row_cost * (double)n / (SUM_COST * (double)job.sum_count + 5e4);
  job.lane_count = max_size(1, (size_t)fmin(useful_lanes, ctx->threads));
  job.segments = ALLOCATE(ctx, segment, job.lane_count * count);
  job.sums = allocate_zeros(ctx, job.lane_count * job.sum_count);
  const size_t lane_rows = round_up((size_t)(BATCH_COST / row_cost) + 1, ROW_BLOCK);
  for (; job.first < n; job.first = job.end) {
    job.end = min_size(n, job.first + lane_rows * job.lane_count);
    const double cost = row_cost * (double)(job.end - job.first) / (double)job.lane_count;
    parallel_for(ctx, job.lane_count, cost, run_lane, &job);
    ctx->poll();
  }
  for (size_t i = 0; out && i < job.sum_count; i++)
    out[i] = job.sums[i];
  for (size_t lane = 1; lane < job.lane_count; lane++)
    add_multiple(ctx->isa, job.sum_count, 1, job.sums + lane * job.sum_count, out);
  ctx->release(ctx, mark);
}

static void add_basis_sums(const pass *job, size_t first, size_t count, segment *segments,
                           size_t lane) {
  double *sums = job->sums + lane * job->sum_count;
  const gp_problem *problem = job->layout->problem;
  EACH_TERM (term, job->layout->all) {
    if (term->grouping)
      continue;
    evaluate_basis(job->ctx, term, points_slice(problem->x, first, count), segments);
    for (const segment *s = segments; s < segments + term->segment_count; s++)
      for (size_t i = 0; i < count; i++)
        *(quad *)(sums + term->first_row + s->rows[i]) +=
            *(const quad *)s->values[i] *
            (problem->row_counts ? problem->row_counts[first + i] : 1);
  }
}

void rows_compute_means(const context *ctx, const additive_layout *layout) {
  double *sums = ALLOCATE(ctx, double, layout->stride);
  run_pass((pass){ctx, layout, add_basis_sums, .sum_count = layout->stride}, sums);
  EACH_TERM (term, layout->all) {
    double total = 0;
    for (size_t j = 0; j < term->width; j++)
      total += sums[term->first_row + j];
    for (size_t j = 0; total > 0 && j < term->width; j++)
      term->means[j] = sums[term->first_row + j] / total;
  }
}

static void fill_block(const pass *job, size_t first, size_t count, segment *s) {
  const additive_layout *layout = job->layout;
  const gp_problem *problem = layout->problem;
  EACH_TERM (term, layout->all) {
    rows_fill_term(job->ctx, layout, term, points_slice(problem->x, first, count),
                   effect_rows_slice(problem->effects.rows, first), s);
    s += term->segment_count;
  }
  for (size_t j = 0; j < layout->q; j += SPLINE_ORDER, s++)
    for (size_t i = 0; i < count; i++) {
      *(quad *)s->values[i] = (quad){0};
      for (size_t k = j; k < min_size(j + SPLINE_ORDER, layout->q); k++)
        s->values[i][k - j] = problem_get_entry(problem, first + i, k);
      s->rows[i] = layout->all.width + j;
      s->columns[i] = layout->column_count - layout->q + j;
    }
}

static void add_gram_block(const pass *job, size_t first, size_t count, segment *segments,
                           size_t lane) {
  double *gram = job->sums + lane * job->sum_count;
  const additive_layout *layout = job->layout;
  double precision[ROW_BLOCK];
  for (size_t i = 0; i < count; i++)
    precision[i] = 1 / layout->problem->relative_noise[first + i];
  fill_block(job, first, count, segments);
  for (size_t a = 0; a < count_segments(layout); a++)
    for (size_t b = 0; b <= a; b++)
      get_loops(job->ctx)->add_outer_products(count, precision, segments + a, segments + b, gram,
                                              layout->stride);
}

void rows_accumulate_gram(const context *ctx, const additive_layout *layout, double *gram) {
  run_pass((pass){ctx, layout, add_gram_block, .sum_count = layout_get_arrow_size(layout)}, gram);
  const size_t width = layout->local.width;
  for (size_t level = 0; level < layout->level_count; level++)
    symmetrize_from_lower(width, gram + level * width * layout->stride, layout->stride);
  symmetrize_from_lower(layout->height - width, layout_get_global_panel(layout, gram),
                        layout->stride);
}

static void solve_block(const pass *job, size_t first, size_t count, segment *segments,
                        size_t lane) {
  (void)lane;
  const additive_layout *layout = job->layout;
  const row_loops *loops = get_loops(job->ctx);
  const size_t n = layout->problem->x.n, size = layout->segment_count;
  double precision[ROW_BLOCK];
  for (size_t i = 0; i < count; i++)
    precision[i] = 1 / problem_get_noise(layout->problem, first + i);
  fill_block(job, first, count, segments);
  for (size_t j = 0; j < layout->q; j++) {
    segment *residuals = segments + size + j / SPLINE_ORDER;
    for (size_t a = 0; j % SPLINE_ORDER == 0 && a < size; a++)
      loops->subtract_fits(count, segments + a, job->coefficients + j,
                           layout_get_coefficient_stride(layout), residuals);
    for (size_t i = 0; i < count; i++)
      job->weights[first + i + j * n] = precision[i] * residuals->values[i][j % SPLINE_ORDER];
  }
  if (!job->diagonal)
    return;
  quad forms[ROW_BLOCK] = {0};
  for (size_t a = 0; a < size; a++)
    for (size_t b = 0; b <= a; b++)
      loops->add_bilinear_forms(count, a == b ? 1 : 2, segments + a, segments + b, job->covariance,
                                layout->stride, forms);
  for (size_t i = 0; i < count; i++) {
    const double variance = forms[i][0] + forms[i][1] + forms[i][2] + forms[i][3];
    job->diagonal[first + i] = precision[i] * (1 - precision[i] * variance);
  }
}

void rows_solve(const context *ctx, const additive_layout *layout, const double *coefficients,
                const double *covariance, double *weights, double *diagonal) {
  run_pass((pass){ctx, layout, solve_block, .coefficients = coefficients, .covariance = covariance,
                  .weights = weights, .diagonal = diagonal},
           NULL);
}
