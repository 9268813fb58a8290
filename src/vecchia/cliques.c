#include "vecchia/cliques.h"

#include <stdint.h>
#include <string.h>

#include "base/linalg.h"
#include "base/parallel.h"

static cell get_clique_cell(const clique_tree *t, const clique *c) {
  return t->partition->cells[c->cell];
}

typedef struct {
  size_t *first, *end; /* per variable: the range of positions whose cells use it */
  size_t *local_index; /* per variable: its index in the current clique, or SIZE_MAX */
  size_t *pending;     /* the current clique's variables, with duplicates */
} tree_builder;

/* Deduplicates the pending variables, with the separator (those used outside the cell) first. */
static void fill_clique(const context *ctx, clique_tree *t, clique *c, tree_builder *builder,
                        size_t count) {
  const cell clique_cell = get_clique_cell(t, c);
  c->variables = ALLOCATE(ctx, size_t, count);
  for (int is_eliminated = 0; is_eliminated < 2; is_eliminated++)
    for (const size_t *v = builder->pending; v < builder->pending + count; v++) {
      const bool is_internal = *v >= t->q && builder->first[*v] >= clique_cell.first &&
                               builder->end[*v] <= clique_cell.first + clique_cell.count;
      if (builder->local_index[*v] == SIZE_MAX && is_internal == is_eliminated) {
        c->variables[builder->local_index[*v] = c->size++] = *v;
        c->eliminated_count += (size_t)is_eliminated;
      }
    }
  for (clique *child = t->cliques + c->child; c->child && child < t->cliques + c->child + 2;
       child++) {
    child->parent_indices = ALLOCATE(ctx, size_t, child->size - child->eliminated_count);
    for (size_t i = 0; i < child->size - child->eliminated_count; i++)
      child->parent_indices[i] = builder->local_index[child->variables[i]];
  }
  for (size_t i = 0; i < c->size; i++)
    builder->local_index[c->variables[i]] = SIZE_MAX;
  t->panel_size += c->size * c->eliminated_count;
}

clique_tree cliques_build_tree(const context *ctx, const partition *p, size_t q,
                               const knot_assignment *assignment) {
  const size_t variable_count = q + assignment->knot_count;
  clique_tree t = {p, q, variable_count, 1, 0, ALLOCATE(ctx, clique, p->cell_count)};
  size_t *offsets = ALLOCATE(ctx, size_t, p->cell_count + 1);
  offsets[0] = 0;
  for (size_t i = 0; i < p->cell_count; i++)
    offsets[i + 1] =
        min_size(assignment->total, offsets[i] + max_size((size_t)assignment->counts[i], 1) - 1);
  tree_builder builder = {
      ALLOCATE(ctx, size_t, variable_count), ALLOCATE(ctx, size_t, variable_count),
      ALLOCATE(ctx, size_t, variable_count), ALLOCATE(ctx, size_t, 2 * q + assignment->total)};
  for (size_t v = 0; v < variable_count; v++)
    builder.first[v] = builder.local_index[v] = SIZE_MAX, builder.end[v] = 0;

  t.cliques[0] = (clique){.cell = 0};
  for (size_t index = 0; index < t.count; index++) {
    clique *c = t.cliques + index;
    const cell clique_cell = get_clique_cell(&t, c);
    c->child = clique_cell.child && assignment->counts[c->cell] == 0 ? t.count : 0;
    for (size_t side = 0; c->child && side < 2; side++)
      t.cliques[t.count++] = (clique){.cell = clique_cell.child + side, .parent = index};
    for (size_t i = offsets[c->cell]; i < offsets[c->cell + 1]; i++) {
      const size_t v = q + (size_t)assignment->knots[i];
      builder.first[v] = min_size(builder.first[v], clique_cell.first);
      builder.end[v] = max_size(builder.end[v], clique_cell.first + clique_cell.count);
    }
  }
  for (clique *c = t.cliques + t.count; c-- > t.cliques;) {
    size_t count = 0;
    for (; !c->child && count < q; count++)
      builder.pending[count] = count;
    for (size_t i = offsets[c->cell]; i < offsets[c->cell + 1]; i++)
      builder.pending[count++] = q + (size_t)assignment->knots[i];
    for (const clique *child = t.cliques + c->child; c->child && child < t.cliques + c->child + 2;
         child++)
      for (size_t i = 0; i < child->size - child->eliminated_count; i++)
        builder.pending[count++] = child->variables[i];
    fill_clique(ctx, &t, c, &builder, count);
  }
  return t;
}

void cliques_assign_panels(clique_tree *t, double *panels) {
  for (clique *c = t->cliques; c < t->cliques + t->count;
       panels += c->size * c->eliminated_count, c++)
    c->panel = panels;
}

