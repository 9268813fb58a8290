/* Banded least squares subject to linear inequalities, by Mehrotra's predictor-corrector
 * interior-point method. Where the solution is constant, hundreds of linearly dependent constraints
 * are active; such degeneracy makes active-set methods cycle but does not affect this method. All
 * SIMD lanes iterate until the last one converges.
 *
 * With slacks s and multipliers l, the Newton step towards s l = c is itself a least-squares
 * problem: the rows sqrt(l/s) (a'x - bound - s - c/l) are appended to those of `base`. */
#define quadratic_program ISA(quadratic_program)

typedef struct {
  const inequalities *rows;
  banded base, augmented;
  vec *unconstrained, *x, *target, *rhs_offset; /* per unknown */
  vec *slack, *multiplier, *centring;           /* per row, as are the next two */
  vec *slack_step, *multiplier_step;
  vec_mask active, converged; /* `active`: the unconstrained solution is infeasible */
} quadratic_program;

static quadratic_program ISA(new_program)(const context *ctx, const inequalities *rows, size_t size,
                                          size_t width, size_t border) {
  const size_t n = size + border, m = rows->count;
  vec *by_unknown = (vec *)allocate_zeros(ctx, LANES * (4 * n + 5 * m)),
      *by_row = by_unknown + 4 * n;
  return (quadratic_program){.rows = rows,
                             .base = ISA(banded_new)(ctx, size, width, border),
                             .augmented = ISA(banded_new)(ctx, size, width, border),
                             .unconstrained = by_unknown,
                             .x = by_unknown + n,
                             .target = by_unknown + 2 * n,
                             .rhs_offset = by_unknown + 3 * n,
                             .slack = by_row,
                             .multiplier = by_row + m,
                             .centring = by_row + 2 * m,
                             .slack_step = by_row + 3 * m,
                             .multiplier_step = by_row + 4 * m};
}

VEC_INLINE vec ISA(compute_slack)(const inequalities *rows, size_t i, const vec *x) {
  vec sum = vec_set(-rows->bounds[i]);
  for (size_t k = 0; k < rows->width; k++)
    sum += rows->entries[k + i * rows->width] * x[rows->first[i] + k];
  return sum;
}

/* Factors `base` augmented with the constraint rows of the affine step (c = 0). */
ISA_TARGET static void ISA(factorize_newton_system)(const quadratic_program *p) {
  const inequalities *rows = p->rows;
  ISA(banded_clear)(&p->augmented);
  for (size_t j = 0, i = 0; j < p->base.size + p->base.border; j++) {
    ISA(add_factor_row)(&p->augmented, vec_set(1), &p->base, j);
    for (; i < rows->count && rows->first[i] == j; i++) {
      const vec weight = p->multiplier[i] / p->slack[i];
      const double *entries = rows->entries + i * rows->width;
      ISA(add_shared_row)(&p->augmented, weight, j, rows->width, entries, NULL,
                          rows->bounds[i] + p->slack[i]);
    }
  }
}

/* Computes the Newton step. The corrector's `centring` c only adds sum a c/s to the normal
 * equations. Returns the step length, at most 1/0.99, at which a slack or a multiplier reaches
 * 0. */
ISA_TARGET static vec ISA(compute_newton_step)(const quadratic_program *p, bool is_corrector) {
  const inequalities *rows = p->rows;
  if (is_corrector) {
    memset(p->rhs_offset, 0, ISA(count_unknowns)(&p->base) * sizeof(vec));
    for (size_t i = 0; i < rows->count; i++) {
      const vec coefficient = p->centring[i] / p->slack[i];
      for (size_t k = 0; k < rows->width; k++)
        p->rhs_offset[rows->first[i] + k] += rows->entries[k + i * rows->width] * coefficient;
    }
    ISA(solve_transposed)(&p->augmented, p->rhs_offset);
  }
  ISA(banded_solve)(&p->augmented, is_corrector ? p->rhs_offset : NULL, p->target);
  vec max_relative_decrease = vec_set(0.99);
  for (size_t i = 0; i < rows->count; i++) {
    const vec s = p->slack[i], l = p->multiplier[i], c = is_corrector ? p->centring[i] : vec_set(0);
    const vec ds = p->slack_step[i] = ISA(compute_slack)(rows, i, p->target) - s;
    const vec dl = p->multiplier_step[i] = (c - l * ds) / s - l;
    max_relative_decrease = vec_max(vec_max(-ds / s, -dl / l), max_relative_decrease);
  }
  return 1 / max_relative_decrease;
}

ISA_TARGET static vec ISA(compute_duality_gap)(const quadratic_program *p, vec step_length) {
  vec gap = vec_set(0);
  for (size_t i = 0; i < p->rows->count; i++)
    gap += (p->slack[i] + step_length * p->slack_step[i]) *
           (p->multiplier[i] + step_length * p->multiplier_step[i]);
  return gap;
}

