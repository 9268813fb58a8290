/* The Kalman filter for one instruction set. Each SIMD lane is an independent filter, for a
 * different parameter value or a different segment of the data.
 *
 * The covariance is stored as L D L' with L unit lower triangular, and every update of D adds or
 * multiplies positive numbers. The standard covariance form loses all precision after closely
 * spaced noise-free observations; the information form fails at every short time step. */
#ifndef WITH_SIZE
#define ldl_factor ISA(ldl_factor)
#define process ISA(process)
#define filter ISA(filter)
/* Runs `call` with `size` a compile-time constant for sizes 1 to 4, so that its loops unroll. */
#define WITH_SIZE(actual, call)                                                                    \
  switch (actual) {                                                                                \
  case 1: {                                                                                        \
    const size_t size = 1;                                                                         \
    call;                                                                                          \
    break;                                                                                         \
  }                                                                                                \
  case 2: {                                                                                        \
    const size_t size = 2;                                                                         \
    call;                                                                                          \
    break;                                                                                         \
  }                                                                                                \
  case 3: {                                                                                        \
    const size_t size = 3;                                                                         \
    call;                                                                                          \
    break;                                                                                         \
  }                                                                                                \
  case 4: {                                                                                        \
    const size_t size = 4;                                                                         \
    call;                                                                                          \
    break;                                                                                         \
  }                                                                                                \
  default: {                                                                                       \
    const size_t size = (actual);                                                                  \
    call;                                                                                          \
  }                                                                                                \
  }
#endif

typedef struct {
  vec l[MAX_STATE_SIZE][MAX_STATE_SIZE],
      d[MAX_STATE_SIZE]; /* only the strict lower triangle of `l` is used */
} ldl_factor;

typedef struct {
  const markov_chain *chain;
  vec rate[MAX_STATE_SIZE], weight[MAX_STATE_SIZE];
  vec gap, phi[MAX_STATE_SIZE][MAX_STATE_SIZE]; /* of the latest step, as is `noise` */
  ldl_factor noise, stationary;
} process;

typedef struct {
  ldl_factor covariance;
  vec time;
  vec *mean; /* size by columns */
  size_t columns;
} filter;

/* A variance of 0 implies covariances of 0, so any finite reciprocal gives the same result. */
VEC_INLINE vec ISA(compute_finite_reciprocal)(vec d) { return 1 / vec_max(d, vec_set(1e-300)); }

/* Updates Phi and Q to a time step 2^`doublings` times as long. */
ISA_TARGET static void ISA(double_time_step)(size_t size, unsigned doublings,
                                             vec phi[][MAX_PART_SIZE], vec q[][MAX_PART_SIZE]) {
  vec square[MAX_PART_SIZE][MAX_PART_SIZE], phi_q[MAX_PART_SIZE][MAX_PART_SIZE];
  while (doublings-- > 0) {
    for (size_t i = 0; i < size; i++)
      for (size_t j = 0; j < size; j++) {
        vec phi_sum = vec_set(0), q_sum = phi_sum;
        for (size_t k = 0; k < size; k++) {
          phi_sum += phi[i][k] * phi[k][j];
          q_sum += phi[i][k] * (k < j ? q[j][k] : q[k][j]);
        }
        square[i][j] = phi_sum, phi_q[i][j] = q_sum;
      }
    for (size_t i = 0; i < size; i++)
      for (size_t j = 0; j <= i; j++)
        for (size_t k = 0; k < size; k++)
          q[i][j] += phi_q[i][k] * phi[j][k];
    for (size_t i = 0; i < size; i++)
      memcpy(phi[i], square[i], size * sizeof(vec));
  }
}

VEC_INLINE void ISA(copy_transition)(size_t size, vec phi[][MAX_PART_SIZE], vec q[][MAX_PART_SIZE],
                                     vec to_phi[][MAX_PART_SIZE], vec to_q[][MAX_PART_SIZE]) {
  UNROLLED for (size_t i = 0; i < size; i++) {
    UNROLLED for (size_t j = 0; j < size; j++) to_phi[i][j] = phi[i][j], to_q[i][j] = q[i][j];
  }
}