size_t cliques_find_leaf(const clique_tree *t, size_t position) {
  size_t index = 0;
  for (size_t child; (child = t->cliques[index].child);)
    index = child + (position >= get_clique_cell(t, t->cliques + child + 1).first);
  return index;
}

/* A pass processes one depth at a time. Each clique produces a matrix for the next depth. */
typedef struct {
  const clique_tree *t;
  const clique_callbacks *callbacks;
  size_t *clique_indices; /* at the current depth */
  double **matrices, *log_determinants;
  const context *memory[2]; /* of the matrices, for even and odd depths */
} pass;

static pass start_pass(const context *ctx, const clique_tree *t,
                       const clique_callbacks *callbacks) {
  return (pass){t,
                callbacks,
                ALLOCATE(ctx, size_t, t->count),
                ALLOCATE(ctx, double *, t->count),
                allocate_zeros(ctx, t->count),
                {ctx->create_child(ctx), ctx->create_child(ctx)}};
}

static void finalize_pass(const context *ctx, const pass *p, size_t mark) {
  p->memory[0]->release(p->memory[0], 0);
  p->memory[1]->release(p->memory[1], 0);
  ctx->release(ctx, mark);
}

static void process_depth(const context *ctx, const pass *p, size_t depth, const bool *requested,
                          bool is_bottom_up, step_fn *step) {
  const context *memory = p->memory[depth % 2];
  memory->release(memory, 0);
  size_t count = 0;
  double cost = 0;
  for (size_t index = 0; index < p->t->count; index++) {
    const clique *c = p->t->cliques + index;
    const cell clique_cell = get_clique_cell(p->t, c);
    if (clique_cell.depth != depth || (requested && !requested[index]))
      continue;
    const size_t order = is_bottom_up ? c->size - c->eliminated_count
                         : c->child   ? c->size - p->t->q
                                      : 0;
    p->matrices[index] = ALLOCATE(memory, double, order *order);
    p->clique_indices[count++] = index;
    cost += (double)(c->size * c->size) *
            ((double)c->size / 8 + (double)(c->child ? 0 : clique_cell.count));
  }
  parallel_run_steps(ctx, count, p->callbacks->cost * cost / (double)max_size(count, 1), step, p);
}

static size_t count_depths(const clique_tree *t) {
  return get_clique_cell(t, t->cliques + t->count - 1).depth + 1;
}

static void eliminate_clique(const context *ctx, const void *data, size_t task) {
  const pass *p = data;
  const size_t index = p->clique_indices[task];
  const clique *c = p->t->cliques + index;
  const size_t size = c->size, eliminated_count = c->eliminated_count,
               separator_size = size - eliminated_count;
  double *precision = allocate_zeros(ctx, size * size), *diagonal_block = c->panel + separator_size;
  p->log_determinants[index] = p->callbacks->add_precision(ctx, p->callbacks->job, c, precision);
  symmetrize_from_lower(size, precision, size);
  for (size_t child = c->child; c->child && child < c->child + 2; child++) {
    const clique *child_clique = p->t->cliques + child;
    const size_t child_separator_size = child_clique->size - child_clique->eliminated_count;
    for (size_t j = 0; j < child_separator_size; j++)
      for (size_t i = 0; i < child_separator_size; i++)
        precision[child_clique->parent_indices[i] + child_clique->parent_indices[j] * size] +=
            p->matrices[child][i + j * child_separator_size];
  }
  memcpy(c->panel, precision + separator_size * size, size * eliminated_count * sizeof(double));
  p->log_determinants[index] +=
      cholesky_factorize(ctx, eliminated_count, diagonal_block, size) == STATUS_OK
          ? cholesky_compute_log_determinant(eliminated_count, diagonal_block, size)
          : NAN;
  solve_triangular_right(ctx, TRANSPOSED, eliminated_count, diagonal_block, size, separator_size,
                         c->panel, size);
  update_symmetric_rank_k(ctx, PLAIN, separator_size, eliminated_count, -1, c->panel, size, 1,
                          precision, size);
  copy_lower_triangle(separator_size, precision, size, p->matrices[index], separator_size);
  symmetrize_from_lower(separator_size, p->matrices[index], separator_size);
}

double cliques_eliminate(const context *ctx, const clique_tree *t,
                         const clique_callbacks *callbacks, double *gram) {
  const size_t mark = ctx->mark(ctx);
  const pass p = start_pass(ctx, t, callbacks);
  for (size_t depth = count_depths(t); depth-- > 0;)
    process_depth(ctx, &p, depth, NULL, true, eliminate_clique);
  memcpy(gram, p.matrices[0], t->q * t->q * sizeof *gram);
  double sum = 0;
  for (size_t index = 0; index < t->count; index++)
    sum += p.log_determinants[index];
  finalize_pass(ctx, &p, mark);
  return sum;
}

