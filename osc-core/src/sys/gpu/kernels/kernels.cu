/* The library's kernels. Column x of the grid takes entry x of a list, and its rows share that out.
 *
 * It is also C: the tests' stand-in driver defines the macros and runs it, a thread at a time. */

typedef unsigned int u32;
typedef unsigned long long u64;

#ifndef KERNEL
#define KERNEL extern "C" __attribute__((global))
#define DEVICE static inline __attribute__((device, always_inline))
#define AT(type, address) ((type *)(address))
#define ENTRY __nvvm_read_ptx_sreg_ctaid_x()
#define THREAD ((u64)__nvvm_read_ptx_sreg_ctaid_y() * __nvvm_read_ptx_sreg_ntid_x() + __nvvm_read_ptx_sreg_tid_x())
#define THREADS ((u64)__nvvm_read_ptx_sreg_nctaid_y() * __nvvm_read_ptx_sreg_ntid_x())
/* Their scope is the system, since another GPU may be updating the same memory. */
#define CAS_32(at, old, new) __nvvm_atom_sys_cas_gen_i((int *)(at), old, new)
#define CAS_64(at, old, new) __nvvm_atom_sys_cas_gen_ll((long long *)(at), old, new)
#define ADD_32(at, value) __nvvm_atom_sys_add_gen_i((int *)(at), value)
#define ADD_64(at, value) __nvvm_atom_sys_add_gen_ll((long long *)(at), value)
#define ADD_DOUBLE(at, value) __nvvm_atom_sys_add_gen_d((double *)(at), value)
#endif

typedef u32 u128 __attribute__((vector_size(16)));

struct side {
    u64 address, stride;
};

struct entry {
    struct side to, from, old;
    u64 block, count;
};

/* As `Scalar` and `Op` number them. */
enum { I32 = 4, U32, I64, U64, F32, F64 };
enum { SUM, PRODUCT, MIN, MAX, BIT_AND, BIT_OR, BIT_XOR, AND, OR, XOR, REPLACE, NO_OP, COMPARE_SWAP };

/* Gives each of this thread's units of `size` bytes as its `row` and its byte `within` that. */
#define FOR_EACH_UNIT(it, size)                                                                   \
    for (u64 per_row = (it).block / (size), unit = THREAD, row, within;                           \
         unit < per_row * (it).count &&                                                           \
         (row = (it).count == 1 ? 0 : unit / per_row, within = (unit - row * per_row) * (size), 1); \
         unit += THREADS)

#define PLACE(side, within) ((side).address + row * (side).stride + (within))
#define COPY(it, type) \
    FOR_EACH_UNIT(it, sizeof(type)) *AT(type, PLACE((it).to, within)) = *AT(type, PLACE((it).from, within))

KERNEL void osc_copy(const struct entry *list) {
    struct entry it = *AT(const struct entry, (u64)(list + ENTRY));
    u64 bits = it.to.address | it.to.stride | it.from.address | it.from.stride | it.block;
    if (bits % 16 == 0) COPY(it, u128);
    else if (bits % 4 == 0) COPY(it, u32);
    else COPY(it, unsigned char);
}

union word {
    u64 bits;
    u32 low;
    float f32;
    double f64;
};

DEVICE int is_less(u32 scalar, union word a, union word b) {
    switch (scalar) {
    case I32: return (int)a.low < (int)b.low;
    case I64: return (long long)a.bits < (long long)b.bits;
    case F32: return a.f32 < b.f32;
    case F64: return a.f64 < b.f64;
    default: return a.bits < b.bits;
    }
}

/* The high half of a word of 4 bytes is 0 in `a` and `b`, and is ignored in the result. */
DEVICE u64 combine(u32 scalar, u32 op, union word a, union word b) {
    switch (op) {
    case SUM:
    case PRODUCT:
        if (scalar == F32) a.f32 = op == SUM ? a.f32 + b.f32 : a.f32 * b.f32;
        else if (scalar == F64) a.f64 = op == SUM ? a.f64 + b.f64 : a.f64 * b.f64;
        else a.bits = op == SUM ? a.bits + b.bits : a.bits * b.bits;
        return a.bits;
    case MIN: return is_less(scalar, b, a) ? b.bits : a.bits;
    case MAX: return is_less(scalar, a, b) ? b.bits : a.bits;
    case BIT_AND: return a.bits & b.bits;
    case BIT_OR: return a.bits | b.bits;
    case BIT_XOR: return a.bits ^ b.bits;
    case AND: return a.bits && b.bits;
    case OR: return a.bits || b.bits;
    case XOR: return !a.bits != !b.bits;
    case REPLACE: return b.bits;
    default: return a.bits;
    }
}

DEVICE u64 load(u64 size, u64 at) { return size == 4 ? *AT(volatile u32, at) : *AT(volatile u64, at); }

DEVICE u64 compare_swap(u64 size, u64 at, u64 expected, u64 wanted) {
    if (size == 4) return (u32)CAS_32(AT(u32, at), (u32)expected, (u32)wanted);
    return CAS_64(AT(u64, at), expected, wanted);
}

/* Returns the old value. The GPU's own sum of floats would flush subnormal numbers to zero. */
DEVICE u64 update(u32 scalar, u32 op, u64 size, u64 at, u64 operands) {
    if (op == NO_OP) return load(size, at);
    union word operand = {load(size, operands)}, old;
    if (op == COMPARE_SWAP) return compare_swap(size, at, operand.bits, load(size, operands + size));
    if (op == SUM && scalar == F64) return old.f64 = ADD_DOUBLE(AT(u64, at), operand.f64), old.bits;
    if (op == SUM && size == 8) return ADD_64(AT(u64, at), operand.bits);
    if (op == SUM && scalar != F32) return (u32)ADD_32(AT(u32, at), operand.low);
    for (u64 found = load(size, at);;) {
        old.bits = found;
        found = compare_swap(size, at, old.bits, combine(scalar, op, old, operand));
        if (found == old.bits) return found;
    }
}

KERNEL void osc_update(const struct entry *list, u32 scalar, u32 op) {
    struct entry it = *AT(const struct entry, (u64)(list + ENTRY));
    u64 size = scalar == I32 || scalar == U32 || scalar == F32 ? 4 : 8;
    FOR_EACH_UNIT(it, size) {
        u64 operands = PLACE(it.from, op == COMPARE_SWAP ? 2 * within : within);
        u64 old = update(scalar, op, size, PLACE(it.to, within), operands);
        if (it.old.address && size == 4) *AT(u32, PLACE(it.old, within)) = (u32)old;
        if (it.old.address && size == 8) *AT(u64, PLACE(it.old, within)) = old;
    }
}
