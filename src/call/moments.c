#include "call/moments.h"

#include "call/kernel.h"
#include "moments/hankel.h"
#include "moments/norm.h"
#include "moments/recurrence.h"
#include "moments/spectral.h"

enum { MAX_BITS = 1 << 17, MAX_MOMENTS = 1 << 20 };

/* Doubles, or Rmpfr's numbers as hexadecimal strings. */
static mpfr_ptr read_mp_numbers(const context *ctx, SEXP args, const char *name, size_t count,
                                mpfr_prec_t bits) {
  SEXP input = field_get(args, name);
  if (field_get_length(args, name) != count || (!Rf_isString(input) && !Rf_isReal(input)))
    raise_field_error(name);
  mpfr_ptr numbers = mp_allocate(ctx, count, bits);
  for (size_t i = 0; i < count; i++)
    if (Rf_isReal(input))
      mpfr_set_d(numbers + i, REAL_RO(input)[i], MPFR_RNDN);
    else if (mpfr_set_str(numbers + i, CHAR(STRING_ELT(input, (R_xlen_t)i)), 16, MPFR_RNDN) != 0)
      raise_field_error(name);
  return numbers;
}

static mpfr_prec_t read_precision(SEXP args) {
  return (mpfr_prec_t)max_size(128, field_get_size(args, "bits", MAX_BITS));
}

static mpfr_ptr read_moments(const context *ctx, SEXP args, size_t count, mpfr_prec_t bits) {
  if (Rf_isNull(field_get(args, "kernel")))
    return read_mp_numbers(ctx, args, "moments", count, bits);
  const kernel *k = read_kernel(ctx, field_get(args, "kernel"));
  for (size_t i = 0; i < k->node_count; i++)
    if (k->nodes[i].kind == NODE_ROTATION ||
        (k->nodes[i].kind == NODE_LEAF && !k->nodes[i].family->compute_taylor_series))
      raise_field_error("kernel");
  return moments_compute_spectral(ctx, k, count, bits);
}

/* Stores a two-column matrix of values and their logarithms. `x` holds logarithms if `is_log`. */
static void set_with_logs(const context *ctx, SEXP list, R_xlen_t index, mpfr_srcptr x,
                          size_t count, bool is_log) {
  double *out = new_matrix(list, index, count, 2);
  mpfr_ptr transformed = mp_allocate(ctx, 1, 64);
  for (size_t i = 0; i < count; i++) {
    (is_log ? mpfr_exp : mpfr_log)(transformed, x + i, MPFR_RNDN);
    out[i] = mpfr_get_d(is_log ? transformed : x + i, MPFR_RNDN);
    out[i + count] = mpfr_get_d(is_log ? x + i : transformed, MPFR_RNDN);
  }
}

SEXP call_spectral_moments(const context *ctx, SEXP args) {
  const size_t count = field_get_size(args, "highest", MAX_MOMENTS) + 1;
  SEXP result = PROTECT(Rf_allocVector(VECSXP, 1));
  set_with_logs(ctx, result, 0, read_moments(ctx, args, count, 96), count, false);
  UNPROTECT(1);
  return VECTOR_ELT(result, 0);
}

SEXP call_moment_recurrence(const context *ctx, SEXP args) {
  const size_t count = field_get_length(args, "known_bits"),
               skip = field_get_size(args, "skip", MAX_MOMENTS);
  const mpfr_prec_t bits = read_precision(args);
  if (count == 0 || count > MAX_MOMENTS)
    raise_field_error("known_bits");
  mpfr_srcptr moments = read_moments(ctx, args, skip + count, bits);
  const recurrence coefficients = moments_compute_recurrence(
      ctx, &(moment_sequence){count, moments + skip, field_get_doubles(args, "known_bits", count),
                              field_get_double(args, "required_bits"), bits});

  const char *names[] = {"trusted", "signs", "negative", "beta",       "ratio",
                         "H",       "G",     "weights",  "eigenvalue", ""};
  SEXP result = PROTECT(Rf_mkNamed(VECSXP, names));
  SET_VECTOR_ELT(result, 0, Rf_ScalarReal((double)coefficients.accurate_count));
  SET_VECTOR_ELT(result, 1, Rf_ScalarReal((double)coefficients.positive_count));
  SET_VECTOR_ELT(result, 2, Rf_ScalarLogical(coefficients.is_next_negative));
  if (coefficients.accurate_count > 0) {
    const size_t last = field_get_size(args, "last", MAX_MOMENTS);
    const hankel_table table =
        hankel_compute_determinants(ctx, coefficients.beta, coefficients.accurate_count, last);
    set_with_logs(ctx, result, 3, coefficients.beta, coefficients.accurate_count, false);
    set_with_logs(ctx, result, 4, table.ratio, last + 1, false);
    set_with_logs(ctx, result, 5, table.h, last + 1, true);
    set_with_logs(ctx, result, 6, table.g, last + 1, true);
    if (field_get_flag(args, "eigenvalues"))
      hankel_compute_min_eigenvalues(ctx, coefficients.beta, coefficients.accurate_count, last,
                                     new_doubles(result, 8, last + 1));
    const size_t polynomial_count = field_get_length(args, "polynomials");
    const int *degrees = field_get_ints(args, "polynomials", polynomial_count, 0, (int)last);
    SEXP weights = SET_VECTOR_ELT(result, 7, Rf_allocVector(VECSXP, (R_xlen_t)polynomial_count));
    for (size_t i = 0; i < polynomial_count; i++)
      hankel_compute_optimal_polynomial(ctx, coefficients.beta, coefficients.accurate_count,
                                        (size_t)degrees[i],
                                        new_doubles(weights, (R_xlen_t)i, (size_t)degrees[i] + 1));
  }
  UNPROTECT(1);
  return result;
}

SEXP call_interpolant_norm(const context *ctx, SEXP args) {
  const kernel *k = read_kernel(ctx, field_get(args, "kernel"));
  const size_t n = field_get_length(args, "values");
  const mpfr_prec_t bits = read_precision(args);
  if (k->custom_count > 0)
    raise_field_error("kernel");
  const mp_points x = {{.n = n, .d = k->d}, read_mp_numbers(ctx, args, "x", n * k->d, bits)};
  SEXP result = PROTECT(Rf_mkNamed(
      VECSXP, (const char *[]){"norm2", "uncertainty", "rank", "residual", "weights", ""}));
  interpolant_norm norm = {.weights = new_doubles(result, 4, n)};
  if (moments_compute_interpolant_norm(ctx, k, &x, read_mp_numbers(ctx, args, "values", n, bits),
                                       field_get_double(args, "known_bits"), &norm) != STATUS_OK)
    raise_error(
        "`x` spans more than 2,000 length-scales of a beta kernel, the high-precision limit.");
  const double scalars[] = {norm.norm2, norm.uncertainty, (double)norm.rank, norm.residual};
  for (R_xlen_t i = 0; i < 4; i++)
    set_doubles(result, i, scalars + i, 1);
  UNPROTECT(1);
  return result;
}
