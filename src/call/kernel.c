#include "call/kernel.h"

#include <limits.h>
#include <math.h>
#include <string.h>

#include "kernel/levels.h"
#include "kernel/matrix.h"

enum { MAX_DEPTH = 500 };

static void set_inputs(SEXP list, R_xlen_t index, const kernel_node *leaf, points source) {
  double *destination = new_matrix(list, index, source.n, leaf->input_count);
  for (size_t j = 0; j < leaf->input_count; j++)
    memcpy(destination + j * source.n, source.x + (size_t)leaf->inputs[j] * source.stride,
           source.n * sizeof *destination);
}

static void evaluate_custom(const kernel_node *leaf, points x, points y, double *out) {
  SEXP point_sets = PROTECT(Rf_allocVector(VECSXP, 2));
  set_inputs(point_sets, 0, leaf, x);
  set_inputs(point_sets, 1, leaf, y);
  SEXP call = PROTECT(Rf_lang4(Rf_install("evaluate_custom_kernel_block"), leaf->host,
                               VECTOR_ELT(point_sets, 0), VECTOR_ELT(point_sets, 1)));
  SEXP values = PROTECT(Rf_eval(call, get_package_namespace()));
  if (TYPEOF(values) != REALSXP || (size_t)XLENGTH(values) != x.n * y.n)
    raise_field_error("fun");
  memcpy(out, REAL_RO(values), x.n * y.n * sizeof *out);
  UNPROTECT(3);
}

/* Nodes come in prefix order, and take their parameters from one vector in that order. */
typedef struct {
  kernel *k;
  SEXP nodes;
  size_t next_node, next_parameter;
} reader;

static void assign_parameters(reader *r, kernel_node *node, size_t count) {
  if (count > r->k->parameter_count - r->next_parameter)
    raise_field_error("values");
  node->parameters = r->k->parameters + r->next_parameter;
  node->free = r->k->free + r->next_parameter;
  r->next_parameter += count;
}

static bool is_valid_leaf(const kernel_node *leaf) {
  const double shape = leaf_get_shape(leaf);
  if (leaf->family->form == FORM_SOBOLEV)
    return leaf->input_count == 1 && leaf->scale_count == 2 && shape >= 1 &&
           shape <= MAX_SOBOLEV_ORDER && !leaf->free[0] && !leaf->free[1] && !leaf->free[2];
  if (leaf->family->form == FORM_BROWNIAN)
    return leaf->input_count == 1 && leaf->scale_count == 2 && leaf->parameters[1] > 0 &&
           (!leaf->family->has_shape || ((shape == 1 || shape == 2) && !leaf->free[2])) &&
           !leaf->free[0] && !leaf->free[1];
  if (leaf->family->form == FORM_LEVELS)
    return leaf->input_count == 1 && !leaf_shape_is_free(leaf) && shape >= 0 &&
           shape <= (double)leaf->levels &&
           leaf->scale_count == levels_count_parameters(leaf->levels, (size_t)shape);
  if (leaf->family->form == FORM_CUSTOM)
    return leaf->scale_count == 0;
  for (size_t j = 0; j < leaf->scale_count; j++)
    if (!(leaf->parameters[j] > 0))
      return false;
  return (leaf->scale_count == 1 || leaf->scale_count == leaf->input_count) &&
         (leaf->family->form == FORM_RADIAL || leaf->input_count == 1) &&
         (!leaf->family->has_shape || shape > leaf->family->shape_lower_bound);
}

static void read_leaf(reader *r, SEXP spec, kernel_node *leaf) {
  leaf->family = kernel_find_family(field_get_string(spec, "op"));
  if (!leaf->family)
    raise_field_error("op");
  leaf->input_count = field_get_length(spec, "inputs");
  leaf->inputs = field_get_ints(spec, "inputs", leaf->input_count, 0, (int)r->k->d - 1);
  for (size_t j = 1; j < leaf->input_count; j++)
    if (leaf->inputs[j] <= leaf->inputs[j - 1] && leaf->family->form != FORM_CUSTOM)
      raise_field_error("inputs");
  leaf->scale_count = field_get_size(spec, "scales", INT_MAX);
  leaf->host = spec;
  leaf->levels =
      leaf->family->form == FORM_LEVELS ? field_get_size(spec, "levels", leaf->scale_count) : 0;
  assign_parameters(r, leaf, leaf->scale_count + leaf->family->has_shape);
  if (!is_valid_leaf(leaf))
    raise_field_error("values");
}

