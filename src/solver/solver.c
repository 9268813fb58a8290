#include "solver/solver.h"

#include <math.h>
#include <string.h>

#include "base/linalg.h"
#include "solver/list.h"

#define DECLARE(name) extern const gp_solver name##_solver;
#define ADDRESS(name) &name##_solver,
SOLVERS(DECLARE)

const gp_solver *solver_find_by_name(const char *name) {
  static const gp_solver *const solvers[] = {SOLVERS(ADDRESS) NULL};
  const gp_solver *const *solver = solvers;
  while (*solver && strcmp(name, (*solver)->name) != 0)
    solver++;
  return *solver;
}

void conditional_init_unexplained(const gp_problem *problem, const gp_conditional *rows) {
  const size_t m = rows->x.n, p = problem->p;
  for (size_t i = 0; i < m; i++) {
    double trend_value = 0;
    for (size_t j = 0; j < p; j++) {
      rows->unexplained[i + j * m] = rows->trend[i + j * m];
      trend_value += rows->trend[i + j * m] * problem->least_squares[j];
    }
    rows->unexplained[i + p * m] = -trend_value;
  }
}

void exchange_doubles(const store *s, bool save, const char *name, size_t count, double **array) {
  double *stored = s->doubles(s, name, count);
  if (save && count > 0)
    memcpy(stored, *array, count * sizeof *stored);
  *array = stored;
}

void exchange_indices(const store *s, bool save, const char *name, size_t count, size_t bound,
                      int **array) {
  int *stored = s->indices(s, name, count, bound);
  if (save && count > 0)
    memcpy(stored, *array, count * sizeof *stored);
  *array = stored;
}

void conditional_set_covariance_from_root(const context *ctx, double *root, size_t columns,
                                          const gp_conditional *rows) {
  const size_t m = rows->x.n;
  double *covariance = rows->covariance;
  update_symmetric_rank_k(ctx, PLAIN, m, columns, 1, root, m, 0, covariance, m);
  double *scale = root;
  for (size_t i = 0; i < m; i++)
    scale[i] =
        covariance[i + i * m] > 0 ? sqrt(fmax(rows->variance[i], 0) / covariance[i + i * m]) : 0;
  for (size_t j = 0; j < m; j++)
    for (size_t i = j; i < m; i++)
      covariance[i + j * m] *= scale[i] * scale[j];
}
