#include "kernel/partition.h"

#include <limits.h>
#include <string.h>

#include "base/parallel.h"

/* The input with the largest variance, which is less sensitive to outliers than the range. */
static size_t select_split_input(const embedding *c, cell current_cell) {
  const double *first = c->coordinates + current_cell.first * c->d;
  size_t best_input = 0;
  double max_variance = 0;
  for (size_t j = 0; j < c->d; j++) {
    double sum = 0, squares = 0;
    for (size_t i = 0; i < current_cell.count; i++) {
      const double shift = first[j + i * c->d] - first[j];
      sum += shift, squares += shift * shift;
    }
    const double mean = sum / (double)current_cell.count;
    const double variance = fmin(squares / (double)current_cell.count - mean * mean,
                                 c->max_difference[j] * c->max_difference[j] / 4);
    if (variance > max_variance)
      max_variance = variance, best_input = j;
  }
  return best_input;
}

/* Reorders a cell and returns the size of its left child: `target_size`, or the nearest size that
 * does not separate equal values. */
static size_t split_cell(const embedding *c, cell current_cell, size_t target_size) {
  const size_t input = select_split_input(c, current_cell),
               middle = current_cell.first + target_size,
               end = current_cell.first + current_cell.count;
  const double *key = c->coordinates + input;
  embedding_select(c, current_cell.first, current_cell.count, middle, input);
  const double value = key[middle * c->d];
  size_t low = middle, high = middle;
  for (size_t i = middle; i-- > current_cell.first;)
    if (key[i * c->d] == value)
      embedding_swap(c, i, --low);
  for (size_t i = middle; low < middle && i < end; i++)
    if (key[i * c->d] == value)
      embedding_swap(c, i, high++);
  if (low == current_cell.first && high == end)
    return target_size;
  return (high == end || (low > current_cell.first && middle - low <= high - middle) ? low : high) -
         current_cell.first;
}

static void add_children(partition *p, size_t index, size_t left_size) {
  const cell current_cell = p->cells[index];
  p->cells[index].child = p->cell_count;
  p->cells[p->cell_count++] = (cell){current_cell.first, left_size, 0, current_cell.depth + 1};
  p->cells[p->cell_count++] = (cell){current_cell.first + left_size, current_cell.count - left_size,
                                     0, current_cell.depth + 1};
}

static void fill_boxes(const context *ctx, partition *p) {
  const size_t size = 2 * p->embedding.d;
  p->boxes = ALLOCATE(ctx, double, size * p->cell_count);
  for (size_t index = p->cell_count; index-- > 0;) {
    const cell current_cell = p->cells[index];
    const double *left = p->boxes + current_cell.child * size;
    if (current_cell.child)
      embedding_merge_boxes(&p->embedding, left, left + size, p->boxes + index * size);
    else
      embedding_compute_box(&p->embedding, current_cell.first, current_cell.count,
                            p->boxes + index * size);
  }
}

typedef struct {
  const embedding *embedding;
  const cell *cells;
  size_t block_size, leaf_size, *left_sizes;
} level_job;

static void split_level_cell(const void *data, size_t index, size_t thread) {
  (void)thread;
  const level_job *job = data;
  const cell current_cell = job->cells[index];
  const size_t block_count = max_size(2, ceil_div(current_cell.count, job->block_size));
  job->left_sizes[index] = current_cell.count > job->leaf_size
                               ? split_cell(job->embedding, current_cell,
                                            current_cell.count * (block_count / 2) / block_count)
                               : 0;
}

partition partition_build(const context *ctx, points x, metric m, size_t block_size,
                          size_t leaf_size) {
  partition p = {embedding_create(ctx, x, m, NULL), 1, &(cell){0, x.n, 0, 0}, NULL};
  for (size_t first = 0, end = 1; first < end; first = end, end = p.cell_count) {
    const size_t count = end - first;
    p.cells = memcpy(ALLOCATE(ctx, cell, end + 2 * count), p.cells, end * sizeof(cell));
    const size_t mark = ctx->mark(ctx);
    const level_job job = {&p.embedding, p.cells + first, block_size, leaf_size,
                           ALLOCATE(ctx, size_t, count)};
    parallel_for(ctx, count, 10 * (double)(p.cells[first].count * x.d), split_level_cell, &job);
    for (size_t i = 0; i < count; i++)
      if (job.left_sizes[i] > 0)
        add_children(&p, first + i, job.left_sizes[i]);
    ctx->release(ctx, mark);
    ctx->poll();
  }
  fill_boxes(ctx, &p);
  return p;
}

partition partition_restore(const context *ctx, points x, metric m, const int *order,
                            const int *left_sizes, size_t cell_count) {
  partition p = {embedding_create(ctx, x, m, order), 1, ALLOCATE(ctx, cell, cell_count + 1), NULL};
  p.cells[0] = (cell){0, x.n, 0, 0};
  for (size_t index = 0; index < p.cell_count && p.cell_count + 2 <= cell_count; index++)
    if (left_sizes[index] > 0 && (size_t)left_sizes[index] < p.cells[index].count)
      add_children(&p, index, (size_t)left_sizes[index]);
  fill_boxes(ctx, &p);
  return p;
}

size_t partition_list_cells(const partition *p, size_t index, size_t max_rows, size_t *out) {
  const cell current_cell = p->cells[index];
  if (current_cell.child && current_cell.count > max_rows) {
    const size_t left_count = partition_list_cells(p, current_cell.child, max_rows, out);
    return left_count +
           partition_list_cells(p, current_cell.child + 1, max_rows, out ? out + left_count : NULL);
  }
  if (out)
    *out = index;
  return 1;
}

