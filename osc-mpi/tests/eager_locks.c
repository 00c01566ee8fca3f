/* With OSC_MPI_EAGER_LOCKS, a lock excludes others though no operation follows it. */
#include "check.h"
#include <sys/stat.h>
#include <unistd.h>

int main(void) {
    start(MPI_THREAD_SINGLE);
    struct window w = open_window(CREATE, 1);
    /* A folder that only one rank at a time can make. */
    char folder[] = "lockedXXXXXX";
    CHECK(rank != 0 || (mkdtemp(folder) && rmdir(folder) == 0));
    MPI_Bcast(folder, sizeof folder, MPI_CHAR, 0, MPI_COMM_WORLD);
    for (int round = 0; round < 50; round++) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, w.win);
        CHECK(mkdir(folder, 0700) == 0);
        usleep(200);
        CHECK(rmdir(folder) == 0);
        MPI_Win_unlock(0, w.win);
    }
    close_window(&w);
    return MPI_Finalize();
}
