/* Arithmetic on the floating-point types that Rust lacks. */
#include "host.h"

#include <float.h>
#include <string.h>

/* Fortran's REAL*16 is IEEE quadruple precision, which on x86 is not long double. */
#if LDBL_MANT_DIG == 113
typedef long double quad;
typedef _Complex long double quad_complex;
#else
typedef __float128 quad;
typedef _Complex float __attribute__((mode(TC))) quad_complex;
#endif

_Static_assert(sizeof(long double) == 16, "the kernels take long double to have 16 bytes");

#define REAL_CASES \
    case Min: if (b < a) a = b; break; \
    case Max: if (b > a) a = b; break;

#define COMBINE(name, type, more_cases) \
    void osc_combine_##name(enum osc_op op, void *target, const void *operand) { \
        type a, b; \
        memcpy(&a, target, sizeof a); \
        memcpy(&b, operand, sizeof b); \
        switch (op) { \
        case Sum: a += b; break; \
        case Product: a *= b; break; \
        more_cases \
        default: break; \
        } \
        memcpy(target, &a, sizeof a); \
    }

COMBINE(long_double, long double, REAL_CASES)
COMBINE(long_double_complex, _Complex long double, )
COMBINE(quad, quad, REAL_CASES)
COMBINE(quad_complex, quad_complex, )

#ifdef __FLT16_MANT_DIG__
COMBINE(half, _Float16, REAL_CASES)
int osc_has_half(void) { return 1; }
#else
void osc_combine_half(enum osc_op op, void *target, const void *operand) {
    (void)op, (void)target, (void)operand;
}
int osc_has_half(void) { return 0; }
#endif

int osc_long_double_is_less(const void *a, const void *b) {
    long double x, y;
    memcpy(&x, a, sizeof x);
    memcpy(&y, b, sizeof y);
    return x < y;
}
