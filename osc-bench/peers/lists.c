/* osc-bench's histogram and index-gather over MPI, on a table of BYTES on each rank.
 * The method is "histogram" or "gather", and then "-rma" for one call for each element, or else
 * "-alltoallv" for aggregation by hand. */
#define ITEM uint32_t
#define ITEM_TYPE MPI_UINT32_T
#include "buckets.h"

enum { BATCH = 1 << 15 };

static MPI_Win win;
static size_t len, list[BATCH];
static uint64_t *table, *asked, *answers, found[BATCH], wrong;
static int places[BATCH];

static size_t index_at(uint64_t of_rank, uint64_t serial) { return below(mix((of_rank << 44) + serial + 1), ranks * len); }

static void make_list(uint64_t round) {
    for (int i = 0; i < BATCH; i++) list[i] = index_at(rank, round * BATCH + i);
}

static void check_found(void) {
    for (int i = 0; i < BATCH; i++) wrong |= found[i] ^ ~list[i];
}

static void histogram_rma(int thread, uint64_t round) {
    static const uint64_t one = 1;
    (void)thread;
    make_list(round);
    for (int i = 0; i < BATCH; i++)
        MPI_Accumulate(&one, 1, MPI_UINT64_T, list[i] / len, list[i] % len, 1, MPI_UINT64_T, MPI_SUM, win);
    MPI_Win_flush_all(win);
}

static void gather_rma(int thread, uint64_t round) {
    (void)thread;
    make_list(round);
    for (int i = 0; i < BATCH; i++) MPI_Get(&found[i], 1, MPI_UINT64_T, list[i] / len, list[i] % len, 1, MPI_UINT64_T, win);
    MPI_Win_flush_all(win);
    check_found();
}

static void histogram_alltoallv(int thread, uint64_t round) {
    (void)thread;
    make_list(round);
    empty_buckets();
    for (int i = 0; i < BATCH; i++) push(list[i] / len, list[i] % len);
    exchange();
    FOR_EACH_RECEIVED(at) table[incoming[at]]++;
}

static void gather_alltoallv(int thread, uint64_t round) {
    (void)thread;
    make_list(round);
    empty_buckets();
    for (int i = 0; i < BATCH; i++) places[i] = push(list[i] / len, list[i] % len);
    exchange();
    FOR_EACH_RECEIVED(at) asked[at] = table[incoming[at]];
    MPI_Alltoallv(asked, received, starts, MPI_UINT64_T, answers, sent, starts, MPI_UINT64_T, MPI_COMM_WORLD);
    for (int i = 0; i < BATCH; i++) found[i] = answers[places[i]];
    check_found();
}

int main(int argc, char **argv) {
    start(argc, argv);
    require(threads == 1, "this program has one thread");
    int gathers = !strncmp(method, "gather", 6), by_rma = strstr(method, "-rma") != NULL;
    len = bytes / 8;
    table = by_rma ? open_window(bytes, 1, &win) : zeroed(bytes);
    open_buckets(BATCH);
    asked = zeroed(ranks * BATCH * 8);
    answers = zeroed(ranks * BATCH * 8);
    for (size_t i = 0; gathers && i < len; i++) table[i] = ~(rank * len + i);
    if (by_rma) MPI_Win_lock_all(MPI_MODE_NOCHECK, win);
    MPI_Barrier(MPI_COMM_WORLD);
    void (*const ways[2][2])(int, uint64_t) = {{histogram_alltoallv, histogram_rma}, {gather_alltoallv, gather_rma}};
    uint64_t rounds = time_rounds(ways[gathers][by_rma], 1);
    if (by_rma) MPI_Win_unlock_all(win);
    MPI_Barrier(MPI_COMM_WORLD);

    for (int r = 0; !gathers && r < ranks; r++)
        for (uint64_t serial = 0; serial < rounds * BATCH; serial++) {
            size_t own = index_at(r, serial) - rank * len;
            if (own < len) table[own]--;
        }
    for (size_t i = 0; !gathers && i < len; i++) wrong |= table[i];
    return finish(gathers ? "index-gather" : "histogram", BATCH, wrong != 0, by_rma ? &win : NULL);
}