ranking partition_rank_cells(const context *ctx, const partition *p, int *position_ranks) {
  int *cell_ranks = ALLOCATE(ctx, int, p->cell_count);
  for (size_t index = p->cell_count; index-- > 0;) {
    const cell current_cell = p->cells[index];
    const int *ranks =
        current_cell.child ? cell_ranks + current_cell.child : position_ranks + current_cell.first;
    cell_ranks[index] = INT_MAX;
    for (size_t i = 0; i < (current_cell.child ? 2 : current_cell.count); i++)
      cell_ranks[index] = ranks[i] < cell_ranks[index] ? ranks[i] : cell_ranks[index];
  }
  return (ranking){position_ranks, cell_ranks};
}

/* A binary min-heap on `distance`, whose capacity doubles when it is full. */
typedef struct {
  double distance;
  size_t index;
} heap_entry;

typedef struct {
  heap_entry *entries;
  size_t count, capacity;
} heap;

static void heap_push(const context *ctx, heap *h, double distance, size_t index) {
  if (h->count == h->capacity) {
    h->capacity = 2 * h->capacity + 64;
    heap_entry *resized = ALLOCATE(ctx, heap_entry, h->capacity);
    h->entries = h->count ? memcpy(resized, h->entries, h->count * sizeof(heap_entry)) : resized;
  }
  size_t slot = h->count++;
  for (; slot > 0 && h->entries[(slot - 1) / 2].distance > distance; slot = (slot - 1) / 2)
    h->entries[slot] = h->entries[(slot - 1) / 2];
  h->entries[slot] = (heap_entry){distance, index};
}

static heap_entry heap_pop(heap *h) {
  const heap_entry top = h->entries[0], last = h->entries[--h->count];
  size_t slot = 0;
  for (size_t child = 1; child < h->count; slot = child, child = 2 * slot + 1) {
    child += child + 1 < h->count && h->entries[child + 1].distance < h->entries[child].distance;
    if (h->entries[child].distance >= last.distance)
      break;
    h->entries[slot] = h->entries[child];
  }
  h->entries[slot] = last;
  return top;
}

static bool has_candidates(search_filter filter, size_t first, size_t count, int min_rank) {
  return (first < filter.skip_first || first + count > filter.skip_end) &&
         min_rank < filter.rank_limit;
}

/* In high dimensions bounding boxes prune little, so a search stops after visiting this many
 * positions per requested neighbour. That keeps the total time linear. */
enum { MAX_VISITS_PER_NEIGHBOUR = 24 };

size_t partition_find_nearest(const context *ctx, const partition *p, box query,
                              search_filter filter, size_t k, size_t *positions) {
  const size_t mark = ctx->mark(ctx);
  const ranking *ranks = filter.ranks;
  heap frontier = {NULL, 0, 0}, neighbours = frontier; /* `neighbours` has negated keys */
  heap_push(ctx, &frontier, 0, 0);
  for (size_t visited_count = 0;
       frontier.count > 0 && visited_count < MAX_VISITS_PER_NEIGHBOUR * k;) {
    const heap_entry next = heap_pop(&frontier);
    const cell current_cell = p->cells[next.index];
    if (neighbours.count == k && next.distance >= -neighbours.entries->distance)
      break;
    for (size_t index = current_cell.child; current_cell.child && index < current_cell.child + 2;
         index++)
      if (has_candidates(filter, p->cells[index].first, p->cells[index].count,
                         ranks ? ranks->cell_ranks[index] : INT_MIN))
        heap_push(ctx, &frontier,
                  compute_squared_distance(&p->embedding, query, partition_get_box(p, index)),
                  index);
    for (size_t i = current_cell.first;
         !current_cell.child && i < current_cell.first + current_cell.count; i++) {
      if (!has_candidates(filter, i, 1, ranks ? ranks->position_ranks[i] : INT_MIN))
        continue;
      const double distance =
          compute_squared_distance(&p->embedding, query, embedding_get_point(&p->embedding, i));
      visited_count++;
      if (neighbours.count == k && distance < -neighbours.entries->distance)
        heap_pop(&neighbours);
      if (neighbours.count < k)
        heap_push(ctx, &neighbours, -distance, i);
    }
  }
  const size_t count = neighbours.count;
  for (size_t i = count; i-- > 0;)
    positions[i] = heap_pop(&neighbours).index;
  ctx->release(ctx, mark);
  return count;
}

size_t partition_find_nearest_cells(const context *ctx, const partition *p, box query,
                                    size_t max_rows, size_t k, size_t *cells, double *distances) {
  const size_t mark = ctx->mark(ctx);
  size_t count = 0;
  heap frontier = {NULL, 0, 0};
  heap_push(ctx, &frontier, 0, 0);
  while (frontier.count > 0 && count < k) {
    const heap_entry next = heap_pop(&frontier);
    const cell current_cell = p->cells[next.index];
    if (!current_cell.child || current_cell.count <= max_rows)
      cells[count] = next.index, distances[count++] = next.distance;
    else
      for (size_t index = current_cell.child; index < current_cell.child + 2; index++)
        heap_push(ctx, &frontier,
                  compute_squared_distance(&p->embedding, query, partition_get_box(p, index)),
                  index);
  }
  ctx->release(ctx, mark);
  return count;
}
