#ifndef RKHS_CALL_GP_H
#define RKHS_CALL_GP_H

#include "call/context.h"
#include "gp/latent.h"
#include "gp/noise_floor.h"

/* In gp_data.c, gp_estimate.c, gp_latent.c, gp_posterior.c and gp_terms.c. */
#define GP_DATA_ROUTINES(X) X(gp_sites) X(gp_cells) X(spatial_order) X(solver_accepts)
#define GP_ESTIMATE_ROUTINES(X) X(gp_parameters) X(gp_objective) X(gp_descend) X(gp_smoother)
#define GP_LATENT_ROUTINES(X) X(gp_working_data) X(gp_corrected_data) X(family_terms)
#define GP_POSTERIOR_ROUTINES(X)                                                                   \
  X(gp_factor) X(gp_weights) X(gp_predict) X(gp_draw) X(mixture_moments) X(additive_terms)
#define GP_ROUTINES(X)                                                                             \
  GP_DATA_ROUTINES(X) GP_ESTIMATE_ROUTINES(X) GP_LATENT_ROUTINES(X) GP_POSTERIOR_ROUTINES(X)
GP_ROUTINES(DECLARE_ROUTINE)

/* Reads a model in the layout of R/model.R and copies its parameters. The model is not yet open. */
gp_model *read_model(const context *ctx, SEXP list);
gp_model *open_model(const context *ctx, SEXP list, const store *s); /* ready to factor */

/* Reads the `levels` (at least `min_level`) and the `design` of n rows. */
effect_rows read_effect_rows(SEXP list, const gp_effects *effects, size_t n, int min_level);

/* Reads any `terms` of the solver's settings. */
void read_additive_terms(const context *ctx, SEXP solver, gp_problem *problem);

/* NULL unless the model's sites have the `rows` of a family. */
latent *read_latent_model(const context *ctx, SEXP list);

/* Loads the model of a posterior, in its state after model_factor(). */
gp_model *load_model(const context *ctx, SEXP list);

/* NULL unless the model's likelihood has a `floor`. */
const noise_floor *read_noise_floor(const context *ctx, SEXP list);

SEXP get_status_name(status outcome);

/* A store whose arrays become element `index` of `list`. */
const store *new_store(const context *ctx, SEXP list, R_xlen_t index);

#endif
