/* Errors, and checked access to the lists that routines receive from and return to R. The accessors
 * check type and length, so a corrupt object raises an error, not an invalid memory access. */
#ifndef RKHS_CALL_FIELDS_H
#define RKHS_CALL_FIELDS_H

#include <stdbool.h>

#include <Rinternals.h>

SEXP get_package_namespace(void);

/* Raises an rkhs_error. */
_Noreturn void raise_error(const char *format, ...) __attribute__((format(printf, 1, 2)));
_Noreturn void raise_field_error(const char *name);

SEXP field_get(SEXP list, const char *name); /* R_NilValue if absent */
size_t field_get_length(SEXP list, const char *name);
const double *field_get_doubles(SEXP list, const char *name, size_t length);
const double *field_get_optional_doubles(SEXP list, const char *name,
                                         size_t length); /* NULL if absent */
const int *field_get_ints(SEXP list, const char *name, size_t length, int min_value, int max_value);
double field_get_double(SEXP list, const char *name);
/* Accepts an integer or an integral double. */
size_t field_get_size(SEXP list, const char *name, size_t max_value);
const int *field_get_flags(SEXP list, const char *name, size_t length);
bool field_get_flag(SEXP list, const char *name);
const char *field_get_string(SEXP list, const char *name);
unsigned field_get_choice(SEXP list, const char *name, const char *const *choices, unsigned count);

SEXP allocate_doubles(size_t length);
SEXP allocate_matrix(size_t rows, size_t columns);

/* Set a list's element to a new, uninitialised vector or matrix, and return its data. */
double *new_doubles(SEXP list, R_xlen_t index, size_t length);
int *new_ints(SEXP list, R_xlen_t index, size_t length);
void set_doubles(SEXP list, R_xlen_t index, const double *values, size_t length);
double *new_matrix(SEXP list, R_xlen_t index, size_t rows, size_t columns);

#endif
