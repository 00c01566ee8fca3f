/* osc-bench's all-reduce, all-to-all and broadcast over MPI. The method names the one to time. */
#include <string.h>

#include "program.h"

static uint8_t *data, *into;

static uint8_t byte_of(size_t from, size_t to, size_t at) { return (at + 7 * from + 13 * to) % 251; }

static void all_reduce(int thread, uint64_t round) {
    (void)thread, (void)round;
    MPI_Allreduce(MPI_IN_PLACE, data, bytes / 8, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
}

static void all_to_all(int thread, uint64_t round) {
    (void)thread, (void)round;
    MPI_Alltoall(data, bytes, MPI_BYTE, into, bytes, MPI_BYTE, MPI_COMM_WORLD);
}

static void broadcast(int thread, uint64_t round) {
    (void)thread;
    MPI_Bcast(data, bytes, MPI_BYTE, round % ranks, MPI_COMM_WORLD);
}

int main(int argc, char **argv) {
    start(argc, argv);
    require(threads == 1, "this program has one thread");
    data = zeroed(ranks * bytes);
    into = zeroed(ranks * bytes);
    int wrong = 0;
    if (!strcmp(method, "all-reduce")) {
        double *values = (double *)data;
        time_rounds(all_reduce, 0);
        for (size_t i = 0; i < bytes / 8; i++) values[i] = i + rank;
        all_reduce(0, 0);
        for (size_t i = 0; i < bytes / 8; i++) wrong |= values[i] != i * ranks + ranks * (ranks - 1) / 2;
        return finish(method, 1.0 / ranks, wrong, NULL);
    }
    for (size_t i = 0; i < ranks * bytes; i++) data[i] = byte_of(rank, i / bytes, i % bytes);
    if (!strcmp(method, "all-to-all")) {
        time_rounds(all_to_all, 0);
        for (size_t i = 0; i < ranks * bytes; i++) wrong |= into[i] != byte_of(i / bytes, rank, i % bytes);
    } else {
        time_rounds(broadcast, 0);
        for (size_t i = 0; i < bytes; i++) wrong |= data[i] != byte_of(0, 0, i);
    }
    return finish(method, 1.0 / ranks, wrong, NULL);
}
