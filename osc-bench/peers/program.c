#define _GNU_SOURCE
#include "program.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { TRIALS = 5, PAGE = 4096 };

int rank, ranks, threads;
size_t bytes;
const char *method;

static int user_memory;
static void *window_memory;
static double seconds;
static pthread_barrier_t gate;

static void (*timed_round)(int, uint64_t);
static int waits_for_slowest;
static double trial_start, ns_per_round[TRIALS];
static uint64_t group, all_rounds;

void start(int argc, char **argv) {
    if (argc >= 5) {
        bytes = strtoull(argv[1], NULL, 0);
        threads = atoi(argv[2]);
        user_memory = !strcmp(argv[3], "create");
        seconds = atof(argv[4]);
        method = argc > 5 ? argv[5] : "";
    }
    if (!bytes || bytes % 8 || threads < 1 || threads > MAX_THREADS || seconds <= 0 ||
        (!user_memory && strcmp(argv[3], "allocate"))) {
        fprintf(stderr, "usage: %s BYTES THREADS allocate|create SECONDS [METHOD]\n", argv[0]);
        exit(2);
    }
    int level = threads > 1 ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, provided;
    MPI_Init_thread(&argc, &argv, level, &provided);
    require(provided >= level, "this MPI library does not support threads");
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    pthread_barrier_init(&gate, NULL, threads);
}

void require(int holds, const char *message) {
    if (holds) return;
    fprintf(stderr, "%s\n", message);
    MPI_Abort(MPI_COMM_WORLD, 2);
    exit(2);
}

void *zeroed(size_t size) {
    size = (size + PAGE - 1) / PAGE * PAGE;
    void *memory = aligned_alloc(PAGE, size);
    require(memory != NULL, "out of memory");
    return memset(memory, 0, size);
}

void *open_window(size_t size, int uses_locks, MPI_Win *win) {
    MPI_Info hints;
    MPI_Info_create(&hints);
    MPI_Info_set(hints, "accumulate_ordering", "none");
    MPI_Info_set(hints, "accumulate_ops", "same_op");
    MPI_Info_set(hints, "same_size", "true");
    MPI_Info_set(hints, "same_disp_unit", "true");
    if (!uses_locks) MPI_Info_set(hints, "no_locks", "true");
    if (user_memory) {
        window_memory = zeroed(size);
        MPI_Win_create(window_memory, size, 8, hints, MPI_COMM_WORLD, win);
    } else {
        MPI_Win_allocate(size, 8, hints, MPI_COMM_WORLD, &window_memory, win);
        memset(window_memory, 0, size);
    }
    MPI_Info_free(&hints);
    MPI_Barrier(MPI_COMM_WORLD);
    return window_memory;
}

void meet(void) {
    if (threads > 1) pthread_barrier_wait(&gate);
}

void meet_for(int thread, void (*task)(void)) {
    meet();
    if (thread == 0) task();
    meet();
}

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

static void begin_trial(void) {
    group = 1;
    trial_start = now();
}

/* Rounds go in doubling groups, so that reading the clock costs nothing. Rank 0 decides. */
static void choose_group(void) {
    if (waits_for_slowest) MPI_Barrier(MPI_COMM_WORLD);
    double spent = now() - trial_start, budget = seconds / (TRIALS + 1);
    group = spent < budget / 16 ? 2 * group : spent < budget ? group : 0;
    MPI_Bcast(&group, 1, MPI_UINT64_T, 0, MPI_COMM_WORLD);
}

/* Trial -1 warms up. */
static void *run_thread(void *arg) {
    int thread = (intptr_t)arg;
    uint64_t rounds = 0;
    for (int trial = -1; trial < TRIALS; trial++) {
        uint64_t before = rounds;
        for (meet_for(thread, begin_trial); group; meet_for(thread, choose_group))
            for (uint64_t end = rounds + group; rounds < end; rounds++) timed_round(thread, rounds);
        if (thread == 0 && trial >= 0) ns_per_round[trial] = (now() - trial_start) * 1e9 / (rounds - before);
    }
    if (thread == 0) all_rounds = rounds;
    return NULL;
}

uint64_t time_rounds(void (*round)(int, uint64_t), int lockstep) {
    pthread_t ids[MAX_THREADS];
    timed_round = round;
    waits_for_slowest = lockstep;
    for (intptr_t t = 1; t < threads; t++)
        require(!pthread_create(&ids[t], NULL, run_thread, (void *)t), "cannot start a thread");
    run_thread(NULL);
    for (int t = 1; t < threads; t++) pthread_join(ids[t], NULL);
    return all_rounds;
}

static int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

int finish(const char *name, double ops_per_thread_round, int wrong, MPI_Win *win) {
    MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_INT, MPI_LOR, MPI_COMM_WORLD);
    if (rank == 0) {
        qsort(ns_per_round, TRIALS, sizeof *ns_per_round, ascending);
        printf("%s,%zu,%d,%s,%.5g,%s\n", name, bytes, threads, user_memory ? "create" : "allocate",
               ns_per_round[TRIALS / 2] / (ops_per_thread_round * threads * ranks), wrong ? "WRONG" : "ok");
        fflush(stdout);
    }
    if (win) MPI_Win_free(win);
    if (user_memory) free(window_memory);
    MPI_Finalize();
    return wrong;
}
