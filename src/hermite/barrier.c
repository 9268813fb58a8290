/* Each pass over the data gives a quadratic model of the log-likelihood. Its barrier problem is
 * small and is solved by Newton's method. Steps use affine scaling, proportion_l (1 + y_l) and R (I
 * + Y) R', so the barrier's Hessian is the identity at any distance from the boundary. */
#include "hermite/barrier.h"

#include <math.h>
#include <string.h>

#include "base/dot.h"
#include "base/linalg.h"
#include "base/numbers.h"

enum { MAX_PASSES = 1000, MAX_NEWTON_STEPS = 40 };

typedef struct {
  const context *ctx;
  const barrier_problem *problem;
  size_t components, size, root_order, unknowns; /* the unknowns are y, then Y */
  double *products;                              /* h_i h_j = sum_k products[i, j, k] h_k */
  double barrier;
  /* The quadratic model about `centre`, whose information is multiplied by `damping`. */
  const double *centre, *gradient, *information;
  double damping;
} barrier_solver;

static double *compute_linearization_coefficients(const context *ctx, unsigned root_order) {
  double *products = allocate_zeros(ctx, (size_t)root_order * root_order * (2 * root_order - 1));
  for (unsigned i = 0; i < root_order; i++)
    for (unsigned j = 0; j < root_order; j++)
      for (unsigned r = 0; r <= i && r <= j; r++)
        products[i + root_order * (j + root_order * (i + j - 2 * r))] =
            factorial(r) * binomial(i, r) * binomial(j, r) *
            sqrt(factorial(i + j - 2 * r) / (factorial(i) * factorial(j)));
  return products;
}

static mixture_fit new_point(const barrier_solver *s) {
  double *buffer = allocate_zeros(s->ctx, s->size + s->root_order * s->root_order);
  return (mixture_fit){buffer, buffer + s->size, 0};
}

static void copy_point(const barrier_solver *s, const mixture_fit *from, mixture_fit *to) {
  memcpy(to->parameters, from->parameters, s->size * sizeof(double));
  memcpy(to->root, from->root, s->root_order * s->root_order * sizeof(double));
  to->likelihood = from->likelihood;
}

/* Normalizes the proportions to sum 1 and X to trace 1, and computes the weights from X. */
static void normalize_point(const barrier_solver *s, const mixture_fit *point) {
  const size_t entry_count = s->root_order * s->root_order;
  double x[(MAX_NOISE_ORDER / 2 + 1) * (MAX_NOISE_ORDER / 2 + 1)], total = 0;
  const double norm = sqrt(compute_dot_product(s->ctx->isa, entry_count, point->root, point->root));
  for (size_t l = 0; l < s->components; l++)
    total += point->parameters[l];
  for (size_t l = 0; l < s->components; l++)
    point->parameters[l] /= total;
  if (s->root_order == 0)
    return;
  for (size_t i = 0; i < entry_count; i++)
    point->root[i] /= norm;
  multiply_matrices(s->ctx, PLAIN, TRANSPOSED, s->root_order, s->root_order, s->root_order, 1,
                    point->root, s->root_order, point->root, s->root_order, 0, x, s->root_order);
  for (size_t k = s->components; k < s->size; k++)
    point->parameters[k] = compute_dot_product(s->ctx->isa, entry_count, x,
                                               s->products + (k - s->components) * entry_count);
}

static double get_root_barrier(const barrier_solver *s) {
  return s->barrier + s->problem->log_det_weight;
}

/* The penalty and the barriers. */
static double evaluate_regularizer(const barrier_solver *s, const mixture_fit *point) {
  const barrier_problem *problem = s->problem;
  double sum = mixture_evaluate_penalty(&problem->penalty, problem->m, point->parameters,
                                        s->barrier, NULL, NULL);
  for (size_t l = 0; l < s->components; l++)
    sum -= s->barrier * log(point->parameters[l]);
  return sum - get_root_barrier(s) *
                   cholesky_compute_log_determinant(s->root_order, point->root, s->root_order);
}

/* Returns the model's value, and sets `model_gradient` to the gradient of its quadratic part. */
static double evaluate_model(const barrier_solver *s, const mixture_fit *point,
                             double *model_gradient) {
  double step[MAX_COMPONENTS + MAX_NOISE_ORDER + 1], sum = evaluate_regularizer(s, point);
  for (size_t k = 0; k < s->size; k++)
    step[k] = point->parameters[k] - s->centre[k];
  for (size_t k = 0; k < s->size; k++) {
    model_gradient[k] =
        s->damping * compute_dot_product(s->ctx->isa, s->size, s->information + k * s->size, step) -
        s->gradient[k];
    sum += step[k] * (model_gradient[k] - s->gradient[k]) / 2;
  }
  return sum;
}

/* Transposed Jacobian of the parameters with respect to the unknowns. The subdiagonal entries of Y
 * are scaled by sqrt(2), so that |Y|^2 is the sum of squares. Fixed proportions have zero rows. */
