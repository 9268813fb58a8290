/* The SIMD loop of series.c. Every quantity has a separate binary exponent, so nothing overflows or
 * underflows before the last step. */
#define sequence ISA(sequence)

/* Two consecutive terms of a recurrence, in units of 2^exponent. */
typedef struct {
  vec current, previous, exponent;
} sequence;

/* Scales the terms to about 1/sqrt|x|, so that one step is safe for any finite x. */
VEC_INLINE void ISA(rescale_terms)(sequence *p, vec x) {
  const vec size = vec_max(vec_abs(p->current), vec_abs(p->previous));
  const vec shift = vec_get_exponent(size) + vec_round(0.5 * vec_get_exponent(vec_abs(x) + 1));
  p->current = vec_ldexp(p->current, -shift);
  p->previous = vec_ldexp(p->previous, -shift);
  p->exponent += shift;
}

VEC_INLINE void ISA(advance_recurrence)(sequence *p, vec ax, vec b) {
  const vec next = ax * p->current - b * p->previous;
  p->previous = p->current;
  p->current = next;
}

/* total += partial_sum 2^exponent. A zero term does not affect the common exponent. */
VEC_INLINE void ISA(accumulate_scaled)(sequence *total, vec partial_sum, vec exponent) {
  const vec part_exponent = vec_get_exponent(partial_sum);
  const vec incoming =
      vec_select((vec_mask)(partial_sum == 0), total->exponent, exponent + part_exponent);
  const vec common = vec_max(total->exponent, incoming);
  total->current = vec_ldexp(total->current, total->exponent - common) +
                   vec_ldexp(partial_sum, exponent - common);
  total->exponent = common;
}

/* Sums the terms up to each point's order. `kind` and `is_uniform` are compile-time constants after
 * inlining, so each call site gets a specialized loop. */
VEC_INLINE void ISA(sum_terms)(const series *s, const block *in, size_t first, hermite_kind kind,
                               bool is_uniform, sequence total[CHAINS]) {
  const int centre_count = is_uniform ? 1 : CHAINS;
  vec x[CHAINS], z[CHAINS], rho2[CHAINS], order[CHAINS], slope[CHAINS];
  sequence h[CHAINS], g[CHAINS]; /* p_k(x), and rho^k h_k(z) */
  for (int c = 0; c < CHAINS; c++) {
    const size_t offset = first + (size_t)c * LANES;
    const vec rho = vec_load(in->rho + offset);
    x[c] = vec_load(in->x + offset);
    z[c] = rho * vec_load(in->z + offset);
    rho2[c] = rho * rho;
    order[c] = vec_load(in->order + offset);
    slope[c] = s->request->fejer ? 1 / (order[c] + 1) : vec_set(1);
    h[c] = g[c] = (sequence){vec_set(1), vec_set(0), vec_set(0)};
    total[c] = (sequence){vec_set(0), vec_set(0), vec_set(-0x1p50)};
  }
  for (size_t start = 0; start <= in->max_order; start += in->stride) {
    vec partial_sum[CHAINS], weight[CHAINS];
#pragma GCC unroll 4
    for (int c = 0; c < CHAINS; c++) {
      ISA(rescale_terms)(h + c, x[c]);
      if (kind >= HERMITE_DELTA && c < centre_count)
        ISA(rescale_terms)(g + c, z[c]);
      partial_sum[c] = vec_set(0);
    }
    for (size_t k = start; k < start + in->stride && k <= in->max_order; k++) {
      const double a = s->a[k], b = s->b[k], index = (double)(int)k;
#pragma GCC unroll 4
      for (int c = 0; c < centre_count; c++) {
        if (kind < HERMITE_DELTA) {
          weight[c] = vec_select((vec_mask)(order[c] == index), vec_set(1), vec_set(0));
          continue;
        }
        /* The cdf pairs h_k(x) with term k + 1; w is 1 or Fejer's up to the order, then 0. */
        const vec remaining_terms = order[c] - (kind == HERMITE_DELTA ? index - 1 : index);
        const vec w = vec_max(vec_set(0), vec_min(vec_set(1), remaining_terms * slope[c]));
        ISA(advance_recurrence)(g + c, a * z[c], b * rho2[c]);
        weight[c] = kind == HERMITE_DELTA ? w * g[c].previous : (w * a) * g[c].current;
      }
#pragma GCC unroll 4
      for (int c = 0; c < CHAINS; c++) {
        partial_sum[c] += weight[c % centre_count] * h[c].current;
        ISA(advance_recurrence)(h + c, a * x[c], vec_set(b));
      }
    }
#pragma GCC unroll 4
    for (int c = 0; c < CHAINS; c++)
      ISA(accumulate_scaled)(total + c, partial_sum[c],
                             h[c].exponent + g[c % centre_count].exponent);
  }
}

ISA_TARGET static void ISA(sum_block)(const series *s, block *b) {
  const hermite_kind kind = s->request->kind;
  for (size_t first = 0; first < BLOCK; first += (size_t)CHAINS * LANES) {
    sequence total[CHAINS];
    if (kind < HERMITE_DELTA)
      ISA(sum_terms)(s, b, first, HERMITE_POLYNOMIAL, false, total);
    else if (kind == HERMITE_DELTA && b->is_uniform)
      ISA(sum_terms)(s, b, first, HERMITE_DELTA, true, total);
    else if (kind == HERMITE_DELTA)
      ISA(sum_terms)(s, b, first, HERMITE_DELTA, false, total);
    else if (b->is_uniform)
      ISA(sum_terms)(s, b, first, HERMITE_DELTA_CDF, true, total);
    else
      ISA(sum_terms)(s, b, first, HERMITE_DELTA_CDF, false, total);

    for (size_t c = 0; c < CHAINS; c++) {
      const size_t offset = first + c * LANES;
      const vec x = s->gauss > 0 ? vec_load(b->x + offset) : vec_set(0);
      const vec_mask is_positive = (vec_mask)(x > 0);
      if (kind == HERMITE_DELTA_CDF) { /* Phi(x) = [x > 0] -+ phi(x) mills(|x|) */
        const vec mills = vec_compute_mills_ratio(vec_abs(x));
        ISA(accumulate_scaled)(total + c, vec_select(is_positive, mills, -mills), vec_set(0));
      }
      vec value = vec_compute_scaled_gaussian(s->constant * total[c].current, total[c].exponent, x,
                                              s->gauss);
      if (kind == HERMITE_DELTA_CDF) {
        value = vec_select(is_positive, vec_set(1), vec_set(0)) - value;
      } else if (kind == HERMITE_DERIVATIVE) {
        const vec_bits odd = (vec_bits)(vec_load(b->order + offset) + VEC_ROUNDING_CONSTANT) << 63;
        value = (vec)((vec_bits)value ^ odd);
      }
      vec_store(b->value + offset, value);
    }
  }
}

#undef sequence
