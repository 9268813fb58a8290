/* One leaf of a kernel tree with its derivatives and gradient, for one arithmetic. */

TARGET static void NAME(scale_strip)(evaluator *m, size_t count, double c, const number *source,
                                     number *out) {
  EACH (i, count)
    store(out + i, mul_scalar(load(source + i), c));
}

#define EACH_SCALED(difference, statement)                                                         \
  EACH (i, pair_count) {                                                                           \
    real u = div_scalar(difference, scale);                                                        \
    statement;                                                                                     \
  }

/* Runs `statement` for each pair i, with u the scaled difference in the leaf's input j. Each case
 * has a separate loop, since a branch inside would cost as much as the arithmetic. */
#define EACH_DIFFERENCE(j, statement)                                                              \
  do {                                                                                             \
    const size_t input = (size_t)leaf->inputs[j], pair_count = p->count;                           \
    const number *x = (const number *)p->x + input * p->x_stride;                                  \
    const number *y = (const number *)p->y + input * p->y_stride;                                  \
    const double scale = leaf_get_scale(leaf, j);                                                  \
    if (leaf->categorical[input])                                                                  \
      EACH_SCALED(                                                                                 \
          NAME(compare_labels)(m, load(x + i), p->broadcast_y ? broadcast(y) : load(y + i)),       \
          statement)                                                                               \
    else if (p->broadcast_y)                                                                       \
      EACH_SCALED(sub(load(x + i), broadcast(y)), statement)                                       \
    else                                                                                           \
      EACH_SCALED(sub(load(x + i), load(y + i)), statement)                                        \
  } while (0)

INLINE real NAME(compare_labels)(evaluator *m, real a, real b) {
  (void)m;
  real difference = sub(a, b);
  return clamp_above(mul(difference, difference), 1);
}

/* The argument of the profile: u, or s = |u|^2, clamped to finite values. */
TARGET static void NAME(compute_profile_argument)(evaluator *m, const kernel_node *leaf,
                                                  const pairs *p, number *out) {
  if (leaf->family->form == FORM_UNIVARIATE) {
    EACH_DIFFERENCE(0, store(out + i, clamp_below(clamp_above(u, DBL_MAX), -DBL_MAX)));
  } else if (leaf->input_count == 0) {
    EACH (i, p->count)
      store(out + i, constant(0));
  } else {
    EACH_DIFFERENCE(0, store(out + i, clamp_above(mul(u, u), DBL_MAX)));
    for (size_t j = 1; j < leaf->input_count; j++)
      EACH_DIFFERENCE(j, store(out + i, clamp_above(add(load(out + i), mul(u, u)), DBL_MAX)));
  }
}

/* Derivative alpha in u. For a radial profile g(s), Faa di Bruno's formula sums over b <= alpha/2
 *   g^(|alpha| - |b|)(s) prod_j alpha_j! / (b_j! (alpha_j - 2 b_j)!) (2 u_j)^(alpha_j - 2 b_j). */
TARGET static void NAME(differentiate_profile)(evaluator *m, const kernel_node *leaf,
                                               const pairs *p, const leaf_derivative *alpha,
                                               double shape, const number *argument, number *out,
                                               number *term) {
  profile_fn *const profile = leaf->family->profile[m->arithmetic];
  profile_request request = {alpha->total, shape, m->tables[leaf->index]};
  if (alpha->total == 0 || leaf->family->form == FORM_UNIVARIATE) {
    profile(m, request, p->count, argument, out);
    return;
  }
  unsigned limit[2 * MAX_DERIVATIVE + 1], b[2 * MAX_DERIVATIVE + 1];
  for (unsigned k = 0; k < alpha->count; k++)
    limit[k] = alpha->order[k] / 2, b[k] = 0;
  EACH (i, p->count)
    store(out + i, constant(0));
  do {
    request.order = alpha->total;
    for (unsigned k = 0; k < alpha->count; k++)
      request.order -= b[k];
    profile(m, request, p->count, argument, term);
    double c = 1;
    for (unsigned k = 0; k < alpha->count; k++) {
      const unsigned powers = alpha->order[k] - 2 * b[k];
      c *= factorial(alpha->order[k]) / (factorial(b[k]) * factorial(powers)) * power(2, powers);
      for (unsigned r = 0; r < powers; r++)
        EACH_DIFFERENCE(alpha->position[k], store(term + i, mul(load(term + i), u)));
    }
    EACH (i, p->count)
      store(out + i, add(load(out + i), mul_scalar(load(term + i), c)));
  } while (advance_multi_index(alpha->count, limit, b));
}

