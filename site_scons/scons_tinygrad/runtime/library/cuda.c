// The engine for an NVIDIA GPU. A step copies the inputs in, launches one graph, and copies the outputs out.
#include "cuda_driver.c"

// What the instances in one context share.
typedef struct Loaded {
    struct Loaded *next;
    Handle context, modules[COUNT(gpu_kernels)], functions[COUNT(gpu_kernels)];
    char *weights;
    int users;
} Loaded;

static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;
static Loaded *all_loaded;

struct Engine {
    Handle context, callers_context, stream, graph, step;
    Handle queued;  // an event after the last work that nobody waited for
    Loaded *loaded;
    char *buffers[FIRST_PORT + COUNT(ports)], *indices;
    int has_callers_stream, must_wait;
};

static int enter_engine(Engine *engine) {
    CALL(cuCtxGetCurrent, &engine->callers_context);
    if (engine->callers_context != engine->context) CALL(cuCtxSetCurrent, engine->context);
    return 0;
}

static void leave_engine(Engine *engine) {
    if (engine->callers_context != engine->context) driver.cuCtxSetCurrent(engine->callers_context);
}

// The caller's, or else the one that CUDA's runtime has for the first GPU.
static int find_context(Engine *engine) {
    int device;
    CALL(cuCtxGetCurrent, &engine->context);
    if (engine->context) return 0;
    CALL(cuDeviceGet, &device, 0);
    CALL(cuDevicePrimaryCtxRetain, &engine->context, device);
    return 0;
}

static int check_generation(void) {
    int device, major, minor;
    CALL(cuCtxGetDevice, &device);
    CALL(cuDeviceGetAttribute, &major, GENERATION_MAJOR, device);
    CALL(cuDeviceGetAttribute, &minor, GENERATION_MINOR, device);
    int found = 10 * major + minor;
    return found == GENERATION ? 0 : fail("built for %s, and this GPU is sm_%d. Build it for sm_%d.", TARGET, found, found);
}

static int load(Loaded *loaded) {
    CALL(cuMemAlloc_v2, &loaded->weights, WEIGHT_BYTES + 1);
    if (WEIGHT_BYTES) CALL(cuMemcpyAsync, loaded->weights, weights, WEIGHT_BYTES, NULL);
    for (int number = 0; number < COUNT(gpu_kernels); number++) {
        const GpuKernel *kernel = gpu_kernels + number;
        // A driver that is older than the assembler refuses its code, and compiles the text.
        if (kernel->machine_code == NONE || driver.cuModuleLoadData(loaded->modules + number, code + kernel->machine_code))
            CALL(cuModuleLoadData, loaded->modules + number, code + kernel->text);
        CALL(cuModuleGetFunction, loaded->functions + number, loaded->modules[number], kernel->name);
    }
    CALL(cuStreamSynchronize, NULL);
    return 0;
}

static void unload(Loaded *loaded) {
    for (int number = 0; number < COUNT(gpu_kernels); number++)
        if (loaded->modules[number]) driver.cuModuleUnload(loaded->modules[number]);
    if (loaded->weights) driver.cuMemFree_v2(loaded->weights);
    free(loaded);
}

static int share_loaded(Engine *engine) {
    Loaded *loaded = all_loaded;
    while (loaded && loaded->context != engine->context) loaded = loaded->next;
    if (!loaded) {
        if (!(loaded = calloc(1, sizeof *loaded))) return fail_for_memory();
        if (load(loaded)) return unload(loaded), FAILED;
        loaded->context = engine->context, loaded->next = all_loaded, all_loaded = loaded;
    }
    loaded->users++, engine->loaded = loaded, engine->buffers[CONSTANTS] = loaded->weights;
    return 0;
}

static void release_loaded(Loaded *loaded) {
    pthread_mutex_lock(&loading);
    if (!--loaded->users) {
        Loaded **link = &all_loaded;
        while (*link != loaded) link = &(*link)->next;
        *link = loaded->next;
        unload(loaded);
    }
    pthread_mutex_unlock(&loading);
}

static int allocate(Engine *engine) {
    long index_bytes = 1;
    CALL(cuEventCreate, &engine->queued, WITHOUT_TIMING);
    CALL(cuMemAlloc_v2, engine->buffers + SCRATCH, SCRATCH_BYTES + 1);
    for (int port = 0; port < COUNT(ports); port++) {
        CALL(cuMemAlloc_v2, engine->buffers + FIRST_PORT + port, ports[port].bytes);
        if (ports[port].index_limit != NONE && ports[port].bytes > index_bytes) index_bytes = ports[port].bytes;
    }
    return (engine->indices = malloc(index_bytes)) ? 0 : fail_for_memory();
}

static int add_node(Engine *engine, Handle graph, const Launch *launch, const Operand *operands, Handle *last) {
    // From the port at which a kernel lets the next one start, and of the type that may wait for it.
    static const unsigned char overlapping_edge[8] = {1, 0, 1};
    void *addresses[launch->operand_count], *arguments[launch->operand_count];
    for (long slot = 0; slot < launch->operand_count; slot++)
        addresses[slot] = engine->buffers[operands[slot].buffer] + operands[slot].offset, arguments[slot] = addresses + slot;
    KernelNode kernel = {
        engine->loaded->functions[launch->kernel], {launch->tasks, 1, 1}, {gpu_kernels[launch->kernel].threads, 1, 1}, 0, arguments};
    Handle node;
    CALL(cuGraphAddKernelNode, &node, graph, NULL, 0, &kernel);
    if (*last && OVERLAPS && driver.cuGraphAddDependencies_v2) CALL(cuGraphAddDependencies_v2, graph, last, &node, overlapping_edge, 1);
    else if (*last) CALL(cuGraphAddDependencies, graph, last, &node, 1);
    *last = node;
    return 0;
}

