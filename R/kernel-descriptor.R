# Registry of kernel family descriptors. Each descriptor is defined next to its constructor, and no
# other code dispatches on a family's name. The formulas are in src/kernel/families.c.

families <- list()

# Descriptor fields:
# parameters            the kind of each parameter, in C's argument order; see parameter-kinds.R
# has_shape             whether the last parameter is passed to C as the shape parameter
# radial                whether it is a function of the distance over all inputs, including factors
# join                  if not radial, whether inputs are combined by "product" or "sum"
# default_domain        function(x): the default `domain` or `anchor` for the input column `x`
# separable             whether a radial kernel is also a product over its inputs
# valid_range           function(values): the input bounds for prediction, from the parameters
# columns               function(leaf, inputs): overrides get_leaf_columns()
# compile_leaf          function(table, leaf, is_additive_term): overrides compile_leaf()
# set_estimates         function(leaf, values, inputs): overrides set_kernel_estimates()
# compiled              whether C evaluates it, in any precision and on any thread
# spectrum              "heavy" tails (finite smoothness), "light" tails, "atoms" or "unknown"
# no_spectrum           the error message if the spectral measure is unavailable
# measure               function(leaf): the spectral measure, as in moments-spectrum.R
# radius                function(leaf): the supremum of the spectral support
# finite_rank           whether the measure consists of finitely many atoms
# mass_at_zero          whether the measure has an atom at 0
# derivative_error      function(shape, x_order, y_order): why the derivative is undefined, or NULL
# log_ratio             function(leaf, n, b): closed form of the log Hankel ratio for degree b - 1/2
# ratio_rate            function(leaf): text for the asymptotic rate of the ratio in n
# plot_scale_count      the range of a plot, as a multiple of the first parameter
# reduce                function(leaf): the equivalent simpler family at these parameters, or NULL
# avoid_atom_underflow  function(leaf): a leaf with the same atoms, whose masses do not underflow
new_kernel_family <- function(name, ...) {
  defaults <- list(
    name = name,
    parameters = c(lengthscale = "scale"),
    has_shape = FALSE,
    radial = FALSE,
    join = "product",
    separable = FALSE,
    compiled = TRUE,
    spectrum = "light",
    radius = function(leaf) Inf,
    finite_rank = FALSE,
    mass_at_zero = FALSE,
    derivative_error = function(shape, x_order, y_order) NULL,
    plot_scale_count = 2,
    reduce = function(leaf) NULL,
    avoid_atom_underflow = identity
  )
  overrides <- list(...)
  replace(defaults, names(overrides), overrides)
}

get_kernel_family <- function(leaf) {
  family <- families[[leaf$family]]
  family$reduce(leaf) %||% family
}

# One property of the family of each leaf of a kernel.
get_leaf_properties <- function(kernel, property) {
  unlist(lapply(get_kernel_leaves(kernel), \(leaf) get_kernel_family(leaf)[[property]]))
}

is_compiled <- function(kernel) all(get_leaf_properties(kernel, "compiled"))

has_finite_smoothness <- function(kernel) any(get_leaf_properties(kernel, "spectrum") == "heavy")

has_finite_rank <- function(kernel) all(get_leaf_properties(kernel, "finite_rank"))

# The name of the parameter that scales a leaf's distances, or NULL.
get_scale_field <- function(leaf) {
  parameters <- get_kernel_family(leaf)$parameters
  if (any(parameters %in% c("scale", "period", "cosine_lengthscale"))) names(parameters)[1]
}

# The spectral measure of a leaf whose spectral density at length-scale 1 is `density`.
build_continuous_measure <- function(leaf, density, breakpoints = c(0, 1, 4, 16, 64)) {
  l <- leaf$lengthscale
  list(
    atoms = list(t = numeric(), mass = numeric()),
    density = \(t) l * density(l * t),
    breakpoints = breakpoints / l
  )
}
