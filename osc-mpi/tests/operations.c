/* Every predefined operation on every predefined datatype, against arithmetic done here. */
#include "check.h"

#include <complex.h>
#include <float.h>
#include <stdbool.h>
#include <wchar.h>

#if LDBL_MANT_DIG == 113
typedef long double quad;
typedef _Complex long double quad_complex;
#else
typedef __float128 quad;
typedef _Complex float __attribute__((mode(TC))) quad_complex;
#endif

/* Enough elements of an odd size to be split over messages and over the engine's locks. */
enum { COUNT = 6001, WIDEST = 32 };
enum { SUM, PROD, MIN, MAX, BAND, BOR, BXOR, LAND, LOR, LXOR, MINLOC, MAXLOC, REPLACE, NO_OP, OPS };
static const MPI_Op OP[OPS] = {MPI_SUM,  MPI_PROD,   MPI_MIN,    MPI_MAX,     MPI_BAND,
                               MPI_BOR,  MPI_BXOR,   MPI_LAND,   MPI_LOR,     MPI_LXOR,
                               MPI_MINLOC, MPI_MAXLOC, MPI_REPLACE, MPI_NO_OP};

static struct window w;
static void *source, *result, *expected;

#define ARITHMETIC case SUM: a = a + b; break; case PROD: a = a * b; break;
#define ORDER case MIN: a = b < a ? b : a; break; case MAX: a = b > a ? b : a; break;
#define BITS case BAND: a &= b; break; case BOR: a |= b; break; case BXOR: a ^= b; break;
#define LOGIC \
    case LAND: a = a && b; break; case LOR: a = a || b; break; case LXOR: a = !a != !b; break;
#define LOCATION \
    case MINLOC: if (b.v < a.v || (b.v == a.v && b.i < a.i)) a = b; break; \
    case MAXLOC: if (b.v > a.v || (b.v == a.v && b.i < a.i)) a = b; break;

/* Runs all operations, of which `cases` has those that the type must have beyond the last two.
 * `make` gives a value for a number `n`, and `same` compares `a` and `b`. */
#define TEST(handle, type, cases, make, same) \
    for (int op = 0; exists(handle) && op < OPS; op++) { \
        snprintf(context, sizeof context, "(%s, operation %d)", #handle, op); \
        type *memory = w.memory, *from = source, *old = result, *want = expected, a, b; \
        int allowed = 1; \
        for (int i = 0, n; i < COUNT; i++) { \
            n = i % 7 - 3, a = memory[i] = make; \
            n = i % 5 - 2, b = from[i] = make; \
            switch (op) { \
                cases case REPLACE: a = b; break; case NO_OP: break; default: allowed = 0; \
            } \
            want[i] = a; \
        } \
        FAILS(allowed ? MPI_SUCCESS : MPI_ERR_OP, update(handle, sizeof a, OP[op])); \
        for (int i = 0; allowed && i < COUNT; i++) { \
            int n = i % 7 - 3; \
            a = old[i], b = make; \
            CHECK(same); \
            a = memory[i], b = want[i]; \
            CHECK(same); \
        } \
    }

#define INTEGER(handle, type) TEST(handle, type, ARITHMETIC ORDER BITS LOGIC, (type)n, a == b)
#define LOGICAL(handle, type) TEST(handle, type, LOGIC, (type)(n > 0), a == b)
#define REAL(handle, type) TEST(handle, type, ARITHMETIC ORDER, (type)n / 4, a == b)
#define COMPLEX(handle, type) TEST(handle, type, ARITHMETIC, (type)(n + (2 - n) * I), a == b)
#define TEXT(handle, type) TEST(handle, type, , (type)n, a == b)
#define PAIR(handle, value, index) { \
        typedef struct { value v; index i; } pair; \
        TEST(handle, pair, LOCATION, ((pair){n / 2, 3 - n}), a.v == b.v && a.i == b.i) \
    }

/* A host that lacks an optional type defines it as null, or with no size. */
static int exists(MPI_Datatype type) {
    int bytes = 0;
    if (type != MPI_DATATYPE_NULL) MPI_Type_size(type, &bytes);
    return bytes != 0;
}

