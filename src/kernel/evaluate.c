#include "kernel/evaluate.h"

#include <float.h>
#include <math.h>

#include "base/numbers.h"
#include "kernel/levels.h"
#include "kernel/sobolev.h"

/* A derivative in the scaled differences of one leaf: order[k] times in its input position[k]. */
typedef struct {
  unsigned count, total;
  size_t position[2 * MAX_DERIVATIVE + 1];
  unsigned order[2 * MAX_DERIVATIVE + 1];
} leaf_derivative;

/* Adds `increment` to the order at `position`, and returns the previous order. */
static unsigned increment_order(leaf_derivative *alpha, size_t position, unsigned increment) {
  unsigned k = 0;
  while (k < alpha->count && alpha->position[k] != position)
    k++;
  if (k == alpha->count) {
    alpha->position[alpha->count] = position;
    alpha->order[alpha->count++] = 0;
  }
  alpha->order[k] += increment;
  alpha->total += increment;
  return alpha->order[k] - increment;
}

/* Fills `alpha` and returns the chain rule's factor, (-1)^|dy| / prod scale^order. */
static double compute_scaled_derivative(const kernel_node *leaf, const derivative *requested,
                                        leaf_derivative *alpha) {
  double factor = 1;
  alpha->count = alpha->total = 0;
  for (unsigned k = 0; k < requested->count; k++)
    for (size_t j = 0; j < leaf->input_count; j++)
      if ((size_t)leaf->inputs[j] == requested->parts[k].input) {
        const unsigned order = requested->parts[k].dx + requested->parts[k].dy;
        increment_order(alpha, j, order);
        factor *= power(-1, requested->parts[k].dy) / power(leaf_get_scale(leaf, j), order);
      }
  return factor;
}

/* Advances to the next multi-index with multi_index[k] <= limit[k]. Returns false after the
 * last. */
static bool advance_multi_index(unsigned count, const unsigned *limit, unsigned *multi_index) {
  for (unsigned k = 0; k < count; k++) {
    if (multi_index[k]++ < limit[k])
      return true;
    multi_index[k] = 0;
  }
  return false;
}

/* One term of the Leibniz rule: the left factor gets `left_orders` (dx then dy, per part) and the
 * right factor the remainder. Returns the term's coefficient. */
static double split_derivative(const derivative *total, const unsigned *left_orders,
                               derivative *left, derivative *right) {
  double coefficient = 1;
  left->count = right->count = 0;
  for (unsigned k = 0; k < total->count; k++) {
    const unsigned dx = left_orders[2 * k], dy = left_orders[2 * k + 1];
    coefficient *= binomial(total->parts[k].dx, dx) * binomial(total->parts[k].dy, dy);
    left->parts[left->count] = right->parts[right->count] = total->parts[k];
    left->parts[left->count].dx = dx, left->parts[left->count].dy = dy;
    right->parts[right->count].dx -= dx, right->parts[right->count].dy -= dy;
    left->count += dx + dy > 0;
    right->count += right->parts[right->count].dx + right->parts[right->count].dy > 0;
  }
  return coefficient;
}

/* The derivative in `first_input` is c d/du - s d/dv, and that in the other input s d/du + c d/dv.
 * Expands `requested` in these: weights[k] multiplies the term of order k in v. Returns the total
 * order. */
static unsigned rotate_derivative(const derivative *requested, size_t first_input, double c,
                                  double s, double *weights) {
  unsigned total_order = 0;
  weights[0] = 1;
  for (unsigned k = 0; k < requested->count; k++)
    for (unsigned r = 0; r < requested->parts[k].dx + requested->parts[k].dy; r++) {
      const double sign = r < requested->parts[k].dx ? 1 : -1;
      const bool is_first = requested->parts[k].input == first_input;
      weights[++total_order] = 0;
      for (unsigned j = total_order + 1; j-- > 0;)
        weights[j] = sign * ((is_first ? c : s) * weights[j] +
                             (j > 0 ? (is_first ? -s : c) * weights[j - 1] : 0));
    }
  return total_order;
}

/* False if the derivative is zero because the node ignores one of its inputs. */
static bool uses_derivative_inputs(const kernel_node *node, const derivative *requested) {
  for (unsigned k = 0; k < requested->count; k++)
    if (!node->uses[requested->parts[k].input])
      return false;
  return true;
}

/* A Markov factor is a kernel in one input with up to three states: exp(-z) times 1, 1 + z or 1 + z
 * + z^2/3. It underflows to zero from z = MAX_DECAY_EXPONENT on, where a product of
 * MAX_MARKOV_FACTORS such polynomials is still finite. */
enum { MAX_DECAY_EXPONENT = 1500, MAX_MARKOV_FACTORS = 48 };

