/* The posterior of trend + f at new rows, with the uncertainty of the estimated trend. */
#ifndef RKHS_GP_QUERY_H
#define RKHS_GP_QUERY_H

#include "gp/likelihood.h"
#include "gp/mixture.h"

/* These functions read the input fields of `rows` and ignore its output pointers. */

/* The sd is at least `min_sd`, the rounding error of the mean. */
void model_predict(const context *ctx, const gp_model *model, gp_conditional rows, double min_sd,
                   moments out);

/* m by `draws` joint draws from that posterior. */
void model_draw(const context *ctx, const gp_model *model, gp_conditional rows, size_t draws,
                normal_source *normals, double *out);

/* Linear functionals: the means and sds of `out.m` weighted sums of the rows' values. The weights
 * have one row per sum. */
void model_predict_sums(const context *ctx, const gp_model *model, gp_conditional rows,
                        const double *weights, moments out);

#endif
