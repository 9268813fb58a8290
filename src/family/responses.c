#include "family/responses.h"

#include <math.h>
#include <string.h>

#include "base/dot.h"
#include "base/parallel.h"

enum { TASK_ROWS = 4 * FAMILY_BLOCK };

/* The Fisher information for a normal log variance. It serves every family as the curvature of the
 * dispersion predictor, as in a double generalised linear model (Smyth 1989). */
static const double DISPERSION_INFORMATION = 0.5;

/* The number of quadrature nodes is proportional to the sd up to this, where it is 2,000. */
static const double MAX_RESOLVED_SD = 300;

site_terms new_site_terms(const context *ctx, const responses *r) {
  site_terms terms;
  for (family_term t = 0; t < TERM_COUNT; t++)
    terms.by_term[t] = allocate_zeros(ctx, responses_count_sites(r));
  return terms;
}

typedef struct {
  const responses *r;
  isa instruction_set;
  const double *eta, *variance, *t_mean; /* `t_mean` is NULL for expectations */
  const site_terms *out;
  family_block *blocks;                           /* `location_count` for each thread */
  double *dispersion_score, *dispersion_coupling; /* per row */
} summation;

static void evaluate_block(const summation *job, family_block *rows) {
  job->r->family->evaluate[job->instruction_set](job->r->parameters, job->r->parameter_count, rows);
}

/* The trapezoid rule in the standardised linear predictor. With a step of 1 the error is 5e-9 for
 * an exponential, whose integrand peaks `sd` units from the centre; above an sd of 10 its mean is
 * so large that the peak need not be reached. The logistic function needs a step of at most 1.5 in
 * eta, or the rule misses its curvature. */
static void average_block(const summation *job, family_block *rows) {
  const size_t padded = round_up(rows->count, MAX_LANES);
  double mean[FAMILY_BLOCK], sd[FAMILY_BLOCK], sums[TERM_COUPLING][FAMILY_BLOCK] = {{0}},
                                               max_sd = 0;
  for (size_t i = 0; i < padded; i++) {
    mean[i] = rows->eta[i], sd[i] = sqrt(rows->variance[i]);
    max_sd = fmin(fmax(max_sd, sd[i]), MAX_RESOLVED_SD);
  }
  const double step = fmin(1, 1.5 / max_sd);
  const int last = (int)((5 + fmin(max_sd, 100 / max_sd)) / step);
  for (int node = -last; node <= last; node++) {
    const double z = node * step;
    memcpy(rows->eta, mean, padded * sizeof *mean);
    add_multiple(job->instruction_set, padded, z, sd, rows->eta);
    evaluate_block(job, rows);
    for (family_term t = 0; t < TERM_COUPLING; t++)
      add_multiple(job->instruction_set, rows->count, step * exp(-z * z / 2) / sqrt(2 * M_PI),
                   rows->terms[t], sums[t]);
  }
  memcpy(rows->terms, sums, sizeof sums);
}

/* Divides the weights by exp(g), and takes central differences in g. Their error is about 1e-9, and
 * they make any family with a weight on its precision a location-scale family. */
static void differentiate_dispersion(const summation *job, size_t first, family_block *rows) {
  const responses *r = job->r;
  const size_t count = rows->count, padded = round_up(count, MAX_LANES);
  const double *g = job->eta + r->location_count * r->site_count, step = 1e-4;
  double weight[FAMILY_BLOCK];
  for (size_t i = 0; i < padded; i++)
    weight[i] = g[r->dispersion_site[first + min_size(i, count - 1)] - 1];
  compute_negative_exp(job->instruction_set, padded, weight, weight);
  multiply_elementwise(job->instruction_set, padded, rows->weight, weight);
  for (int sign = -1; sign <= 1; sign += 2) {
    memcpy(rows->weight, weight, padded * sizeof *weight);
    scale_vector(job->instruction_set, padded, exp(-sign * step), rows->weight);
    evaluate_block(job, rows);
    const double c = sign / (2 * step);
    double *coupling = job->dispersion_coupling + first;
    add_multiple(job->instruction_set, count, c, rows->terms[TERM_VALUE],
                 job->dispersion_score + first);
    add_products(job->instruction_set, count, c, rows->variance, rows->terms[TERM_CURVATURE],
                 coupling);
    add_products(job->instruction_set, count, c, rows->t_mean, rows->terms[TERM_SCORE], coupling);
  }
  memcpy(rows->weight, weight, padded * sizeof *weight);
}

static void gather_sites(const int *site, size_t count, const double *values, double *out) {
  for (size_t i = 0; i < round_up(count, MAX_LANES); i++)
    out[i] = values[site[min_size(i, count - 1)] - 1];
}

static void fill_block(const summation *job, size_t first, size_t count, family_block *rows) {
  const responses *r = job->r;
  const bool is_coupled = r->location_count > 1 || r->dispersion_site;
  rows->count = count, rows->predictor_count = r->location_count;
  for (size_t k = 0; k < r->location_count; k++) {
    const size_t start = k * r->site_count;
    gather_sites(r->site + first, count, job->eta + start, rows[k].eta);
    if (is_coupled || !job->t_mean)
      gather_sites(r->site + first, count, job->variance + start, rows[k].variance);
    if (is_coupled && job->t_mean)
      gather_sites(r->site + first, count, job->t_mean + start, rows[k].t_mean);
  }
  for (size_t i = 0; i < round_up(count, MAX_LANES); i++) {
    const size_t row = first + min_size(i, count - 1);
    rows->y[i] = r->y[row], rows->weight[i] = r->weight ? r->weight[row] : 1;
    rows->eta[i] += r->offset ? r->offset[row] : 0;
  }
}

