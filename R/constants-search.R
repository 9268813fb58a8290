# Tuning constants of the hyperparameter search, kernel selection and the mixture.

# Stages ----

single_part_stage_size <- 60 # the first stage must identify the parts and the parameters
first_stage_sites_per_part <- 120 # more sites rank the optima better but cost more per start
max_part_stage_size <- 400 # limits the cost of the cold starts of many parts
first_stage_sites_per_parameter <- 8 # enough to identify the parameters
stage_count_rounding <- 0.3 # allows a first stage slightly below its nominal size
max_cluster_size <- 16 # larger clusters of neighbours cover less of the inputs' range
subsample_cluster_divisor <- 30 # subsample size per cluster size; gives about 15 clusters
min_sites_for_cells <- 3000 # with fewer sites a subsample costs little more
max_cell_variance_ratio <- 1.3 # to the noise; above it, cell means lose signal
max_dense_only_stage_size <- 500 # small stages skip the cost of trying other solvers
min_sites_for_progress <- 500 # smaller searches are too short to report

# Convergence tolerances, on the scale of -2 log L ----

convergence_threshold <- 0.1 # a predicted decrease of a third of a standard error
convergence_rounding_factor <- 30 # the rounding error is only roughly estimated
curvature_difference_step <- 0.005 # in theta; trades truncation against rounding error
max_final_tolerance <- 0.02 # moves an estimate by a seventh of its standard error
min_final_tolerance <- 1e-6 # with few sites iterations are cheap
tolerance_site_scale <- 50 # the tolerance grows as the cube of the sites over this
latent_tolerance_site_scale <- 8 # smaller, since each iteration must find a latent mode
approximate_tolerance_sites <- 1000 # above this, the tolerance grows with the approximation error
max_approximate_tolerance_factor <- 10 # limits that growth
mixed_model_tolerance <- 1e-4 # users compare mixed models across packages to several digits
cell_stage_tolerance <- 0.01 # cell means are nearly sufficient, so their optimum is nearly final
subsample_stage_tolerance <- 0.3 # a subsample only supplies starting values
start_ranking_tolerance <- 15 # for the latent mode; the objective differs widely between starts

# Optima and restarts ----

# An optimum within this margin of the best on a subsample may be the best on all the data.
optimum_retention_margin <- 10
duplicate_theta_distance <- 1.5 # optima of equal value within this distance are merged
min_restart_decrease <- 2 # restarts repeat while the log-likelihood rises by 1
restart_rounding_factor <- 10 # a smaller decrease may be rounding error
restart_tolerance_factor <- 5 # a smaller decrease may be incomplete convergence
effective_log_scale_range <- 2 # length-scales e^2 times the shortest add under 2% to a distance
stale_theta_distance <- 1 # trades rebuilding a fixed approximation against its accuracy
fallback_z_threshold <- 6 # only a clear underfit justifies a slower solver
underfit_z_threshold <- 2 # low, since a false positive costs only restarts
large_decrease_factor <- 3 # times the decrease expected from a representative subsample
large_decrease_margin <- 10 # allows for sampling variation with few parameters
large_decrease_site_divisor <- 100 # misspecification lowers the objective little per site
input_restart_sites_per_parameter <- 60 # an effect missed with this many is negligible
max_difference_pairs <- 8000 # trades the time of the noise estimate against its variance
max_restart_log_weight <- 3 # restarting a term of negligible weight has no effect
warm_start_log_noise_ratios <- c(-4, -8, -12) # tried if the previous estimate is below all
inactive_log_scale_gap <- 3 # at 20 times the shortest length-scale an input is nearly linear
reactivated_log_scale_gap <- 1.5 # 4.5 times the shortest, where curvature affects the gradient
single_restart_log_scale_gap <- 1 # closer length-scales would return to the same optimum
min_noise_evidence <- 1 # with less, the noise variance is within a standard error of 0
leaf_restart_count <- 5 # trades evaluations against coverage of the start range

# Periods ----

period_restart_set_count <- 3 # local searches per period when all parameters restart
min_restart_cycle_gap <- 0.25 # closer periodogram peaks lead to the same optimum
max_restart_log_periodic_scale <- 0.5 # the length-scale at a wrong period may be extreme
period_restart_log_noise_ratio <- -4 # a lower bound, since periodogram periods are approximate
period_search_jitter <- 1e-6 # without noise, each period that aligns two rows' phases is a pole
min_relative_gap <- 1e-12 # smaller gaps between inputs are rounding error
spacing_quantile_divisor <- 20 # the 5% quantile ignores a few nearly tied inputs
max_detrending_degree <- 3 # higher degrees would absorb long periods
detrending_rows_per_degree <- 10 # leaves residual degrees of freedom
min_periodogram_bin_limit <- 2^17 # trades FFT time against resolution for irregular inputs
periodogram_padding <- 8 # frequencies 1/8 cycle apart resolve the fourth harmonic
fundamental_padding <- 3 # enough to interpolate a peak of the first harmonic
period_resolution_divisor <- 100 # of the mean gap; trades FFT time against the shortest period
periodogram_peak_count <- 6 # each further peak costs an evaluation of the objective
alias_tie_exponent <- -0.02 # aliases have equal scores; this favours the lowest frequency
background_band_width <- 160 # 20 cycles, so that one peak does not move a band's median
background_linear_limit <- 800 # above this index the bands widen geometrically
background_band_growth <- 1.25 # trades resolution against the number of bands
background_sample_size <- 400 # per band; trades time against the variance of the median
min_relative_background <- 1e-12 # keeps whitening from amplifying rounding error
max_alias_lengthscale <- 0.5 # aliases fit equally only if the phases are nearly uncorrelated
alias_objective_margin <- 6 # sampling variation can give an alias 3 in log-likelihood
grid_position_tolerance <- 0.01 # in steps; allows for rounded inputs

