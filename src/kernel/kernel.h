/* A kernel is a tree of sums, products and weights over the families of families.c. */
#ifndef RKHS_KERNEL_KERNEL_H
#define RKHS_KERNEL_KERNEL_H

#include "base/context.h"
#include "base/multiprecision.h"

enum {
  MAX_DERIVATIVE = 8, /* total order of one row */
  MAX_SOBOLEV_ORDER = 8
};

/* Row i is (x[i], x[i + stride], ...), and its derivative orders are at the same indices of
 * `orders`. Each column has MAX_LANES readable values after its last row. */
typedef struct {
  size_t n, d, stride;
  const double *x;
  const int *orders; /* NULL when all are zero */
} points;

points points_copy(const context *ctx, size_t n, size_t d, const double *x, const int *orders);
points points_select(const context *ctx, points source, const size_t *rows, size_t n);
points points_slice(points source, size_t first, size_t n);
points points_join(const context *ctx, points a, points b);
void points_compute_range(points x, size_t input, double *low, double *high);

/* A partial derivative of k(x, y), as a list of the inputs with nonzero order. */
typedef struct {
  unsigned count;
  struct {
    size_t input;
    unsigned dx, dy;
  } parts[2 * MAX_DERIVATIVE + 1];
} derivative;

derivative get_pair_derivative(points x, size_t i, points y, size_t j);

/* With u_j = (x_j - y_j) / scale_j, a family's profile takes: */
typedef enum {
  FORM_RADIAL,     /* s = |u|^2 */
  FORM_UNIVARIATE, /* u, for one input */
  FORM_SOBOLEV,    /* nothing: sobolev.h evaluates it */
  FORM_BROWNIAN,   /* nothing: linear, or Brownian with the shape as its order */
  FORM_LEVELS,     /* nothing: levels.h evaluates it */
  FORM_CUSTOM      /* nothing: the host evaluates it */
} family_form;

/* The arithmetics that kernels are compiled for: each instruction set, then MPFR. */
enum { ARITHMETIC_MP = ISA_COUNT, ARITHMETIC_COUNT };

typedef struct evaluator evaluator; /* one thread's state in an arithmetic; see arithmetic.h */

typedef struct {
  unsigned order; /* of the derivative with respect to the profile's argument */
  double shape;
  const void *table; /* the result of the family's `prepare` */
} profile_request;

/* Writes the profile at `count` arguments, which are doubles or MPFR numbers. */
typedef void profile_fn(evaluator *m, profile_request request, size_t count, const void *arguments,
                        void *values);

/* One term of a kernel's cosine series. `slope` is d log(variance) / d log(shape). */
typedef struct {
  double frequency, variance, slope;
} wave;

typedef struct {
  const char *name;
  family_form form;
  bool has_shape;
  double shape_lower_bound; /* exclusive; the gradient is in log(shape - bound) */
  double cost;              /* approximate nanoseconds per value in doubles */
  profile_fn *profile[ARITHMETIC_COUNT];
  /* Optional constants for the profile in MPFR. */
  mpfr_srcptr (*prepare)(const context *ctx, double shape, mpfr_prec_t bits);
  /* Fills t_j = c_2j / (2j)! for 0 < j < count at unit scale, given t_0 = 1. */
  void (*compute_taylor_series)(const context *ctx, double shape, size_t count, mpfr_ptr t);
  /* Optional, for a one-dimensional Matern process: returns the state dimension, and sets `rate` to
   * the decay rate at unit scale. A non-integer dimension means that there is no finite state. */
  double (*get_markov_size)(double shape, double *rate);
  /* Optional, for a cosine series: writes its terms at unit scale down to a variance of
   * `tolerance`. Returns their number, or `capacity` if there are at least that many. */
  size_t (*waves)(double shape, double tolerance, size_t capacity, wave *out);
} kernel_family;

const kernel_family *kernel_find_family(const char *name); /* NULL if there is none */

typedef enum { NODE_LEAF, NODE_WEIGHT, NODE_ROTATION, NODE_SUM, NODE_PRODUCT } node_kind;

/* A leaf's parameters are its scales, then its shape. A Sobolev leaf stores its domain as the
 * scales and its order as the shape; a Brownian leaf stores its origin and unit as the scales. A
 * rotation node rotates the two inputs of a radial leaf by an angle in degrees. The gradient has
 * one partial derivative for each free parameter: in its logarithm, unless it is an angle or a
 * loading. */
typedef struct kernel_node {
  node_kind kind;
  struct kernel_node *left, *right; /* a weight or a rotation has only `left` */
  const kernel_family *family;
  size_t input_count, scale_count; /* one scale may serve all inputs */
  const int *inputs;
  double *parameters;
  const int *free; /* per parameter */
  size_t levels;   /* of a leaf on a factor's levels */
  void *host;      /* a custom leaf's function */
  /* Set by kernel_finalize(): */
  size_t index, gradient_size, scratch_strips;
  const int *categorical; /* the kernel's */
  bool *uses;             /* per input of the kernel */
  bool is_excluded;       /* evaluates to zero; see kernel_exclude_terms() */
} kernel_node;

typedef struct {
  kernel_node *nodes; /* the root first, and every node before its children */
  size_t node_count, d;
  const int *categorical; /* per input: its values are labels, all at distance 1 */
  double *parameters;
  const int *free;
  size_t parameter_count;
  /* Writes a custom leaf's x.n by y.n values. It calls the host, so it may not return. */
  void (*evaluate_custom)(const kernel_node *leaf, points x, points y, double *out);
  /* Set by kernel_finalize(): */
  size_t custom_count;
  double cost;
} kernel;

void kernel_finalize(const context *ctx, kernel *k);

/* Lists the nodes that are the terms of the outermost sum, and returns their number. */
size_t kernel_list_terms(const kernel_node *root, size_t *terms);

/* A copy of `k` in which the nodes flagged in `excluded_terms` evaluate to zero. It shares the
 * parameters of `k`. */
const kernel *kernel_exclude_terms(const context *ctx, const kernel *k, const int *excluded_terms);

static inline size_t kernel_get_gradient_size(const kernel *k) { return k->nodes->gradient_size; }

static inline double leaf_get_scale(const kernel_node *leaf, size_t j) {
  return leaf->parameters[leaf->scale_count == 1 ? 0 : j];
}

static inline double leaf_get_shape(const kernel_node *leaf) {
  return leaf->family->has_shape ? leaf->parameters[leaf->scale_count] : 0;
}

static inline bool leaf_shape_is_free(const kernel_node *leaf) {
  return leaf->family->has_shape && leaf->free[leaf->scale_count];
}

#endif