/* Evaluates the polynomial with coefficients `c` at `tau`. `terms` must be a multiple of 4. */
VEC_INLINE vec ISA(evaluate_series)(const double *c, size_t terms, vec tau) {
  const vec square = tau * tau;
  c += terms - 4;
  vec sum = (c[0] + tau * c[1]) + square * (c[2] + tau * c[3]);
  for (; terms > 4; terms -= 4, c -= 4)
    sum = sum * (square * square) + ((c[-4] + tau * c[-3]) + square * (c[-2] + tau * c[-1]));
  return sum;
}

VEC_INLINE void ISA(compute_part_transition)(process *p, size_t c, vec tau, size_t size) {
  const markov_part *part = p->chain->parts + c;
  unsigned halvings = 0;
  for (; vec_any((vec_mask)(tau > 0.5)); halvings++)
    tau *= 0.5;
  /* Term k is of order (2 tau)^k/k!. */
  const size_t terms = !vec_any((vec_mask)(tau > 0x1p-14))  ? 4
                       : !vec_any((vec_mask)(tau > 0x1p-7)) ? 8
                       : !vec_any((vec_mask)(tau > 0x1p-4)) ? 12
                                                            : SERIES_TERMS;
  vec phi[MAX_PART_SIZE][MAX_PART_SIZE], q[MAX_PART_SIZE][MAX_PART_SIZE], powers[2 * MAX_PART_SIZE];
  powers[0] = vec_set(1);
  UNROLLED for (size_t k = 1; k < 2 * size; k++) powers[k] = powers[k - 1] * tau;
  UNROLLED for (size_t i = 0; i < size; i++) {
    UNROLLED for (size_t j = 0; j < size; j++) {
      const size_t entry = (i * size + j) * SERIES_TERMS;
      phi[i][j] = ISA(evaluate_series)(part->phi + entry, terms, tau) * powers[j > i ? j - i : 0];
      q[i][j] = j > i ? vec_set(0)
                      : ISA(evaluate_series)(part->noise + entry, terms, tau) *
                            powers[2 * size - 1 - i - j];
    }
  }
  if (halvings > 0) { /* on copies, so that the usual step stays in registers */
    vec long_phi[MAX_PART_SIZE][MAX_PART_SIZE], long_q[MAX_PART_SIZE][MAX_PART_SIZE];
    ISA(copy_transition)(size, phi, q, long_phi, long_q);
    ISA(double_time_step)(size, halvings, long_phi, long_q);
    ISA(copy_transition)(size, long_phi, long_q, phi, q);
  }

  const size_t offset = part->offset;
  UNROLLED for (size_t j = 0; j < size; j++) {
    const vec reciprocal = ISA(compute_finite_reciprocal)(q[j][j]);
    p->noise.d[offset + j] = p->weight[c] * vec_max(q[j][j], vec_set(0));
    UNROLLED for (size_t i = 0; i < size; i++) p->phi[offset + i][offset + j] = phi[i][j];
    UNROLLED for (size_t i = j + 1; i < size; i++) {
      const vec l = p->noise.l[offset + i][offset + j] = q[i][j] * reciprocal;
      UNROLLED for (size_t k = j + 1; k <= i; k++) q[i][k] -= l * q[k][j];
    }
  }
}

/* Beyond this scaled time step, the autocorrelation of a Matern or Sobolev part is below 1e-37. */
#define DECORRELATION_TIME 256

/* A Brownian part does not decorrelate, and its diffuse prior is approximated by a normal with
 * variance DIFFUSE_VARIANCE. The error is the part's variance divided by DIFFUSE_VARIANCE, plus a
 * rounding error of epsilon^2 * DIFFUSE_VARIANCE. */
#define MAX_BROWNIAN_STEP 1e30
#define DIFFUSE_VARIANCE 1e16

ISA_TARGET static void ISA(update_transition)(process *p, size_t c, vec tau) {
  if (p->chain->parts[c].is_brownian) /* an infinite step leaves the diffuse prior unchanged */
    tau = vec_select((vec_mask)(tau > MAX_BROWNIAN_STEP), vec_set(0), tau);
  else
    tau = vec_min(vec_set(DECORRELATION_TIME), tau);
  WITH_SIZE(p->chain->parts[c].size, ISA(compute_part_transition)(p, c, tau, size))
}

