#ifndef RKHS_CALL_KERNEL_H
#define RKHS_CALL_KERNEL_H

#include "call/context.h"
#include "kernel/kernel.h"

#define KERNEL_ROUTINES(X) X(kernel_matrix) X(kernel_diagonal)
KERNEL_ROUTINES(DECLARE_ROUTINE)

/* The tree of a program from R's kernel_program(), with a copy of the parameters. */
kernel *read_kernel(const context *ctx, SEXP program);

/* A list of `x` (n by d) and `orders` (the same, or NULL). */
points read_points(const context *ctx, SEXP list, size_t d);

#endif
