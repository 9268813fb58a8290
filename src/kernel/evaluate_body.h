/* Recursive evaluation of a kernel tree, for one arithmetic. Each node writes one strip of values
 * and, if `gradient` is not NULL, one more strip for each of its free parameters. */
#include "kernel/leaf_body.h"

TARGET static void NAME(evaluate_node)(evaluator *m, const kernel_node *node, const pairs *p,
                                       const derivative *requested, number *value, number *gradient,
                                       number *scratch);

/* out = c a b if `is_first_term`, else out += c a b. */
TARGET static void NAME(add_product)(evaluator *m, size_t count, bool is_first_term, double c,
                                     const number *a, const number *b, number *out) {
  if (is_first_term && c == 1)
    EACH (i, count)
      store(out + i, mul(load(a + i), load(b + i)));
  else if (is_first_term)
    EACH (i, count)
      store(out + i, mul_scalar(mul(load(a + i), load(b + i)), c));
  else
    EACH (i, count)
      store(out + i, add(load(out + i), mul_scalar(mul(load(a + i), load(b + i)), c)));
}

TARGET static void NAME(evaluate_product)(evaluator *m, const kernel_node *node, const pairs *p,
                                          const derivative *requested, number *value,
                                          number *gradient, number *scratch) {
  const size_t left_gradient_size = node->left->gradient_size,
               count = gradient ? node->gradient_size : 0;
  number *left = scratch, *right = left + STRIP, *factor_gradients = right + STRIP,
         *child_scratch = factor_gradients + count * STRIP;
  unsigned limit[4 * MAX_DERIVATIVE], left_orders[4 * MAX_DERIVATIVE];
  for (unsigned k = 0; k < requested->count; k++) {
    limit[2 * k] = requested->parts[k].dx, limit[2 * k + 1] = requested->parts[k].dy;
    left_orders[2 * k] = left_orders[2 * k + 1] = 0;
  }
  bool is_first_term = true;
  do {
    derivative left_derivative, right_derivative;
    const double c = split_derivative(requested, left_orders, &left_derivative, &right_derivative);
    if (!uses_derivative_inputs(node->left, &left_derivative) ||
        !uses_derivative_inputs(node->right, &right_derivative))
      continue;
    NAME(evaluate_node)(m, node->left, p, &left_derivative, left,
                        gradient ? factor_gradients : NULL, child_scratch);
    NAME(evaluate_node)
    (m, node->right, p, &right_derivative, right,
     gradient ? factor_gradients + left_gradient_size * STRIP : NULL, child_scratch);
    NAME(add_product)(m, p->count, is_first_term, c, left, right, value);
    for (size_t k = 0; k < count; k++) {
      const number *other_factor = k < left_gradient_size ? right : left;
      NAME(add_product)(m, p->count, is_first_term, c, factor_gradients + k * STRIP, other_factor,
                        gradient + k * STRIP);
    }
    is_first_term = false;
  } while (advance_multi_index(2 * requested->count, limit, left_orders));
}

/* Evaluates the child of a rotation node on the differences u and v along the rotated axes. */
TARGET static void NAME(evaluate_rotated_leaf)(evaluator *m, const kernel_node *node,
                                               double degrees, const pairs *p,
                                               const derivative *requested, number *value,
                                               number *gradient, number *scratch) {
  static const int axes[] = {0, 1}, numeric[] = {0, 0};
  const double c = cos(degrees * M_PI / 180), s = sin(degrees * M_PI / 180);
  const size_t count = gradient ? node->left->gradient_size : 0;
  const size_t first_input = (size_t)node->left->inputs[0],
               second_input = (size_t)node->left->inputs[1];
  const number *x = p->x, *y = p->y;
  number *zero = scratch + 2 * STRIP, *leaf_output = zero + STRIP,
         *child_scratch = leaf_output + (1 + count) * STRIP;
  const number *ya = y + first_input * p->y_stride, *yb = y + second_input * p->y_stride;
  EACH (i, p->count) {
    real a =
        sub(load(x + first_input * p->x_stride + i), p->broadcast_y ? broadcast(ya) : load(ya + i));
    real b = sub(load(x + second_input * p->x_stride + i),
                 p->broadcast_y ? broadcast(yb) : load(yb + i));
    store(scratch + i, add(mul_scalar(a, c), mul_scalar(b, s)));
    store(scratch + STRIP + i, sub(mul_scalar(b, c), mul_scalar(a, s)));
    store(zero + i, constant(0));
  }
  kernel_node leaf = *node->left;
  leaf.inputs = axes, leaf.categorical = numeric;
  const pairs rotated_pairs = {p->count, scratch, zero, STRIP, 0, true, NULL, 0};
  double weights[2 * MAX_DERIVATIVE + 1];
  const unsigned total_order = rotate_derivative(requested, first_input, c, s, weights);
  for (unsigned v_order = 0; v_order <= total_order; v_order++) {
    const derivative axis_derivative = {2, {{0, total_order - v_order, 0}, {1, v_order, 0}}};
    NAME(evaluate_leaf)(m, &leaf, &rotated_pairs, total_order ? &axis_derivative : requested,
                        leaf_output, gradient ? leaf_output + STRIP : NULL, child_scratch);
    for (size_t k = 0; k <= count; k++) {
      number *out = k == 0 ? value : gradient + (k - 1) * STRIP;
      EACH (i, p->count)
        store(out + i, add(v_order ? load(out + i) : constant(0),
                           mul_scalar(load(leaf_output + k * STRIP + i), weights[v_order])));
    }
  }
}