static void fill_jacobian(const barrier_solver *s, const mixture_fit *point, double *jacobian) {
  const size_t root_order = s->root_order;
  double product[(MAX_NOISE_ORDER / 2 + 1) * (MAX_NOISE_ORDER / 2 + 1)];
  memset(jacobian, 0, s->unknowns * s->size * sizeof *jacobian);
  for (size_t l = 0; s->problem->update_proportions && l < s->components; l++)
    jacobian[l + l * s->unknowns] = point->parameters[l];
  for (size_t k = s->components; root_order > 0 && k < s->size; k++) {
    double *entry = jacobian + s->components + k * s->unknowns;
    multiply_matrices(s->ctx, PLAIN, PLAIN, root_order, root_order, root_order, 1,
                      s->products + (k - s->components) * root_order * root_order, root_order,
                      point->root, root_order, 0, product, root_order);
    for (size_t j = 0; j < root_order; j++)
      for (size_t i = j; i < root_order; i++)
        *entry++ = (i == j ? 1 : sqrt(2)) * compute_dot_product(s->ctx->isa, root_order,
                                                                point->root + i * root_order,
                                                                product + j * root_order);
  }
}

/* Gradient and Hessian with respect to the unknowns. `model_gradient` is from evaluate_model(). */
static void build_newton_system(const barrier_solver *s, const mixture_fit *point,
                                const double *jacobian, double *model_gradient, double *gradient,
                                double *hessian) {
  const size_t size = s->size, unknowns = s->unknowns;
  double *curvature = ALLOCATE(s->ctx, double, size *(size + unknowns)),
         *product = curvature + size * size;
  for (size_t i = 0; i < size * size; i++)
    curvature[i] = s->damping * s->information[i];
  mixture_evaluate_penalty(&s->problem->penalty, s->problem->m, point->parameters, s->barrier,
                           model_gradient, curvature);
  multiply_matrices(s->ctx, PLAIN, PLAIN, unknowns, 1, size, 1, jacobian, unknowns, model_gradient,
                    size, 0, gradient, unknowns);
  multiply_matrices(s->ctx, PLAIN, PLAIN, unknowns, size, size, 1, jacobian, unknowns, curvature,
                    size, 0, product, unknowns);
  multiply_matrices(s->ctx, PLAIN, TRANSPOSED, unknowns, unknowns, size, 1, product, unknowns,
                    jacobian, unknowns, 0, hessian, unknowns);
  for (size_t l = 0; s->problem->update_proportions && l < s->components; l++)
    gradient[l] -= s->barrier;
  for (size_t j = 0, i = s->components; j < s->root_order; i += s->root_order - j++)
    gradient[i] -= get_root_barrier(s);
  for (size_t i = 0; i < unknowns; i++)
    hessian[i + i * unknowns] = hessian[i + i * unknowns] * (1 + 1e-14) +
                                (i < s->components ? s->barrier : get_root_barrier(s));
}

/* Newton step subject to sum(proportions) = tr X = 1. Returns the squared Newton decrement, which
 * is twice the predicted decrease. */
static double compute_newton_step(const barrier_solver *s, const mixture_fit *point,
                                  double *model_gradient, double *step) {
  const context *ctx = s->ctx;
  const size_t n = s->unknowns, mark = ctx->mark(ctx);
  double *jacobian = ALLOCATE(ctx, double, n *(s->size + n + 2)), *hessian = jacobian + n * s->size;
  double *constraints = hessian + n * n, squared_decrement = 0;
  fill_jacobian(s, point, jacobian);
  build_newton_system(s, point, jacobian, model_gradient, step, hessian);
  if (cholesky_factorize(ctx, n, hessian, n) == STATUS_OK) {
    for (size_t i = 0; i < n; i++) {
      constraints[i] = i < s->components ? jacobian[i + i * n] : 0;
      constraints[i + n] = jacobian[i + s->components * n];
    }
    /* In whitened coordinates, project the gradient onto the null space of the two constraints. */
    solve_triangular_left(ctx, PLAIN, n, hessian, n, 2, constraints, n);
    solve_triangular_left(ctx, PLAIN, n, hessian, n, 1, step, n);
    for (double *constraint = constraints; constraint < constraints + 2 * n; constraint += n) {
      const double norm2 = compute_dot_product(ctx->isa, n, constraint, constraint);
      if (norm2 == 0)
        continue;
      add_multiple(ctx->isa, n, -compute_dot_product(ctx->isa, n, constraint, step) / norm2,
                   constraint, step);
      if (constraint == constraints)
        add_multiple(ctx->isa, n,
                     -compute_dot_product(ctx->isa, n, constraint, constraints + n) / norm2,
                     constraint, constraints + n);
    }
    squared_decrement = compute_dot_product(ctx->isa, n, step, step);
    solve_triangular_left(ctx, TRANSPOSED, n, hessian, n, 1, step, n);
  }
  ctx->release(ctx, mark);
  return squared_decrement;
}