/* The first element goes by MPI_Fetch_and_op, and the rest by MPI_Get_accumulate. */
static int update(MPI_Datatype type, int extent, MPI_Op op) {
    memset(result, 0x55, COUNT * WIDEST);
    MPI_Win_fence(0, w.win);
    int first = MPI_Fetch_and_op(source, result, type, right, 0, op, w.win);
    int rest = MPI_Get_accumulate((char *)source + extent, COUNT - 1, type, (char *)result + extent,
                                  COUNT - 1, type, right, extent, COUNT - 1, type, op, w.win);
    MPI_Win_fence(0, w.win);
    CHECK(first == rest);
    return first;
}

static void c_types_have_their_operations(void) {
    INTEGER(MPI_SIGNED_CHAR, signed char) INTEGER(MPI_UNSIGNED_CHAR, unsigned char)
    INTEGER(MPI_SHORT, short) INTEGER(MPI_UNSIGNED_SHORT, unsigned short)
    INTEGER(MPI_INT, int) INTEGER(MPI_UNSIGNED, unsigned)
    INTEGER(MPI_LONG, long) INTEGER(MPI_UNSIGNED_LONG, unsigned long)
    INTEGER(MPI_LONG_LONG, long long) INTEGER(MPI_UNSIGNED_LONG_LONG, unsigned long long)
    INTEGER(MPI_INT8_T, int8_t) INTEGER(MPI_UINT8_T, uint8_t)
    INTEGER(MPI_INT16_T, int16_t) INTEGER(MPI_UINT16_T, uint16_t)
    INTEGER(MPI_INT32_T, int32_t) INTEGER(MPI_UINT32_T, uint32_t)
    INTEGER(MPI_INT64_T, int64_t) INTEGER(MPI_UINT64_T, uint64_t)
    INTEGER(MPI_AINT, MPI_Aint) INTEGER(MPI_OFFSET, MPI_Offset) INTEGER(MPI_COUNT, MPI_Count)
    INTEGER(MPI_CHAR, char) INTEGER(MPI_BYTE, uint8_t) TEXT(MPI_WCHAR, wchar_t)
    LOGICAL(MPI_C_BOOL, bool) LOGICAL(MPI_CXX_BOOL, bool)
    REAL(MPI_FLOAT, float) REAL(MPI_DOUBLE, double) REAL(MPI_LONG_DOUBLE, long double)
    COMPLEX(MPI_C_FLOAT_COMPLEX, float complex) COMPLEX(MPI_CXX_FLOAT_COMPLEX, float complex)
    COMPLEX(MPI_C_DOUBLE_COMPLEX, double complex) COMPLEX(MPI_CXX_DOUBLE_COMPLEX, double complex)
    COMPLEX(MPI_C_LONG_DOUBLE_COMPLEX, long double complex)
    COMPLEX(MPI_CXX_LONG_DOUBLE_COMPLEX, long double complex)
    PAIR(MPI_SHORT_INT, short, int) PAIR(MPI_2INT, int, int) PAIR(MPI_LONG_INT, long, int)
    PAIR(MPI_FLOAT_INT, float, int) PAIR(MPI_DOUBLE_INT, double, int)
    PAIR(MPI_LONG_DOUBLE_INT, long double, int)
#ifdef MPIX_C_FLOAT16
    REAL(MPIX_C_FLOAT16, _Float16)
#endif
}

