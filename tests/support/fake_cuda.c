// Stands in for NVIDIA's driver, with an H100's name and the host's memory. A kernel runs as its source built for the host,
// which fake_cuda.py has left in FOLDER. As on a GPU, nothing that is asked for happens until somebody waits for it.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { INVALID_VALUE = 1, INVALID_IMAGE = 200, INVALID_CONTEXT = 201, MOST_ARGUMENTS = 512, MOST_ALLOCATIONS = 4096 };
typedef struct { void (*run)(void *, void **, unsigned, unsigned); int arguments, most_shared_bytes; } Function;
typedef struct { Function *function; unsigned blocks[3], threads[3], shared; void **arguments, **extra; } Parameters;
typedef struct { size_t x, y; int memory; char *host, *device, *array; size_t pitch; } Side;
typedef struct { Side source, target; size_t width, height; } Rectangle;
typedef struct Work {
    struct Work *next;
    Function *function;
    unsigned blocks;
    void *arguments[MOST_ARGUMENTS];
    char *target, *source;
    size_t width, height, target_pitch, source_pitch;
    double *event;
} Work;
typedef struct { Work *first, *last; } Queue;

// For tests to read.
long uploaded_bytes, device_copies, graph_launches, overlapping_edges, own_contexts, refused_modules;
// If a test sets this, the clock counts only the bytes that copies read and write, at this rate.
double bytes_per_second;

static Queue stream;
static void *destroyed_stream;
static int primary;
static __thread void *current;
static struct { char *start; size_t size; } allocations[MOST_ALLOCATIONS];

static Work *append(Queue *queue, Work work) {
    Work *added = malloc(sizeof work);
    *added = work, added->next = NULL;
    *(queue->last ? &queue->last->next : &queue->first) = added;
    return queue->last = added;
}

static int enqueue(Work work) { return current ? !append(&stream, work) : INVALID_CONTEXT; }

int cuCtxSynchronize(void) {
    static void *machine;
    machine = machine ?: aligned_alloc(4096, 40 << 20);
    static double modelled_milliseconds;
    for (Work *work; (work = stream.first); stream.first = work->next, free(work)) {
        if (work->function) work->function->run(machine, work->arguments, 0, work->blocks);
        for (size_t row = 0; row < work->height; row++)
            memcpy(work->target + row * work->target_pitch, work->source + row * work->source_pitch, work->width);
        struct timespec now;
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
        if (bytes_per_second) modelled_milliseconds += 1e3 * 2 * work->width * work->height / bytes_per_second;
        if (work->event) *work->event = bytes_per_second ? modelled_milliseconds : now.tv_sec * 1e3 + now.tv_nsec / 1e6;
    }
    stream.last = NULL;
    return 0;
}
int cuStreamSynchronize(void *own) { return own && own == destroyed_stream ? INVALID_VALUE : cuCtxSynchronize(); }
int cuEventSynchronize(void) { return cuCtxSynchronize(); }

int cuStreamCreate(void **own) { return !(*own = malloc(1)); }
int cuStreamDestroy_v2(void *own) { return destroyed_stream = own, 0; }

int cuInit(void) { return 0; }
int cuGetErrorString(int status, const char **text) { return *text = "the fake driver refuses it", 0; }
int cuDeviceGet(int *device) { return *device = 0; }
int cuDeviceComputeCapability(int *major, int *minor) { return *major = 9, *minor = 0; }
// Tests may change these. The clocks are in kHz.
int attributes[256] = {[13] = 1980000, [16] = 132, [36] = 2619000, [37] = 5120, [75] = 9};
int cuDeviceGetAttribute(int *value, int attribute) { return *value = attributes[attribute], 0; }
int cuCtxGetDevice(int *device) { return *device = 0; }
int cuDevicePrimaryCtxRetain(void **context) { return *context = &primary, 0; }
int cuCtxCreate_v2(void **context) { return own_contexts++, *context = current = malloc(1), 0; }
int cuCtxSetCurrent(void *context) { return current = context, 0; }
int cuCtxGetCurrent(void **context) { return *context = current, 0; }

int cuMemHostAlloc(char **memory, size_t size) {
    *memory = memset(aligned_alloc(256, (size + 255) / 256 * 256), 0xff, size);
    return current ? 0 : INVALID_CONTEXT;
}
int cuMemFreeHost(char *memory) { return cuCtxSynchronize(), free(memory), 0; }
int cuMemAlloc_v2(char **memory, size_t size) {
    int status = cuMemHostAlloc(memory, size), place = 0;
    while (allocations[place].start) place++;
    allocations[place].start = *memory, allocations[place].size = size;
    return status;
}
int cuMemFree_v2(char *memory) {
    for (int place = 0; place < MOST_ALLOCATIONS; place++)
        if (allocations[place].start == memory) allocations[place].start = NULL;
    return cuMemFreeHost(memory);
}
int cuPointerGetAttribute(int *value, int attribute, char *address) {
    for (int place = 0; place < MOST_ALLOCATIONS; place++)
        if (allocations[place].start && (size_t)(address - allocations[place].start) < allocations[place].size)
            return *value = attribute == 2 ? 2 : 0, 0;
    return INVALID_VALUE;
}

