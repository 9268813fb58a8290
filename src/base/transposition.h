/* Whether a matrix operand is transposed. The values are the BLAS's TRANS flags. */
#ifndef RKHS_BASE_TRANSPOSITION_H
#define RKHS_BASE_TRANSPOSITION_H

typedef enum { PLAIN = 'N', TRANSPOSED = 'T' } transposition;

#endif
