/* The host's predefined handles, which mpi.h defines as macros. */
#include "host.h"

#include <limits.h>

#ifndef MPI_ERRORS_ABORT
#define MPI_ERRORS_ABORT MPI_ERRORS_ARE_FATAL
#endif

#define HANDLE(type, name) const type OSC_##name = MPI_##name
HANDLE(MPI_Comm, COMM_NULL);
HANDLE(MPI_Comm, COMM_SELF);
HANDLE(MPI_Comm, COMM_WORLD);
HANDLE(MPI_Datatype, BYTE);
HANDLE(MPI_Datatype, DATATYPE_NULL);
HANDLE(MPI_Datatype, INT);
HANDLE(MPI_Errhandler, ERRHANDLER_NULL);
HANDLE(MPI_Errhandler, ERRORS_ABORT);
HANDLE(MPI_Errhandler, ERRORS_ARE_FATAL);
HANDLE(MPI_Errhandler, ERRORS_RETURN);
HANDLE(MPI_Group, GROUP_EMPTY);
HANDLE(MPI_Group, GROUP_NULL);
HANDLE(MPI_Info, INFO_NULL);
HANDLE(MPI_Op, MAX);
HANDLE(MPI_Win, WIN_NULL);
MPI_Status *const OSC_STATUSES_IGNORE = MPI_STATUSES_IGNORE;

const struct osc_named_op osc_named_ops[] = {
    {MPI_SUM, Sum},       {MPI_PROD, Product},  {MPI_MIN, Min},         {MPI_MAX, Max},
    {MPI_BAND, BitAnd},   {MPI_BOR, BitOr},     {MPI_BXOR, BitXor},     {MPI_LAND, And},
    {MPI_LOR, Or},        {MPI_LXOR, Xor},      {MPI_REPLACE, Replace}, {MPI_NO_OP, NoOp},
    {MPI_MINLOC, MinLoc}, {MPI_MAXLOC, MaxLoc},
};

static const struct osc_named_type TYPES[] = {
    /* The standard gives these two no arithmetic, but programs rely on the hosts that do. */
    {MPI_CHAR, CHAR_MIN < 0 ? Signed : Unsigned}, {MPI_BYTE, Unsigned},

    {MPI_SIGNED_CHAR, Signed}, {MPI_SHORT, Signed}, {MPI_INT, Signed}, {MPI_LONG, Signed},
    {MPI_LONG_LONG, Signed}, {MPI_INT8_T, Signed}, {MPI_INT16_T, Signed}, {MPI_INT32_T, Signed},
    {MPI_INT64_T, Signed}, {MPI_AINT, Signed}, {MPI_OFFSET, Signed}, {MPI_COUNT, Signed},
    {MPI_INTEGER, Signed},
    {MPI_UNSIGNED_CHAR, Unsigned}, {MPI_UNSIGNED_SHORT, Unsigned}, {MPI_UNSIGNED, Unsigned},
    {MPI_UNSIGNED_LONG, Unsigned}, {MPI_UNSIGNED_LONG_LONG, Unsigned}, {MPI_UINT8_T, Unsigned},
    {MPI_UINT16_T, Unsigned}, {MPI_UINT32_T, Unsigned}, {MPI_UINT64_T, Unsigned},
    {MPI_C_BOOL, Logical}, {MPI_CXX_BOOL, Logical}, {MPI_LOGICAL, Logical},
    {MPI_FLOAT, Real}, {MPI_DOUBLE, Real}, {MPI_REAL, Real}, {MPI_DOUBLE_PRECISION, Real},
    {MPI_C_FLOAT_COMPLEX, Complex}, {MPI_C_DOUBLE_COMPLEX, Complex},
    {MPI_CXX_FLOAT_COMPLEX, Complex}, {MPI_CXX_DOUBLE_COMPLEX, Complex}, {MPI_COMPLEX, Complex},
    {MPI_DOUBLE_COMPLEX, Complex},
    {MPI_LONG_DOUBLE, LongDouble},
    {MPI_C_LONG_DOUBLE_COMPLEX, LongDoubleComplex},
    {MPI_CXX_LONG_DOUBLE_COMPLEX, LongDoubleComplex},
    {MPI_SHORT_INT, IntegerInt}, {MPI_2INT, IntegerInt}, {MPI_LONG_INT, IntegerInt},
    {MPI_FLOAT_INT, RealInt}, {MPI_DOUBLE_INT, RealInt},
    {MPI_LONG_DOUBLE_INT, LongDoubleInt},
    {MPI_2INTEGER, TwoIntegers},
    {MPI_2REAL, TwoReals}, {MPI_2DOUBLE_PRECISION, TwoReals},
    {MPI_WCHAR, Opaque}, {MPI_CHARACTER, Opaque}, {MPI_PACKED, Opaque},

    /* The optional ones. */
#ifdef MPI_INTEGER1
    {MPI_INTEGER1, Signed},
#endif
#ifdef MPI_INTEGER2
    {MPI_INTEGER2, Signed},
#endif
#ifdef MPI_INTEGER4
    {MPI_INTEGER4, Signed},
#endif
#ifdef MPI_INTEGER8
    {MPI_INTEGER8, Signed},
#endif
#ifdef MPI_INTEGER16
    {MPI_INTEGER16, Signed},
#endif
#ifdef MPI_LOGICAL1
    {MPI_LOGICAL1, Logical},
#endif
#ifdef MPI_LOGICAL2
    {MPI_LOGICAL2, Logical},
#endif
#ifdef MPI_LOGICAL4
    {MPI_LOGICAL4, Logical},
#endif
#ifdef MPI_LOGICAL8
    {MPI_LOGICAL8, Logical},
#endif
#ifdef MPI_LOGICAL16
    {MPI_LOGICAL16, Logical},
#endif
#ifdef MPI_REAL2
    {MPI_REAL2, Real},
#endif
#ifdef MPI_REAL4
    {MPI_REAL4, Real},
#endif
#ifdef MPI_REAL8
    {MPI_REAL8, Real},
#endif
#ifdef MPI_REAL16
    {MPI_REAL16, Real},
#endif
#ifdef MPI_COMPLEX8
    {MPI_COMPLEX8, Complex},
#endif
#ifdef MPI_COMPLEX16
    {MPI_COMPLEX16, Complex},
#endif
#ifdef MPI_COMPLEX32
    {MPI_COMPLEX32, Complex},
#endif
#ifdef MPIX_C_FLOAT16
    {MPIX_C_FLOAT16, Real},
#endif
};

_Static_assert(sizeof TYPES / sizeof *TYPES <= OSC_MOST_TYPES, "the caller has room for all");

size_t osc_named_types(struct osc_named_type types[OSC_MOST_TYPES]) {
    size_t count = 0;
    for (size_t i = 0; i < sizeof TYPES / sizeof *TYPES; i++)
        if (TYPES[i].handle != MPI_DATATYPE_NULL) types[count++] = TYPES[i];
    return count;
}

_Static_assert(sizeof(MPI_Aint) == 8 && sizeof(MPI_Count) == 8, "Rust takes them for isize");
