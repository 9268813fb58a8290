# Tuning constants of solver selection and accuracy. ?gp_solvers and error messages quote them.

# Automatic selection ----

# The maximum number of sites for which "auto" selects the dense solver: for a search, which then
# takes 1 to 2 seconds; for the posterior after a search with another solver; and with no parameters
# to estimate.
max_dense_sites_for_search <- 2000
max_dense_sites_for_posterior <- 5000
max_dense_sites_without_estimation <- 10000
min_sites_for_memory_check <- 1000 # smaller dense matrices need under 16 MB
max_costly_dense_sites <- 600 # for a latent or stacked model; above it Vecchia's solver is faster
max_low_dimension <- 3 # in more inputs Vecchia's solver needs more neighbours
min_state_space_sites <- 200 # up to this the dense solver is fast enough
min_cyclic_sites <- 1000 # higher, since cycles need many states
min_sparse_effects <- 20 # fewer random effects are cheap as dense columns
min_sparse_sites_one_input <- 200 # only in one input is the rank low enough for so few sites

# Rank budgets ----

max_requested_rank <- 4000 # for a user-specified solver; time is quadratic in the rank
max_auto_low_rank <- 800 # above it "auto" falls back to Vecchia's solver
max_auto_sparse_rank <- 1000 # above it "auto" treats the effects as dense columns
max_auto_small_sparse_rank <- 200 # lower where the dense solver is fast
max_auto_cyclic_states <- 200 # time is quadratic in the number of states
max_requested_cyclic_states <- 1000 # for a user-specified solver

# Truncation tolerances. The log-likelihood error is about n * tolerance / noise_ratio ----

min_solver_tolerance <- 1e-14 # near the rounding error of a double
max_sparse_tolerance <- 1e-5 # limits the error when the noise is large
min_sparse_tolerance <- 1e-10 # limits the rank when the noise is small
max_sparse_noise_fraction <- 1e-4 # limits the tolerance relative to the noise for few sites
max_low_rank_tolerance <- 1e-8 # limits the error when the noise is large
min_low_rank_tolerance <- 1e-13 # limits the rank when the noise is small
low_rank_likelihood_error <- 0.1 # trades the rank against the log-likelihood error
cyclic_likelihood_error <- 0.02 # trades harmonics against the log-likelihood error
max_cyclic_tolerance <- 1e-12 # near the dense solver's accuracy
max_large_cyclic_tolerance <- 1e-7 # saves harmonics for many sites
large_cyclic_sites <- 5000 # up to this the results should match the dense solver's

# Jitter and noise floors, relative to the prior variance ----

# The squared unit roundoff of a double, relative to a variance of 1.
squared_roundoff_jitter <- 2^-106
rounding_jitter_factor <- 50 # rounding perturbs eigenvalues by a few times sqrt(n) * epsilon
max_state_space_jitter <- 1e-24 # keeps the rounding error of y out of finite differences
min_state_space_jitter <- 1e-150 # its square does not underflow
sobolev_jitter_factor <- 1e-8 # times n^(1 - 2 * order), as a Sobolev noise ratio can be tiny
cyclic_jitter <- 1e-11 # trades numerical stability against accuracy for noise-free data
low_rank_jitter <- 1e-10 # trades numerical stability against accuracy for noise-free data
min_sparse_noise_ratio <- 1e-10 # the floor of the low-rank solver, whose basis it uses
min_period_jitter <- 1e-10 # a rounding error in a period is amplified in distant rows' phases

# Vecchia's approximation ----

low_dimension_neighbours <- 48 # trades time, quadratic in the neighbours, against accuracy
high_dimension_neighbours <- 96 # fewer would attribute weak effects to noise
# An error in the mean of 0.1 sd adds 1% to the mean squared error.
vecchia_mean_tolerance <- 0.1
# Per row. It corresponds to an error of 0.06 sd in the sequential conditional means.
vecchia_log_likelihood_tolerance <- 1 / 600
max_refined_neighbours <- 192 # the time per row is quadratic in the number of neighbours
max_economical_neighbours <- 96 # for many sites, or if only the log-likelihood is inaccurate
max_fully_refined_sites <- 50000 # limits the total time of refinement
vecchia_probe_count <- 96 # trades time against the variance of the error estimate

# Additive terms ----

max_additive_inputs <- 3 # a row has 4^inputs nonzero entries
min_additive_sites <- 400 # for a sum of kernels; up to this the dense solver is fast enough
# A term in 1, 2 or 3 inputs starts with factor * sites^exponent knots along each. The exponent is
# near that of the effective degrees of freedom of a smooth function.
initial_knot_factors <- c(9, 4, 2.7)
initial_knot_exponent <- 0.12
max_knot_counts <- c(512, 36, 12) # time is cubic in the number of coefficients
# Relative to the size of an input's values. Hundreds of knots in such a gap are still distinct.
min_relative_knot_gap <- 1e-13
min_relative_axis_range <- 1e-9
max_coefficients_per_site <- 2 # of one term; past that the dense solver is faster, and exact
knot_sample_size <- 2000 # sites for the quantiles of the knots
additive_variance_tolerance <- 0.05 # changes a posterior sd by 2.5%, and a mean by far less
max_smooth_variance_error <- 1 # a formula's term is then too rough for its knots
residual_score_threshold <- 5 # in standard errors; the scores are skewed, and there are many
initial_term_lengthscale <- 0.25 # of the range; a longer one may take a few cycles for noise
knots_per_cycle <- 4 # cubic interpolation then has an error of 3%
term_stage_ratio <- 16 # a stage costs little beside the next
min_term_stage_size <- 2000 # below this the passes over the sites are not the main cost
