/* The SIMD loops of mixture.c. */
#define scores ISA(scores)

typedef struct {
  vec z, precision; /* 1/s */
  vec min_abs_t;    /* min |t| over components; its phi(t) is factored out of every density */
  vec rho[MAX_COMPONENTS], t[MAX_COMPONENTS];
} scores;

VEC_INLINE void ISA(load_scores)(const pass *p, size_t first, size_t count, scores *r) {
  r->z = vec_load_first(p->m->z + first, count);
  r->precision = 1 / vec_max(vec_load_first(p->m->s + first, count), vec_set(1e-300));
  r->min_abs_t = vec_set(INFINITY);
  for (size_t l = 0; l < p->m->components; l++) {
    const vec ratio = vec_min(vec_set(1e150), p->m->sds[l] * r->precision);
    const vec shift =
        vec_max(vec_set(-1e150), vec_min(vec_set(1e150), p->m->means[l] * r->precision));
    r->rho[l] = 1 / vec_sqrt(1 + ratio * ratio);
    r->t[l] = r->rho[l] * (r->z - shift);
    r->min_abs_t = vec_min(r->min_abs_t, vec_abs(r->t[l]));
  }
}

/* g_k = rho^k h_k(t), for k up to the order. */
VEC_INLINE void ISA(evaluate_damped_hermite)(const pass *p, vec rho, vec t, vec *g) {
  const vec rho_t = rho * t, rho2 = rho * rho;
  vec previous = vec_set(0), current = vec_set(1);
  g[0] = current;
  for (size_t k = 0; k < p->m->order; k++) {
    const double a = p->inverse_sqrt_k[k + 1];
    const vec next = (a * rho_t) * current - (a * p->sqrt_k[k] * rho2) * previous;
    previous = current;
    g[k + 1] = current = next;
  }
}

/* Fills g for component l, and returns rho phi(t)/phi(min_abs_t). */
VEC_INLINE vec ISA(evaluate_component)(const pass *p, const scores *r, size_t l, vec *g) {
  const vec limit = r->min_abs_t + 40; /* the factor is 0 beyond it; keeps g finite */
  const vec t = vec_max(-limit, vec_min(limit, r->t[l]));
  ISA(evaluate_damped_hermite)(p, r->rho[l], t, g);
  return r->rho[l] * vec_exp(0.5 * (r->min_abs_t - t) * (r->min_abs_t + t));
}

VEC_INLINE vec ISA(sum_series)(const pass *p, const vec *g) {
  vec sum = vec_set(0);
  for (size_t k = 0; k <= p->m->order; k++)
    sum += p->w[k] * g[k];
  return sum;
}

/* Writes each row's gradient times `scale` to u, with stride BATCH. Returns the log-likelihoods. */
VEC_INLINE vec ISA(compute_row_gradients)(const pass *p, const scores *r, vec scale, vec *u) {
  const size_t components = p->m->components, size = mixture_count_parameters(p->m);
  vec g[MAX_NOISE_ORDER + 1], density = vec_set(0);
  for (size_t k = components; k < size; k++)
    u[k * BATCH] = vec_set(0);
  for (size_t l = 0; l < components; l++) {
    const vec factor = ISA(evaluate_component)(p, r, l, g),
              weighted_factor = p->proportions[l] * factor;
    u[l * BATCH] = factor * ISA(sum_series)(p, g);
    density += p->proportions[l] * u[l * BATCH];
    for (size_t k = 0; k <= p->m->order; k++)
      u[(components + k) * BATCH] += weighted_factor * g[k];
  }
  density = vec_max(density, vec_set(1e-300));
  const vec reciprocal = scale / density;
  for (size_t k = 0; k < size; k++)
    u[k * BATCH] *= reciprocal;
  return vec_log(density * VEC_INV_SQRT_2PI) - 0.5 * r->min_abs_t * r->min_abs_t;
}

