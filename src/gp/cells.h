/* Merges the rows in each cell of a regular grid into replicates at their mean input. If the
 * variation of f within a cell is small relative to the noise, the likelihood approximates that of
 * all the rows. */
#ifndef RKHS_GP_CELLS_H
#define RKHS_GP_CELLS_H

#include "solver/solver.h"

/* Returns a row-major matrix with one row per cell: the weighted means of the inputs and of V, then
 * the sum of the weights 1/relative_noise. Adds the weighted within-cell sum of squares of V's last
 * column to `squares`, and writes each row's 1-based cell index to `cells`. */
double *merge_cells(const context *ctx, const gp_problem *problem, size_t cells_per_input,
                    size_t *cell_count, double *squares, int *cells);

#endif
