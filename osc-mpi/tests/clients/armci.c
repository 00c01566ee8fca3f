/* ARMCI's puts, gets, accumulates and counters, as Global Arrays uses them. MPI has started. */
#include <armci.h>

#include "../check.h"

enum { ROWS = 8, COLUMNS = 16, ROW = COLUMNS * sizeof(double) };

void exercise_armci(void) {
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    left = (rank + size - 1) % size, right = (rank + 1) % size;
    ARMCI_Init();
    void *matrices[size], *counters[size];
    ARMCI_Malloc(matrices, ROWS * ROW);
    ARMCI_Malloc(counters, sizeof(long));
    double(*mine)[COLUMNS] = memset(matrices[rank], 0, ROWS * ROW), patch[ROWS][2], half = 0.5;
    *(long *)counters[rank] = 0;
    for (int i = 0; i < ROWS; i++) patch[i][0] = patch[i][1] = 2 * (rank + 1);
    ARMCI_Barrier();

    int here = sizeof *patch, there = ROW, counts[] = {sizeof *patch, ROWS};
    long ticket, sum;
    ARMCI_PutS(patch, &here, matrices[right], &there, counts, 1, right);
    ARMCI_AccS(ARMCI_ACC_DBL, &half, patch, &here, (double *)matrices[0] + 4, &there, counts, 1, 0);
    ARMCI_Rmw(ARMCI_FETCH_AND_ADD_LONG, &ticket, counters[0], 1, 0);
    ARMCI_Barrier();

    CHECK(mine[ROWS - 1][1] == 2 * (left + 1) && mine[0][2] == 0);
    ARMCI_GetS((double *)matrices[0] + 4, &there, patch, &here, counts, 1, 0);
    for (int i = 0; i < ROWS; i++) CHECK(patch[i][1] == size * (size + 1) / 2);
    MPI_Allreduce(&ticket, &sum, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    CHECK(sum == size * (size - 1) / 2);
    ARMCI_Free(counters[rank]), ARMCI_Free(matrices[rank]);
    ARMCI_Finalize();
}
