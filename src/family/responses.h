/* The rows of a likelihood, sorted by site, and the sums of their terms at each site.
 *
 * The `location_count` predictors of the family share their sites, and a row adds its offset to the
 * first. An optional dispersion predictor g, with sites of its own, divides each row's weight by
 * exp(g). A vector over sites has those of each predictor in turn. */
#ifndef RKHS_FAMILY_RESPONSES_H
#define RKHS_FAMILY_RESPONSES_H

#include "family/family.h"

typedef struct {
  const response_family *family;
  double *parameters;
  size_t parameter_count;
  size_t count, location_count, site_count, dispersion_site_count;
  const double *y, *weight, *offset; /* the last two may be NULL */
  const int *site;                   /* 1-based and nondecreasing */
  const int *dispersion_site;        /* 1-based; NULL without a dispersion predictor */
  bool alternates_with_blas;
} responses;

static inline size_t responses_count_sites(const responses *r) {
  return r->location_count * r->site_count + r->dispersion_site_count;
}

/* Per term, one sum over the rows of each site. */
typedef struct {
  double *by_term[TERM_COUNT];
} site_terms;

site_terms new_site_terms(const context *ctx, const responses *r);

/* Computes the terms at the linear predictors `eta`, and returns the sum of the log densities. Only
 * TERM_COUPLING depends on `variance` and `t_mean`. */
double responses_sum_terms(const context *ctx, const responses *r, const double *eta,
                           const double *variance, const double *t_mean, const site_terms *out);

/* The same for the expectations under independent N(eta, variance), without a dispersion
 * predictor. */
double responses_average_terms(const context *ctx, const responses *r, const double *eta,
                               const double *variance, const site_terms *out);

#endif
