/* osc-bench's gups over MPI: random xor updates to a table of BYTES on each rank. */
#include "program.h"

enum { BATCH = 1024 };

static MPI_Win win;
static size_t len;

static uint64_t update(uint64_t job_thread, uint64_t serial) { return mix((job_thread << 44) + serial + 1); }

static void update_batch(int thread, uint64_t round) {
    uint64_t values[BATCH];
    for (int i = 0; i < BATCH; i++) {
        uint64_t value = values[i] = update(rank * threads + thread, round * BATCH + i);
        MPI_Accumulate(&values[i], 1, MPI_UINT64_T, owner_of(value), index_of(value, len), 1, MPI_UINT64_T,
                       MPI_BXOR, win);
    }
    MPI_Win_flush_all(win);
}

int main(int argc, char **argv) {
    start(argc, argv);
    len = bytes / 8;
    uint64_t *table = open_window(bytes, 1, &win);
    MPI_Win_lock_all(MPI_MODE_NOCHECK, win);
    uint64_t rounds = time_rounds(update_batch, 1);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Win_sync(win);

    /* Replaying the whole job's updates undoes them: no loss is tolerated. */
    for (int thread = 0; thread < ranks * threads; thread++)
        for (uint64_t serial = 0; serial < rounds * BATCH; serial++) {
            uint64_t value = update(thread, serial);
            table[index_of(value, len)] ^= owner_of(value) == rank ? value : 0;
        }
    int wrong = 0;
    for (size_t i = 0; i < len; i++) wrong |= table[i] != 0;
    MPI_Win_unlock_all(win);
    return finish("gups", BATCH, wrong, &win);
}
