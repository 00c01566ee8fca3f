/* osc-bench's bfs over MPI: a search of a random graph with BYTES vertices on each rank. */
#define ITEM uint32_t
#define ITEM_TYPE MPI_UINT32_T
#include "buckets.h"

enum { DEGREE = 8 };
static const uint32_t UNSEEN = UINT32_MAX;

static struct edge { uint32_t rank, index; } *edges;
static uint32_t *levels, *frontier;

static struct edge neighbour(size_t vertex, int which) {
    uint64_t hash = mix(vertex * DEGREE + which + 1);
    return (struct edge){owner_of(hash), index_of(hash, bytes)};
}

static void search(int thread, uint64_t round) {
    (void)thread, (void)round;
    memset(levels, 0xff, bytes * sizeof *levels);
    long count = 0, all = 1;
    if (rank == 0) levels[0] = frontier[count++] = 0;
    for (uint32_t level = 1; all; level++) {
        empty_buckets();
        for (long i = 0; i < count; i++)
            for (struct edge *edge = edges + frontier[i] * DEGREE, *end = edge + DEGREE; edge < end; edge++)
                push(edge->rank, edge->index);
        exchange();
        count = 0;
        FOR_EACH_RECEIVED(at) {
            uint32_t index = incoming[at];
            if (levels[index] != UNSEEN) continue;
            levels[index] = level;
            frontier[count++] = index;
        }
        MPI_Allreduce(&count, &all, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    }
}

static int is_wrong(void) {
    uint32_t *expected = memset(zeroed(ranks * bytes * 4), 0xff, ranks * bytes * 4);
    size_t *queue = zeroed(ranks * bytes * sizeof *queue), end = 1;
    expected[0] = 0;
    for (size_t at = 0; at < end; at++)
        for (int which = 0; which < DEGREE; which++) {
            struct edge edge = neighbour(queue[at], which);
            size_t next = edge.rank * bytes + edge.index;
            if (expected[next] != UNSEEN) continue;
            expected[next] = expected[queue[at]] + 1;
            queue[end++] = next;
        }
    return memcmp(levels, expected + rank * bytes, bytes * 4) != 0;
}

int main(int argc, char **argv) {
    start(argc, argv);
    require(threads == 1, "this program has one thread");
    edges = zeroed(bytes * DEGREE * sizeof *edges);
    levels = zeroed(bytes * sizeof *levels);
    frontier = zeroed(bytes * sizeof *frontier);
    for (size_t i = 0; i < bytes * DEGREE; i++) edges[i] = neighbour(rank * bytes + i / DEGREE, i % DEGREE);
    open_buckets(bytes * DEGREE);
    time_rounds(search, 0);
    return finish("bfs", bytes * DEGREE, is_wrong(), BUCKET_WINDOW);
}
