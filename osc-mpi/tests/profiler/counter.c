/* A profiler as the standard has it, which counts three calls. profiled.c reads the counts. */
#include <mpi.h>

int counted_creates, counted_puts, counted_waits;

int MPI_Win_create(void *base, MPI_Aint size, int unit, MPI_Info info, MPI_Comm comm, MPI_Win *win) {
    counted_creates++;
    return PMPI_Win_create(base, size, unit, info, comm, win);
}

int MPI_Put(const void *from, int count, MPI_Datatype type, int rank, MPI_Aint at, int target_count,
            MPI_Datatype target_type, MPI_Win win) {
    counted_puts++;
    return PMPI_Put(from, count, type, rank, at, target_count, target_type, win);
}

int MPI_Wait(MPI_Request *request, MPI_Status *status) {
    counted_waits++;
    return PMPI_Wait(request, status);
}
