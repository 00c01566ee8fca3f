/* A profiler that says how long a program spends in one-sided calls, by sampling each millisecond.
 *
 *   mpicc -O2 -shared -fPIC share.c -o share.so
 *   mpirun -n 2 env LD_PRELOAD=$PWD/share.so:libosc_mpi.so program
 *
 * It is for programs with one thread in MPI. Each rank prints a line at its exit. */
#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

enum kind { ELSEWHERE, OPERATIONS, SYNCHRONIZATION, WINDOWS, KINDS };
static volatile sig_atomic_t now;
static long samples[KINDS];

/* No call has more arguments than these, and each of them is an integer or a pointer. */
typedef intptr_t word;
#define PARAMETERS word a, word b, word c, word d, word e, word f, word g, word h, word i, word j, word k, word l, word m
#define SAMPLE(kind, name) \
    int PMPI_##name(PARAMETERS); \
    int MPI_##name(PARAMETERS) { \
        now = kind; \
        int code = PMPI_##name(a, b, c, d, e, f, g, h, i, j, k, l, m); \
        now = ELSEWHERE; \
        return code; \
    }
#define SAMPLE_4(kind, w, x, y, z) SAMPLE(kind, w) SAMPLE(kind, x) SAMPLE(kind, y) SAMPLE(kind, z)

SAMPLE_4(OPERATIONS, Put, Get, Accumulate, Get_accumulate)
SAMPLE_4(OPERATIONS, Rput, Rget, Raccumulate, Rget_accumulate)
SAMPLE(OPERATIONS, Fetch_and_op) SAMPLE(OPERATIONS, Compare_and_swap)
SAMPLE_4(SYNCHRONIZATION, Win_flush, Win_flush_all, Win_flush_local, Win_flush_local_all)
SAMPLE_4(SYNCHRONIZATION, Win_lock, Win_unlock, Win_lock_all, Win_unlock_all)
SAMPLE_4(SYNCHRONIZATION, Win_post, Win_start, Win_complete, Win_wait)
SAMPLE(SYNCHRONIZATION, Win_fence) SAMPLE(SYNCHRONIZATION, Win_sync)
SAMPLE_4(WINDOWS, Win_create, Win_allocate, Win_allocate_shared, Win_free)

static void take_sample(int number) {
    (void)number;
    samples[now]++;
}

__attribute__((constructor)) static void start(void) {
    struct sigevent to_this_thread = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGPROF};
    struct itimerspec each_millisecond = {{0, 1000000}, {0, 1000000}};
    timer_t timer;
    to_this_thread._sigev_un._tid = gettid();
    sigaction(SIGPROF, &(struct sigaction){.sa_handler = take_sample, .sa_flags = SA_RESTART}, NULL);
    if (timer_create(CLOCK_MONOTONIC, &to_this_thread, &timer) == 0) timer_settime(timer, 0, &each_millisecond, NULL);
}

__attribute__((destructor)) static void report(void) {
    fprintf(stderr, "share: ms in operations %ld, synchronization %ld, making and freeing windows %ld, elsewhere %ld\n",
            samples[OPERATIONS], samples[SYNCHRONIZATION], samples[WINDOWS], samples[ELSEWHERE]);
}
