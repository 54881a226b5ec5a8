/* Arithmetic on sizes. It saturates, so an absurd shape asks for too much memory rather than for too little. */
#include <stdint.h>

#define TOO_LARGE (INT64_C(1) << 61)

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

static inline int64_t bounded(int64_t a) { return larger(smaller(a, TOO_LARGE), -TOO_LARGE); }

static inline int64_t plus(int64_t a, int64_t b) { return bounded(a + b); }

static inline int64_t minus(int64_t a, int64_t b) { return bounded(a - b); }

static inline int64_t times(int64_t a, int64_t b) {
    int64_t product;
    if (__builtin_mul_overflow(a, b, &product)) return (a < 0) == (b < 0) ? TOO_LARGE : -TOO_LARGE;
    return bounded(product);
}

/* These round down, as Python's do. */
static inline int64_t quotient(int64_t a, int64_t b) { return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0; }

static inline int64_t modulo(int64_t a, int64_t b) { return a - quotient(a, b) * b; }
