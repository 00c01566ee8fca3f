/* Aggregation by hand: each rank fills a bucket for every rank, and all exchange them at once.
 * With the method "put" they go by MPI_Put between fences, and otherwise by MPI_Alltoallv.
 *
 * Define ITEM and ITEM_TYPE before including this. */
#include <stdlib.h>
#include <string.h>

#include "program.h"

/* Rank r's bucket, and what has come from r, start at r * room. */
static ITEM *outgoing, *incoming;
static int room, *sent, *received, *starts;
static MPI_Win bucket_win = MPI_WIN_NULL;

static void open_buckets(size_t most) {
    room = most;
    outgoing = zeroed(ranks * most * sizeof(ITEM));
    sent = zeroed(3 * ranks * sizeof(int));
    received = sent + ranks;
    starts = received + ranks;
    for (int r = 0; r < ranks; r++) starts[r] = r * room;
    size_t size = ranks * (most * sizeof(ITEM) + 8);
    incoming = strcmp(method, "put") ? zeroed(size) : open_window(size, 0, &bucket_win);
}

/* Returns where the item went. */
static inline int push(int to, ITEM item) {
    int place = to * room + sent[to]++;
    outgoing[place] = item;
    return place;
}

/* A window has the counts after the items, and counts in units of 8 bytes, so `room` is even. */
static void exchange(void) {
    if (bucket_win == MPI_WIN_NULL) {
        MPI_Alltoall(sent, 1, MPI_INT, received, 1, MPI_INT, MPI_COMM_WORLD);
        MPI_Alltoallv(outgoing, sent, starts, ITEM_TYPE, incoming, received, starts, ITEM_TYPE, MPI_COMM_WORLD);
        return;
    }
    size_t stride = room * sizeof(ITEM) / 8;
    MPI_Win_fence(MPI_MODE_NOPRECEDE, bucket_win);
    for (int r = 0; r < ranks; r++) {
        MPI_Put(outgoing + starts[r], sent[r], ITEM_TYPE, r, rank * stride, sent[r], ITEM_TYPE, bucket_win);
        MPI_Put(&sent[r], 1, MPI_INT, r, ranks * stride + rank, 1, MPI_INT, bucket_win);
    }
    MPI_Win_fence(MPI_MODE_NOSUCCEED, bucket_win);
    for (int r = 0; r < ranks; r++) memcpy(&received[r], (char *)(incoming + ranks * room) + 8 * r, sizeof(int));
}

static inline void empty_buckets(void) { memset(sent, 0, ranks * sizeof(int)); }

#define FOR_EACH_RECEIVED(place)              \
    for (int from = 0; from < ranks; from++) \
        for (int place = starts[from], end = place + received[from]; place < end; place++)

#define BUCKET_WINDOW (bucket_win == MPI_WIN_NULL ? NULL : &bucket_win)