static int build_graph(Engine *engine) {
    const Table *program = (const Table *)table;
    const Launch *end = program->launches + program->launch_count;
    Handle last = NULL;
    CALL(cuGraphCreate, &engine->graph, 0);
    for (Cursor at = {program->launches}; at.launch < end; advance(&at))
        if (add_node(engine, engine->graph, at.launch, (const Operand *)end + at.launch->first_operand, &last)) return FAILED;
    CALL(cuGraphInstantiateWithFlags, &engine->step, engine->graph, 0);
    return 0;
}

static int open_engine(Engine *engine, int threads) {
    pthread_mutex_lock(&loading);
    int status = open_driver() || find_context(engine) || enter_engine(engine);
    if (!status) {
        status = check_generation() || share_loaded(engine) || allocate(engine) || build_graph(engine);
        leave_engine(engine);
    }
    pthread_mutex_unlock(&loading);
    return status;
}

static void close_engine(Engine *engine) {
    free(engine->indices);
    if (!engine->loaded || enter_engine(engine)) return;
    // The caller may have destroyed its stream by now. Freeing memory waits for the GPU.
    for (int buffer = SCRATCH; buffer < COUNT(engine->buffers); buffer++)
        if (engine->buffers[buffer]) driver.cuMemFree_v2(engine->buffers[buffer]);
    if (engine->queued) driver.cuEventDestroy_v2(engine->queued);
    if (engine->step) driver.cuGraphExecDestroy(engine->step);
    if (engine->graph) driver.cuGraphDestroy(engine->graph);
    release_loaded(engine->loaded);
    leave_engine(engine);
}

// The host may read managed memory as soon as a step returns.
static int is_on_the_gpu(const void *address) {
    unsigned type = 0, is_managed = 0;
    if (driver.cuPointerGetAttribute(&type, MEMORY_TYPE, address) || type != DEVICE_MEMORY) return 0;
    return !driver.cuPointerGetAttribute(&is_managed, IS_MANAGED, address) && !is_managed;
}

static int copy(Engine *engine, void *target, const void *source, int port) {
    CALL(cuMemcpyAsync, target, source, ports[port].bytes, engine->stream);
    return 0;
}

static int wait_for_stream(Engine *engine) {
    CALL(cuStreamSynchronize, engine->stream);
    return 0;
}

static int leave_queued(Engine *engine) {
    CALL(cuEventRecord, engine->queued, engine->stream);
    return 0;
}

static int start_step(Engine *engine, void *const *given) {
    char **own = engine->buffers + FIRST_PORT;
    engine->must_wait = !engine->has_callers_stream;
    for (int port = 0; port < COUNT(ports) && !engine->must_wait; port++) engine->must_wait = given[port] && !is_on_the_gpu(given[port]);
    for (int port = 0; port < INPUT_COUNT; port++)
        if (given[port] && copy(engine, own[port], given[port], port)) return FAILED;
    CALL(cuGraphLaunch, engine->step, engine->stream);
    for (int port = INPUT_COUNT; port < COUNT(ports); port++)
        if (given[port] && copy(engine, given[port], own[port], port)) return FAILED;
    return 0;
}

static int finish_step(Engine *engine) { return engine->must_wait ? wait_for_stream(engine) : leave_queued(engine); }

// Even pinned memory on the host may be waiting for earlier work on the stream.
static const void *on_the_host(Engine *engine, int port, const void *given) {
    return copy(engine, engine->indices, given, port) || wait_for_stream(engine) ? NULL : engine->indices;
}

static int read_port(Engine *engine, int port, void *target) {
    return copy(engine, target, engine->buffers[FIRST_PORT + port], port) || wait_for_stream(engine);
}

static int read_buffer(Engine *engine, long buffer, long first, long bytes, void *target) {
    CALL(cuMemcpyAsync, target, engine->buffers[buffer] + first, bytes, engine->stream);
    return wait_for_stream(engine);
}

static int run_graph(Engine *engine, Handle graph, Handle *ready) {
    CALL(cuGraphInstantiateWithFlags, ready, graph, 0);
    CALL(cuGraphLaunch, *ready, engine->stream);
    return wait_for_stream(engine);
}

static int run_launch(Engine *engine, const Launch *launch, const Operand *operands) {
    Handle graph, ready = NULL, last = NULL;
    CALL(cuGraphCreate, &graph, 0);
    int status = add_node(engine, graph, launch, operands, &last) || run_graph(engine, graph, &ready);
    if (ready) driver.cuGraphExecDestroy(ready);
    driver.cuGraphDestroy(graph);
    return status;
}

static int write_port(Engine *engine, int port, const void *source) {
    if (source) return copy(engine, engine->buffers[FIRST_PORT + port], source, port) || wait_for_stream(engine);
    CALL(cuMemsetD8Async, engine->buffers[FIRST_PORT + port], 0, ports[port].bytes, engine->stream);
    return leave_queued(engine);
}

static int feed_port(Engine *engine, int input, int output) {
    return copy(engine, engine->buffers[FIRST_PORT + input], engine->buffers[FIRST_PORT + output], input);
}

// The caller may have destroyed the old one.
static int change_stream(Engine *engine, void *stream) {
    CALL(cuStreamWaitEvent, stream, engine->queued, 0);
    engine->stream = stream, engine->has_callers_stream = 1;
    return 0;
}
