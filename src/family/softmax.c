/* The softmax likelihood: class y has probability pi_y = exp(eta_y) / sum_k exp(eta_k).
 *
 * The negative Hessian of a row is W = diag(pi) - pi pi'. It has rank K - 1 and couples the
 * classes, while a solver takes one precision per site. So class k gets the curvature
 * B_k = W_kk K/(K - 1), and the K log determinants the weight (K - 1)/K. That equals the joint
 * determinant for two classes and for equal probabilities, and always to first order in W. The
 * mode and its sensitivities use the full W. The file includes itself for each instruction set. */
#ifdef ISA_BODY

/* Sets the probabilities `p` and their complements `q`, each accurate in both tails, and returns
 * the log probability of the observed class. */
VEC_INLINE vec ISA(compute_probabilities)(const family_block *rows, size_t i, vec *p, vec *q) {
  const size_t class_count = rows->predictor_count;
  const vec y = vec_load(rows->y + i), zero = vec_set(0);
  vec largest = vec_load(rows->eta + i), observed = zero, below = zero, ties = vec_set(-1);
  for (size_t k = 1; k < class_count; k++)
    largest = vec_max(largest, vec_load(rows[k].eta + i));
  for (size_t k = 0; k < class_count; k++) {
    const vec shifted = vec_load(rows[k].eta + i) - largest;
    observed = vec_select((vec_mask)(y == (double)k), shifted, observed);
    p[k] = vec_exp(shifted);
    below += vec_select((vec_mask)(p[k] < 1), p[k], zero);
    ties += vec_select((vec_mask)(p[k] < 1), zero, vec_set(1));
  }
  const vec rest = below + ties, reciprocal = 1 / (1 + rest);
  for (size_t k = 0; k < class_count; k++) {
    q[k] = (rest + (1 - p[k])) * reciprocal;
    p[k] *= reciprocal;
  }
  return observed - vec_log(1 + rest);
}

/* dW_jj/d eta_k = (1 - 2 pi_j) pi_j (delta_jk - pi_k). */
ISA_TARGET static void ISA(evaluate_softmax)(const double *parameters, size_t parameter_count,
                                             family_block *rows) {
  (void)parameters, (void)parameter_count;
  const size_t class_count = rows->predictor_count;
  const double inflation = 1 / (double)(class_count - 1);
  for (size_t i = 0; i < rows->count; i += LANES) {
    vec p[MAX_CLASSES], q[MAX_CLASSES], influence[MAX_CLASSES], total = vec_set(0);
    const vec y = vec_load(rows->y + i), weight = vec_load(rows->weight + i);
    const vec value = weight * ISA(compute_probabilities)(rows, i, p, q);
    for (size_t k = 0; k < class_count; k++)
      total += influence[k] =
          p[k] * (vec_load(rows[k].t_mean + i) - vec_load(rows[k].variance + i) * (q[k] - p[k]));
    for (size_t k = 0; k < class_count; k++) {
      double(*terms)[FAMILY_BLOCK] = rows[k].terms;
      const vec hessian = weight * p[k] * q[k];
      vec_store(terms[TERM_VALUE] + i, k == 0 ? value : vec_set(0));
      vec_store(terms[TERM_SCORE] + i,
                weight * vec_select((vec_mask)(y == (double)k), q[k], -p[k]));
      vec_store(terms[TERM_CURVATURE] + i, (1 + inflation) * hessian);
      vec_store(terms[TERM_CURVATURE_SLOPE] + i, hessian * (q[k] - p[k]));
      vec_store(terms[TERM_CURVATURE_EXCESS] + i, inflation * hessian);
      vec_store(terms[TERM_COUPLING] + i, weight * p[k] * (total - influence[k]));
    }
  }
}

/* The cdf and the density at u of sd Z + G, for standard normal Z and Gumbel G. The trapezoid rule
 * integrates over the narrower of the two, with an error of about 1e-5. */
VEC_INLINE void ISA(convolve_gumbel)(const convolution_rule *rule, vec u, vec *cdf, vec *density) {
  *cdf = *density = vec_set(0);
  if (rule->sd < MIN_SD_FOR_GUMBEL_NODES) {
    const vec rate = vec_exp(vec_min(vec_set(600), -u));
    for (size_t j = 0; j < rule->count; j++) {
      const vec hazard = rate * rule->nodes[j], survival = rule->weights[j] * vec_exp(-hazard);
      *cdf += survival, *density += survival * hazard;
    }
    return;
  }
  for (size_t j = 0; j < rule->count; j++) {
    const vec z = (u - rule->nodes[j]) * (1 / rule->sd);
    const vec phi = rule->weights[j] * VEC_INV_SQRT_2PI * vec_exp(-z * z / 2);
    const vec tail = phi * vec_compute_mills_ratio(vec_abs(z));
    *cdf += vec_select((vec_mask)(z > 0), rule->weights[j] - tail, tail);
    *density += phi * (1 / rule->sd);
  }
}

/* The class with the largest eta_k + G_k has the softmax distribution. For independent normal
 * eta_k, let F be the cdf of that maximum and h_k = density_k/cdf_k. Then
 *   E pi_k = int h_k F,   E W_kk = int h_k (sum_j h_j - h_k) F,
 *   E log sum exp(eta) = int u dF - Euler's constant. */