/* The gradient in the log scales, before the chain rule's factor. The partial of derivative alpha
 * in log scale_j is -alpha_j k^(alpha) - u_j k^(alpha + e_j), which for a radial value is -2 u_j^2
 * g'(s). Returns a pointer past the last strip written. */
TARGET static number *NAME(compute_scale_gradient)(evaluator *m, const kernel_node *leaf,
                                                   const pairs *p, const leaf_derivative *alpha,
                                                   const number *value, number *partial,
                                                   number *scratch) {
  const number *argument = scratch;
  number *higher_derivative = scratch + STRIP, *term = higher_derivative + STRIP;
  const bool is_radial_value = alpha->total == 0 && leaf->family->form == FORM_RADIAL;
  bool has_profile_derivative = false;
  for (size_t scale_index = 0; scale_index < leaf->scale_count; scale_index++) {
    if (!leaf->free[scale_index])
      continue;
    if (is_radial_value && !has_profile_derivative) {
      const profile_request first_order = {1, leaf_get_shape(leaf), m->tables[leaf->index]};
      leaf->family->profile[m->arithmetic](m, first_order, p->count, argument, higher_derivative);
      NAME(scale_strip)(m, p->count, -2, higher_derivative, higher_derivative);
      has_profile_derivative = true;
    }
    if (is_radial_value && leaf->scale_count == 1) {
      EACH (i, p->count)
        store(partial + i, mul(load(higher_derivative + i), load(argument + i)));
    } else if (is_radial_value) {
      EACH_DIFFERENCE(scale_index, store(partial + i, mul(mul(load(higher_derivative + i), u), u)));
    } else {
      EACH (i, p->count)
        store(partial + i, constant(0));
      const size_t end = leaf->scale_count == 1 ? leaf->input_count : scale_index + 1;
      for (size_t j = scale_index; j < end; j++) {
        leaf_derivative incremented = *alpha;
        const double order = increment_order(&incremented, j, 1);
        NAME(differentiate_profile)(m, leaf, p, &incremented, leaf_get_shape(leaf), argument,
                                    higher_derivative, term);
        EACH_DIFFERENCE(j, store(partial + i,
                                 sub(load(partial + i), add(mul_scalar(load(value + i), order),
                                                            mul(u, load(higher_derivative + i))))));
      }
    }
    partial += STRIP;
  }
  return partial;
}

/* A Bessel function has no closed-form derivative in its order, so shapes use a five-point stencil,
 * whose step balances truncation and rounding error at about 1e-12. */
TARGET static void NAME(compute_shape_partial)(evaluator *m, const kernel_node *leaf,
                                               const pairs *p, const leaf_derivative *alpha,
                                               number *partial, number *scratch) {
  static const double step = 1e-3, nodes[] = {-2, -1, 1, 2}, weights[] = {1, -8, 8, -1};
  const double lower_bound = leaf->family->shape_lower_bound;
  number *shifted = scratch + STRIP;
  EACH (i, p->count)
    store(partial + i, constant(0));
  for (size_t k = 0; k < 4; k++) {
    const double shape = lower_bound + (leaf_get_shape(leaf) - lower_bound) * exp(nodes[k] * step);
    NAME(differentiate_profile)(m, leaf, p, alpha, shape, scratch, shifted, shifted + STRIP);
    EACH (i, p->count)
      store(partial + i,
            add(load(partial + i), mul_scalar(load(shifted + i), weights[k] / (12 * step))));
  }
}