ISA_TARGET static void ISA(accumulate_likelihood_chunk)(const void *data, size_t index,
                                                        size_t thread) {
  const pass *p = data;
  const size_t size = mixture_count_parameters(p->m), count = count_sums(size);
  const size_t start = (p->first_chunk + index) * CHUNK, end = min_size(start + CHUNK, p->m->n);
  vec *sums = (vec *)(p->scratch + thread * p->scratch_size), *u = sums + count;
  scores r;
  memset(sums, 0, count * sizeof(vec));
  for (size_t first = start; first < end; first += (size_t)BATCH * LANES) {
    vec sqrt_counts[BATCH] = {{0}};
    if (first + (size_t)BATCH * LANES > end)
      memset(u, 0, BATCH * size * sizeof(vec));
    for (size_t b = 0, offset = first; b < BATCH && offset < end; b++, offset += LANES) {
      const vec counts = vec_load_first(p->m->counts + offset, min_size(LANES, end - offset));
      ISA(load_scores)(p, offset, min_size(LANES, end - offset), &r);
      sqrt_counts[b] = vec_sqrt(counts);
      sums[0] += counts * ISA(compute_row_gradients)(p, &r, sqrt_counts[b], u + b);
    }
    vec *product = sums + 1 + size;
    for (size_t j = 0; j < size; j++) {
      const vec u0 = u[j * BATCH], u1 = u[j * BATCH + 1], u2 = u[j * BATCH + 2],
                u3 = u[j * BATCH + 3];
      sums[1 + j] +=
          (sqrt_counts[0] * u0 + sqrt_counts[1] * u1) + (sqrt_counts[2] * u2 + sqrt_counts[3] * u3);
      for (const vec *v = u + j * BATCH; v < u + size * BATCH; v += BATCH, product++)
        *product = *product + u0 * v[0] + u1 * v[1] + u2 * v[2] + u3 * v[3];
    }
  }
  for (size_t k = 0; k < count; k++)
    p->out[k + index * count] = vec_sum(sums[k]);
}

/* Given a component, Gaussian noise would have the posterior N(m, v) with m = rho t and v = 1 -
 * rho^2; the series P tilts this density. Theta changes sign where the noise equals z, at c = (z -
 * m)/sqrt(v). Integration by parts gives the integrals I_k of h_k over the tail beyond z:
 *   sqrt(k + 1) I_(k+1) = m I_k - rho^2 sqrt(k) I_(k-1) +- sqrt(v) phi(c) h_k(z). */
VEC_INLINE vec ISA(integrate_tail)(const pass *p, vec c, vec m, vec rho, vec sd,
                                   const vec *hermite_z) {
  const vec distance = vec_min(vec_set(40), vec_abs(c)), rho2 = rho * rho;
  const vec signed_sd = vec_select((vec_mask)(c < 0), -sd, sd);
  vec previous = vec_set(0), current = vec_compute_mills_ratio(distance), sum = current;
  for (size_t k = 0; k < p->m->order; k++) {
    const vec next = (m * current - rho2 * p->sqrt_k[k] * previous + signed_sd * hermite_z[k]) *
                     p->inverse_sqrt_k[k + 1];
    previous = current, current = next;
    sum += p->w[k + 1] * current;
  }
  return VEC_INV_SQRT_2PI * vec_exp(-0.5 * distance * distance) * sum;
}

/* Clamps x so that the Hermite polynomials stay finite; the tail mass beyond 1e4 is 0. */
VEC_INLINE vec ISA(clamp_argument)(vec x) {
  return vec_max(vec_set(-1e4), vec_min(vec_set(1e4), x));
}

/* By Stein's identity the tilted noise has E[(x - m) P] = v E[P'] and
 * E[(x - m)^2 P] = v E[P] + v^2 E[P'']. Moments are accumulated about the running mean (Welford),
 * so that the sd of a large effect is not lost to cancellation. */
