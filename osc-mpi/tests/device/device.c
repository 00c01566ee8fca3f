/* GPU memory as the origin's buffers and as a window, in every pairing with host memory. */
#include "../check.h"
#include "cuda_subset.h"

CUresult cuInit(unsigned flags);
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device);
CUresult cuCtxPushCurrent_v2(CUcontext context);
CUresult cuStreamCreate(CUstream *stream, unsigned flags);
CUresult cuStreamSynchronize(CUstream stream);
CUresult cuMemAlloc_v2(CUdeviceptr *memory, size_t size);
CUresult cuMemHostAlloc(void **memory, size_t size, unsigned flags);
CUresult cuMemFree_v2(CUdeviceptr memory);
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream);

enum { COUNT = 1000, BYTES = 2 * COUNT * sizeof(long) };

static CUstream stream;
static long *pinned;

struct buffer { long *at; int on_device; };

/* Copies `buffer` to or from the pinned one. */
static void copy(struct buffer buffer, void *to, const void *from) {
    if (!buffer.on_device) memcpy(to, from, BYTES);
    else CHECK(!cuMemcpyAsync((CUdeviceptr)to, (CUdeviceptr)from, BYTES, stream) &&
               !cuStreamSynchronize(stream));
}

/* A buffer whose elements count up from `first`. */
static struct buffer counting(int on_device, long first) {
    CUdeviceptr memory = 0;
    for (int i = 0; i < 2 * COUNT; i++) pinned[i] = first + i;
    CHECK(!on_device || !cuMemAlloc_v2(&memory, BYTES));
    struct buffer buffer = {on_device ? (long *)memory : malloc(BYTES), on_device};
    copy(buffer, buffer.at, pinned);
    return buffer;
}

static void read_and_free(struct buffer buffer, long *values) {
    copy(buffer, pinned, buffer.at);
    memcpy(values, pinned, BYTES);
    if (buffer.on_device) CHECK(!cuMemFree_v2((CUdeviceptr)buffer.at));
    else free(buffer.at);
}

static void operations_take_memory_of_either_kind(int device_origin, int device_window) {
    snprintf(context, sizeof context, "(origin %d, window %d)", device_origin, device_window);
    struct buffer memory = counting(device_window, 0), result = counting(device_origin, -9000);
    struct buffer source = counting(device_origin, 5000 * (rank + 1));
    MPI_Win win;
    MPI_Datatype even;
    MPI_Request request;
    MPI_Type_vector(COUNT, 1, 2, MPI_LONG, &even);
    MPI_Type_commit(&even);
    MPI_Win_create(memory.at, BYTES, sizeof(long), MPI_INFO_NULL, MPI_COMM_WORLD, &win);
    MPI_Win_lock_all(0, win);
    MPI_Put(source.at, COUNT, MPI_LONG, right, 0, 1, even, win);
    MPI_Win_flush(right, win);
    MPI_Accumulate(source.at, 1, MPI_LONG, right, 1, 1, MPI_LONG, MPI_SUM, win);
    MPI_Fetch_and_op(source.at, result.at + COUNT, MPI_LONG, right, 3, MPI_REPLACE, win);
    MPI_Compare_and_swap(source.at + 7, source.at, result.at + COUNT + 1, MPI_LONG, right, 3, win);
    MPI_Rget(result.at, COUNT, MPI_LONG, right, 0, 1, even, win, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Win_unlock_all(win);
    MPI_Win_free(&win);
    MPI_Type_free(&even);

    long window[2 * COUNT], fetched[2 * COUNT], sent[2 * COUNT], theirs = 5000 * (left + 1);
    read_and_free(memory, window), read_and_free(result, fetched), read_and_free(source, sent);
    for (int i = 0; i < COUNT; i++) CHECK(window[2 * i] == theirs + i && fetched[i] == sent[i]);
    CHECK(window[1] == 1 + theirs && window[3] == theirs + 7 && window[5] == 5);
    CHECK(fetched[COUNT] == 3 && fetched[COUNT + 1] == sent[0]);
}

int main(void) {
    start(MPI_THREAD_SINGLE);
    CUcontext gpu;
    CHECK(!cuInit(0) && !cuDevicePrimaryCtxRetain(&gpu, 0) && !cuCtxPushCurrent_v2(gpu));
    CHECK(!cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    CHECK(!cuMemHostAlloc((void **)&pinned, BYTES, CU_MEMHOSTALLOC_PORTABLE));
    for (int kinds = 0; kinds < 4; kinds++)
        operations_take_memory_of_either_kind(kinds & 1, kinds / 2);
    return MPI_Finalize();
}