/* e[r] = the sum of +-t^p / p! over p = r modulo the period. */
INLINE void NAME(compute_sobolev_basis)(evaluator *m, unsigned order, unsigned term_count, real t,
                                        real *e) {
  (void)m;
  const unsigned period = sobolev_get_period(order);
  real term = constant(1);
  for (unsigned r = 0; r < period; r++)
    e[r] = constant(0);
  for (unsigned p = 0, r = 0; p < term_count; p++) {
    ASSIGN(e[r], add(e[r], term));
    ASSIGN(term, mul(term, div_scalar(t, p + 1)));
    if (++r == period) {
      r = 0;
      ASSIGN(term, mul_scalar(term, sobolev_get_sign(order, period)));
    }
  }
}

/* Derivative (d_low, d_high) of K(low, high) from the bases at low and at 1 - high. */
INLINE real NAME(evaluate_sobolev_form)(evaluator *m, const number *table, unsigned order,
                                        unsigned d_low, unsigned d_high, real const *low,
                                        real const *high) {
  (void)m;
  const unsigned period = sobolev_get_period(order);
  real sum = constant(0), inner = constant(0);
  for (unsigned s = 0; s < period; s++) {
    const number *column = table + (s + d_high) % period * period;
    for (unsigned r = 0; r + d_low < period; r++)
      ASSIGN(inner, add(inner, mul(low[r], broadcast(column + r + d_low))));
    for (unsigned r = 0; r < d_low; r++)
      ASSIGN(inner, add(inner, mul_scalar(mul(low[period - d_low + r], broadcast(column + r)),
                                          sobolev_get_sign(order, period))));
    const double sign = sobolev_get_sign(order, s + d_high) * (d_high % 2 ? -1 : 1);
    ASSIGN(sum, add(sum, mul_scalar(mul(inner, high[s]), sign)));
    ASSIGN(inner, constant(0));
  }
  return sum;
}

TARGET static void NAME(evaluate_sobolev)(evaluator *m, const kernel_node *leaf, const pairs *p,
                                          const derivative *requested, number *value) {
  const size_t input = (size_t)leaf->inputs[0];
  const number *x = (const number *)p->x + input * p->x_stride;
  const number *y = (const number *)p->y + input * p->y_stride, *table = m->tables[leaf->index];
  const double lower = leaf->parameters[0], upper = leaf->parameters[1];
  const unsigned order = (unsigned)leaf_get_shape(leaf);
  const unsigned dx = requested->count ? requested->parts[0].dx : 0;
  const unsigned dy = requested->count ? requested->parts[0].dy : 0;
  const unsigned term_count = m->registers ? sobolev_count_terms(mpfr_get_prec(m->registers)) : 21;
  EACH (i, p->count) {
    real a = load(x + i), b = p->broadcast_y ? broadcast(y) : load(y + i);
    real width = add_scalar(constant(upper), -lower);
    real low[2 * MAX_SOBOLEV_ORDER + 2], high[2 * MAX_SOBOLEV_ORDER + 2];
    real from_lower = divide(add_scalar(select_less_equal(a, b, a, b), -lower), width);
    real to_upper = divide(sub(constant(upper), select_less_equal(a, b, b, a)), width);
    NAME(compute_sobolev_basis)(m, order, term_count, from_lower, low);
    NAME(compute_sobolev_basis)(m, order, term_count, to_upper, high);
    real result = NAME(evaluate_sobolev_form)(m, table, order, dx, dy, low, high);
    if (dx != dy) {
      real swapped = NAME(evaluate_sobolev_form)(m, table, order, dy, dx, low, high);
      result = select_less_equal(a, b, result, swapped);
    }
    for (unsigned k = 0; k < dx + dy; k++)
      ASSIGN(result, divide(result, width));
    store(value + i, result);
  }
}

/* The Brownian covariance for s, t >= 0: min(s, t) for order 1, and its integral in both arguments
 * for order 2. */
