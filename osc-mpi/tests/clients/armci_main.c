/* ARMCI under a C main program. */
#include <mpi.h>

void exercise_armci(void);

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    exercise_armci();
    return MPI_Finalize();
}
