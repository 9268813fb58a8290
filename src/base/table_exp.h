/* Table-driven exp in MPFR, four times faster than mpfr_exp at a few limbs. It is not correctly
 * rounded: its error is about that of rounding the argument, plus a few ulps. */
#ifndef RKHS_BASE_TABLE_EXP_H
#define RKHS_BASE_TABLE_EXP_H

#include "base/multiprecision.h"

/* Returns NULL if mpfr_exp is faster at precision `bits`. */
mpfr_srcptr exp_table_create(const context *ctx, mpfr_prec_t bits);

void exp_table_evaluate(mpfr_ptr result, mpfr_srcptr x, mpfr_srcptr table, mpfr_ptr work);

#endif
