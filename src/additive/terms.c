#include "additive/terms.h"

#include <string.h>

/* The subtree at `root` as a kernel that shares the parameters of `k`. Nodes are in prefix order,
 * so it ends at its rightmost leaf. */
static const kernel *extract_subtree(const context *ctx, const kernel *k, size_t root) {
  const kernel_node *last = k->nodes + root;
  while (last->left)
    last = last->right ? last->right : last->left;
  kernel *subtree = ALLOCATE(ctx, kernel, 1);
  *subtree = *k;
  subtree->node_count = last->index + 1 - root;
  subtree->nodes = ALLOCATE(ctx, kernel_node, subtree->node_count);
  for (size_t i = 0; i < subtree->node_count; i++) {
    kernel_node *node = memcpy(subtree->nodes + i, k->nodes + root + i, sizeof *node);
    node->left = node->left ? subtree->nodes + (node->left->index - root) : NULL;
    node->right = node->right ? subtree->nodes + (node->right->index - root) : NULL;
  }
  kernel_finalize(ctx, subtree);
  return subtree;
}

/* The grid of the axes' knots. All other inputs are 1. */
static points build_knot_grid(const context *ctx, const additive_term *term, size_t d) {
  const size_t stride = term->width + MAX_LANES;
  double *x = ALLOCATE(ctx, double, stride *d);
  for (size_t i = 0; i < stride * d; i++)
    x[i] = 1;
  size_t inner = 1;
  for (const axis *a = term->axes; a < term->axes + term->axis_count; inner *= a++->size)
    for (size_t i = 0; i < term->width; i++)
      x[i + a->input * stride] = axis_get_knot(a, i / inner % a->size);
  return (points){term->width, d, stride, x, NULL};
}

static additive_term build_kernel_term(const context *ctx, const gp_problem *problem,
                                       size_t index) {
  const kernel *k = problem->kernel;
  additive_term term = problem->terms[index];
  term.index = index;
  term.kernel = extract_subtree(ctx, k, term.node);
  term.width = term.segment_count = 1;
  for (size_t j = 0; j < term.axis_count; j++) {
    axis_prepare(ctx, term.axes + j);
    term.width *= term.axes[j].size;
    term.segment_count *= j > 0 && term.axes[j].knots ? SPLINE_ORDER : 1;
  }
  term.knots = build_knot_grid(ctx, &term, k->d);
  for (const int *is_free = k->free; is_free < k->nodes[term.node].free; is_free++)
    term.first_parameter += *is_free != 0;
  term.parameter_count = kernel_get_gradient_size(term.kernel);
  return term;
}

static additive_term build_grouping_term(const gp_problem *problem, const grouping *g) {
  return (additive_term){.multiplier_input = NO_INPUT,
                         .level_input = NO_INPUT,
                         .level_count = g->observed_count,
                         .grouping = g,
                         .index = problem->term_count + g->index,
                         .width = g->width,
                         .segment_count = ceil_div(g->width, SPLINE_ORDER),
                         .first_parameter = kernel_get_gradient_size(problem->kernel) +
                                            problem->group_count + g->first_parameter,
                         .parameter_count = effects_count_parameters(g->width)};
}

static bool has_same_levels(const gp_problem *problem, const additive_term *a,
                            const additive_term *b) {
  if (!a->grouping || !b->grouping)
    return a->level_input != NO_INPUT && a->level_input == b->level_input &&
           a->level_count == b->level_count;
  const effect_rows rows = problem->effects.rows;
  return memcmp(rows.levels + a->grouping->index * rows.stride,
                rows.levels + b->grouping->index * rows.stride, problem->x.n * sizeof(int)) == 0;
}

/* Appends those `terms` that are local, or those that are not, to the layout. */
static term_set append_terms(const context *ctx, additive_layout *layout, term_set terms,
                             bool is_local) {
  term_set set = {.terms = layout->all.terms + layout->all.count};
  EACH_TERM (term, terms) {
    if (term->is_local != is_local)
      continue;
    term->first_row = layout->all.width + set.width;
    term->means = allocate_zeros(ctx, term->width);
    set.terms[set.count++] = *term;
    set.width += term->width * term_count_blocks(term);
    layout->segment_count += term->segment_count;
  }
  layout->all.count += set.count, layout->all.width += set.width;
  return set;
}

additive_layout *terms_build_layout(const context *ctx, const gp_problem *problem) {
  const size_t count = problem->term_count + problem->effects.count;
  additive_layout *layout = ALLOCATE(ctx, additive_layout, 1);
  *layout = (additive_layout){.problem = problem,
                              .effects = effects_build_layout(ctx, problem),
                              .all.terms = ALLOCATE(ctx, additive_term, count),
                              .q = problem->p + 1};
  const term_set terms = {.terms = ALLOCATE(ctx, additive_term, count), .count = count};
  const additive_term *largest = NULL;
  for (size_t t = 0; t < count; t++) {
    additive_term *term = terms.terms + t;
    *term = t < problem->term_count
                ? build_kernel_term(ctx, problem, t)
                : build_grouping_term(problem, layout->effects.groupings + t - problem->term_count);
    if (term->level_count > 1 &&
        (!largest || term->width * term->level_count > largest->width * largest->level_count))
      largest = term;
  }
  EACH_TERM (term, terms)
    term->is_local = largest && has_same_levels(problem, term, largest);
  layout->level_count = largest ? largest->level_count : 0;
  layout->local = append_terms(ctx, layout, terms, true);
  layout->global = append_terms(ctx, layout, terms, false);
  layout->height = layout->all.width + layout->q;
  layout->stride = layout->height + SPLINE_ORDER;
  layout->column_count = layout_get_global_column(layout) + layout->global.width + layout->q;
  return layout;
}

size_t term_get_level(const additive_term *term, points x, effect_rows effects, size_t i) {
  if (term->grouping)
    return effects_get_level_index(term->grouping, effects, i);
  const double code =
      term->level_input == NO_INPUT ? 1 : x.x[i + (size_t)term->level_input * x.stride];
  return code >= 1 && code <= (double)term->level_count ? (size_t)code : 0;
}