/* Adds the rows' terms to those of their sites. A site may continue from the previous block. */
static void scatter_terms(const summation *job, size_t first, const family_block *rows, size_t k) {
  const responses *r = job->r;
  const int *site = r->site + first;
  const family_term term_count = r->location_count > 1 ? TERM_COUNT : TERM_COUPLING;
  const bool is_continued = first > 0 && site[-1] == site[0];
  for (family_term t = 0; t < term_count; t++) {
    double *out = job->out->by_term[t] + k * r->site_count;
    double sum = is_continued ? out[site[0] - 1] : 0;
    for (size_t i = 0; i < rows->count; i++) {
      sum = (i == 0 || site[i] == site[i - 1] ? sum : 0) + rows[k].terms[t][i];
      out[site[i] - 1] = sum;
    }
  }
}

static void add_block(const summation *job, size_t first, size_t count, family_block *rows) {
  const responses *r = job->r;
  family_fn *average = r->family->average[job->instruction_set];
  fill_block(job, first, count, rows);
  if (r->dispersion_site && job->t_mean)
    differentiate_dispersion(job, first, rows);
  if (job->t_mean)
    evaluate_block(job, rows);
  else if (average)
    average(r->parameters, r->parameter_count, rows);
  else
    average_block(job, rows);
  for (size_t k = 0; k < r->location_count; k++)
    scatter_terms(job, first, rows, k);
}

static bool is_site_start(const responses *r, size_t row) {
  return row == 0 || row >= r->count || r->site[row] != r->site[row - 1];
}

static size_t count_task_rows(const summation *job) {
  return !job->t_mean && job->r->family->average[0] ? FAMILY_BLOCK / 8 : TASK_ROWS;
}

/* A task processes the sites whose first row is in its range. */
static void add_task(const void *data, size_t task, size_t thread) {
  const summation *job = data;
  size_t first = task * count_task_rows(job);
  size_t end = min_size(first + count_task_rows(job), job->r->count);
  while (first < end && !is_site_start(job->r, first))
    first++;
  while (first < end && !is_site_start(job->r, end))
    end++;
  for (; first < end; first += FAMILY_BLOCK)
    add_block(job, first, min_size(FAMILY_BLOCK, end - first),
              job->blocks + thread * job->r->location_count);
}

static void scatter_dispersion_terms(const summation *job) {
  const responses *r = job->r;
  double *out[TERM_COUNT];
  for (family_term t = 0; t < TERM_COUNT; t++)
    out[t] = memset(job->out->by_term[t] + r->location_count * r->site_count, 0,
                    r->dispersion_site_count * sizeof(double));
  for (size_t i = 0; i < r->count; i++) {
    const int site = r->dispersion_site[i] - 1;
    out[TERM_SCORE][site] += job->dispersion_score[i];
    out[TERM_CURVATURE][site] += DISPERSION_INFORMATION;
    out[TERM_COUPLING][site] += job->dispersion_coupling[i];
  }
}

/* `evaluation_count` is the approximate cost of a row, in evaluations of the family. */
static double run_summation(const context *ctx, summation job, double evaluation_count) {
  const responses *r = job.r;
  const size_t mark = ctx->mark(ctx), task_rows = count_task_rows(&job);
  const double row_cost = r->family->cost * (double)r->location_count * evaluation_count;
  const context loop_context =
      r->alternates_with_blas ? with_blas_interleaving(ctx, row_cost * (double)r->count) : *ctx;
  job.blocks = ALLOCATE(ctx, family_block, (size_t)ctx->threads * r->location_count);
  if (r->dispersion_site) {
    job.dispersion_score = allocate_zeros(ctx, 2 * r->count);
    job.dispersion_coupling = job.dispersion_score + r->count;
  }
  parallel_for(&loop_context, ceil_div(r->count, task_rows), row_cost * (double)task_rows, add_task,
               &job);
  if (r->dispersion_site)
    scatter_dispersion_terms(&job);
  ctx->release(ctx, mark);
  double sum = 0;
  for (size_t s = 0; s < r->site_count; s++)
    sum += job.out->by_term[TERM_VALUE][s];
  return sum;
}

double responses_sum_terms(const context *ctx, const responses *r, const double *eta,
                           const double *variance, const double *t_mean, const site_terms *out) {
  return run_summation(ctx, (summation){r, ctx->isa, eta, variance, t_mean, .out = out},
                       r->dispersion_site ? 3 : 1);
}

double responses_average_terms(const context *ctx, const responses *r, const double *eta,
                               const double *variance, const site_terms *out) {
  return run_summation(ctx, (summation){r, ctx->isa, eta, variance, .out = out},
                       r->family->average[0] ? 250 : 12);
}