static int copy(char *target, char *source, size_t size) {
    return enqueue((Work){.target = target, .source = source, .width = size, .height = 1});
}
int cuMemcpyHtoDAsync_v2(char *target, char *source, size_t size) { return uploaded_bytes += size, copy(target, source, size); }
int cuMemcpyDtoDAsync_v2(char *target, char *source, size_t size) { return device_copies++, copy(target, source, size); }
int cuMemcpyDtoHAsync_v2(char *target, char *source, size_t size) { return copy(target, source, size); }
int cuMemcpyAsync(char *target, char *source, size_t size) {
    int type;
    if (cuPointerGetAttribute(&type, 2, target)) return copy(target, source, size);
    return (cuPointerGetAttribute(&type, 2, source) ? cuMemcpyHtoDAsync_v2 : cuMemcpyDtoDAsync_v2)(target, source, size);
}
int cuMemsetD8Async(char *target, char byte, size_t size) { return copy(target, memset(malloc(size), byte, size), size); }
int cuMemcpyDtoH_v2(char *target, char *source, size_t size) { return copy(target, source, size) ?: cuCtxSynchronize(); }
int cuMemcpy2DAsync_v2(Rectangle *it) {
    int is_upload = it->source.memory == 1 && it->target.memory == 2, is_unified = it->source.memory == 4 && it->target.memory == 4;
    if (!(is_upload || is_unified) || it->width > it->source.pitch || it->width > it->target.pitch) return INVALID_VALUE;
    uploaded_bytes += is_upload * it->width * it->height;
    return enqueue((Work){.target = it->target.device, .source = is_upload ? it->source.host : it->source.device, .width = it->width,
                          .height = it->height, .target_pitch = it->target.pitch, .source_pitch = it->source.pitch});
}

int cuEventCreate(double **event) { return !(*event = malloc(sizeof(double))); }
int cuEventRecord(double *event) { return enqueue((Work){.event = event}); }
int cuEventElapsedTime(float *milliseconds, double *start, double *end) { return *milliseconds = *end - *start, 0; }
int cuEventDestroy_v2(void) { return 0; }
int cuStreamWaitEvent(void) { return 0; }

// It refuses machine code, as a driver does that is older than the assembler.
int cuModuleLoadData(Function **module, const char *ptx) {
    const char *mark = strstr(ptx, "built_for_the_host_"), *entry = strstr(ptx, ".entry");
    if (!mark) return refused_modules++, INVALID_IMAGE;
    char path[4096];
    snprintf(path, sizeof path, "%s/%.32s.so", FOLDER, mark + strlen("built_for_the_host_"));
    *module = calloc(1, sizeof(Function));
    (*module)->run = dlsym(dlopen(path, RTLD_NOW), "run_blocks");
    for (const char *at = entry; (at = strstr(at + 1, ".param ")) && at < strchr(entry, ')');) (*module)->arguments++;
    return 0;
}
int cuModuleGetFunction(Function **function, Function *module) { return *function = module, 0; }
int cuFuncSetAttribute(Function *function, int attribute, int bytes) {
    return attribute == 8 && bytes <= 227 << 10 ? function->most_shared_bytes = bytes, 0 : INVALID_VALUE;
}
int cuModuleUnload(void) { return 0; }

static Work launch_of(Parameters *given) {
    Work work = {.function = given->function, .blocks = given->blocks[0]};
    if (getenv("FAKE_CUDA_IS_FAULTY")) work.blocks--;  // as if the driver had compiled the kernel wrongly
    for (int place = 0; place < given->function->arguments; place++)
        work.arguments[place] = given->arguments ? *(void **)given->arguments[place] : ((void **)given->extra[1])[place];
    return work;
}
int cuLaunchKernel(Function *function, unsigned blocks, int y, int z, int threads, int ty, int tz, int shared, void *stream,
                   void **arguments, void **extra) {
    return enqueue(launch_of(&(Parameters){function, {blocks}, .arguments = arguments, .extra = extra}));
}

int cuGraphCreate(Queue **graph) { return !(*graph = calloc(1, sizeof(Queue))); }
int cuGraphAddKernelNode(Work **node, Queue *graph, void *needs, size_t count, Parameters *given) {
    if (given->shared > given->function->most_shared_bytes) return INVALID_VALUE;
    return !(*node = append(graph, launch_of(given)));
}
int cuGraphAddDependencies(void) { return 0; }
int cuGraphAddDependencies_v2(Queue *graph, void *from, void *to, char *edges, size_t count) {
    return overlapping_edges += count * (edges[0] == 1 && edges[2] == 1), 0;
}
int cuGraphInstantiate_v2(Queue **ready, Queue *graph) { return *ready = graph, 0; }
int cuGraphInstantiateWithFlags(Queue **ready, Queue *graph) { return *ready = graph, 0; }
int cuGraphExecKernelNodeSetParams(Queue *graph, Work *node, Parameters *given) {
    Work *next = node->next;
    return *node = launch_of(given), node->next = next, 0;
}
int cuGraphLaunch(Queue *graph) {
    graph_launches++;
    for (Work *node = graph->first; node; node = node->next) enqueue(*node);
    return current ? 0 : INVALID_CONTEXT;
}
int cuGraphDestroy(void) { return 0; }
int cuGraphExecDestroy(void) { return 0; }