static void fortran_types_have_their_operations(void) {
    INTEGER(MPI_INTEGER, int) INTEGER(MPI_INTEGER1, int8_t) INTEGER(MPI_INTEGER2, int16_t)
    INTEGER(MPI_INTEGER4, int32_t) INTEGER(MPI_INTEGER8, int64_t)
    LOGICAL(MPI_LOGICAL, int) TEXT(MPI_CHARACTER, char)
    REAL(MPI_REAL, float) REAL(MPI_DOUBLE_PRECISION, double)
    REAL(MPI_REAL4, float) REAL(MPI_REAL8, double)
    COMPLEX(MPI_COMPLEX, float complex) COMPLEX(MPI_DOUBLE_COMPLEX, double complex)
    COMPLEX(MPI_COMPLEX8, float complex) COMPLEX(MPI_COMPLEX16, double complex)
    PAIR(MPI_2INTEGER, int, int) PAIR(MPI_2REAL, float, float)
    PAIR(MPI_2DOUBLE_PRECISION, double, double)
#ifdef MPI_INTEGER16
    INTEGER(MPI_INTEGER16, __int128)
#endif
#ifdef MPI_REAL16
    REAL(MPI_REAL16, quad)
#endif
#ifdef MPI_COMPLEX32
    COMPLEX(MPI_COMPLEX32, quad_complex)
#endif
    MPI_Datatype integer, real, pair;
    MPI_Type_create_f90_integer(4, &integer);
    MPI_Type_create_f90_real(12, MPI_UNDEFINED, &real);
    MPI_Type_create_f90_complex(5, MPI_UNDEFINED, &pair);
    INTEGER(integer, int16_t) REAL(real, double) COMPLEX(pair, float complex)
}

static void compare_and_swap_takes_every_width(void) {
    const MPI_Datatype types[] = {MPI_BYTE, MPI_SHORT, MPI_INT, MPI_INT64_T};
    for (int i = 0; i < LENGTH(types); i++) {
        uint8_t *memory = w.memory, ones[8], twos[8], old[2][8];
        int width = 1 << i;
        memset(memory, 1, 16), memset(ones, 1, 8), memset(twos, 2, 8);
        MPI_Win_fence(0, w.win);
        MPI_Compare_and_swap(twos, ones, old[0], types[i], right, 0, w.win);
        MPI_Compare_and_swap(ones, ones, old[1], types[i], right, 0, w.win);
        MPI_Win_fence(0, w.win);
        CHECK(!memcmp(old[0], ones, width) && !memcmp(old[1], twos, width));
        CHECK(!memcmp(memory, twos, width) && memory[width] == 1);
    }
}

static void the_gap_in_a_pair_is_not_written(void) {
    struct { short value, gap; int index; } *memory = w.memory, mine[2] = {{5, 1, 6}, {7, 1, 8}};
    memset(memory, 0, 3 * sizeof *memory);
    MPI_Datatype strided;
    MPI_Type_vector(2, 1, 2, MPI_SHORT_INT, &strided);
    MPI_Type_commit(&strided);
    MPI_Win_fence(0, w.win);
    MPI_Accumulate(mine, 2, MPI_SHORT_INT, right, 0, 1, strided, MPI_MAXLOC, w.win);
    MPI_Put(mine, 1, MPI_SHORT_INT, right, sizeof *mine, 1, MPI_SHORT_INT, w.win);
    MPI_Win_fence(0, w.win);
    CHECK(memory[0].index == 6 && memory[1].value == 5 && memory[2].value == 7);
    CHECK(memory[0].gap == 0 && memory[1].gap == 0 && memory[2].gap == 0);

    struct { short value, gap; int index; } old[3] = {{0, 9, 0}, {0, 9, 0}, {0, 9, 0}};
    MPI_Win_fence(0, w.win);
    MPI_Get_accumulate(mine, 2, MPI_SHORT_INT, old, 1, strided, right, sizeof *mine, 2,
                       MPI_SHORT_INT, MPI_MINLOC, w.win);
    MPI_Type_free(&strided);
    MPI_Win_fence(0, w.win);
    CHECK(old[0].value == 5 && old[1].value == 0 && old[2].value == 7 && old[2].index == 8);
    CHECK(old[0].gap == 9 && old[1].gap == 9 && old[2].gap == 9);
}

int main(void) {
    start(MPI_THREAD_SINGLE);
    w = open_window(ALLOCATE, COUNT * WIDEST);
    MPI_Win_set_errhandler(w.win, MPI_ERRORS_RETURN);
    source = calloc(COUNT, WIDEST), result = calloc(COUNT, WIDEST);
    expected = calloc(COUNT, WIDEST);
    c_types_have_their_operations();
    fortran_types_have_their_operations();
    context[0] = 0;
    MPI_Win_set_errhandler(w.win, MPI_ERRORS_ARE_FATAL);
    compare_and_swap_takes_every_width();
    the_gap_in_a_pair_is_not_written();
    close_window(&w);
    return MPI_Finalize();
}
