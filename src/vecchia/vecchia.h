/* Block Vecchia approximation with latent knots.
 *
 * Conditioning on a few noisy neighbours approximates a smooth process poorly, so the model
 * includes the latent process u at a set of knots. The joint density of u and the data y is
 * approximated by
 *   prod over cliques p(knots eliminated in the clique | its separator knots)
 *     * prod over blocks p(rows | the knots of its clique, its conditioning set),
 * where the conditioning set is the nearest preceding rows. Each conditional is exact and comes
 * from a `gaussian_factor` (factors.h). The knots are then marginalized exactly (cliques.h). The
 * conditioning sets capture scales finer than the knot spacing, and the knots capture the coarse
 * structure that noisy neighbours cannot resolve. Kernel terms whose range is too short for the
 * knot spacing would act as noise on the knots, and are excluded from the knot kernel. Each knot
 * has a small nugget, which keeps the matrices positive definite without changing the model of
 * y. */
#ifndef RKHS_VECCHIA_VECCHIA_H
#define RKHS_VECCHIA_VECCHIA_H

#include "solver/solver.h"

extern const gp_solver vecchia_solver;

#endif