VEC_INLINE void ISA(average_row)(family_block *rows, size_t i, convolution_rule *rules) {
  const size_t class_count = rows->predictor_count;
  const maximum_grid grid = build_maximum_grid(rows, i);
  vec probability[MAX_CLASSES], hessian[MAX_CLASSES], hazard[MAX_CLASSES];
  vec mass = vec_set(0), moment = mass, lane_index = mass;
  for (size_t k = 0; k < class_count; k++) {
    build_convolution_rule(sqrt(rows[k].variance[i]), rules + k);
    probability[k] = hessian[k] = mass;
  }
  for (int lane = 0; lane < LANES; lane++)
    lane_index[lane] = lane;
  for (size_t node = 0; node < grid.count; node += LANES) {
    const vec jacobian = vec_exp((lane_index + (double)node) * grid.step);
    const vec distance = grid.scale * (jacobian - 1);
    vec joint = jacobian, total = vec_set(0), cdf;
    for (size_t k = 0; k < class_count; k++) {
      ISA(convolve_gumbel)(rules + k, distance + (grid.lower - rows[k].eta[i]), &cdf, hazard + k);
      joint *= cdf;
      total += hazard[k] /= cdf + DBL_MIN;
    }
    for (size_t k = 0; k < class_count; k++) {
      probability[k] += hazard[k] * joint;
      hessian[k] += hazard[k] * joint * (total - hazard[k]);
    }
    mass += total * joint, moment += distance * total * joint;
  }
  const double weight = rows->weight[i], scale = weight / vec_sum(mass);
  double value = weight * (EULER_CONSTANT - grid.lower) - scale * vec_sum(moment);
  for (size_t k = 0; k < class_count; k++) {
    const bool is_observed = rows->y[i] == (double)k;
    value += is_observed ? weight * rows[k].eta[i] : 0;
    for (family_term t = 0; t < TERM_COUNT; t++)
      rows[k].terms[t][i] = 0;
    rows[k].terms[TERM_SCORE][i] = is_observed * weight - scale * vec_sum(probability[k]);
    rows[k].terms[TERM_CURVATURE][i] =
        scale * vec_sum(hessian[k]) * (double)class_count / (double)(class_count - 1);
  }
  rows->terms[TERM_VALUE][i] = value;
}

ISA_TARGET static void ISA(average_softmax)(const double *parameters, size_t parameter_count,
                                            family_block *rows) {
  (void)parameters, (void)parameter_count;
  convolution_rule rules[MAX_CLASSES];
  for (size_t k = 0; k < rows->predictor_count; k++)
    rules[k].sd = 0;
  for (size_t i = 0; i < rows->count; i++)
    ISA(average_row)(rows, i, rules);
}

#else

#include <float.h>
#include <math.h>

#include "family/family.h"

static const double EULER_CONSTANT = 0.57721566490153286;
static const double MIN_SD_FOR_GUMBEL_NODES = 1.3;
/* A Gumbel variable lies outside these with probability about 1e-7. */
static const double GUMBEL_LOWER = -2.8, GUMBEL_UPPER = 16;

enum { RULE_NODES = 21 };

/* The nodes are values of G for a large `sd`, and values of exp(sd Z) for a small one. */
typedef struct {
  double sd, nodes[RULE_NODES], weights[RULE_NODES];
  size_t count;
} convolution_rule;

/* The Gumbel density is analytic in a strip of half-width pi/2, so a step h on its scale has the
 * error exp(-pi^2/h). The Gumbel nodes do not depend on `sd`, and are kept from the last call. */
static void build_convolution_rule(double sd, convolution_rule *rule) {
  const bool uses_gumbel = sd >= MIN_SD_FOR_GUMBEL_NODES;
  const bool is_current = uses_gumbel && rule->sd >= MIN_SD_FOR_GUMBEL_NODES;
  rule->sd = sd;
  if (is_current)
    return;
  const double step = uses_gumbel ? 0.8 : fmin(1, 0.75 / sd);
  const int last = (int)((5 + sd / 2) / step);
  rule->count = uses_gumbel ? RULE_NODES : (size_t)(2 * last + 1);
  double total = 0;
  for (size_t j = 0; j < rule->count; j++) {
    const double x = uses_gumbel ? GUMBEL_LOWER + step * (double)j : step * ((double)j - last);
    rule->nodes[j] = uses_gumbel ? x : exp(sd * x);
    total += rule->weights[j] = exp(uses_gumbel ? -x - exp(-x) : -x * x / 2);
  }
  for (size_t j = 0; j < rule->count; j++)
    rule->weights[j] /= total;
}

/* The nodes lower + scale (exp(j step) - 1). A class affects the maximum only within five of its
 * sds above `lower`, so the spacing may grow with the distance from there. */
typedef struct {
  double lower, scale, step;
  size_t count;
} maximum_grid;

static maximum_grid build_maximum_grid(const family_block *rows, size_t i) {
  double lower = -INFINITY, upper = -INFINITY, min_variance = INFINITY;
  for (size_t k = 0; k < rows->predictor_count; k++) {
    const double mean = rows[k].eta[i], variance = rows[k].variance[i];
    lower = fmax(lower, mean - sqrt(GUMBEL_LOWER * GUMBEL_LOWER + 25 * variance));
    upper = fmax(upper, mean + sqrt(GUMBEL_UPPER * GUMBEL_UPPER + 36 * variance));
    min_variance = fmin(min_variance, variance);
  }
  const double scale = 4 * sqrt(min_variance + 1), length = log1p((upper - lower) / scale);
  const size_t count = round_up((size_t)fmin(length / 0.09, 128) + 1, MAX_LANES);
  return (maximum_grid){lower, scale, length / (double)(count - 1), count};
}

#define ISA_BODY "family/softmax.c"
#include "base/each_isa.h"

const response_family softmax_family = {.name = "softmax",
                                        .cost = 6,
                                        .evaluate = ISA_TABLE(evaluate_softmax),
                                        .average = ISA_TABLE(average_softmax),
                                        .is_softmax = true};

#endif
