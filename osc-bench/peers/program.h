/* What the programs share: arguments, threads, and osc-bench's timing method.
 *
 *   PROGRAM BYTES THREADS allocate|create SECONDS [METHOD]
 *
 * runs on any number of ranks, and prints "name,bytes,threads,flavor,ns_per_op,ok|WRONG". */
#ifndef PROGRAM_H
#define PROGRAM_H

#include <mpi.h>
#include <stddef.h>
#include <stdint.h>

enum { MAX_THREADS = 64 };

extern int rank, ranks, threads;
extern size_t bytes;
extern const char *method; /* "" if none was given */

/* Reads the arguments and starts MPI, with thread support only if there are several threads. */
void start(int argc, char **argv);

/* Ends the job with a message unless `holds`. */
void require(int holds, const char *message);

/* Zeroed memory that starts on a page. */
void *zeroed(size_t size);

/* A zeroed window of 8-byte units, with every hint that these programs can truthfully give. */
void *open_window(size_t size, int uses_locks, MPI_Win *win);

/* Waits for this rank's threads; meet_for has thread 0 do `task` meanwhile. */
void meet(void);
void meet_for(int thread, void (*task)(void));

/* Repeats `round` on every thread of every rank through a warm-up and five trials, and returns
 * how often. Unless rounds wait for each other, `lockstep` makes a trial wait for the slowest. */
uint64_t time_rounds(void (*round)(int thread, uint64_t before), int lockstep);

/* Prints the median trial, frees the window if there is one, ends MPI and returns the exit status. */
int finish(const char *name, double ops_per_thread_round, int wrong, MPI_Win *win);

/* SplitMix64's finalizer: a bijection that scatters consecutive numbers, and keeps 0 for 0. */
static inline uint64_t mix(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    return x ^ (x >> 31);
}

/* The rank, and the index among `len` places there, that a hash picks. */
static inline int owner_of(uint64_t hash) { return (hash >> 32) * ranks >> 32; }
static inline size_t index_of(uint64_t hash, size_t len) { return (hash & 0xffffffff) * len >> 32; }

/* The number below `len` that a hash picks. */
static inline size_t below(uint64_t hash, size_t len) { return (unsigned __int128)hash * len >> 64; }

#endif
