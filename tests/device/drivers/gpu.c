#define _GNU_SOURCE
#include "gpu.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { PAGE = 4096, MOST_ALLOCATIONS = 1024, LATENESS_NS = 20000, POISON = 0xA5 };
static const size_t CAPACITY = (size_t)1 << 32;
static const size_t LONGEST_PITCH = (size_t)1 << 20;

/* Its file has a page that counts other processes' mappings, and then the bytes. */
struct allocation {
    struct gpu_memory memory;
    char *bytes; /* Where copies find them. */
    int file;
    long copies; /* Those that use it and have not run. */
};

struct handle {
    int pid, file;
    size_t size;
};

struct copy {
    struct gpu_copy what;
    struct allocation *uses[2];
    long long due;
    struct copy *next;
};

struct stream {
    int device;
    struct copy *first, *last;
    long queued, done;
};

struct event {
    int device;
    struct stream *stream;
    long after;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct allocation allocations[MOST_ALLOCATIONS];
static size_t allocations_end;
static _Thread_local struct stream default_stream;
static atomic_bool initialized, shut_down, broken, refuses_mapping;
static atomic_long live_objects, deepest_queue;

static void unlock(int *unused) { (void)unused, pthread_mutex_unlock(&lock); }

/* Checks that the driver may be called, and locks it until the end of the block. */
#define ENTER(device) __attribute__((cleanup(unlock))) int device = enter()

static int enter(void) {
    if (!gpu_is_initialized()) gpu_die("a call before the driver was initialised");
    if (gpu_current() == GPU_NONE) gpu_die("a call without a current context");
    pthread_mutex_lock(&lock);
    return gpu_current();
}

void gpu_die(const char *why) {
    fprintf(stderr, "stand-in: %s\n", why);
    abort();
}

const char *gpu_status_name(int status) {
    return status == GPU_OUT_OF_MEMORY ? "OUT_OF_MEMORY" : status == GPU_FAULT ? "FAULT" : "INVALID";
}

static void shut_down_now(void) { shut_down = true; }

void gpu_init(void) {
    if (!gpu_is_initialized() && !atomic_exchange(&initialized, true)) atexit(shut_down_now);
}

bool gpu_is_initialized(void) {
    if (shut_down) gpu_die("a call after the driver has shut down");
    return initialized;
}

long stand_in_live_objects(void) { return live_objects; }
long stand_in_deepest_queue(void) { return deepest_queue; }
void stand_in_break(void) { broken = true; }
void stand_in_refuse_mapping(void) { refuses_mapping = true; }

/* Memory */

static bool is_on_host(enum gpu_kind kind) { return kind == GPU_PINNED || kind == GPU_LOCKED; }

static atomic_long *mappings_of(const struct allocation *it) {
    return (atomic_long *)(it->bytes - PAGE);
}

static struct allocation *find(const void *pointer) {
    for (struct allocation *it = allocations; it < allocations + allocations_end; it++)
        if ((size_t)((const char *)pointer - it->memory.base) < it->memory.size) return it;
    return NULL;
}

static struct allocation *find_start(const void *pointer) {
    struct allocation *it = find(pointer);
    if (!it || it->memory.base != pointer) gpu_die("memory that is not allocated, or is no longer");
    return it;
}

static struct allocation *add(struct gpu_memory memory, int file) {
    struct allocation *it = allocations;
    while (it->memory.size)
        if (++it == allocations + MOST_ALLOCATIONS) gpu_die("too many allocations");
    if (it == allocations + allocations_end) allocations_end++;
    *it = (struct allocation){.memory = memory, .bytes = memory.base, .file = file};
    if (memory.kind == GPU_LOCKED) return it;
    char *pages = mmap(NULL, PAGE + memory.size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    it->bytes = it->memory.base = pages + PAGE;
    if (memory.kind != GPU_PINNED)
        it->memory.base = mmap(NULL, memory.size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED || it->memory.base == MAP_FAILED) gpu_die("the host is out of memory");
    live_objects += memory.kind == GPU_PINNED || memory.kind == GPU_MAPPED;
    return it;
}

/* The addresses stay taken, so that any later use of them faults. */
static void discard(struct allocation *it) {
    if (it->copies) gpu_die("memory was freed while a copy used it");
    int flags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS;
    if (it->memory.kind != GPU_LOCKED) {
        mmap(it->bytes - PAGE, PAGE + it->memory.size, PROT_NONE, flags, -1, 0);
        close(it->file);
    }
    live_objects -= it->memory.kind == GPU_PINNED || it->memory.kind == GPU_MAPPED;
    it->memory.size = 0;
}

void gpu_reset(int device) {
    pthread_mutex_lock(&lock);
    for (struct allocation *it = allocations; it < allocations + allocations_end; it++)
        if (it->memory.size && it->memory.device == device) discard(it);
    pthread_mutex_unlock(&lock);
}

int gpu_allocate(enum gpu_kind kind, void **memory, size_t size) {
    ENTER(device);
    if (size == 0) return GPU_INVALID_VALUE;
    if (size > CAPACITY) return GPU_OUT_OF_MEMORY;
    if (kind == GPU_LOCKED) return add((struct gpu_memory){kind, device, *memory, size}, -1), GPU_OK;
    int file = memfd_create("stand-in", MFD_CLOEXEC);
    if (file < 0 || ftruncate(file, PAGE + size)) return GPU_OUT_OF_MEMORY;
    struct allocation *it = add((struct gpu_memory){kind, device, NULL, size}, file);
    memset(it->bytes, POISON, size);
    *memory = it->memory.base;
    return GPU_OK;
}

int gpu_free(void *memory, bool on_host) {
    ENTER(device);
    struct allocation *it = find_start(memory);
    if (it->memory.kind == GPU_MAPPED || is_on_host(it->memory.kind) != on_host)
        gpu_die("memory was freed by the wrong call");
    if (!on_host && it->memory.device != device) gpu_die("memory was freed in another context");
    if (it->memory.kind == GPU_DEVICE && *mappings_of(it))
        gpu_die("memory was freed while another process had it mapped");
    discard(it);
    return GPU_OK;
}

bool gpu_find(const void *pointer, struct gpu_memory *found) {
    pthread_mutex_lock(&lock);
    struct allocation *it = find(pointer);
    if (it) *found = it->memory;
    pthread_mutex_unlock(&lock);
    return it;
}

int gpu_export(void *handle, const void *memory) {
    ENTER(device);
    struct allocation *it = find_start(memory);
    if (it->memory.kind != GPU_DEVICE) gpu_die("an IPC handle for memory that cannot have one");
    if (it->memory.device != device) gpu_die("an IPC handle from another context");
    memset(handle, 0, GPU_HANDLE_SIZE);
    memcpy(handle, &(struct handle){getpid(), it->file, it->memory.size}, sizeof(struct handle));
    return GPU_OK;
}

int gpu_map(void **memory, const void *bytes) {
    ENTER(device);
    struct handle handle;
    memcpy(&handle, bytes, sizeof handle);
    if (handle.pid == getpid()) gpu_die("a process mapped its own handle");
    if (refuses_mapping) return GPU_NO_PEER_ACCESS;
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", handle.pid, handle.file);
    int file = open(path, O_RDWR | O_CLOEXEC);
    if (file < 0) return GPU_INVALID_VALUE;
    struct allocation *it = add((struct gpu_memory){GPU_MAPPED, device, NULL, handle.size}, file);
    ++*mappings_of(it);
    *memory = it->memory.base;
    return GPU_OK;
}

int gpu_unmap(void *memory) {
    ENTER(device);
    struct allocation *it = find_start(memory);
    if (it->memory.kind != GPU_MAPPED || it->memory.device != device)
        gpu_die("an unmap of what this context has not mapped");
    --*mappings_of(it);
    discard(it);
    return GPU_OK;
}

/* Streams and events. None is freed, so that a use after its end is recognised. */

static long long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static struct stream *stream_of(struct stream *stream, int device) {
    if (stream && stream->device != device) gpu_die("a stream of another context, or destroyed");
    return stream ? stream : &default_stream;
}

static struct event *event_of(struct event *event, int device) {
    if (event->device != device) gpu_die("an event of another context, or destroyed");
    return event;
}

static void run_next(struct stream *stream) {
    struct copy *copy = stream->first;
    struct gpu_copy it = copy->what;
    for (size_t row = 0; row < it.height && !broken; row++) {
        char *to = it.to + row * it.to_pitch;
        if (it.from) memmove(to, it.from + row * it.from_pitch, it.width);
        else memset(to, it.value, it.width);
    }
    for (int side = 0; side < 2; side++)
        if (copy->uses[side]) copy->uses[side]->copies--;
    stream->first = copy->next;
    stream->done++;
    free(copy);
}

static int run_until(struct stream *stream, long count) {
    while (stream && stream->done < count) run_next(stream);
    return broken ? GPU_FAULT : GPU_OK;
}

/* Where a copy finds one of its sides, whose allocation it then uses. */
static char *resolve(const char *at, size_t extent, struct allocation **uses, bool may_be_pageable) {
    struct allocation *it = *uses = find(at);
    if (!it && !may_be_pageable) gpu_die("an asynchronous copy of memory that is not pinned");
    if (!it) return (char *)at;
    size_t offset = at - it->memory.base;
    if (extent > it->memory.size - offset) gpu_die("a copy past the end of an allocation");
    it->copies++;
    return it->bytes + offset;
}

int gpu_enqueue(void *handle, struct gpu_copy it) {
    ENTER(device);
    struct stream *stream = stream_of(handle, device);
    if (it.height > 1) {
        if (it.to_pitch < it.width || it.from_pitch < it.width) gpu_die("rows that overlap");
        if (it.to_pitch > LONGEST_PITCH || it.from_pitch > LONGEST_PITCH) return GPU_INVALID_VALUE;
    }
    struct copy *copy = calloc(1, sizeof *copy);
    size_t steps = it.height - 1;
    it.to = resolve(it.to, steps * it.to_pitch + it.width, &copy->uses[0], !handle);
    if (it.from) it.from = resolve(it.from, steps * it.from_pitch + it.width, &copy->uses[1], !handle);
    copy->what = it;
    copy->due = now() + LATENESS_NS;
    *(stream->first ? &stream->last->next : &stream->first) = copy;
    stream->last = copy;
    if (++stream->queued - stream->done > deepest_queue) deepest_queue = stream->queued - stream->done;
    return GPU_OK;
}

int gpu_create_stream(void **result, bool non_blocking) {
    ENTER(device);
    if (!non_blocking) gpu_die("a stream that would wait for the program's kernels");
    struct stream *stream = *result = calloc(1, sizeof *stream);
    stream->device = device;
    live_objects++;
    return GPU_OK;
}

int gpu_wait_for_stream(void *handle) {
    ENTER(device);
    struct stream *stream = stream_of(handle, device);
    return run_until(stream, stream->queued);
}

int gpu_destroy_stream(void *handle) {
    ENTER(device);
    struct stream *stream = stream_of(handle, device);
    if (stream->first) gpu_die("a stream was destroyed with copies in it");
    stream->device = GPU_NONE;
    live_objects--;
    return GPU_OK;
}

int gpu_create_event(void **result) {
    ENTER(device);
    struct event *event = *result = calloc(1, sizeof *event);
    event->device = device;
    live_objects++;
    return GPU_OK;
}

int gpu_record_event(void *handle, void *stream) {
    ENTER(device);
    struct event *event = event_of(handle, device);
    event->stream = stream_of(stream, device);
    event->after = event->stream->queued;
    return GPU_OK;
}

int gpu_query_event(void *handle) {
    ENTER(device);
    struct event *event = event_of(handle, device);
    struct stream *stream = event->stream;
    while (stream && stream->done < event->after) {
        if (now() < stream->first->due) return GPU_NOT_READY;
        run_next(stream);
    }
    return broken ? GPU_FAULT : GPU_OK;
}

int gpu_wait_for_event(void *handle) {
    ENTER(device);
    struct event *event = event_of(handle, device);
    return run_until(event->stream, event->after);
}

int gpu_destroy_event(void *handle) {
    ENTER(device);
    event_of(handle, device)->device = GPU_NONE;
    live_objects--;
    return GPU_OK;
}
