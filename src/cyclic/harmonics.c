/* Expansion of a kernel into harmonics. */
#include "cyclic/harmonics.h"

#include <math.h>
#include <string.h>

enum { MAX_HARMONICS = 2048 };

/* The maximum number of Matern factors in one product; at least 2 if `node` has no expansion. */
static size_t count_damping_factors(const kernel_node *node) {
  if (node->kind != NODE_LEAF) {
    const size_t left = count_damping_factors(node->left),
                 right = node->right ? count_damping_factors(node->right) : 0;
    return node->kind == NODE_PRODUCT ? left + right : max_size(left, right);
  }
  if (node->family->waves)
    return 0;
  if (node->family->form == FORM_BROWNIAN)
    return node->family->has_shape ? 1 : 2;
  double rate = 0;
  const double size = node->family->get_markov_size && !leaf_shape_is_free(node)
                          ? node->family->get_markov_size(leaf_get_shape(node), &rate)
                          : INFINITY;
  return size == floor(size) && size <= MAX_STATES_PER_WAVE ? rate > 0 : 2;
}

bool has_harmonics(const kernel *k) {
  return k->d == 1 && !k->categorical[0] && count_damping_factors(k->nodes) < 2;
}

typedef struct {
  const context *ctx;
  size_t parameters;
  double tolerance; /* on a variance, before scaling by the node's ancestors */
  bool *exceeds_limit;
} expander;

static expansion allocate_expansion(expander job, size_t count) {
  *job.exceeds_limit |= count > (size_t)MAX_HARMONICS * 16;
  return (expansion){.harmonics = ALLOCATE(job.ctx, harmonic, *job.exceeds_limit ? 0 : count)};
}

static harmonic *add_harmonic(expander job, expansion *e, harmonic h) {
  h.jacobian = allocate_zeros(job.ctx, BY_COUNT * job.parameters);
  e->harmonics[e->count] = h;
  return e->harmonics + e->count++;
}

/* `gradient_index` is the index of the node's first free parameter in the gradient. */
static expansion expand_leaf(expander job, const kernel_node *leaf, size_t gradient_index) {
  const double scale = leaf->scale_count > 0 ? leaf_get_scale(leaf, 0) : 1;
  const bool is_scale_free = leaf->scale_count > 0 && leaf->free[0];
  if (leaf->family->form == FORM_BROWNIAN) {
    expansion e = allocate_expansion(job, 1);
    add_harmonic(job, &e,
                 (harmonic){1, 1 / leaf->parameters[1], 0, (size_t)leaf_get_shape(leaf),
                            .origin = leaf->parameters});
    return e;
  }
  if (!leaf->family->waves) {
    double rate;
    const size_t size = (size_t)leaf->family->get_markov_size(leaf_get_shape(leaf), &rate);
    expansion e = allocate_expansion(job, 1);
    const harmonic *h =
        add_harmonic(job, &e, (harmonic){1, rate / scale, 0, size, .jacobian = NULL});
    if (is_scale_free)
      h->jacobian[BY_RATE + gradient_index * BY_COUNT] = -1;
    return e;
  }
  wave *waves = ALLOCATE(job.ctx, wave, MAX_HARMONICS);
  const size_t count =
      leaf->family->waves(leaf_get_shape(leaf), job.tolerance, MAX_HARMONICS, waves);
  *job.exceeds_limit |= count == MAX_HARMONICS;
  expansion e = allocate_expansion(job, count);
  for (const wave *w = waves; !*job.exceeds_limit && w < waves + count; w++) {
    const harmonic *h = add_harmonic(
        job, &e, (harmonic){w->variance, 0, w->frequency / scale, 1, .jacobian = NULL});
    if (is_scale_free)
      h->jacobian[BY_FREQUENCY + gradient_index * BY_COUNT] = -h->frequency;
    if (leaf_shape_is_free(leaf))
      h->jacobian[BY_VARIANCE + (gradient_index + is_scale_free) * BY_COUNT] = w->slope;
  }
  return e;
}

