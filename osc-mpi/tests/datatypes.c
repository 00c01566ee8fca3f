/* Random operations on random derived datatypes: datatypes SEED ROUNDS
 *
 * It prints a digest of every buffer after each round, which must not depend on who serves it. */
#include "check.h"

enum { BYTES = 1 << 16, DEPTH = 3, MOST = 4 };

static const struct base {
    MPI_Datatype type;
    int extent, ops;
    MPI_Op op[4];
} BASES[] = {
    {MPI_UNSIGNED_CHAR, 1, 3, {MPI_REPLACE, MPI_BXOR, MPI_MAX}},
    {MPI_SHORT, 2, 3, {MPI_REPLACE, MPI_SUM, MPI_LXOR}},
    {MPI_INT, 4, 4, {MPI_REPLACE, MPI_SUM, MPI_MIN, MPI_BAND}},
    {MPI_DOUBLE, 8, 4, {MPI_REPLACE, MPI_SUM, MPI_PROD, MPI_MAX}},
    {MPI_C_DOUBLE_COMPLEX, 16, 3, {MPI_REPLACE, MPI_SUM, MPI_PROD}},
    {MPI_2INT, 8, 3, {MPI_REPLACE, MPI_MINLOC, MPI_MAXLOC}},
};

static const struct base *base;
static uint64_t state;

static int below(int limit) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (state >> 33) % limit;
}

struct shape { MPI_Aint extent, start, span; int size; };

static struct shape shape_of(MPI_Datatype type) {
    struct shape shape;
    MPI_Aint bound;
    MPI_Type_get_extent(type, &bound, &shape.extent);
    MPI_Type_get_true_extent(type, &shape.start, &shape.span);
    MPI_Type_size(type, &shape.size);
    return shape;
}

static void release(MPI_Datatype type) {
    if (type != base->type) MPI_Type_free(&type);
}

/* Offsets at which blocks of these lengths do not overlap, in no particular order. */
static void scatter(int count, const int *lengths, int *offsets) {
    int first = below(count), step = below(2) ? 1 : count - 1, next = below(5) - 2;
    for (int i = 0; i < count; i++) {
        int block = (first + i * step) % count;
        offsets[block] = next;
        next += lengths[block] + below(3);
    }
}

static MPI_Datatype random_type(int depth);

static MPI_Datatype random_struct(int depth, int count, const int *lengths) {
    MPI_Datatype members[MOST], type;
    MPI_Aint offsets[MOST], next = base->extent * (below(5) - 2);
    for (int i = count - 1; i >= 0; i--) {
        struct shape shape = shape_of(members[i] = random_type(depth - 1));
        offsets[i] = next - shape.start;
        next += lengths[i] * shape.extent + base->extent * below(3);
    }
    MPI_Type_create_struct(count, lengths, offsets, members, &type);
    for (int i = 0; i < count; i++) release(members[i]);
    return type;
}

static MPI_Datatype random_array(MPI_Datatype old, int distributed) {
    int axes = 1 + below(3), order = below(2) ? MPI_ORDER_C : MPI_ORDER_FORTRAN, processes = 1;
    int sizes[3], parts[3], starts[3], hows[3], arguments[3], grid[3];
    for (int i = 0; i < axes; i++) {
        sizes[i] = 4 + below(4), parts[i] = 1 + below(sizes[i]);
        starts[i] = below(sizes[i] - parts[i] + 1);
        int how = below(3);
        hows[i] = (int[]){MPI_DISTRIBUTE_NONE, MPI_DISTRIBUTE_BLOCK, MPI_DISTRIBUTE_CYCLIC}[how];
        processes *= grid[i] = how ? 1 + below(2) : 1;
        arguments[i] = how == 2 && below(2) ? 1 + below(3) : MPI_DISTRIBUTE_DFLT_DARG;
    }
    MPI_Datatype type;
    if (distributed)
        MPI_Type_create_darray(processes, below(processes), axes, sizes, hows, arguments, grid,
                               order, old, &type);
    else
        MPI_Type_create_subarray(axes, sizes, parts, starts, order, old, &type);
    return type;
}

