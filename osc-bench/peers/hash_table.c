/* osc-bench's hash-table over MPI: linear probing in a table of BYTES on each rank.
 *
 * In a round the threads fill half of it by compare-and-swap, each looks up the keys that a thread
 * of the next rank inserted, and the table is cleared. A thread overlaps BATCH probes. */
#include <stdatomic.h>
#include <string.h>

#include "program.h"

enum { BATCH = 64 };

/* A slot is a key and a value. The key of a value is its mix, and that of a free slot is 0. */
static const uint64_t FREE = 0;

struct probe { uint64_t key, value, found[2]; size_t slot, distance; int rank; };
struct search { struct probe probes[BATCH]; int count; uint64_t next, end; };

static MPI_Win win;
static void *table;
static size_t slots, keys;
static uint64_t *outgoing[MAX_THREADS]; /* a put's source must last until the flush */
static atomic_int wrong;

static void begin(struct search *s, uint64_t round, int job_thread) {
    s->count = 0;
    s->next = 1 + (round * ranks * threads + job_thread % (ranks * threads)) * keys;
    s->end = s->next + keys;
}

/* Tops the probes up, and says whether any are left to do. */
static int refill(struct search *s) {
    for (; s->count < BATCH && s->next < s->end; s->next++) {
        uint64_t key = mix(s->next);
        s->probes[s->count++] =
            (struct probe){.key = key, .value = s->next, .rank = owner_of(key), .slot = index_of(key, slots)};
    }
    return s->count;
}

/* Moves a probe to the next slot, unless it has been all round the table. */
static int advance(struct probe *p) {
    if (++p->slot == slots) p->slot = 0, p->rank = (p->rank + 1) % ranks;
    return ++p->distance < ranks * slots;
}

static void insert(struct search *s, uint64_t *source) {
    while (refill(s)) {
        struct probe *end = s->probes + s->count;
        for (struct probe *p = s->probes; p < end; p++)
            MPI_Compare_and_swap(&p->key, &FREE, p->found, MPI_UINT64_T, p->rank, 2 * p->slot, win);
        MPI_Win_flush_local_all(win);
        s->count = 0;
        for (struct probe *p = s->probes; p < end; p++) {
            if (p->found[0] == FREE) {
                *source = p->value;
                MPI_Put(source++, 1, MPI_UINT64_T, p->rank, 2 * p->slot + 1, 1, MPI_UINT64_T, win);
            } else if (advance(p)) {
                s->probes[s->count++] = *p;
            }
        }
    }
    MPI_Win_flush_all(win);
}

/* How many of the values are in the table, under their keys. */
static size_t look_up(struct search *s) {
    size_t present = 0;
    while (refill(s)) {
        struct probe *end = s->probes + s->count;
        for (struct probe *p = s->probes; p < end; p++)
            MPI_Get(p->found, 2, MPI_UINT64_T, p->rank, 2 * p->slot, 2, MPI_UINT64_T, win);
        MPI_Win_flush_local_all(win);
        s->count = 0;
        for (struct probe *p = s->probes; p < end; p++) {
            present += p->found[0] == p->key && p->found[1] == p->value;
            if (p->found[0] != p->key && p->found[0] != FREE && advance(p)) s->probes[s->count++] = *p;
        }
    }
    return present;
}

static void barrier(void) { MPI_Barrier(MPI_COMM_WORLD); }

static void clear(void) {
    barrier();
    memset(table, 0, bytes);
    MPI_Win_sync(win);
    barrier();
}

static void fill_and_read(int thread, uint64_t round) {
    struct search search;
    begin(&search, round, rank * threads + thread);
    insert(&search, outgoing[thread]);
    meet_for(thread, barrier);
    begin(&search, round, (rank + 1) * threads + thread);
    if (look_up(&search) != keys) wrong = 1;
    meet_for(thread, clear);
}

int main(int argc, char **argv) {
    start(argc, argv);
    slots = bytes / 16;
    keys = slots / 2 / threads;
    require(keys > 0, "the table needs 32 bytes for each thread");
    for (int t = 0; t < threads; t++) outgoing[t] = zeroed(keys * sizeof(uint64_t));
    table = open_window(bytes, 1, &win);
    MPI_Win_lock_all(MPI_MODE_NOCHECK, win);
    time_rounds(fill_and_read, 0);
    MPI_Win_unlock_all(win);
    return finish("hash-table", 2.0 * keys, wrong, &win);
}
