/* In high dimensions a k-d tree cannot prune, so each search stops after a fixed number of leaves.
 * That keeps the total time linear, and matters only if all points are about equidistant. */
#include "kernel/tree.h"

#include <string.h>

enum { MAX_LEAF_SIZE = 12, LEAVES_PER_NEIGHBOUR = 4 };

static void split_range(const context *ctx, const embedding *c, size_t first, size_t count,
                        double *bounds) {
  if (count <= 2)
    return;
  if (count > 50000)
    ctx->poll();
  embedding_compute_box(c, first, count, bounds);
  size_t widest_input = 0;
  for (size_t j = 1; j < c->d; j++)
    if (fmin(bounds[c->d + j] - bounds[j], c->max_difference[j]) >
        fmin(bounds[c->d + widest_input] - bounds[widest_input], c->max_difference[widest_input]))
      widest_input = j;
  embedding_select(c, first, count, first + count / 2, widest_input);
  split_range(ctx, c, first, count / 2, bounds);
  split_range(ctx, c, first + count / 2, count - count / 2, bounds);
}

void tree_compute_order(const context *ctx, points x, metric m, int *order) {
  const size_t mark = ctx->mark(ctx);
  const embedding c = embedding_create(ctx, x, m, NULL);
  split_range(ctx, &c, 0, x.n, ALLOCATE(ctx, double, 2 * x.d));
  memcpy(order, c.order, x.n * sizeof *order);
  ctx->release(ctx, mark);
}

typedef struct {
  size_t node, first, count;
} subtree;

static subtree get_child(subtree b, size_t side) {
  return (subtree){2 * b.node + side, b.first + side * (b.count / 2), (b.count + side) / 2};
}

static size_t count_nodes(size_t n) {
  size_t count = 2;
  for (; n > MAX_LEAF_SIZE; n = (n + 1) / 2)
    count *= 2;
  return count;
}

static void fill_boxes(const tree *t, subtree b) {
  const size_t size = 2 * t->embedding.d;
  double *bounds = t->boxes + size * b.node;
  if (b.count <= MAX_LEAF_SIZE) {
    embedding_compute_box(&t->embedding, b.first, b.count, bounds);
    return;
  }
  fill_boxes(t, get_child(b, 0));
  fill_boxes(t, get_child(b, 1));
  embedding_merge_boxes(&t->embedding, t->boxes + size * 2 * b.node,
                        t->boxes + size * (2 * b.node + 1), bounds);
}

tree tree_create(const context *ctx, points x, metric m, const int *order) {
  const tree t = {embedding_create(ctx, x, m, order),
                  ALLOCATE(ctx, double, 2 * x.d * count_nodes(x.n))};
  fill_boxes(&t, (subtree){1, 0, x.n});
  return t;
}

typedef struct {
  const tree *t;
  box point;
  int excluded_row;
  size_t k, remaining_leaves;
  size_t *rows;      /* sorted by distance */
  double *distances; /* increasing; initially infinite */
} neighbour_search;

static double compute_node_distance(const neighbour_search *s, size_t node) {
  const double *low = s->t->boxes + 2 * s->t->embedding.d * node;
  return compute_squared_distance(&s->t->embedding, s->point, (box){low, low + s->t->embedding.d});
}

static void search_subtree(neighbour_search *s, subtree b) {
  const embedding *c = &s->t->embedding;
  const double *max_distance = s->distances + s->k - 1;
  if (b.count <= MAX_LEAF_SIZE) {
    s->remaining_leaves -= s->remaining_leaves > 0;
    for (size_t i = b.first; i < b.first + b.count; i++) {
      const double distance = compute_squared_distance(c, s->point, embedding_get_point(c, i));
      if (distance >= *max_distance || c->order[i] == s->excluded_row)
        continue;
      size_t slot = s->k - 1;
      for (; slot > 0 && s->distances[slot - 1] > distance; slot--) {
        s->distances[slot] = s->distances[slot - 1];
        s->rows[slot] = s->rows[slot - 1];
      }
      s->distances[slot] = distance;
      s->rows[slot] = (size_t)c->order[i];
    }
    return;
  }
  const double child_distances[2] = {compute_node_distance(s, 2 * b.node),
                                     compute_node_distance(s, 2 * b.node + 1)};
  for (size_t visit = 0; visit < 2; visit++) {
    const size_t side = (child_distances[1] < child_distances[0]) ^ visit;
    if (child_distances[side] < *max_distance && (s->remaining_leaves > 0 || isinf(*max_distance)))
      search_subtree(s, get_child(b, side));
  }
}

size_t *tree_find_nearest(const context *ctx, const tree *t, const double *point, int excluded_row,
                          size_t k) {
  neighbour_search s = {t,
                        {point, point},
                        excluded_row,
                        k,
                        LEAVES_PER_NEIGHBOUR * k,
                        ALLOCATE(ctx, size_t, k),
                        ALLOCATE(ctx, double, k)};
  for (size_t i = 0; i < k; i++)
    s.rows[i] = 0, s.distances[i] = INFINITY;
  if (k > 0)
    search_subtree(&s, (subtree){1, 0, t->embedding.n});
  return s.rows;
}