static kernel_node *read_node(reader *r, unsigned depth) {
  if (r->next_node == r->k->node_count || depth > MAX_DEPTH)
    raise_field_error("nodes");
  SEXP spec = VECTOR_ELT(r->nodes, (R_xlen_t)r->next_node);
  kernel_node *node = r->k->nodes + r->next_node++;
  const char *op = field_get_string(spec, "op");
  *node = (kernel_node){.kind = strcmp(op, "weight") == 0     ? NODE_WEIGHT
                                : strcmp(op, "rotation") == 0 ? NODE_ROTATION
                                : strcmp(op, "sum") == 0      ? NODE_SUM
                                : strcmp(op, "product") == 0  ? NODE_PRODUCT
                                                              : NODE_LEAF};
  if (node->kind == NODE_LEAF) {
    read_leaf(r, spec, node);
    return node;
  }
  const bool is_unary = node->kind == NODE_WEIGHT || node->kind == NODE_ROTATION;
  assign_parameters(r, node, is_unary);
  node->left = read_node(r, depth + 1);
  if (!is_unary)
    node->right = read_node(r, depth + 1);
  if (node->kind == NODE_ROTATION &&
      (node->left->input_count != 2 || node->left->family->form != FORM_RADIAL))
    raise_field_error("nodes");
  return node;
}

kernel *read_kernel(const context *ctx, SEXP program) {
  kernel *k = ALLOCATE(ctx, kernel, 1);
  *k = (kernel){.node_count = field_get_length(program, "nodes"),
                .d = field_get_length(program, "categorical"),
                .parameter_count = field_get_length(program, "values"),
                .evaluate_custom = evaluate_custom};
  k->categorical = field_get_ints(program, "categorical", k->d, 0, 1);
  k->nodes = ALLOCATE(ctx, kernel_node, k->node_count);
  k->parameters = ALLOCATE(ctx, double, k->parameter_count);
  const double *values = field_get_doubles(program, "values", k->parameter_count);
  k->free = field_get_ints(program, "free", k->parameter_count, 0, 1);
  for (size_t i = 0; i < k->parameter_count; i++) {
    k->parameters[i] = k->free[i] ? 1 : values[i]; /* placeholder until set_parameters() */
    if (!isfinite(k->parameters[i]))
      raise_field_error("values");
  }
  reader r = {k, field_get(program, "nodes"), 0, 0};
  if (TYPEOF(r.nodes) != VECSXP || k->d == 0)
    raise_field_error("nodes");
  read_node(&r, 0);
  if (r.next_node != k->node_count || r.next_parameter != k->parameter_count)
    raise_field_error("nodes");
  kernel_finalize(ctx, k);
  return k;
}

points read_points(const context *ctx, SEXP list, size_t d) {
  const size_t n = field_get_length(list, "x") / d;
  const double *x = field_get_doubles(list, "x", n * d);
  for (size_t i = 0; i < n * d; i++)
    if (!isfinite(x[i]))
      raise_field_error("x");
  const int *orders = Rf_isNull(field_get(list, "orders"))
                          ? NULL
                          : field_get_ints(list, "orders", n * d, 0, MAX_DERIVATIVE);
  for (size_t i = 0; orders && i < n; i++) {
    int total = 0;
    for (size_t j = 0; j < d; j++)
      total += orders[i + j * n];
    if (total > MAX_DERIVATIVE)
      raise_field_error("orders");
  }
  return points_copy(ctx, n, d, x, orders);
}

SEXP call_kernel_matrix(const context *ctx, SEXP args) {
  const kernel *k = read_kernel(ctx, field_get(args, "kernel"));
  const points rows = read_points(ctx, field_get(args, "rows"), k->d);
  const points columns = read_points(ctx, field_get(args, "columns"), k->d);
  SEXP matrix = PROTECT(allocate_matrix(rows.n, columns.n));
  kernel_fill_matrix(ctx, k, rows, columns, false, REAL(matrix), rows.n);
  UNPROTECT(1);
  return matrix;
}

SEXP call_kernel_diagonal(const context *ctx, SEXP args) {
  const kernel *k = read_kernel(ctx, field_get(args, "kernel"));
  const points x = read_points(ctx, args, k->d);
  SEXP diagonal = PROTECT(allocate_doubles(x.n));
  kernel_compute_diagonal(ctx, k, x, REAL(diagonal));
  UNPROTECT(1);
  return diagonal;
}