INLINE real NAME(evaluate_one_sided_brownian)(evaluator *m, unsigned order, unsigned ds,
                                              unsigned dt, real s, real t) {
  (void)m;
  real low = select_less_equal(s, t, s, t), high = select_less_equal(s, t, t, s);
  if (order == 1 || ds + dt == 2)
    return low;
  if (ds + dt == 0)
    return mul(mul(low, low), div_scalar(sub(mul_scalar(high, 3), low), 6));
  return mul(low, sub(ds ? t : s, mul_scalar(low, 0.5)));
}

/* A two-sided Brownian motion is independent on the two sides of its origin. */
TARGET static void NAME(evaluate_brownian)(evaluator *m, const kernel_node *leaf, const pairs *p,
                                           const derivative *requested, number *value) {
  const size_t input = (size_t)leaf->inputs[0];
  const number *x = (const number *)p->x + input * p->x_stride;
  const number *y = (const number *)p->y + input * p->y_stride;
  const double origin = leaf->parameters[0], unit = leaf->parameters[1];
  const unsigned order = (unsigned)leaf_get_shape(leaf);
  const unsigned dx = requested->count ? requested->parts[0].dx : 0;
  const unsigned dy = requested->count ? requested->parts[0].dy : 0;
  EACH (i, p->count) {
    real s = div_scalar(add_scalar(load(x + i), -origin), unit);
    real t = div_scalar(add_scalar(p->broadcast_y ? broadcast(y) : load(y + i), -origin), unit);
    real result = mul(dx ? constant(dx == 1) : s, dy ? constant(dy == 1) : t);
    if (order > 0)
      result = add(
          NAME(evaluate_one_sided_brownian)(m, order, dx, dy, clamp_below(s, 0), clamp_below(t, 0)),
          mul_scalar(NAME(evaluate_one_sided_brownian)(m, order, dx, dy,
                                                       clamp_below(mul_scalar(s, -1), 0),
                                                       clamp_below(mul_scalar(t, -1), 0)),
                     power(-1, dx + dy)));
    for (unsigned k = 0; k < dx + dy; k++)
      ASSIGN(result, div_scalar(result, unit));
    store(value + i, result);
  }
}

TARGET static void NAME(evaluate_levels)(evaluator *m, const kernel_node *leaf, const pairs *p,
                                         number *value, number *gradient) {
  const size_t input = (size_t)leaf->inputs[0];
  const number *x = (const number *)p->x + input * p->x_stride;
  const number *y = (const number *)p->y + input * p->y_stride;
  const level_table *table = m->tables[leaf->index];
#ifdef IN_MPFR
  (void)gradient;
  mpfr_set_d(
      value,
      levels_compute_covariance(table, mpfr_get_d(x, MPFR_RNDN), mpfr_get_d(y, MPFR_RNDN), NULL, 0),
      MPFR_RNDN);
#else
  const size_t padded = round_up(p->count, LANES);
  for (size_t k = 0; gradient && k < leaf->gradient_size; k++)
    memset(gradient + k * STRIP, 0, padded * sizeof *gradient);
  for (size_t i = 0; i < padded; i++)
    value[i] = levels_compute_covariance(table, x[i], y[p->broadcast_y ? 0 : i],
                                         gradient ? gradient + i : NULL, STRIP);
#endif
}