ISA_TARGET static void ISA(compute_posterior_chunk)(const void *data, size_t index, size_t thread) {
  (void)thread;
  const pass *p = data;
  const size_t n = p->m->n, order = p->m->order;
  const vec zero = vec_set(0);
  scores r;
  for (size_t first = index * CHUNK; first < min_size((index + 1) * CHUNK, n); first += LANES) {
    const size_t count = min_size(LANES, n - first);
    ISA(load_scores)(p, first, count, &r);
    vec g[MAX_NOISE_ORDER + 1], hermite_z[MAX_NOISE_ORDER + 1];
    vec total = zero, mean = zero, squares = zero, null_mass = zero, negative_mass = zero,
        positive_mass = zero;
    ISA(evaluate_damped_hermite)(p, vec_set(1), ISA(clamp_argument)(r.z), hermite_z);
    for (size_t l = 0; l < p->m->components; l++) {
      const vec rho = r.rho[l], factor = p->proportions[l] * ISA(evaluate_component)(p, &r, l, g);
      const vec sd = vec_min(vec_set(1), p->m->sds[l] * r.precision * rho), v = sd * sd;
      const vec tilt = vec_max(ISA(sum_series)(p, g), vec_set(1e-100)), weight = factor * tilt;
      vec first_derivative = zero, second_derivative = zero;
      for (size_t k = 1; k <= order; k++) {
        first_derivative += p->w[k] * p->sqrt_k[k] * g[k - 1];
        second_derivative += k > 1 ? p->w[k] * p->sqrt_k[k] * p->sqrt_k[k - 1] * g[k - 2] : zero;
      }
      first_derivative /= tilt;
      const vec untilted = v * r.z + rho * r.precision * rho * p->m->means[l]; /* z - m */
      const vec deviation = untilted - v * first_derivative - mean, previous_total = total;
      total += weight;
      const vec weight_fraction = weight / vec_max(total, vec_set(1e-305));
      mean += weight_fraction * deviation;
      squares +=
          weight * v * (1 + v * (second_derivative / tilt - first_derivative * first_derivative)) +
          previous_total * weight_fraction * deviation * deviation;
      if (l == 0) {
        null_mass = weight;
        continue;
      }
      const vec c = untilted / vec_max(sd, vec_set(1e-300)), m = ISA(clamp_argument)(rho * r.t[l]);
      const vec tail = factor * ISA(integrate_tail)(p, c, m, rho, sd, hermite_z);
      negative_mass += vec_select((vec_mask)(c < 0), weight - tail, tail);
      positive_mass += vec_select((vec_mask)(c < 0), tail, weight - tail);
    }
    const vec false_sign_mass = vec_max(zero, vec_min(negative_mass, positive_mass));
    const vec results[] = {mean, vec_sqrt(vec_max(squares, zero) / total), null_mass / total,
                           vec_min(vec_set(1), (null_mass + false_sign_mass) / total)};
    for (size_t j = 0; j < 4; j++)
      vec_store_first(p->out + first + j * n, results[j], count);
  }
}

/* The integral of phi h_k from x on is phi(x) h_(k-1)(x)/sqrt(k), or Mills's ratio for k = 0. */
ISA_TARGET static void ISA(evaluate_distribution_chunk)(const void *data, size_t index,
                                                        size_t thread) {
  (void)thread;
  const pass *p = data;
  for (size_t first = index * CHUNK; first < min_size((index + 1) * CHUNK, p->m->n);
       first += LANES) {
    const size_t count = min_size(LANES, p->m->n - first);
    const vec x =
        vec_max(vec_set(-100), vec_min(vec_set(100), vec_load_first(p->m->z + first, count)));
    const vec_mask is_negative = p->tail ? (vec_mask)(x < 0) : (vec_mask){0};
    vec h[MAX_NOISE_ORDER + 1], sum = vec_compute_mills_ratio(vec_abs(x));
    ISA(evaluate_damped_hermite)(p, vec_set(1), x, h);
    sum = vec_select(is_negative, -sum, sum);
    for (size_t k = 1; k <= p->m->order; k++)
      sum += p->w[k] * p->inverse_sqrt_k[k] * h[k - 1];
    vec value = vec_compute_scaled_gaussian(
        VEC_INV_SQRT_2PI * (p->tail ? sum : ISA(sum_series)(p, h)), vec_set(0), x, 0.5);
    value = vec_max(vec_set(0), vec_select(is_negative, 1 + value, value));
    vec_store_first(p->out + first, p->tail ? vec_min(vec_set(1), value) : value, count);
  }
}

#undef scores