/* Starts on the segment from the unconstrained solution to `interior_point`, at three times the
 * fraction required for feasibility (at most 1). */
ISA_TARGET static void ISA(initialize_program)(quadratic_program *p, const double *interior_point) {
  const inequalities *rows = p->rows;
  vec required_fraction = vec_set(0);
  ISA(banded_solve)(&p->base, NULL, p->unconstrained);
  for (size_t j = 0; j < ISA(count_unknowns)(&p->base); j++)
    p->x[j] = j < p->base.size ? vec_set(interior_point[j]) : p->unconstrained[j];
  for (size_t i = 0; i < rows->count; i++) {
    const vec violation = vec_max(-ISA(compute_slack)(rows, i, p->unconstrained), vec_set(0));
    required_fraction =
        vec_max(violation / (violation + ISA(compute_slack)(rows, i, p->x)), required_fraction);
  }
  p->active = (vec_mask)(required_fraction > 0);
  for (size_t j = 0; j < p->base.size; j++)
    p->x[j] = p->unconstrained[j] +
              vec_min(vec_set(1), 3 * required_fraction) * (p->x[j] - p->unconstrained[j]);
  const vec objective_increase =
      ISA(banded_sum_squares)(&p->base, p->x) - ISA(banded_sum_squares)(&p->base, p->unconstrained);
  const vec gap = vec_max(objective_increase, vec_set(0)) + 1e-18;
  for (size_t i = 0; i < rows->count; i++) {
    p->slack[i] = vec_max(ISA(compute_slack)(rows, i, p->x), vec_set(1e-17));
    p->multiplier[i] =
        vec_select(p->active, gap / (p->slack[i] * (double)rows->count), vec_set(1e-200));
    p->slack_step[i] = p->multiplier_step[i] = vec_set(0);
  }
}

/* `interior_point` and every iterate are strictly feasible. `tolerance` bounds the relative excess
 * of the final sum of squares over its minimum. */
ISA_TARGET static void ISA(solve_program)(quadratic_program *p, const double *interior_point,
                                          double tolerance) {
  const size_t count = p->rows->count;
  ISA(initialize_program)(p, interior_point);
  vec previous_gap = vec_set(INFINITY), dual_residual_fraction = vec_set(1);
  vec_mask is_running = p->active;
  for (size_t iteration = 0; iteration < MAX_ITERATIONS; iteration++) {
    /* Rounding bounds the gap below by about 1e-16 times the multipliers, so also stop when the gap
     * is near `gap_tolerance` and decreases by less than 20%. */
    const vec gap = ISA(compute_duality_gap)(p, vec_set(0));
    const vec squares = ISA(banded_sum_squares)(&p->base, p->x),
              gap_tolerance = tolerance * squares + 1e-19;
    const vec_mask stalled =
        (vec_mask)(gap > 0.8 * previous_gap) & (vec_mask)(gap < 1000 * gap_tolerance);
    is_running &= ~(((vec_mask)(gap < gap_tolerance) | stalled) &
                    (vec_mask)(dual_residual_fraction < tolerance));
    p->converged = ~p->active | (vec_mask)(gap < 1e4 * tolerance * squares + 1e-13);
    if (!vec_any(is_running))
      return;
    previous_gap = gap;
    ISA(factorize_newton_system)(p);
    const vec affine_step = vec_min(vec_set(1), ISA(compute_newton_step)(p, false));
    const vec gap_ratio = ISA(compute_duality_gap)(p, affine_step) / gap;
    const vec centring =
        vec_max(gap_ratio * gap_ratio * gap_ratio, vec_set(1e-3)) * gap / (double)count;
    for (size_t i = 0; i < count; i++)
      p->centring[i] = centring - affine_step * p->slack_step[i] * p->multiplier_step[i];
    const vec step_length = 0.99 * ISA(compute_newton_step)(p, true);
    is_running &= (vec_mask)(step_length > 1e-10) & (vec_mask)(vec_abs(p->target[0]) < INFINITY);
    for (size_t i = 0; i < count; i++) {
      p->slack[i] += vec_select(is_running, step_length * p->slack_step[i], vec_set(0));
      p->multiplier[i] += vec_select(is_running, step_length * p->multiplier_step[i], vec_set(0));
      p->slack_step[i] = p->multiplier_step[i] = vec_set(0);
    }
    for (size_t j = 0; j < ISA(count_unknowns)(&p->base); j++)
      p->x[j] += vec_select(is_running, step_length * (p->target[j] - p->x[j]), vec_set(0));
    dual_residual_fraction *= vec_abs(1 - step_length);
  }
}