/* Sets `to` to `from` moved by -step_length * step. Returns false if it is not strictly
 * feasible. */
static bool take_step(const barrier_solver *s, const mixture_fit *from, const double *step,
                      double step_length, const mixture_fit *to) {
  const size_t root_order = s->root_order;
  double factor[(MAX_NOISE_ORDER / 2 + 1) * (MAX_NOISE_ORDER / 2 + 1)];
  bool is_interior = true;
  for (size_t l = 0; l < s->components; l++)
    is_interior &= (to->parameters[l] = from->parameters[l] * (1 - step_length * *step++)) > 0;
  for (size_t j = 0; j < root_order; j++)
    for (size_t i = 0; i < root_order; i++)
      factor[i + j * root_order] =
          i < j ? 0 : (i == j) - step_length * *step++ / (i == j ? 1 : sqrt(2));
  if (!is_interior || cholesky_factorize(s->ctx, root_order, factor, root_order) != STATUS_OK)
    return false;
  multiply_matrices(s->ctx, PLAIN, PLAIN, root_order, root_order, root_order, 1, from->root,
                    root_order, factor, root_order, 0, to->root, root_order);
  normalize_point(s, to);
  return true;
}

/* Minimizes the model, updating `point` in place. Returns the decrease. */
static double minimize_model(const barrier_solver *s, mixture_fit *point) {
  const size_t mark = s->ctx->mark(s->ctx);
  double *model_gradient = ALLOCATE(s->ctx, double, s->size + s->unknowns),
         *step = model_gradient + s->size;
  mixture_fit trial = new_point(s);
  copy_point(s, point, &trial); /* copies any fixed weights */
  const double initial_value = evaluate_model(s, point, model_gradient);
  double value = initial_value;
  for (size_t iteration = 0; iteration < MAX_NEWTON_STEPS; iteration++) {
    const double predicted_decrease = compute_newton_step(s, point, model_gradient, step);
    double step_length = 1, trial_value = INFINITY;
    while (predicted_decrease > 0.01 * s->barrier && step_length > 1e-14 &&
           !(take_step(s, point, step, step_length, &trial) &&
             (trial_value = evaluate_model(s, &trial, model_gradient)) <
                 value - 0.1 * step_length * predicted_decrease))
      step_length /= 2;
    if (!(trial_value < value))
      break;
    copy_point(s, &trial, point);
    value = trial_value;
  }
  s->ctx->release(s->ctx, mark);
  return initial_value - value;
}

status mixture_maximize_likelihood(const context *ctx, const barrier_problem *problem,
                                   mixture_fit *fit) {
  const mixture *m = problem->m;
  const size_t size = mixture_count_parameters(m), root_order = problem->root_order,
               derivative_size = size * (size + 1);
  barrier_solver s = {ctx,
                      problem,
                      m->components,
                      size,
                      root_order,
                      m->components + root_order * (root_order + 1) / 2,
                      root_order ? compute_linearization_coefficients(ctx, (unsigned)root_order)
                                 : NULL,
                      problem->initial_barrier,
                      fit->parameters,
                      NULL,
                      NULL,
                      1};
  double *current_derivatives = ALLOCATE(ctx, double, 2 * derivative_size),
         *trial_derivatives = current_derivatives + derivative_size;
  mixture_fit trial = new_point(&s);
  s.gradient = current_derivatives, s.information = current_derivatives + size;
  normalize_point(&s, fit);
  fit->likelihood = mixture_compute_log_likelihood(ctx, m, fit->parameters, current_derivatives,
                                                   current_derivatives + size);

  for (size_t pass = 0; pass < MAX_PASSES; pass++) {
    copy_point(&s, fit, &trial);
    const double predicted_decrease = minimize_model(&s, &trial);
    /* Smaller decreases are below the rounding error of the log-likelihood. */
    const double tolerance = fmax(s.barrier, 1e-13 * fabs(fit->likelihood));
    trial.likelihood = mixture_compute_log_likelihood(ctx, m, trial.parameters, trial_derivatives,
                                                      trial_derivatives + size);
    const double actual_decrease = trial.likelihood - fit->likelihood +
                                   evaluate_regularizer(&s, fit) - evaluate_regularizer(&s, &trial);
    if (actual_decrease > 0) {
      copy_point(&s, &trial, fit);
      memcpy(current_derivatives, trial_derivatives, derivative_size * sizeof *current_derivatives);
    }
    s.damping = actual_decrease > 0.5 * predicted_decrease   ? fmax(1, s.damping / 3)
                : actual_decrease > 0.1 * predicted_decrease ? s.damping
                                                             : 4 * s.damping;
    if (predicted_decrease < tolerance) {
      if (s.barrier <= problem->final_barrier)
        return STATUS_OK;
      s.barrier = fmax(s.barrier / 20, problem->final_barrier);
      s.damping = 1;
    }
  }
  return STATUS_NOT_CONVERGED;
}
