/* Likelihoods: the log density of a row as a function of its linear predictors eta. */
#ifndef RKHS_FAMILY_FAMILY_H
#define RKHS_FAMILY_FAMILY_H

#include "base/context.h"

enum { FAMILY_BLOCK = 256, MAX_CLASSES = 100 };

/* For predictor k, with W the negative Hessian of the log density in all predictors. */
typedef enum {
  TERM_VALUE, /* the log density, without terms constant in eta and the parameters; only for k = 0
               */
  TERM_SCORE, /* its derivative in eta_k */
  TERM_CURVATURE,        /* B_k, which is W_kk or a positive surrogate for it */
  TERM_CURVATURE_SLOPE,  /* dB_k/d eta_k, times the weight of its log determinant */
  TERM_CURVATURE_EXCESS, /* B_k - W_kk */
  /* Only with several predictors: the sum over j != k of
   * variance_j dB_j/d eta_k - W_kj t_mean_j, weighted like the slope. See gp/laplace.h. */
  TERM_COUPLING,
  TERM_COUNT
} family_term;

/* One predictor at `count` rows, padded to whole vectors. A likelihood receives `predictor_count`
 * consecutive blocks, of which only the first has the counts, `y` and `weight`. */
typedef struct {
  size_t count, predictor_count;
  double y[FAMILY_BLOCK], weight[FAMILY_BLOCK];
  double eta[FAMILY_BLOCK], variance[FAMILY_BLOCK], t_mean[FAMILY_BLOCK];
  double terms[TERM_COUNT][FAMILY_BLOCK];
} family_block;

/* The parameters are positive. */
typedef void family_fn(const double *parameters, size_t parameter_count, family_block *rows);

typedef struct {
  const char *name;
  size_t min_parameter_count;
  double last_lower_bound; /* the last parameter is transformed as log(value - bound) */
  double cost;             /* approximate nanoseconds per row and predictor */
  family_fn *evaluate[ISA_COUNT];
  /* The expected terms for independent normal predictors. With one predictor it is NULL, and
   * responses.c integrates `evaluate`. */
  family_fn *average[ISA_COUNT];
  bool is_softmax; /* two or more predictors, of which only the differences matter */
} response_family;

extern const response_family softmax_family;

const response_family *family_find_by_name(const char *name); /* NULL if `name` is unknown */

#endif