/* A type that has data, and whose items overlap neither themselves nor each other. */
static MPI_Datatype random_type(int depth) {
    if (depth == 0 || below(5) == 0) return base->type;
    MPI_Datatype old = random_type(depth - 1), type;
    struct shape shape = shape_of(old);
    int kind = below(12), count = 1 + below(MOST), length = 1 + below(3);
    int stride = length + below(3), lengths[MOST], offsets[MOST];
    MPI_Aint bytes[MOST];
    if (below(4) == 0 && stride != 1) stride = -stride;
    for (int i = 0; i < count; i++) lengths[i] = kind == 5 || kind == 6 || !i ? length : below(4);
    scatter(count, lengths, offsets);
    for (int i = 0; i < count; i++) bytes[i] = offsets[i] * shape.extent;
    switch (kind) {
    case 0: MPI_Type_contiguous(count, old, &type); break;
    case 1: MPI_Type_vector(count, length, stride, old, &type); break;
    case 2: MPI_Type_create_hvector(count, length, stride * shape.extent, old, &type); break;
    case 3: MPI_Type_indexed(count, lengths, offsets, old, &type); break;
    case 4: MPI_Type_create_hindexed(count, lengths, bytes, old, &type); break;
    case 5: MPI_Type_create_indexed_block(count, length, offsets, old, &type); break;
    case 6: MPI_Type_create_hindexed_block(count, length, bytes, old, &type); break;
    case 7: type = random_struct(depth, count, lengths); break;
    case 8: case 9: type = random_array(old, kind == 9); break;
    case 10: MPI_Type_create_resized(old, -base->extent, shape.extent * length, &type); break;
    default: MPI_Type_dup(old, &type);
    }
    release(old);
    shape = shape_of(type);
    if (shape.span > shape.extent) {
        MPI_Type_create_resized(old = type, shape.start, shape.span, &type);
        release(old);
    }
    return type;
}

struct side { MPI_Datatype type; int count; MPI_Aint at; };

static long common_multiple(long a, long b) {
    long product = a * b;
    for (long rest; b; a = b, b = rest) rest = a % b;
    return product / a;
}

/* Three sides with equally much data, each of which fits a buffer. */
static void random_sides(struct side sides[3]) {
    for (;;) {
        long total = 1, fits = 1;
        for (int i = 0; i < 3; i++) {
            sides[i].type = random_type(below(DEPTH + 1));
            if (total <= BYTES) total = common_multiple(total, shape_of(sides[i].type).size);
        }
        total *= 1 + below(2);
        for (int i = 0; i < 3; i++) {
            struct shape shape = shape_of(sides[i].type);
            long count = total / shape.size;
            sides[i].count = count;
            sides[i].at = (shape.start < 0 ? -shape.start : 0) + base->extent * below(3);
            fits &= total <= BYTES &&
                    sides[i].at + shape.start + (count - 1) * shape.extent + shape.span <= BYTES;
        }
        for (int i = 0; i < 3; i++) {
            if (!fits) release(sides[i].type);
            else if (sides[i].type != base->type) MPI_Type_commit(&sides[i].type);
        }
        if (fits) return;
    }
}

/* Small whole numbers, on which floating-point arithmetic is exact. */
static void fill(void *buffer) {
    int real = base->type == MPI_DOUBLE || base->type == MPI_C_DOUBLE_COMPLEX;
    for (int i = 0; real && i < BYTES / 8; i++) ((double *)buffer)[i] = 1 + rank + below(100);
    for (int i = 0; !real && i < BYTES; i++) ((char *)buffer)[i] = rank + below(8);
}

static uint64_t digest(uint64_t hash, const void *buffer) {
    for (int i = 0; i < BYTES; i++) hash = (hash ^ ((const uint8_t *)buffer)[i]) * 0x100000001b3;
    return hash;
}

static uint64_t one_round(struct window *w, char *source, char *result) {
    base = &BASES[below(LENGTH(BASES))];
    struct side sides[3], *s = &sides[0], *r = &sides[1], *t = &sides[2];
    random_sides(sides);
    fill(source), fill(result), fill(w->memory);
    MPI_Op op = base->op[below(base->ops)];
    MPI_Aint at = w->at + t->at;
    MPI_Win_fence(0, w->win);
    switch (below(4)) {
    case 0: MPI_Put(source + s->at, s->count, s->type, right, at, t->count, t->type, w->win); break;
    case 1: MPI_Get(result + r->at, r->count, r->type, right, at, t->count, t->type, w->win); break;
    case 2:
        MPI_Accumulate(source + s->at, s->count, s->type, right, at, t->count, t->type, op, w->win);
        break;
    default:
        MPI_Get_accumulate(source + s->at, s->count, s->type, result + r->at, r->count, r->type,
                           right, at, t->count, t->type, below(4) ? op : MPI_NO_OP, w->win);
    }
    MPI_Win_fence(0, w->win);
    for (int i = 0; i < 3; i++) release(sides[i].type);
    return digest(digest(digest(1, source), result), w->memory);
}

int main(int argc, char **argv) {
    start(MPI_THREAD_SINGLE);
    CHECK(argc == 3);
    int rounds = atoi(argv[2]);
    uint64_t *digests = calloc(rounds, sizeof *digests);
    char *source = malloc(BYTES), *result = malloc(BYTES);
    struct window w = open_window(ALLOCATE, BYTES);
    /* All ranks draw the same numbers, so that a target's data has the type its origin expects. */
    state = strtoull(argv[1], NULL, 0);
    for (int round = 0; round < rounds; round++) digests[round] = one_round(&w, source, result);
    close_window(&w);
    MPI_Allreduce(MPI_IN_PLACE, digests, rounds, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
    for (int round = 0; rank == 0 && round < rounds; round++)
        printf("round %d: %016llx\n", round, (unsigned long long)digests[round]);
    free(digests), free(source), free(result);
    return MPI_Finalize();
}