/* Thornton's update: orthogonalises the rows of [Phi L, L_Q] with the weights [D, D_Q]. */
VEC_INLINE void ISA(propagate_state)(const process *p, filter *f, size_t size) {
  ldl_factor *c = &f->covariance;
  vec propagated[MAX_STATE_SIZE][MAX_STATE_SIZE], noise_factor[MAX_STATE_SIZE][MAX_STATE_SIZE],
      d[MAX_STATE_SIZE];
  UNROLLED for (size_t i = 0; i < size; i++) {
    d[i] = c->d[i];
    UNROLLED for (size_t j = 0; j < size; j++) {
      propagated[i][j] = p->phi[i][j];
      UNROLLED for (size_t k = j + 1; k < size; k++) propagated[i][j] += p->phi[i][k] * c->l[k][j];
      noise_factor[i][j] = j < i ? p->noise.l[i][j] : vec_set(j == i);
    }
  }
  UNROLLED for (size_t j = 0; j < size; j++) {
    vec inner_products[MAX_STATE_SIZE];
    UNROLLED for (size_t i = j; i < size; i++) {
      vec state_sum = propagated[i][0] * (propagated[j][0] * d[0]),
          noise_sum = noise_factor[i][j] * p->noise.d[j];
      UNROLLED for (size_t k = 1; k < size; k++) state_sum +=
          propagated[i][k] * (propagated[j][k] * d[k]);
      UNROLLED for (size_t k = 0; k < j; k++) noise_sum +=
          noise_factor[i][k] * (noise_factor[j][k] * p->noise.d[k]);
      inner_products[i] = state_sum + noise_sum;
    }
    c->d[j] = inner_products[j];
    const vec reciprocal = ISA(compute_finite_reciprocal)(inner_products[j]);
    UNROLLED for (size_t i = j + 1; i < size; i++) {
      const vec l = c->l[i][j] = inner_products[i] * reciprocal;
      UNROLLED for (size_t k = 0; k < size; k++) propagated[i][k] -= l * propagated[j][k];
      UNROLLED for (size_t k = 0; k <= j; k++) noise_factor[i][k] -= l * noise_factor[j][k];
    }
  }
  for (vec *mean = f->mean; mean < f->mean + f->columns * size; mean += size) {
    vec predicted_mean[MAX_STATE_SIZE];
    UNROLLED for (size_t i = 0; i < size; i++) {
      predicted_mean[i] = p->phi[i][0] * mean[0];
      UNROLLED for (size_t k = 1; k < size; k++) predicted_mean[i] += p->phi[i][k] * mean[k];
    }
    UNROLLED for (size_t i = 0; i < size; i++) mean[i] = predicted_mean[i];
  }
}

ISA_TARGET static void ISA(advance_filter)(process *p, filter *f, vec time) {
  const vec gap = vec_max(vec_min(time - f->time, vec_set(1e300)), vec_set(0));
  f->time = time;
  const bool is_same_gap = !vec_any((vec_mask)(gap != p->gap)); /* as on a grid */
  p->gap = gap;
  for (size_t c = 0; !is_same_gap && c < p->chain->count; c++)
    ISA(update_transition)(p, c, gap * p->rate[c]);
  WITH_SIZE(p->chain->size, ISA(propagate_state)(p, f, size))
}

/* Bierman's update for an observation h'z + noise, where h is zero from index `active_count` on. */
VEC_INLINE vec ISA(apply_bierman_update)(filter *f, const vec *h, size_t active_count, vec noise,
                                         vec *values, size_t size) {
  ldl_factor *c = &f->covariance;
  vec gain[MAX_STATE_SIZE], variance = noise, reciprocal = vec_set(0);
  UNROLLED for (size_t i = 0; i < size; i++) gain[i] = vec_set(0);
  for (size_t j = active_count; j-- > 0;) {
    vec projection = h[j];
    for (size_t i = j + 1; i < active_count; i++)
      projection += h[i] * c->l[i][j];
    const vec previous_variance = variance, multiplier = projection * reciprocal;
    gain[j] = c->d[j] * projection;
    variance += gain[j] * projection;
    reciprocal = 1 / variance;
    c->d[j] *= previous_variance * reciprocal;
    UNROLLED for (size_t i = j + 1; i < size; i++) {
      const vec l = c->l[i][j];
      if (j + 1 < active_count)
        c->l[i][j] = l - multiplier * gain[i];
      gain[i] += gain[j] * l;
    }
  }
  for (size_t column = 0; column < f->columns; column++) {
    vec *mean = f->mean + column * size;
    for (size_t i = 0; i < active_count; i++)
      values[column] -= h[i] * mean[i];
    const vec step = values[column] * reciprocal;
    UNROLLED for (size_t i = 0; i < size; i++) mean[i] += gain[i] * step;
  }
  return variance;
}

