/* osc-bench's halo over MPI: a Jacobi stencil on a periodic grid, with a tile for each thread of
 * each rank, BYTES along an edge. Edges go to inboxes that alternate between steps. A round is
 * STEPS steps from the starting values, and must match a serial solution bit for bit.
 *
 * METHOD is fence, pscw or flags (a flush, then a counter that the target polls: MPI's nearest to
 * put_notify). Columns go as a vector datatype or, with "-packed" appended, are packed by hand. */
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "program.h"

enum { STEPS = 32 };
enum side { UP, DOWN, LEFT, RIGHT, SIDES }; /* side ^ 1 is the opposite one */
static enum { FENCE, PSCW, FLAGS } sync_by;

struct tile {
    double *start, *cells, *spare, *solution, *packed;
    int peer[SIDES], peer_thread[SIDES];
    uint64_t steps;
} __attribute__((aligned(128)));

static struct tile tiles[MAX_THREADS];
static size_t edge, pitch, rows, columns;
static int packs;
static double *window;
static MPI_Win win;
static MPI_Datatype column;
static MPI_Group neighbours;
static atomic_int wrong;

static size_t inbox(int thread, int parity, int side) { return ((2 * thread + parity) * SIDES + side) * edge; }

/* The counters follow the inboxes, one to a cache line. */
static size_t counter(int thread, int parity) { return inbox(threads, 0, 0) + 8 * (2 * thread + parity); }

/* n by n starting values from (y0, x0) on, inside a ring of ghost cells. */
static double *initial(size_t n, size_t y0, size_t x0) {
    size_t height = rows * edge, width = columns * edge;
    double *cells = zeroed((n + 2) * (n + 2) * sizeof *cells);
    for (size_t y = 0; y < n; y++)
        for (size_t x = 0; x < n; x++)
            cells[(y + 1) * (n + 2) + x + 1] = mix((y0 + y) % height * width + (x0 + x) % width + 1) >> 44;
    return cells;
}

static void mean(size_t n, const double *restrict in, double *restrict out) {
    for (size_t y = 1; y <= n; y++)
        for (size_t at = y * (n + 2) + 1, end = at + n; at < end; at++)
            out[at] = 0.25 * (in[at - n - 2] + in[at + n + 2] + in[at - 1] + in[at + 1]);
}

static void step(size_t n, double **cells, double **spare) {
    double *old = *cells;
    mean(n, old, *spare);
    *cells = *spare, *spare = old;
}

/* Worked out on a tile so much larger that its missing ghosts cannot reach this one. */
static double *solution(size_t y0, size_t x0) {
    size_t n = edge + 2 * STEPS;
    y0 += STEPS * (rows * edge - 1), x0 += STEPS * (columns * edge - 1);
    double *cells = initial(n, y0, x0), *spare = initial(n, y0, x0), *result = zeroed(edge * bytes);
    for (int s = 0; s < STEPS; s++) step(n, &cells, &spare);
    for (size_t y = 0; y < edge; y++) memcpy(result + y * edge, cells + (y + STEPS + 1) * (n + 2) + STEPS + 1, bytes);
    free(cells), free(spare);
    return result;
}

static void send_edges(struct tile *t, int parity) {
    const size_t first[SIDES] = {pitch + 1, edge * pitch + 1, pitch + 1, pitch + edge};
    for (int side = 0; side < SIDES; side++) {
        const double *source = t->cells + first[side];
        int strided = side >= LEFT && !packs;
        if (side >= LEFT && packs) {
            double *packed = t->packed + (side - LEFT) * edge;
            for (size_t y = 0; y < edge; y++) packed[y] = source[y * pitch];
            source = packed;
        }
        MPI_Put(source, strided ? 1 : edge, strided ? column : MPI_DOUBLE, t->peer[side],
                inbox(t->peer_thread[side], parity, side ^ 1), edge, MPI_DOUBLE, win);
    }
}

static void unpack(struct tile *t, const double *inboxes) {
    memcpy(t->cells + 1, inboxes + UP * edge, bytes);
    memcpy(t->cells + (edge + 1) * pitch + 1, inboxes + DOWN * edge, bytes);
    for (size_t y = 0; y < edge; y++) {
        t->cells[(y + 1) * pitch] = inboxes[LEFT * edge + y];
        t->cells[(y + 1) * pitch + edge + 1] = inboxes[RIGHT * edge + y];
    }
}

static void fence(void) { MPI_Win_fence(MPI_MODE_NOSTORE, win); }

static void open_epochs(void) {
    MPI_Win_post(neighbours, MPI_MODE_NOSTORE, win);
    MPI_Win_start(neighbours, 0, win);
}

