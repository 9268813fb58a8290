#include "call/fields.h"

#include <limits.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "call/huge_pages.h"

SEXP get_package_namespace(void) {
  SEXP package = R_FindNamespace(PROTECT(Rf_mkString("rkhs")));
  UNPROTECT(1);
  return package;
}

void raise_error(const char *format, ...) {
  char message[512];
  va_list values;
  va_start(values, format);
  vsnprintf(message, sizeof message, format, values);
  va_end(values);
  SEXP call = PROTECT(Rf_lang2(Rf_install("abort"), PROTECT(Rf_mkString(message))));
  Rf_eval(call, get_package_namespace());
  Rf_error("%s", message); /* unreachable; satisfies _Noreturn */
}

void raise_field_error(const char *name) {
  raise_error("The object is corrupt: its field `%s` has an invalid type, length or value.", name);
}

SEXP field_get(SEXP list, const char *name) {
  SEXP names = Rf_getAttrib(list, R_NamesSymbol);
  if (TYPEOF(list) != VECSXP || TYPEOF(names) != STRSXP)
    raise_field_error(name);
  for (R_xlen_t i = 0; i < XLENGTH(list); i++)
    if (strcmp(CHAR(STRING_ELT(names, i)), name) == 0)
      return VECTOR_ELT(list, i);
  return R_NilValue;
}

size_t field_get_length(SEXP list, const char *name) {
  return (size_t)Rf_xlength(field_get(list, name));
}

static SEXP get_typed_field(SEXP list, const char *name, int type, size_t length) {
  SEXP value = field_get(list, name);
  if (TYPEOF(value) != type || (size_t)XLENGTH(value) != length)
    raise_field_error(name);
  return value;
}

const double *field_get_doubles(SEXP list, const char *name, size_t length) {
  return REAL_RO(get_typed_field(list, name, REALSXP, length));
}

const double *field_get_optional_doubles(SEXP list, const char *name, size_t length) {
  return Rf_isNull(field_get(list, name)) ? NULL : field_get_doubles(list, name, length);
}

const int *field_get_ints(SEXP list, const char *name, size_t length, int min_value,
                          int max_value) {
  const int *values = INTEGER_RO(get_typed_field(list, name, INTSXP, length));
  for (size_t i = 0; i < length; i++)
    if (values[i] < min_value || values[i] > max_value)
      raise_field_error(name);
  return values;
}

double field_get_double(SEXP list, const char *name) { return *field_get_doubles(list, name, 1); }

size_t field_get_size(SEXP list, const char *name, size_t max_value) {
  const double value = TYPEOF(field_get(list, name)) == INTSXP
                           ? *field_get_ints(list, name, 1, 0, INT_MAX)
                           : field_get_double(list, name);
  if (!(value >= 0 && value <= (double)max_value && value == floor(value)))
    raise_field_error(name);
  return (size_t)value;
}

const int *field_get_flags(SEXP list, const char *name, size_t length) {
  return LOGICAL_RO(get_typed_field(list, name, LGLSXP, length));
}

bool field_get_flag(SEXP list, const char *name) { return *field_get_flags(list, name, 1) == TRUE; }

const char *field_get_string(SEXP list, const char *name) {
  return CHAR(STRING_ELT(get_typed_field(list, name, STRSXP, 1), 0));
}

unsigned field_get_choice(SEXP list, const char *name, const char *const *choices, unsigned count) {
  const char *value = field_get_string(list, name);
  for (unsigned i = 0; i < count; i++)
    if (strcmp(value, choices[i]) == 0)
      return i;
  raise_field_error(name);
}

SEXP allocate_doubles(size_t length) {
  SEXP vector = Rf_allocVector(REALSXP, (R_xlen_t)length);
  advise_huge_pages(REAL(vector), length * sizeof(double));
  return vector;
}

SEXP allocate_matrix(size_t rows, size_t columns) {
  if (rows > INT_MAX || columns > INT_MAX)
    raise_error("A matrix of %.0f rows and %.0f columns is too large for R.", (double)rows,
                (double)columns);
  SEXP matrix = Rf_allocMatrix(REALSXP, (int)rows, (int)columns);
  advise_huge_pages(REAL(matrix), rows * columns * sizeof(double));
  return matrix;
}

double *new_doubles(SEXP list, R_xlen_t index, size_t length) {
  return REAL(SET_VECTOR_ELT(list, index, allocate_doubles(length)));
}

int *new_ints(SEXP list, R_xlen_t index, size_t length) {
  return INTEGER(SET_VECTOR_ELT(list, index, Rf_allocVector(INTSXP, (R_xlen_t)length)));
}

void set_doubles(SEXP list, R_xlen_t index, const double *values, size_t length) {
  double *copy = new_doubles(list, index, length);
  for (size_t i = 0; i < length; i++)
    copy[i] = values[i];
}

double *new_matrix(SEXP list, R_xlen_t index, size_t rows, size_t columns) {
  return REAL(SET_VECTOR_ELT(list, index, allocate_matrix(rows, columns)));
}