# Starting values ----

log_noise_start_range <- c(-13, 1) # from nearly exact data to mostly noise
log_effect_start_range <- c(-11, 0) # for a model with a noise ratio
noiseless_log_effect_start_range <- c(-3, 2) # for a model without one
log_variance_start_range <- c(5, -4) # descending, as the noise ratio ascends
log_link_variance_start_range <- c(3.5, -3) # narrower, on the scale of the link
log_weight_start_radius <- 4 # the weights of terms may differ by orders of magnitude
log_scale_start_offset <- 0.7 # the longest start is twice the prior's centre
long_start_scales <- c(0, 0.3, 0, 0.3, 0.3) # the grids are fractions of the start ranges
long_start_noise <- c(0.1, 0.4, 0.6, 0.75, 1) # paired with `long_start_scales`
short_start_scales <- c(0.6, 0.9, 0.6, 0.9) # down to about the spacing of the sites
short_start_noise <- c(0.4, 0.6, 0.9, 1) # paired with `short_start_scales`
max_joint_short_scales <- 3 # if more were all short, no two sites would be correlated
single_input_start_noise <- 0.85 # high, since one input explains only part of the variance
single_input_start_scale <- 0.1 # the one short length-scale
other_input_start_log_scale <- 3 # makes the other inputs inactive
starts_per_part <- 20 # trades evaluations against coverage of the start ranges
max_start_count <- 200 # limits the evaluations for many parts
max_start_set_count <- 8 # each set costs one local search
period_start_run_length <- 7 # consecutive starts that use one set of candidate periods
period_rank_exponent <- 4 # favours the top-ranked period of a set
shortening_log_factors <- 0:3 # a smoother kernel or less noise may be singular at the same scales
dominant_term_log_weight <- 16 # a rough term matters until it is far below a smooth one
single_term_log_noise_ratios <- c(-3, -9, -15, -21) # a smooth term may need a very large variance
single_term_margin <- 30 # allows for the prior of its weights, and for the coarse starts
user_start_noise_grid <- 0:4 / 4 # spans the start range, since `control$start` has no noise

# Active bounds ----

active_bound_distance <- 0.05 # in theta; the optimiser may stop just inside a bound
plateau_theta_distance <- 2.5 # from the centre; nearer entries are not at a bound
plateau_standard_error <- 7 # in theta; above it the objective is effectively flat
min_curvature_eigenvalue <- 1e-6 # keeps the standard errors finite
min_rows_per_input <- 10 # the usual minimum design size; build_boundary_warning() quotes it
weak_process_noise_ratio <- 4 # above it, predictions are close to the trend
degenerate_objective_margin <- 0.1 # a smaller gain over uncorrelated sites is a tie

# Covariance of the parameters ----

max_sites_for_hessian <- 1000 # above this a finite-difference Hessian costs more than the fit
hessian_relative_step <- 0.05 # in standard errors; trades truncation against rounding error
max_hessian_step <- 0.02 # in theta, for flat directions
hessian_mode_tolerance_divisor <- 100 # finite differences amplify the error of a latent mode
max_corrected_directions <- 3 # each costs two evaluations of the objective
max_correction_step <- 0.5 # in theta, for flat directions

# Kernel selection ----

# Another candidate replaces the default only if its score is lower by this much, which is a Bayes
# factor of 4.5.
min_score_improvement <- 3
min_conclusive_stage_size <- 100 # a comparison on fewer sites is inconclusive
min_conclusive_early_stage_size <- 1000 # higher before the final stage, where comparing is cheap
sum_penalty_row_divisor <- 100 # a sum is slower, so it must save 1% of the squared error
alternative_row_divisor <- 200 # an alternative must be able to save 0.5% of the squared error
max_close_alternatives <- 2 # each costs one local search per stage
short_range_z_threshold <- 4 # excess noise that justifies trying sums on all the sites
min_sum_sites_per_parameter <- 4 # fewer cannot identify a sum
degenerate_sum_margin <- 2 # a sum that gains less ties with the single kernel
comparison_tolerance <- 1 # small relative to `min_score_improvement`
long_term_start_factor <- exp(0.5) # separates the long-range term from the single kernel
short_term_start_divisor <- exp(1) # the short-range term starts at the high frequencies
short_term_start_weight <- exp(-5) # small, so the start is near the single kernel's optimum
latent_short_term_start_weight <- 0.1 # a latent model may have no noise to split

# Mixture over the hyperparameters ----

mixture_sites_per_parameter <- 30 # from here on, the added relative squared error k/n is negligible
large_mixture_sites_per_parameter <- 10 # below this, the error needs more components
latent_mixture_sites_per_parameter <- 50 # the limit for a latent model with a continuous response
max_mixture_sites <- 1000 # keeps the components' Cholesky factors within 250 MB
max_latent_mixture_sites <- 400 # above this the components cost more than the search
small_mixture_size <- 16 # trades prediction time against sampling error
large_mixture_size <- 32 # the same, for a wider posterior
mixture_precision_ridge <- 1 / 16 # limits each sd to 4, that of the widest prior
mixture_step_fractions <- 2^-(0:4) # each failed step costs a factorisation
mixture_criterion_margin <- 4 # allows for a posterior that is not normal