/* The derivative in the angle is a central difference, with a relative error of about 1e-10. */
TARGET static void NAME(evaluate_rotation)(evaluator *m, const kernel_node *node, const pairs *p,
                                           const derivative *requested, number *value,
                                           number *gradient, number *scratch) {
  const double angle = node->parameters[0], step = 3e-4;
  const size_t free_parameter_count = gradient && node->free[0];
  if (free_parameter_count) {
    NAME(evaluate_rotated_leaf)(m, node, angle + step, p, requested, gradient, NULL, scratch);
    NAME(evaluate_rotated_leaf)(m, node, angle - step, p, requested, value, NULL, scratch);
    EACH (i, p->count)
      store(gradient + i, div_scalar(sub(load(gradient + i), load(value + i)), 2 * step));
  }
  NAME(evaluate_rotated_leaf)(m, node, angle, p, requested, value,
                              gradient ? gradient + free_parameter_count * STRIP : NULL, scratch);
}

TARGET static void NAME(evaluate_node)(evaluator *m, const kernel_node *node, const pairs *p,
                                       const derivative *requested, number *value, number *gradient,
                                       number *scratch) {
  const size_t count = p->count, gradient_size = gradient ? node->gradient_size : 0;
  if (node->is_excluded || !uses_derivative_inputs(node, requested)) {
    EACH (i, count)
      store(value + i, constant(0));
    for (size_t k = 0; k < gradient_size; k++)
      EACH (i, count)
        store(gradient + k * STRIP + i, constant(0));
    return;
  }
  switch (node->kind) {
  case NODE_LEAF:
    NAME(evaluate_leaf)(m, node, p, requested, value, gradient, scratch);
    break;
  case NODE_ROTATION:
    NAME(evaluate_rotation)(m, node, p, requested, value, gradient, scratch);
    break;
  case NODE_PRODUCT:
#ifndef IN_MPFR
    if (requested->count == 0 && count_markov_factors(node) <= MAX_MARKOV_FACTORS) {
      NAME(evaluate_markov_product)(m, node, p, value, gradient, scratch);
      break;
    }
#endif
    NAME(evaluate_product)(m, node, p, requested, value, gradient, scratch);
    break;
  case NODE_SUM: {
    number *right_gradient = gradient ? gradient + node->left->gradient_size * STRIP : NULL;
    NAME(evaluate_node)(m, node->left, p, requested, value, gradient, scratch);
    NAME(evaluate_node)(m, node->right, p, requested, scratch, right_gradient, scratch + STRIP);
    EACH (i, count)
      store(value + i, add(load(value + i), load(scratch + i)));
    break;
  }
  case NODE_WEIGHT: {
    const size_t free_parameter_count = gradient && node->free[0];
    NAME(evaluate_node)
    (m, node->left, p, requested, value, gradient ? gradient + free_parameter_count * STRIP : NULL,
     scratch);
    NAME(scale_strip)(m, count, node->parameters[0], value, value);
    for (size_t k = 0; k < gradient_size; k++) {
      number *partial = gradient + k * STRIP;
      NAME(scale_strip)
      (m, count, k < free_parameter_count ? 1 : node->parameters[0],
       k < free_parameter_count ? value : partial, partial);
    }
  }
  }
}

TARGET static void NAME(evaluate_root)(evaluator *m, const pairs *p, const derivative *requested,
                                       bool gradient) {
  NAME(evaluate_node)
  (m, m->kernel->nodes, p, requested, m->value, gradient ? m->gradient : NULL, m->scratch);
}
