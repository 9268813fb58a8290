/* Point sets, and the derived properties of a kernel tree. */
#include "kernel/kernel.h"

#include <math.h>
#include <string.h>

points points_copy(const context *ctx, size_t n, size_t d, const double *x, const int *orders) {
  const points source = {n, d, n, x, orders};
  return points_select(ctx, source, NULL, n);
}

/* If `rows` is NULL, selects the first n rows. */
points points_select(const context *ctx, points source, const size_t *rows, size_t n) {
  const size_t stride = round_up(n, MAX_LANES) + MAX_LANES;
  double *x = ALLOCATE(ctx, double, stride *source.d);
  int *orders = source.orders ? ALLOCATE(ctx, int, stride *source.d) : NULL;
  for (size_t j = 0; j < source.d; j++) {
    for (size_t i = 0; i < n; i++) {
      const size_t source_index = (rows ? rows[i] : i) + j * source.stride;
      x[i + j * stride] = source.x[source_index];
      if (orders)
        orders[i + j * stride] = source.orders[source_index];
    }
    for (size_t i = n; i < stride;
         i++) /* pad with the last row, so that unused lanes stay finite */
      x[i + j * stride] = n > 0 ? x[n - 1 + j * stride] : 0;
  }
  return (points){n, source.d, stride, x, orders};
}

points points_slice(points source, size_t first, size_t n) {
  return (points){n, source.d, source.stride, source.x + first,
                  source.orders ? source.orders + first : NULL};
}

points points_join(const context *ctx, points a, points b) {
  const size_t n = a.n + b.n, stride = n + MAX_LANES;
  double *x = allocate_zeros(ctx, stride * a.d);
  int *orders = a.orders || b.orders ? ALLOCATE(ctx, int, stride *a.d) : NULL;
  for (size_t j = 0; j < a.d; j++)
    for (size_t i = 0; i < n; i++) {
      const points *source = i < a.n ? &a : &b;
      const size_t source_index = (i < a.n ? i : i - a.n) + j * source->stride;
      x[i + j * stride] = source->x[source_index];
      if (orders)
        orders[i + j * stride] = source->orders ? source->orders[source_index] : 0;
    }
  return (points){n, a.d, stride, x, orders};
}

void points_compute_range(points x, size_t input, double *low, double *high) {
  double min_value = INFINITY, max_value = -INFINITY;
  for (const double *value = x.x + input * x.stride; value < x.x + input * x.stride + x.n;
       value++) {
    min_value = *value < min_value ? *value : min_value;
    max_value = *value > max_value ? *value : max_value;
  }
  *low = min_value, *high = max_value;
}

derivative get_pair_derivative(points x, size_t i, points y, size_t j) {
  derivative result;
  result.count = 0;
  for (size_t input = 0; (x.orders || y.orders) && input < x.d; input++) {
    const int dx = x.orders ? x.orders[i + input * x.stride] : 0;
    const int dy = y.orders ? y.orders[j + input * y.stride] : 0;
    if (dx + dy > 0) {
      result.parts[result.count].input = input;
      result.parts[result.count].dx = (unsigned)dx;
      result.parts[result.count++].dy = (unsigned)dy;
    }
  }
  return result;
}

enum { LEAF_SCRATCH_STRIPS = 3 };

static void finalize_leaf(kernel *k, kernel_node *leaf) {
  for (size_t j = 0; j < leaf->input_count; j++)
    leaf->uses[leaf->inputs[j]] = true;
  for (size_t j = 0; j < leaf->scale_count + leaf->family->has_shape; j++)
    leaf->gradient_size += leaf->free[j] != 0;
  leaf->scratch_strips = LEAF_SCRATCH_STRIPS;
  k->custom_count += leaf->family->form == FORM_CUSTOM;
  k->cost += leaf->family->cost + 0.1 * (double)leaf->input_count;
}

static void finalize_internal_node(const kernel *k, kernel_node *node) {
  const kernel_node *left = node->left, *right = node->right ? node->right : left;
  for (size_t j = 0; j < k->d; j++)
    node->uses[j] = left->uses[j] || right->uses[j];
  node->gradient_size =
      left->gradient_size + (node->right ? right->gradient_size : node->free[0] != 0);
  node->scratch_strips = 2 + 2 * (size_t)(node->kind == NODE_ROTATION) + node->gradient_size +
                         max_size(left->scratch_strips, right->scratch_strips);
}

void kernel_finalize(const context *ctx, kernel *k) {
  bool *uses = ALLOCATE(ctx, bool, k->node_count * k->d);
  memset(uses, 0, k->node_count * k->d * sizeof *uses);
  k->custom_count = 0;
  k->cost = 0;
  for (size_t i = k->node_count; i-- > 0;) {
    kernel_node *node = k->nodes + i;
    node->index = i;
    node->is_excluded = false;
    node->categorical = k->categorical;
    node->gradient_size = 0;
    node->uses = uses + i * k->d;
    if (node->kind == NODE_LEAF)
      finalize_leaf(k, node);
    else
      finalize_internal_node(k, node);
  }
}

size_t kernel_list_terms(const kernel_node *root, size_t *terms) {
  if (root->kind == NODE_WEIGHT)
    return kernel_list_terms(root->left, terms);
  if (root->kind == NODE_SUM) {
    const size_t left_count = kernel_list_terms(root->left, terms);
    return left_count + kernel_list_terms(root->right, terms + left_count);
  }
  *terms = root->index;
  return 1;
}

const kernel *kernel_exclude_terms(const context *ctx, const kernel *k, const int *excluded_terms) {
  kernel *copy = ALLOCATE(ctx, kernel, 1);
  *copy = *k;
  copy->nodes =
      memcpy(ALLOCATE(ctx, kernel_node, k->node_count), k->nodes, k->node_count * sizeof *k->nodes);
  for (kernel_node *node = copy->nodes; node < copy->nodes + k->node_count; node++) {
    node->left = node->left ? copy->nodes + node->left->index : NULL;
    node->right = node->right ? copy->nodes + node->right->index : NULL;
    node->is_excluded |= excluded_terms[node->index] != 0;
  }
  return copy;
}
