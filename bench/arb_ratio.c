/* The Hankel ratio of the Cauchy kernel, c_2j = (2j)!, as 1/(C^-1)_00 from Arb's fastest solver. */
#include <arb_mat.h>

void arb_ratio(const int *n, const int *bits, double *ratio) {
  const slong size = *n + 1;
  arb_ptr moments = _arb_vec_init(2 * size);
  arb_mat_t hankel, unit, solution;
  arb_mat_init(hankel, size, size);
  arb_mat_init(unit, size, 1);
  arb_mat_init(solution, size, 1);
  for (slong j = 0; j < 2 * size; j++)
    arb_fac_ui(moments + j, 2 * j, *bits);
  for (slong i = 0; i < size; i++)
    for (slong j = 0; j < size; j++)
      arb_set(arb_mat_entry(hankel, i, j), moments + i + j);
  arb_one(arb_mat_entry(unit, 0, 0));
  arb_mat_approx_solve(solution, hankel, unit, *bits);
  *ratio = 1 / arf_get_d(arb_midref(arb_mat_entry(solution, 0, 0)), ARF_RND_NEAR);
  arb_mat_clear(hankel);
  arb_mat_clear(unit);
  arb_mat_clear(solution);
  _arb_vec_clear(moments, 2 * size);
}