/* Overwrites each column's entry of `values` with its innovation, and returns the innovation
 * variance. `noise` must be nonzero; a negative value removes an observation (a downdate). */
ISA_TARGET static vec ISA(update_filter)(const process *p, filter *f, const vec *h,
                                         size_t active_count, vec noise, vec *values) {
  if (active_count > 1)
    return ISA(apply_bierman_update)(f, h, active_count, noise, values, p->chain->size);
  WITH_SIZE(p->chain->size, return ISA(apply_bierman_update)(f, h, 1, noise, values, size))
}

/* Sets `h` so that h'z is derivative `order` of the sum of the parts, with time in `direction`.
 * Returns the number of leading entries that may be nonzero, and sets `prior_variance` to the scale
 * of the variance of h'z. */
ISA_TARGET static size_t ISA(build_observation_vector)(const process *p, vec order,
                                                       double direction, vec *h,
                                                       vec *prior_variance) {
  size_t active_count = 1;
  *prior_variance = vec_set(0);
  for (size_t c = 0; c < p->chain->count; c++) {
    const markov_part *part = p->chain->parts + c;
    vec unit = vec_set(1);
    for (size_t k = 0; k < part->size; k++, unit *= direction * p->rate[c]) {
      const vec_mask order_mask = (vec_mask)(order == (double)k);
      h[part->offset + k] = vec_select(order_mask, unit, vec_set(0));
      *prior_variance += p->weight[c] * h[part->offset + k] * h[part->offset + k];
      active_count = vec_any(order_mask) ? part->offset + k + 1 : active_count;
    }
  }
  return active_count;
}

/* The forward observation vector for a query, with zeros for the excluded parts. */
ISA_TARGET static size_t ISA(build_query_vector)(const process *p, vec order, vec *h,
                                                 vec *prior_variance) {
  const size_t active_count = ISA(build_observation_vector)(p, order, 1, h, prior_variance);
  for (const markov_part *part = p->chain->parts; part < p->chain->parts + p->chain->count; part++)
    for (size_t k = 0; part->is_excluded && k < part->size; k++)
      h[part->offset + k] = vec_set(0);
  return active_count;
}

ISA_TARGET static void ISA(copy_ldl_factor)(size_t size, const ldl_factor *from, ldl_factor *to) {
  for (size_t i = 0; i < size; i++) {
    to->d[i] = from->d[i];
    for (size_t j = 0; j < i; j++)
      to->l[i][j] = from->l[i][j];
  }
}

/* Sets the covariance of each Brownian part to `variance` times its weight times the identity. */
ISA_TARGET static void ISA(set_brownian_variance)(const process *p, double variance,
                                                  ldl_factor *c) {
  for (size_t k = 0; k < p->chain->count; k++) {
    const markov_part *part = p->chain->parts + k;
    for (size_t i = part->offset; part->is_brownian && i < part->offset + part->size; i++) {
      c->d[i] = variance * p->weight[k];
      for (size_t j = part->offset; j < i; j++)
        c->l[i][j] = vec_set(0);
    }
  }
}

/* Lane i uses parameters[i]. */
ISA_TARGET static void ISA(init_process)(process *p, const markov_chain *chain,
                                         const markov_parameters *const *parameters) {
  p->chain = chain;
  p->gap = vec_set(-1);
  for (size_t i = 0; i < chain->size; i++)
    for (size_t j = 0; j < chain->size; j++)
      p->phi[i][j] = p->noise.l[i][j] = vec_set(0);
  for (size_t c = 0; c < chain->count; c++) {
    for (int lane = 0; lane < LANES; lane++) {
      p->rate[c][lane] = parameters[lane]->rate[c];
      p->weight[c][lane] = parameters[lane]->weight[c];
    }
    ISA(update_transition)(p, c, vec_set(DECORRELATION_TIME));
  }
  ISA(copy_ldl_factor)(chain->size, &p->noise, &p->stationary);
  ISA(set_brownian_variance)(p, DIFFUSE_VARIANCE, &p->stationary);
}