static void close_epochs(void) {
    MPI_Win_complete(win);
    MPI_Win_wait(win);
}

/* Posting before the computation spares the neighbours a wait for it. */
static void renew_epochs(void) {
    close_epochs();
    open_epochs();
}

static void trade_flags(struct tile *t, int thread, int parity) {
    static const uint64_t one = 1;
    MPI_Win_flush_all(win);
    for (int side = 0; side < SIDES; side++)
        MPI_Accumulate(&one, 1, MPI_UINT64_T, t->peer[side], counter(t->peer_thread[side], parity), 1,
                       MPI_UINT64_T, MPI_SUM, win);
    MPI_Win_flush_all(win);
    const volatile uint64_t *arrived = (uint64_t *)window + counter(thread, parity);
    for (int unused; *arrived < SIDES * (t->steps / 2 + 1); MPI_Win_sync(win))
        MPI_Iprobe(MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, &unused, MPI_STATUS_IGNORE); /* for progress */
    MPI_Win_sync(win);
}

static void solve(int thread, uint64_t round) {
    (void)round;
    struct tile *t = &tiles[thread];
    memcpy(t->cells, t->start, pitch * pitch * sizeof *t->cells);
    for (int s = 0; s < STEPS; s++, t->steps++) {
        send_edges(t, s % 2);
        if (sync_by == FLAGS) trade_flags(t, thread, s % 2);
        else meet_for(thread, sync_by == FENCE ? fence : renew_epochs);
        unpack(t, window + inbox(thread, s % 2, 0));
        step(edge, &t->cells, &t->spare);
    }
    for (size_t y = 0; y < edge; y++)
        if (memcmp(t->cells + (y + 1) * pitch + 1, t->solution + y * edge, bytes)) wrong = 1;
}

/* Ranks form a near-square grid, and stack their threads' tiles. */
static void deal_tiles(void) {
    int rank_rows = 1;
    for (int r = 1; r * r <= ranks; r++)
        if (ranks % r == 0) rank_rows = r;
    rows = rank_rows * threads, columns = ranks / rank_rows;

    int peers[SIDES * MAX_THREADS], count = 0;
    char *listed = zeroed(ranks);
    for (int thread = 0; thread < threads; thread++) {
        struct tile *t = &tiles[thread];
        size_t y = rank / columns * threads + thread, x = rank % columns;
        const size_t down[SIDES] = {rows - 1, 1, 0, 0}, right[SIDES] = {0, 0, columns - 1, 1};
        for (int side = 0; side < SIDES; side++) {
            size_t row = (y + down[side]) % rows;
            int peer = t->peer[side] = row / threads * columns + (x + right[side]) % columns;
            t->peer_thread[side] = row % threads;
            if (!listed[peer]) listed[peer] = 1, peers[count++] = peer;
        }
        t->start = initial(edge, y * edge, x * edge);
        t->cells = initial(edge, y * edge, x * edge);
        t->spare = initial(edge, y * edge, x * edge);
        t->solution = solution(y * edge, x * edge);
        t->packed = zeroed(2 * bytes);
    }
    free(listed);
    MPI_Group world;
    MPI_Comm_group(MPI_COMM_WORLD, &world);
    MPI_Group_incl(world, count, peers, &neighbours);
    MPI_Group_free(&world);
}

static int method_is(const char *name) {
    size_t len = strlen(name);
    return !strncmp(method, name, len) && (!method[len] || (packs = !strcmp(method + len, "-packed")));
}

int main(int argc, char **argv) {
    start(argc, argv);
    sync_by = method_is("pscw") ? PSCW : method_is("flags") ? FLAGS : FENCE;
    require(sync_by != FENCE || !*method || method_is("fence"), "METHOD is fence, pscw or flags, with or without -packed");
    edge = bytes / 8, pitch = edge + 2;
    deal_tiles();
    MPI_Type_vector(edge, 1, pitch, MPI_DOUBLE, &column);
    MPI_Type_commit(&column);
    window = open_window(counter(threads, 0) * sizeof *window, sync_by == FLAGS, &win);

    if (sync_by == FENCE) MPI_Win_fence(MPI_MODE_NOPRECEDE, win);
    if (sync_by == PSCW) open_epochs();
    if (sync_by == FLAGS) MPI_Win_lock_all(MPI_MODE_NOCHECK, win);
    time_rounds(solve, 0);
    if (sync_by == FENCE) MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
    if (sync_by == PSCW) close_epochs();
    if (sync_by == FLAGS) MPI_Win_unlock_all(win);

    MPI_Type_free(&column);
    MPI_Group_free(&neighbours);
    return finish(sync_by == FENCE ? "halo" : "halo-notify", (double)STEPS * edge * edge, wrong, &win);
}
