/* The profiler of profiler/counter.c sees each call once, wherever it is loaded. */
#define _GNU_SOURCE
#include "check.h"
#include <dlfcn.h>

static int counted(const char *name) {
    int *count = dlsym(RTLD_DEFAULT, name);
    CHECK(count);
    return *count;
}

int main(void) {
    start(MPI_THREAD_SINGLE);
    struct window w = open_window(CREATE, sizeof(int));
    MPI_Win_lock_all(0, w.win);
    MPI_Put(&rank, 1, MPI_INT, right, 0, 1, MPI_INT, w.win);
    MPI_Win_flush(right, w.win);
    for (int round = 0; round < 3; round++) {
        int back = -1;
        MPI_Request request;
        MPI_Rget(&back, 1, MPI_INT, right, 0, 1, MPI_INT, w.win, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK(back == rank);
    }
    MPI_Win_unlock_all(w.win);
    close_window(&w);
    CHECK(counted("counted_creates") == 1 && counted("counted_puts") == 1 && counted("counted_waits") == 3);
    return MPI_Finalize();
}