/* cos a cos b = (cos(a + b) + cos(a - b))/2 */
static void add_product(expander job, expansion *e, const harmonic *a, const harmonic *b) {
  const int term_count = a->frequency != 0 && b->frequency != 0 ? 2 : 1;
  for (int term = 0; term < term_count; term++) {
    const double sign = term ? -1 : 1;
    const harmonic *h =
        add_harmonic(job, e,
                     (harmonic){a->variance * b->variance / term_count, a->rate + b->rate,
                                a->frequency + sign * b->frequency, max_size(a->size, b->size),
                                .origin = a->origin ? a->origin : b->origin});
    for (size_t i = 0; i < BY_COUNT * job.parameters; i++)
      h->jacobian[i] = a->jacobian[i] + (i % BY_COUNT == BY_FREQUENCY ? sign : 1) * b->jacobian[i];
  }
}

static double compute_total_variance(const kernel_node *node) {
  if (node->kind == NODE_LEAF)
    return 1;
  const double left = compute_total_variance(node->left);
  const double right = node->right ? compute_total_variance(node->right) : node->parameters[0];
  return node->kind == NODE_SUM ? left + right : left * right;
}

static expander divide_tolerance(expander job, double factor) {
  job.tolerance /= factor;
  return job;
}

static expansion expand_node(expander job, const kernel_node *node, size_t gradient_index);

static expansion expand_by_kind(expander job, const kernel_node *node, size_t gradient_index) {
  if (node->kind == NODE_LEAF)
    return expand_leaf(job, node, gradient_index);
  if (node->kind == NODE_WEIGHT) {
    const expansion e = expand_node(divide_tolerance(job, node->parameters[0]), node->left,
                                    gradient_index + (node->free[0] != 0));
    for (harmonic *h = e.harmonics; h < e.harmonics + e.count; h++) {
      h->variance *= node->parameters[0];
      if (node->free[0])
        h->jacobian[BY_VARIANCE + gradient_index * BY_COUNT] = 1;
    }
    return e;
  }
  const bool is_sum = node->kind == NODE_SUM;
  const expansion left =
      expand_node(divide_tolerance(job, is_sum ? 1 : compute_total_variance(node->right)),
                  node->left, gradient_index);
  const expansion right =
      expand_node(divide_tolerance(job, is_sum ? 1 : compute_total_variance(node->left)),
                  node->right, gradient_index + node->left->gradient_size);
  expansion e =
      allocate_expansion(job, is_sum ? left.count + right.count : 2 * left.count * right.count);
  for (size_t i = 0; is_sum && !*job.exceeds_limit && i < left.count + right.count; i++)
    e.harmonics[e.count++] = i < left.count ? left.harmonics[i] : right.harmonics[i - left.count];
  for (const harmonic *a = left.harmonics;
       !is_sum && !*job.exceeds_limit && a < left.harmonics + left.count; a++)
    for (const harmonic *b = right.harmonics; b < right.harmonics + right.count; b++)
      if (a->variance * b->variance > job.tolerance)
        add_product(job, &e, a, b);
  return e;
}

static expansion expand_node(expander job, const kernel_node *node, size_t gradient_index) {
  const expansion e = expand_by_kind(job, node, gradient_index);
  for (size_t c = 0; node->is_excluded && c < e.count; c++)
    e.harmonics[c].is_excluded = true;
  return e;
}

bool expand_kernel(const context *ctx, const kernel *k, double tolerance, size_t max_states,
                   expansion *out) {
  bool exceeds_limit = false;
  *out = expand_node((expander){ctx, kernel_get_gradient_size(k),
                                tolerance * compute_total_variance(k->nodes), &exceeds_limit},
                     k->nodes, 0);
  for (const harmonic *h = out->harmonics; h < out->harmonics + out->count; h++)
    out->size += harmonic_count_states(h);
  return !exceeds_limit && out->size <= max_states;
}

double *expansion_compute_jacobian(const context *ctx, const expansion *e, size_t parameters,
                                   derivative_kind by) {
  double *jacobian = ALLOCATE(ctx, double, e->size *parameters), *next = jacobian;
  for (size_t j = 0; j < parameters; j++)
    for (const harmonic *h = e->harmonics; h < e->harmonics + e->count; h++)
      for (size_t k = 0; k < harmonic_count_states(h); k++)
        *next++ = h->jacobian[by + j * BY_COUNT];
  return jacobian;
}
