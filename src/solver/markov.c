#include "solver/markov.h"

#include <math.h>

#include "base/linalg.h"
#include "base/numbers.h"

static bool read_leaf(const kernel_node *leaf, double weight, bool is_excluded, markov_chain *chain,
                      markov_parameters *parameters) {
  const double shape = leaf_get_shape(leaf);
  const bool is_sobolev = leaf->family->form == FORM_SOBOLEV;
  const bool is_brownian = leaf->family->form == FORM_BROWNIAN && shape > 0;
  double size = 1, rate = 0;
  if (is_sobolev || is_brownian) {
    const double lower = leaf->parameters[0], upper = is_brownian ? INFINITY : leaf->parameters[1];
    if (chain->is_bounded && (chain->ends[0] != lower || chain->ends[1] != upper))
      return false;
    chain->is_bounded = true, chain->ends[0] = lower, chain->ends[1] = upper;
    size = shape, rate = 1 / (is_brownian ? leaf->parameters[1] : upper - lower);
  } else if (leaf->family->get_markov_size && !leaf_shape_is_free(leaf)) {
    size = leaf->family->get_markov_size(shape, &rate);
    rate /= leaf->scale_count > 0 ? leaf_get_scale(leaf, 0) : 1;
  } else {
    return false;
  }
  if (size != floor(size) || size > MAX_PART_SIZE || (double)chain->size + size > MAX_STATE_SIZE)
    return false;
  parameters->rate[chain->count] = rate;
  parameters->weight[chain->count] = weight;
  chain->parts[chain->count++] = (markov_part){chain->size, (size_t)size, is_sobolev, is_brownian,
                                               is_excluded, NULL,         NULL,       NULL};
  chain->size += (size_t)size;
  return true;
}

static bool read_node(const kernel_node *node, double weight, bool is_excluded, markov_chain *chain,
                      markov_parameters *parameters) {
  is_excluded |= node->is_excluded;
  switch (node->kind) {
  case NODE_LEAF:
    return read_leaf(node, weight, is_excluded, chain, parameters);
  case NODE_WEIGHT:
    return read_node(node->left, weight * node->parameters[0], is_excluded, chain, parameters);
  case NODE_SUM:
    return read_node(node->left, weight, is_excluded, chain, parameters) &&
           read_node(node->right, weight, is_excluded, chain, parameters);
  default:
    return false;
  }
}

bool markov_read(const kernel *k, markov_chain *chain, markov_parameters *parameters) {
  *chain = (markov_chain){.ends = {-INFINITY, INFINITY}};
  *parameters = (markov_parameters){{0}, {0}};
  return k->d == 1 && !k->categorical[0] && read_node(k->nodes, 1, false, chain, parameters);
}

/* a_0, ..., a_m for a part of size m. */
static void compute_polynomial(const markov_part *part, double *a) {
  const size_t m = part->size;
  const double angle = M_PI / (double)(2 * m + 2);
  a[0] = !part->is_brownian;
  for (size_t k = 1; k <= m; k++)
    a[k] = part->is_brownian  ? k == m
           : part->is_sobolev ? a[k - 1] * sin((double)(m + 1 - k) * angle) / sin((double)k * angle)
                              : binomial((unsigned)m, (unsigned)k);
}

/* The matrix S of markov.h for the coefficients `a`. */
static void compute_sobolev_boundary_form(size_t m, const double *a, double *s) {
  for (size_t i = 0; i < m; i++)
    for (size_t j = 0; j < m; j++)
      s[i + j * m] =
          a[i] * a[j + 1] - (i == j + 1) - (i > 0 && j + 1 < m ? s[i - 1 + (j + 1) * m] : 0);
}

static const double *compute_sobolev_initial_factor(const context *ctx, size_t m, const double *a) {
  double *s = ALLOCATE(ctx, double, m *m);
  compute_sobolev_boundary_form(m, a, s);
  cholesky_factorize(ctx, m, s, m);
  cholesky_invert(ctx, m, s, s, m);
  cholesky_factorize(ctx, m, s, m);
  return s;
}

enum { DERIVATIVE_COUNT = SERIES_TERMS + 2 * MAX_PART_SIZE };

static void expand_part(const context *ctx, markov_part *part) {
  const size_t m = part->size;
  /* initial_derivatives[j][k] is derivative k of the homogeneous solution with initial state
   * e_j. */
  double a[MAX_PART_SIZE + 1], initial_derivatives[MAX_PART_SIZE][DERIVATIVE_COUNT],
      reciprocal_factorial[DERIVATIVE_COUNT] = {1};
  compute_polynomial(part, a);
  for (size_t k = 0; k < DERIVATIVE_COUNT; k++) {
    if (k > 0)
      reciprocal_factorial[k] = reciprocal_factorial[k - 1] / (double)k;
    for (size_t j = 0; j < m; j++) {
      initial_derivatives[j][k] = k == j;
      for (size_t i = 0; k >= m && i < m; i++)
        initial_derivatives[j][k] -= a[i] * initial_derivatives[j][k - m + i];
    }
  }

  /* Q_ij is the integral of g^(i) g^(j), where g is the impulse response (initial state e_(m-1)).
   * `intensity` normalises a Matern part to unit variance. */
  const unsigned max_order = (unsigned)m - 1;
  const double intensity =
      part->is_sobolev || part->is_brownian
          ? 1
          : ldexp(1, 2 * (int)max_order + 1) / binomial(2 * max_order, max_order);
  const double *g = initial_derivatives[max_order] + max_order;
  double *phi = ALLOCATE(ctx, double, 2 * m * m * SERIES_TERMS),
         *noise = phi + m * m * SERIES_TERMS;
  for (size_t k = 0; k < SERIES_TERMS; k++)
    for (size_t i = 0; i < m; i++)
      for (size_t j = 0; j < m; j++) {
        const size_t power = k + (j > i ? j - i : 0), index = (i * m + j) * SERIES_TERMS + k;
        phi[index] = initial_derivatives[j][i + power] * reciprocal_factorial[power];
        double sum = 0;
        for (size_t s = 0; s <= k && j <= i; s++)
          sum += g[s] * reciprocal_factorial[max_order - i + s] * g[k - s] *
                 reciprocal_factorial[max_order - j + k - s];
        noise[index] = intensity * sum / (double)(2 * m - 1 - i - j + k);
      }
  part->start = part->is_sobolev ? compute_sobolev_initial_factor(ctx, m, a) : NULL;
  part->phi = phi;
  part->noise = noise;
}

void markov_expand(const context *ctx, markov_chain *chain) {
  for (size_t c = 0; c < chain->count; c++)
    expand_part(ctx, chain->parts + c);
}
