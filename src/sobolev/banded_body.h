/* Weighted least squares by Gentleman's square-root-free Givens rotations, with one problem per
 * SIMD lane. Each row has `width` consecutive band entries followed by `border` dense columns, the
 * last of which is the right-hand side. Normal equations would square a condition number that is
 * already of order knot_count^order. */
#define banded ISA(banded)

/* The factor D^1/2 U. Row j < size starts in column j, and the border rows follow. Each row stores
 * its weight d instead of U's unit diagonal. */
typedef struct {
  size_t size, width, border;
  vec *rows;
  vec *next; /* buffer for the row being added */
} banded;

VEC_INLINE size_t ISA(count_unknowns)(const banded *r) { return r->size + r->border - 1; }

VEC_INLINE vec *ISA(get_row)(const banded *r, size_t j) {
  return r->rows + j * (r->width + r->border);
}

VEC_INLINE size_t ISA(get_diagonal_index)(const banded *r, size_t j) {
  return j < r->size ? 0 : r->width + j - r->size;
}

VEC_INLINE vec ISA(get_weight)(const banded *r, size_t j) {
  return ISA(get_row)(r, j)[ISA(get_diagonal_index)(r, j)];
}

VEC_INLINE vec *ISA(get_rhs)(const banded *r, size_t j) { return ISA(get_row)(r, j + 1) - 1; }

static banded ISA(banded_new)(const context *ctx, size_t size, size_t width, size_t border) {
  vec *rows = (vec *)allocate_zeros(ctx, LANES * (size + border + 1) * (width + border));
  return (banded){size, width, border, rows + width + border, rows};
}

VEC_INLINE void ISA(banded_clear)(const banded *r) {
  memset(r->rows, 0, (r->size + r->border) * (r->width + r->border) * sizeof(vec));
}

/* Eliminates row[0] with `pivot`, over `count` band entries and `border_count` border entries.
 * Returns the remaining weight of the row. */
VEC_INLINE vec ISA(apply_rotation)(vec weight, vec *pivot, vec *row, size_t count,
                                   vec *border_pivot, vec *border_row, size_t border_count) {
  const vec row_head = row[0], weighted_head = weight * row_head, pivot_weight = pivot[0] + 1e-290;
  const vec updated_weight = pivot_weight + weighted_head * row_head,
            reciprocal = 1 / updated_weight;
  const vec cosine = pivot_weight * reciprocal, sine = weighted_head * reciprocal;
  pivot[0] = updated_weight;
  for (size_t k = 1; k < count; k++) {
    const vec upper = pivot[k], lower = row[k];
    pivot[k] = cosine * upper + sine * lower, row[k] = lower - row_head * upper;
  }
  for (size_t k = 0; k < border_count; k++) {
    const vec upper = border_pivot[k], lower = border_row[k];
    border_pivot[k] = cosine * upper + sine * lower, border_row[k] = lower - row_head * upper;
  }
  return weight * cosine;
}

/* Adds `next`, which starts in column `first`. Rows must be added in non-decreasing `first`. */
ISA_TARGET static void ISA(banded_add)(const banded *r, vec weight, size_t first) {
  const size_t width = r->width, count = first < r->size ? min_size(width, r->size - first) : 0;
  vec *border = r->next + width;
  for (size_t k = 0; k < count; k++) {
    vec *pivot = ISA(get_row)(r, first + k);
    weight = ISA(apply_rotation)(weight, pivot, r->next + k, count - k, pivot + width, border,
                                 r->border);
  }
  for (size_t k = 0; k < r->border; k++) {
    vec *pivot = ISA(get_row)(r, r->size + k) + width + k;
    weight = ISA(apply_rotation)(weight, pivot, border + k, r->border - k, NULL, NULL, 0);
  }
}

