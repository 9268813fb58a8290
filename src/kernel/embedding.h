/* Embeds rows in a scaled space in which a kernel is approximately isotropic. */
#ifndef RKHS_KERNEL_EMBEDDING_H
#define RKHS_KERNEL_EMBEDDING_H

#include <math.h>

#include "kernel/kernel.h"

/* Distances divide input j by scales[j]. Before scaling, distinct labels of a categorical input are
 * at distance 1. */
typedef struct {
  const double *scales;
  const int *categorical; /* may be NULL */
} metric;

/* The length-scale of each input for neighbour searches; infinite for an unused input. */
double *kernel_compute_scales(const context *ctx, const kernel *k, points x);

typedef struct {
  size_t n, d;
  int *order;            /* the row at each position */
  double *coordinates;   /* d per position */
  double *origin, *step; /* per input: the grid to which values are rounded before scaling */
  double *factor, *max_difference; /* per input: grid-to-coordinate scale; distance bound */
} embedding;

/* If `order` is NULL, the rows keep their input order. */
embedding embedding_create(const context *ctx, points x, metric m, const int *order);

void embedding_map_point(const embedding *c, points x, size_t row, double *out);

/* The bounding box of `count` positions: d lower bounds, then d upper bounds. */
void embedding_compute_box(const embedding *c, size_t first, size_t count, double *bounds);
void embedding_merge_boxes(const embedding *c, const double *left, const double *right,
                           double *bounds);

void embedding_swap(const embedding *c, size_t i, size_t j);

/* Partially sorts `count` positions by `input`: no value before `middle` exceeds one from it on. */
void embedding_select(const embedding *c, size_t first, size_t count, size_t middle, size_t input);

/* A point is a box with `low` equal to `high`. */
typedef struct {
  const double *low, *high;
} box;

static inline box embedding_get_point(const embedding *c, size_t position) {
  return (box){c->coordinates + position * c->d, c->coordinates + position * c->d};
}

static inline double compute_squared_distance(const embedding *c, box a, box b) {
  double sum = 0;
  for (size_t j = 0; j < c->d; j++) {
    const double gap_below = b.low[j] - a.high[j], gap_above = a.low[j] - b.high[j];
    double gap = gap_below > gap_above ? gap_below : gap_above;
    gap = 0.5 * (gap + fabs(gap));
    gap = gap < c->max_difference[j] ? gap : c->max_difference[j];
    sum += gap * gap;
  }
  return sum;
}

#endif