/* Initialises `f` to the prior. The process is reversible, so the backward filter uses the time
 * -x. */
ISA_TARGET static void ISA(init_filter)(const process *p, filter *f, double direction) {
  const markov_chain *chain = p->chain;
  ISA(copy_ldl_factor)(chain->size, &p->stationary, &f->covariance);
  for (size_t c = 0; c < chain->count; c++) {
    const size_t size = chain->parts[c].size, offset = chain->parts[c].offset;
    const double *root = chain->parts[c].start;
    for (size_t j = 0; root && j < size; j++) {
      f->covariance.d[offset + j] = p->weight[c] * (root[j + j * size] * root[j + j * size]);
      for (size_t i = j + 1; i < size; i++)
        f->covariance.l[offset + i][offset + j] = vec_set(root[i + j * size] / root[j + j * size]);
    }
  }
  if (direction > 0)
    ISA(set_brownian_variance)(p, 0, &f->covariance);
  for (size_t i = 0; i < chain->size * f->columns; i++)
    f->mean[i] = vec_set(0);
  f->time = vec_set(direction * chain->ends[direction < 0]);
}

/* Sums over observations of log |variance| and of innovation products divided by the variance. The
 * sum of logarithms is represented as log(`product` * 2^`exponent`). */
typedef struct {
  vec product, exponent;
  vec *gram;
} ISA(likelihood_sums);

VEC_INLINE void ISA(accumulate_likelihood)(ISA(likelihood_sums) *t, size_t q, vec variance,
                                           const vec *innovations) {
  const vec product = t->product * vec_abs(variance), shift = vec_get_exponent(product);
  const vec reciprocal = 1 / variance;
  t->product = vec_ldexp(product, -shift);
  t->exponent += shift;
  for (size_t j = 0; j < q; j++)
    for (size_t i = j; i < q; i++)
      t->gram[i + j * q] += innovations[i] * (innovations[j] * reciprocal);
}

/* Multiplies f's density by the Gaussian `other` of the reversed state, or with `sign` = -1 divides
 * it: the rows of L^-1 are independent observations with the variances D. */
ISA_TARGET static void ISA(multiply_density)(const process *p, filter *f, const ldl_factor *other,
                                             const vec *other_mean, double sign, vec *values,
                                             ISA(likelihood_sums) *t) {
  const markov_chain *chain = p->chain;
  vec inverse[MAX_STATE_SIZE][MAX_STATE_SIZE], h[MAX_STATE_SIZE];
  for (size_t i = 0; i < chain->size; i++) {
    inverse[i][i] = vec_set(1);
    for (size_t j = 0; j < i; j++) {
      inverse[i][j] = vec_set(0);
      for (size_t k = j; k < i; k++)
        inverse[i][j] -= other->l[i][k] * inverse[k][j];
    }
    for (const markov_part *part = chain->parts; part < chain->parts + chain->count; part++)
      for (size_t k = 0; k < part->size && part->offset + k <= i; k++)
        h[part->offset + k] = k % 2 ? -inverse[i][part->offset + k] : inverse[i][part->offset + k];
    for (size_t column = 0; column < f->columns; column++) {
      values[column] = vec_set(0);
      for (size_t j = 0; other_mean && j <= i; j++)
        values[column] += inverse[i][j] * other_mean[j + column * chain->size];
    }
    const vec noise = sign * vec_max(other->d[i], vec_set(1e-250));
    const vec variance = ISA(update_filter)(p, f, h, i + 1, noise, values);
    if (t)
      ISA(accumulate_likelihood)(t, f->columns, variance, values);
  }
}

/* The two-filter smoother: p(z | all) is proportional to p(z | past) p(z | future) / p(z), where
 * p(z) is the stationary density, also for a Sobolev part. */
ISA_TARGET static void ISA(merge_filters)(const process *p, filter *forward, const filter *backward,
                                          vec *values, ISA(likelihood_sums) *t) {
  ISA(multiply_density)(p, forward, &backward->covariance,
                        backward->columns ? backward->mean : NULL, 1, values, t);
  ISA(multiply_density)(p, forward, &p->stationary, NULL, -1, values, t);
}