/* Adds a row whose entries are the same in all lanes; `weight` and `rhs` are per lane. */
ISA_TARGET static void ISA(add_shared_row)(const banded *r, vec weight, size_t first, size_t count,
                                           const double *entries, const double *border, vec rhs) {
  for (size_t k = 0; k < r->width; k++)
    r->next[k] = vec_set(k < count ? entries[k] : 0);
  for (size_t k = 0; k + 1 < r->border; k++)
    r->next[r->width + k] = vec_set(border ? border[k] : 0);
  r->next[r->width + r->border - 1] = rhs;
  ISA(banded_add)(r, weight, first);
}

/* Adds row j of `from` with its weight times `scale`. Requires from->width <= r->width. */
ISA_TARGET static void ISA(add_factor_row)(const banded *r, vec scale, const banded *from,
                                           size_t j) {
  const vec *row = ISA(get_row)(from, j);
  for (size_t k = 0; k < r->width; k++)
    r->next[k] = k < from->width ? row[k] : vec_set(0);
  for (size_t k = 0; k < r->border; k++)
    r->next[r->width + k] = row[from->width + k];
  r->next[ISA(get_diagonal_index)(r, j)] = vec_set(1);
  ISA(banded_add)(r, scale * ISA(get_weight)(from, j), j);
}

/* Sets `to` to the factor of the rows of a, and of those of b with their weights times `scale`. */
ISA_TARGET static void ISA(banded_merge)(const banded *a, vec scale, const banded *b,
                                         const banded *to) {
  ISA(banded_clear)(to);
  for (size_t j = 0; j < to->size + to->border; j++) {
    ISA(add_factor_row)(to, vec_set(1), a, j);
    ISA(add_factor_row)(to, scale, b, j);
  }
}

/* Returns the x_j that satisfies row j, given the later unknowns. */
VEC_INLINE vec ISA(backsolve_row)(const banded *r, size_t j, const vec *x) {
  const vec *row = ISA(get_row)(r, j);
  vec value = *ISA(get_rhs)(r, j);
  for (size_t k = max_size(j + 1, r->size); k < ISA(count_unknowns)(r); k++)
    value -= row[r->width + k - r->size] * x[k];
  for (size_t k = min_size(r->size, j + r->width); k-- > j + 1;)
    value -= row[k - j] * x[k];
  return value;
}

/* Solves U x = rhs + `rhs_offset`; `rhs_offset` may be NULL. */
ISA_TARGET static void ISA(banded_solve)(const banded *r, const vec *rhs_offset, vec *x) {
  for (size_t j = ISA(count_unknowns)(r); j-- > 0;)
    x[j] = ISA(backsolve_row)(r, j, x) + (rhs_offset ? rhs_offset[j] : vec_set(0));
}

/* x = D^-1 U^-T x, which converts a term of the normal equations to an `rhs_offset`. */
ISA_TARGET static void ISA(solve_transposed)(const banded *r, vec *x) {
  for (size_t j = 0; j < ISA(count_unknowns)(r); j++) {
    const vec *row = ISA(get_row)(r, j), x_j = x[j];
    for (size_t k = j + 1; k < min_size(r->size, j + r->width); k++)
      x[k] -= row[k - j] * x_j;
    for (size_t k = max_size(j + 1, r->size); k < ISA(count_unknowns)(r); k++)
      x[k] -= row[r->width + k - r->size] * x_j;
    x[j] = x_j / ISA(get_weight)(r, j);
  }
}

ISA_TARGET static vec ISA(banded_sum_squares)(const banded *r, const vec *x) {
  vec sum = ISA(get_weight)(r, ISA(count_unknowns)(r));
  for (size_t j = 0; j < ISA(count_unknowns)(r); j++) {
    const vec residual = ISA(backsolve_row)(r, j, x) - x[j];
    sum += ISA(get_weight)(r, j) * residual * residual;
  }
  return sum;
}

ISA_TARGET static vec ISA(banded_compute_log_determinant)(const banded *r) { /* of U'D U */
  vec sum = vec_set(0);
  for (size_t j = 0; j < ISA(count_unknowns)(r); j++)
    sum += vec_log(ISA(get_weight)(r, j) + 1e-300);
  return sum;
}