TARGET static void NAME(evaluate_leaf)(evaluator *m, const kernel_node *leaf, const pairs *p,
                                       const derivative *requested, number *value, number *gradient,
                                       number *scratch) {
  if (leaf->family->form == FORM_SOBOLEV) {
    NAME(evaluate_sobolev)(m, leaf, p, requested, value);
    return;
  }
  if (leaf->family->form == FORM_BROWNIAN) {
    NAME(evaluate_brownian)(m, leaf, p, requested, value);
    return;
  }
  if (leaf->family->form == FORM_LEVELS) {
    NAME(evaluate_levels)(m, leaf, p, value, gradient);
    return;
  }
  if (leaf->family->form == FORM_CUSTOM) { /* double precision only */
    memcpy(value, p->custom[leaf->index] + p->custom_offset,
           round_up(p->count, MAX_LANES) * sizeof(double));
    return;
  }
  leaf_derivative alpha;
  const double factor = compute_scaled_derivative(leaf, requested, &alpha);
  NAME(compute_profile_argument)(m, leaf, p, scratch);
  NAME(differentiate_profile)(m, leaf, p, &alpha, leaf_get_shape(leaf), scratch, value,
                              scratch + STRIP);
  if (gradient) {
    number *shape_gradient =
        NAME(compute_scale_gradient)(m, leaf, p, &alpha, value, gradient, scratch);
    if (leaf_shape_is_free(leaf))
      NAME(compute_shape_partial)(m, leaf, p, &alpha, shape_gradient, scratch);
  }
  if (alpha.total == 0)
    return;
  for (size_t k = 0; gradient && k < leaf->gradient_size; k++)
    NAME(scale_strip)(m, p->count, factor, gradient + k * STRIP, gradient + k * STRIP);
#ifdef IN_MPFR /* `factor` is rounded, which would make the matrix indefinite */
  for (unsigned k = 0; k < alpha.count; k++)
    for (unsigned r = 0; r < alpha.order[k]; r++)
      mpfr_div_d(value, value, leaf_get_scale(leaf, alpha.position[k]), MPFR_RNDN);
  NAME(scale_strip)(m, p->count, copysign(1, factor), value, value);
#else
  NAME(scale_strip)(m, p->count, factor, value, value);
#endif
}

#ifndef IN_MPFR
/* Multiplies `polynomial` by each factor's polynomial P, and adds its z to `exponent`. Unless
 * `partial` is NULL, writes the factors' logarithmic derivatives z (1 - P'/P), and returns a
 * pointer past the last strip written. */
TARGET static number *NAME(accumulate_markov_factors)(evaluator *m, const kernel_node *node,
                                                      const pairs *p, number *polynomial,
                                                      number *exponent, number *partial) {
  if (node->kind == NODE_PRODUCT) {
    partial = NAME(accumulate_markov_factors)(m, node->left, p, polynomial, exponent, partial);
    return NAME(accumulate_markov_factors)(m, node->right, p, polynomial, exponent, partial);
  }
  const kernel_node *leaf = node;
  double rate;
  const double state_size = leaf->family->get_markov_size(leaf_get_shape(leaf), &rate);
  const double linear = state_size > 1, quadratic = state_size > 2 ? 1.0 / 3 : 0;
  const bool needs_partial = partial && leaf->gradient_size > 0;
  EACH_DIFFERENCE(0, {
    real z = clamp_above(mul_scalar(vec_abs(u), rate), MAX_DECAY_EXPONENT);
    real factor = add_scalar(mul(add_scalar(mul_scalar(z, quadratic), linear), z), 1);
    store(polynomial + i, mul(load(polynomial + i), factor));
    store(exponent + i, add(load(exponent + i), z));
    if (needs_partial)
      store(partial + i,
            state_size > 1 ? z * z * (quadratic * z + (1 - 2 * quadratic)) / factor : z);
  });
  return needs_partial ? partial + STRIP : partial;
}

/* A product of Markov factors, with one exponential for all of them. */
TARGET static void NAME(evaluate_markov_product)(evaluator *m, const kernel_node *node,
                                                 const pairs *p, number *value, number *gradient,
                                                 number *exponent) {
  EACH (i, p->count) {
    store(value + i, constant(1));
    store(exponent + i, constant(0));
  }
  const number *end = NAME(accumulate_markov_factors)(m, node, p, value, exponent, gradient);
  EACH (i, p->count) {
    real half_exponential =
        apply_exp(mul_scalar(load(exponent + i), -0.5)); /* exp(-z) would underflow early */
    store(value + i, mul(mul(load(value + i), half_exponential), half_exponential));
  }
  for (number *partial = gradient; partial != end; partial += STRIP)
    EACH (i, p->count)
      store(partial + i, mul(load(partial + i), load(value + i)));
}
#endif

#undef EACH_SCALED
#undef EACH_DIFFERENCE
