#include "kernel/embedding.h"

/* A custom kernel has no length-scale, so the range of the input is used. */
static double get_input_scale(const kernel_node *leaf, size_t j, points x) {
  double low, high;
  if (leaf->family->form == FORM_SOBOLEV)
    return leaf->parameters[1] - leaf->parameters[0];
  if (leaf->family->form == FORM_BROWNIAN || leaf->family->form == FORM_LEVELS)
    return leaf->family->form == FORM_BROWNIAN ? leaf->parameters[1] : 1;
  if (leaf->family->form != FORM_CUSTOM)
    return leaf->scale_count > 0 ? leaf_get_scale(leaf, j) : INFINITY;
  points_compute_range(x, (size_t)leaf->inputs[j], &low, &high);
  return high > low ? high - low : INFINITY;
}

static double compute_rotated_scale(const kernel_node *rotation, size_t j) {
  const double angle = rotation->parameters[0] * M_PI / 180;
  return 1 / hypot(cos(angle) / leaf_get_scale(rotation->left, j),
                   sin(angle) / leaf_get_scale(rotation->left, !j));
}

double *kernel_compute_scales(const context *ctx, const kernel *k, points x) {
  double *scales = ALLOCATE(ctx, double, k->d);
  for (size_t j = 0; j < k->d; j++)
    scales[j] = INFINITY;
  for (const kernel_node *leaf = k->nodes; leaf < k->nodes + k->node_count; leaf++)
    for (size_t j = 0; leaf->kind == NODE_LEAF && j < leaf->input_count; j++) {
      const bool is_rotated = leaf > k->nodes && leaf[-1].kind == NODE_ROTATION;
      scales[leaf->inputs[j]] =
          fmin(scales[leaf->inputs[j]],
               is_rotated ? compute_rotated_scale(leaf - 1, j) : get_input_scale(leaf, j, x));
    }
  /* Quantise scale / range to powers of 2^(1/8), so that rounding error in an estimate does not
   * change the neighbour sets. */
  for (size_t j = 0; j < k->d; j++) {
    double low, high;
    points_compute_range(x, j, &low, &high);
    if (high > low)
      scales[j] = (high - low) * exp2(round(8 * log2(scales[j] / (high - low))) / 8);
  }
  return scales;
}

/* Rounding to a grid of 2^-32 of the range makes ties between distances independent of units. */
static void set_grid(const context *ctx, embedding *c, points x, metric m) {
  const size_t d = c->d;
  c->origin = ALLOCATE(ctx, double, 4 * d);
  c->step = c->origin + d, c->factor = c->step + d, c->max_difference = c->factor + d;
  double max_factor = 0;
  for (size_t j = 0; j < d; j++) {
    double high;
    points_compute_range(x, j, c->origin + j, &high);
    c->step[j] = high > c->origin[j] ? 0x1p-32 * (high - c->origin[j]) : 1;
    c->factor[j] = high > c->origin[j] ? fmin(c->step[j] / m.scales[j], 1e100) : 0;
    max_factor = fmax(max_factor, c->factor[j]);
  }
  for (size_t j = 0; j < d; j++) {
    c->factor[j] = max_factor > 0 ? (float)(c->factor[j] / max_factor) : 0;
    c->max_difference[j] =
        m.categorical && m.categorical[j] ? c->factor[j] * rint(1 / c->step[j]) : INFINITY;
  }
}

void embedding_map_point(const embedding *c, points x, size_t row, double *out) {
  for (size_t j = 0; j < c->d; j++) {
    const double steps = (x.x[row + j * x.stride] - c->origin[j]) / c->step[j];
    out[j] = c->factor[j] *
             (fabs(steps) < 0x1p51 ? (steps + 0x1.8p52) - 0x1.8p52 : copysign(0x1p51, steps));
  }
}

embedding embedding_create(const context *ctx, points x, metric m, const int *order) {
  embedding c = {x.n, x.d, ALLOCATE(ctx, int, x.n), ALLOCATE(ctx, double, x.n *x.d),
                 .origin = NULL};
  set_grid(ctx, &c, x, m);
  for (size_t i = 0; i < x.n; i++) {
    c.order[i] = order ? order[i] : (int)i;
    embedding_map_point(&c, x, (size_t)c.order[i], c.coordinates + i * x.d);
  }
  return c;
}

void embedding_compute_box(const embedding *c, size_t first, size_t count, double *bounds) {
  for (size_t j = 0; j < c->d; j++) {
    double low = INFINITY, high = -INFINITY;
    for (size_t i = first; i < first + count; i++) {
      const double value = c->coordinates[j + i * c->d];
      low = value < low ? value : low;
      high = value > high ? value : high;
    }
    bounds[j] = low, bounds[c->d + j] = high;
  }
}

void embedding_merge_boxes(const embedding *c, const double *left, const double *right,
                           double *bounds) {
  for (size_t j = 0; j < c->d; j++) {
    bounds[j] = fmin(left[j], right[j]);
    bounds[c->d + j] = fmax(left[c->d + j], right[c->d + j]);
  }
}

void embedding_swap(const embedding *c, size_t i, size_t j) {
  double *a = c->coordinates + i * c->d, *b = c->coordinates + j * c->d;
  for (size_t k = 0; k < c->d; k++) {
    const double saved = a[k];
    a[k] = b[k], b[k] = saved;
  }
  const int row = c->order[i];
  c->order[i] = c->order[j], c->order[j] = row;
}

/* Quickselect (Hoare). */
void embedding_select(const embedding *c, size_t first, size_t count, size_t middle, size_t input) {
  const ptrdiff_t d = (ptrdiff_t)c->d, target = (ptrdiff_t)middle;
  const double *key = c->coordinates + input;
  for (ptrdiff_t low = (ptrdiff_t)first, high = (ptrdiff_t)(first + count) - 1; low < high;) {
    const double pivot = key[target * d];
    ptrdiff_t i = low, j = high;
    while (i <= j) {
      while (key[i * d] < pivot)
        i++;
      while (pivot < key[j * d])
        j--;
      if (i <= j)
        embedding_swap(c, (size_t)i++, (size_t)j--);
    }
    low = j < target ? i : low;
    high = target < i ? j : high;
  }
}