/* The number of factors of a node; infinite unless all are Markov factors. */
static double count_markov_factors(const kernel_node *node) {
  if (node->kind == NODE_PRODUCT) {
    const double right = count_markov_factors(node->right);
    return isinf(right) ? right : right + count_markov_factors(node->left);
  }
  if (node->kind != NODE_LEAF || node->input_count != 1 || !node->family->get_markov_size ||
      leaf_shape_is_free(node))
    return INFINITY;
  double rate;
  const double state_size = node->family->get_markov_size(leaf_get_shape(node), &rate);
  return state_size == 1 || state_size == 2 || state_size == 3 ? 1 : INFINITY;
}

#define ARITHMETIC_BODY "kernel/evaluate_body.h"
#include "kernel/arithmetic.h"

void kernel_evaluate(evaluator *m, const pairs *p, const derivative *requested, bool gradient) {
  static void (*const dispatch_table[ARITHMETIC_COUNT])(
      evaluator *, const pairs *, const derivative *, bool) = ARITHMETIC_TABLE(evaluate_root);
  dispatch_table[m->arithmetic](m, p, requested, gradient);
}

static const void *create_leaf_table(const context *ctx, const kernel_node *leaf, bool use_mpfr,
                                     mpfr_prec_t bits) {
  if (leaf->family->form == FORM_LEVELS)
    return levels_create_table(ctx, leaf);
  if (leaf->family->form != FORM_SOBOLEV)
    return use_mpfr && leaf->family->prepare
               ? leaf->family->prepare(ctx, leaf_get_shape(leaf), bits)
               : NULL;
  const unsigned order = (unsigned)leaf_get_shape(leaf), period = sobolev_get_period(order);
  mpfr_srcptr table = sobolev_create_table(ctx, order, bits);
  if (use_mpfr)
    return table;
  double *rounded = ALLOCATE(ctx, double, period *period);
  for (unsigned i = 0; i < period * period; i++)
    rounded[i] = mpfr_get_d(table + i, MPFR_RNDN);
  return rounded;
}

static evaluator *create_evaluators(const context *ctx, const kernel *k, bool use_mpfr,
                                    mpfr_prec_t bits) {
  const void **tables = ALLOCATE(ctx, const void *, k->node_count);
  for (size_t i = 0; i < k->node_count; i++)
    tables[i] =
        k->nodes[i].kind == NODE_LEAF ? create_leaf_table(ctx, k->nodes + i, use_mpfr, bits) : NULL;

  const size_t gradient_size = kernel_get_gradient_size(k),
               strip_count = 1 + gradient_size + k->nodes->scratch_strips;
  mpfr_srcptr exp_table = use_mpfr ? exp_table_create(ctx, bits) : NULL;
  evaluator *evaluators = ALLOCATE(ctx, evaluator, (size_t)ctx->threads);
  for (evaluator *m = evaluators; m < evaluators + ctx->threads; m++) {
    *m = (evaluator){
        .kernel = k, .arithmetic = use_mpfr ? ARITHMETIC_MP : ctx->isa, .tables = tables};
    if (use_mpfr) {
      m->registers = mp_allocate(ctx, REGISTER_COUNT + strip_count, bits);
      m->exp_table = exp_table;
      m->value = m->registers + REGISTER_COUNT;
      m->scratch = m->registers + REGISTER_COUNT + 1;
    } else {
      double *memory = ALLOCATE(ctx, double, strip_count *STRIP_LENGTH);
      m->value = memory;
      m->gradient = memory + STRIP_LENGTH;
      m->scratch = memory + (1 + gradient_size) * STRIP_LENGTH;
    }
  }
  return evaluators;
}

evaluator *evaluators_create_double(const context *ctx, const kernel *k) {
  return create_evaluators(ctx, k, false, DBL_MANT_DIG);
}

evaluator *evaluators_create_mp(const context *ctx, const kernel *k, mpfr_prec_t bits) {
  return create_evaluators(ctx, k, true, bits);
}

mp_points mp_points_create(const context *ctx, points source, mpfr_prec_t bits) {
  mpfr_ptr x = mp_allocate(ctx, source.n * source.d, bits);
  for (size_t j = 0; j < source.d; j++)
    for (size_t i = 0; i < source.n; i++)
      mpfr_set_d(x + i + j * source.n, source.x[i + j * source.stride], MPFR_RNDN);
  return (mp_points){source, x};
}

mpfr_srcptr kernel_evaluate_mp(evaluator *m, const mp_points *x, size_t i, const mp_points *y,
                               size_t j) {
  const pairs pair = {
      .count = 1, .x = x->x + i, .y = y->x + j, .x_stride = x->rounded.n, .y_stride = y->rounded.n};
  const derivative requested = get_pair_derivative(x->rounded, i, y->rounded, j);
  kernel_evaluate(m, &pair, &requested, false);
  return m->value;
}

double kernel_estimate_operations_mp(const kernel *k) { return 40 * k->cost; }
