template:
  bootstrap: 5
reference:
  - title: Overview
    contents: [rkhs-package, rkhs_limits]
  - title: Gaussian processes
    contents:
      [gp_fit, gp_families, predict.rkhs_gp, update.rkhs_gp, plot.rkhs_gp, gp_methods, gp_loo, gp_cv,
       anova.rkhs_gp, gp_solvers, rkhs_neighbours]
  - title: Structure
    contents: [gp_additive, gp_structure, ranef, lonlat, gp_fit.ts, gp_effects]
  - title: Design and sensitivity
    contents: [gp_suggest, gp_optimize, gp_sobol]
  - title: Kernels
    contents: [kernels, kernel_structured, kernel_sobolev, kernel_custom, kernel_algebra, kernel_matrix]
  - title: Spectral moments
    contents:
      [hankel_ratio, blue_weights, moment_problem, contains_polynomial, rkhs_norm, spectral_density]
  - title: Sobolev regression
    contents: [sobolev_fit, sobolev_representer, state_price_density]
  - title: Hermite series
    contents: [hermite_poly, hermite_delta, plot_hermite_delta, correlated_null, correlated_shrink]
articles:
  - title: Articles
    navbar: ~
    contents:
      [rkhs, additive-models, counts-and-classes, spatial, groups-and-series, computer-experiments,
       large-data, polynomials-and-moments, sobolev-regression, dirac-delta, correlated-noise]
