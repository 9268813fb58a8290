/* A covariance between the levels of a factor. Level a has the sd s_a and a vector of loadings, the
 * sinh of its parameters. Its row r_a is that vector with a 1 appended, scaled to norm s_a.
 *
 * At full rank, level a has a loadings and its 1 is in column a, so the rows form the Cholesky
 * factor. At a lower rank it has min(a + 1, rank) loadings, and a separate column for the 1. A
 * level beyond the last is independent of all others, and has their mean variance. */
#ifndef RKHS_KERNEL_LEVELS_H
#define RKHS_KERNEL_LEVELS_H

#include "kernel/kernel.h"

/* The sds come first, then the loadings level by level. Full rank is `rank` == `levels`. */
size_t levels_count_parameters(size_t levels, size_t rank);

typedef struct level_table level_table;

const level_table *levels_create_table(const context *ctx, const kernel_node *leaf);

/* The covariance of levels `a` and `b`, which are 1-based. Unless `partials` is NULL, adds to it
 * the derivatives in the free log sds and loadings, `stride` apart. */
double levels_compute_covariance(const level_table *t, double a, double b, double *partials,
                                 size_t stride);

#endif
