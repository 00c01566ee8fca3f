/* What the test programs share. Each runs its cases in turn, and aborts the job at a wrong one. */
#pragma once
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, __func__, #condition))
#define FAILS(class, call) CHECK(class_of(call) == (class))

static int rank, size, left, right;
/* What the current case is working on, for the report. */
static char context[200];

static inline void fail(const char *file, int line, const char *test, const char *condition) {
    fprintf(stderr, "%s:%d: rank %d in %s %s: %s\n", file, line, rank, test, context, condition);
    MPI_Abort(MPI_COMM_WORLD, 1);
    exit(1);
}

static inline int class_of(int code) {
    int class;
    MPI_Error_class(code, &class);
    return class;
}

static inline void start(int level) {
    int provided;
    MPI_Init_thread(NULL, NULL, level, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    CHECK(provided >= level && size >= 2);
    left = (rank + size - 1) % size, right = (rank + 1) % size;
}

static inline MPI_Group group_of(int member) {
    MPI_Group world, group;
    MPI_Comm_group(MPI_COMM_WORLD, &world);
    MPI_Group_incl(world, 1, &member, &group);
    MPI_Group_free(&world);
    return group;
}

enum flavor { ALLOCATE, CREATE, DYNAMIC, FLAVORS };

/* Zeroed memory on every rank. Displacements count in bytes, from `at` on the right neighbour. */
struct window {
    MPI_Win win;
    void *memory, *owned;
    MPI_Aint at;
};

static inline struct window open_window(enum flavor flavor, MPI_Aint bytes) {
    struct window w = {0};
    if (flavor == ALLOCATE) {
        MPI_Win_allocate(bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &w.memory, &w.win);
        memset(w.memory, 0, bytes);
    } else if (flavor == CREATE) {
        w.memory = w.owned = calloc(bytes, 1);
        MPI_Win_create(w.memory, bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &w.win);
    } else {
        w.memory = w.owned = calloc(bytes, 1);
        MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &w.win);
        MPI_Win_attach(w.win, w.memory, bytes);
        MPI_Get_address(w.memory, &w.at);
    }
    MPI_Sendrecv_replace(&w.at, 1, MPI_AINT, left, 0, right, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    return w;
}

static inline void close_window(struct window *w) {
    MPI_Win_free(&w->win);
    CHECK(w->win == MPI_WIN_NULL);
    free(w->owned);
}