/* Given the separator knots s, the eliminated knots have mean -G's and covariance (L L')^-1, where
 * G = P L^-1 and the panel is [P; L]. */
static void propagate_covariance(const context *ctx, const void *data, size_t task) {
  const pass *p = data;
  const size_t index = p->clique_indices[task], q = p->t->q;
  const clique *c = p->t->cliques + index;
  if (p->callbacks->skips_covariance) {
    p->callbacks->visit(ctx, p->callbacks->job, c, NULL);
    return;
  }
  const size_t size = c->size - q, eliminated_count = c->eliminated_count,
               separator_size = size - eliminated_count;
  const size_t parent_size = p->t->cliques[c->parent].size - q;
  double *covariance = c->child ? p->matrices[index] : ALLOCATE(ctx, double, size *size);
  for (size_t j = 0; j < separator_size; j++)
    for (size_t i = 0; i < separator_size; i++)
      covariance[i + j * size] =
          p->matrices[c->parent]
                     [c->parent_indices[q + i] - q + (c->parent_indices[q + j] - q) * parent_size];

  const size_t mark = ctx->mark(ctx);
  const double *l = c->panel + q + separator_size;
  double *inverse = create_identity_rows(ctx, eliminated_count, eliminated_count),
         *gain = ALLOCATE(ctx, double, eliminated_count *separator_size);
  double *cross_block = covariance + separator_size,
         *diagonal_block = cross_block + separator_size * size;
  transpose_matrix(separator_size, eliminated_count, c->panel + q, c->size, gain, eliminated_count);
  solve_triangular_left(ctx, TRANSPOSED, eliminated_count, l, c->size, separator_size, gain,
                        eliminated_count);
  solve_triangular_right(ctx, TRANSPOSED, eliminated_count, l, c->size, eliminated_count, inverse,
                         eliminated_count);
  multiply_matrices(ctx, PLAIN, PLAIN, eliminated_count, separator_size, separator_size, -1, gain,
                    eliminated_count, covariance, size, 0, cross_block, size);
  update_symmetric_rank_k(ctx, PLAIN, eliminated_count, eliminated_count, 1, inverse,
                          eliminated_count, 0, diagonal_block, size);
  multiply_matrices(ctx, PLAIN, TRANSPOSED, eliminated_count, eliminated_count, separator_size, -1,
                    cross_block, size, gain, eliminated_count, 1, diagonal_block, size);
  symmetrize_from_lower(size, covariance, size);
  ctx->release(ctx, mark);
  p->callbacks->visit(ctx, p->callbacks->job, c, covariance);
}

void cliques_visit(const context *ctx, const clique_tree *t, const clique_callbacks *callbacks,
                   bool *requested) {
  const size_t mark = ctx->mark(ctx);
  const pass p = start_pass(ctx, t, callbacks);
  for (size_t index = t->count; requested && index-- > 1;)
    requested[t->cliques[index].parent] |= requested[index];
  for (size_t depth = 0; depth < count_depths(t); depth++)
    process_depth(ctx, &p, depth, requested, false, propagate_covariance);
  finalize_pass(ctx, &p, mark);
}

static void solve_clique(const context *ctx, const clique *c, bool is_backward, size_t width,
                         double *x) {
  const size_t mark = ctx->mark(ctx), eliminated_count = c->eliminated_count,
               separator_size = c->size - eliminated_count;
  double *gathered = gather_columns(ctx, width, x, c->variables, c->size),
         *eliminated = gathered + separator_size * width;
  if (is_backward)
    multiply_matrices(ctx, PLAIN, PLAIN, width, eliminated_count, separator_size, -1, gathered,
                      width, c->panel, c->size, 1, eliminated, width);
  solve_triangular_right(ctx, is_backward ? PLAIN : TRANSPOSED, eliminated_count,
                         c->panel + separator_size, c->size, width, eliminated, width);
  if (!is_backward)
    multiply_matrices(ctx, PLAIN, TRANSPOSED, width, separator_size, eliminated_count, -1,
                      eliminated, width, c->panel, c->size, 1, gathered, width);
  scatter_columns(width, gathered, c->variables, c->size, x);
  ctx->release(ctx, mark);
  ctx->poll();
}

void cliques_solve_backward(const context *ctx, const clique_tree *t, size_t width, double *x) {
  for (size_t index = 0; index < t->count; index++)
    solve_clique(ctx, t->cliques + index, true, width, x);
}

void cliques_solve_forward(const context *ctx, const clique_tree *t, size_t width, double *x) {
  for (size_t index = t->count; index-- > 0;)
    solve_clique(ctx, t->cliques + index, false, width, x);
}
