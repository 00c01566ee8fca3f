/* osc-bench's matmul over MPI, for matrices with an edge of BYTES. With the method "get" a rank gets
 * each panel of B. Otherwise all ranks first gather all of B, and copy each panel out of that. */
#include <string.h>

#include "program.h"

enum { ROWS = 32, COLUMNS = 128 };

static MPI_Win win;
static MPI_Datatype band;
static size_t n, each;
static double *a, *b, *c, *all_of_b, *panel;

static double element(size_t matrix, size_t row, size_t column) { return (3 * row + 5 * column + matrix) % 7; }

__attribute__((noinline)) static void multiply_row(double *restrict sums, const double *factors, const double *tile) {
    for (const double *f = factors, *t = tile; f < factors + ROWS; f += 4, t += 4 * COLUMNS)
        for (size_t j = 0; j < COLUMNS; j++)
            sums[j] += f[0] * t[j] + f[1] * t[COLUMNS + j] + f[2] * t[2 * COLUMNS + j] + f[3] * t[3 * COLUMNS + j];
}

static void multiply(int thread, uint64_t round) {
    (void)thread, (void)round;
    memset(c, 0, each * n * 8);
    if (all_of_b) MPI_Allgather(b, each * n, MPI_DOUBLE, all_of_b, each * n, MPI_DOUBLE, MPI_COMM_WORLD);
    for (size_t column = 0; column < n; column += COLUMNS) {
        if (all_of_b) {
            for (size_t k = 0; k < n; k++) memcpy(panel + k * COLUMNS, all_of_b + k * n + column, COLUMNS * 8);
        } else {
            for (int r = 0; r < ranks; r++)
                MPI_Get(panel + r * each * COLUMNS, each * COLUMNS, MPI_DOUBLE, r, column, 1, band, win);
            MPI_Win_flush_local_all(win);
        }
        for (size_t row = 0; row < n; row += ROWS)
            for (size_t i = 0; i < each; i++) multiply_row(c + i * n + column, a + i * n + row, panel + row * COLUMNS);
    }
}

int main(int argc, char **argv) {
    start(argc, argv);
    n = bytes;
    each = n / ranks;
    require(threads == 1 && n % COLUMNS == 0 && n % (ranks * ROWS) == 0, "this program takes one thread and whole tiles");
    int gets = !strcmp(method, "get"), wrong = 0;
    a = zeroed(each * n * 8);
    c = zeroed(each * n * 8);
    panel = zeroed(n * COLUMNS * 8);
    b = gets ? open_window(each * n * 8, 1, &win) : zeroed(each * n * 8);
    all_of_b = gets ? NULL : zeroed(n * n * 8);
    for (size_t i = 0; i < each * n; i++) {
        a[i] = element(0, rank * each + i / n, i % n);
        b[i] = element(1, rank * each + i / n, i % n);
    }
    MPI_Type_vector(each, COLUMNS, n, MPI_DOUBLE, &band);
    MPI_Type_commit(&band);
    if (gets) MPI_Win_lock_all(MPI_MODE_NOCHECK, win);
    MPI_Barrier(MPI_COMM_WORLD);
    time_rounds(multiply, 1);
    if (gets) MPI_Win_unlock_all(win);
    MPI_Type_free(&band);

    for (size_t i = 0; i < each * n; i++) {
        double sum = 0;
        for (size_t k = 0; k < n; k++) sum += a[i / n * n + k] * element(1, k, i % n);
        wrong |= c[i] != sum;
    }
    return finish("matmul", each * n * n, wrong, gets ? &win : NULL);
}
