// The device for an NVIDIA GPU. A step copies the inputs in, launches a graph for each stage, and copies the outputs out.
// Its kernels are a stream of words, which backends/nvidia.py writes and `load` below reads.
#include "cuda_driver.c"

enum { MOST_THREADS = 256 };  // it uses none, and takes the same numbers as a CPU
enum { ALIGNMENT = 16 };      // of an operand, which kernels count on

typedef struct { Handle module, function; unsigned threads, shared_bytes; } Kernel;

// The kernels and the weights, which the instances in one context share.
typedef struct Loaded {
    struct Loaded *next;
    Handle context;
    char *weights;
    long users, overlaps, kernel_count;
    Kernel kernels[];
} Loaded;

static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;
static Loaded *all_loaded;

typedef struct { Handle whole, ready, last_node; } Graph;
typedef struct { Graph *graph; Handle handle; const Launch *launch; } Node;

struct Device {
    const Program *program;
    Handle context, callers_context, stream;
    Handle queued;  // an event after the last work on the caller's stream
    Loaded *loaded;
    Graph *graphs;  // by stage
    Node *readers;  // their nodes that read an input
    long reader_count;
    char **own, **buffers;  // by the buffers' numbers: the device's own memory, and what the graph points at
    char *indices;          // on the host
    int has_callers_stream, must_wait;
};

static char *own_memory(Device *device, long port) { return device->own[FIRST_PORT + port]; }
static char *address_of(Device *device, long buffer) { return device->buffers[buffer]; }

static int enter_device(Device *device) {
    CALL(cuCtxGetCurrent, &device->callers_context);
    if (device->callers_context != device->context) CALL(cuCtxSetCurrent, device->context);
    return 0;
}

static void leave_device(Device *device) {
    if (device->callers_context != device->context) driver.cuCtxSetCurrent(device->callers_context);
}

static int wait_for_stream(Device *device) {
    CALL(cuStreamSynchronize, device->stream);
    return 0;
}

// The caller may destroy its stream before it names another, but nobody can destroy the default one.
static int leave_queued(Device *device) {
    if (device->stream) CALL(cuEventRecord, device->queued, device->stream);
    return 0;
}

static int queue_copy(Device *device, void *target, const void *source, long bytes) {
    CALL(cuMemcpyAsync, target, source, bytes, device->stream);
    return 0;
}

static int wait_for_copies(Device *device) { return wait_for_stream(device); }

static int copy_and_wait(Device *device, void *target, const void *source, long bytes) {
    return queue_copy(device, target, source, bytes) || wait_for_stream(device);
}

static int queue_rectangle(Device *device, char *target, long target_pitch, const char *source, long source_pitch, long width, long rows) {
    if (rows == 1) return queue_copy(device, target, source, width);
    RectangleCopy copy = {.width = width, .height = rows};
    copy.source = (RectangleEnd){.memory = UNIFIED_MEMORY, .device = (char *)source, .pitch = source_pitch};
    copy.target = (RectangleEnd){.memory = UNIFIED_MEMORY, .device = target, .pitch = target_pitch};
    CALL(cuMemcpy2DAsync_v2, &copy, device->stream);
    return 0;
}

static int queue_zeros(Device *device, void *target, long bytes) {
    CALL(cuMemsetD8Async, target, 0, bytes, device->stream);
    return leave_queued(device);
}

// Takes the caller's context, or else the one that CUDA's runtime has for the first GPU.
static int find_context(Device *device) {
    int ordinal;
    CALL(cuCtxGetCurrent, &device->context);
    if (device->context) return 0;
    CALL(cuDeviceGet, &ordinal, 0);
    CALL(cuDevicePrimaryCtxRetain, &device->context, ordinal);
    return 0;
}

static int check_generation(long wanted) {
    int ordinal, major, minor;
    CALL(cuCtxGetDevice, &ordinal);
    CALL(cuDeviceGetAttribute, &major, GENERATION_MAJOR, ordinal);
    CALL(cuDeviceGetAttribute, &minor, GENERATION_MINOR, ordinal);
    long found = 10 * major + minor;
    return found == wanted ? 0 : fail("built for sm_%ld, and this GPU is sm_%ld. Build it for sm_%ld.", wanted, found, found);
}

static int load(Loaded *loaded, const Program *program) {
    Reader reader = {(const long *)program->kernels};
    if (check_generation(read_word(&reader))) return FAILED;
    loaded->overlaps = read_word(&reader);
    CALL(cuMemAlloc_v2, &loaded->weights, program->weight_bytes + 1);
    if (program->weight_bytes) CALL(cuMemcpyAsync, loaded->weights, program->weights, program->weight_bytes, NULL);
    for (Kernel *kernel = loaded->kernels; kernel < loaded->kernels + loaded->kernel_count; kernel++) {
        kernel->threads = read_word(&reader), kernel->shared_bytes = read_word(&reader);
        const char *name = read_block(&reader), *ptx = read_block(&reader), *machine_code = read_block(&reader);
        // A driver that is older than the assembler refuses its code, and compiles the PTX.
        if (!*machine_code || driver.cuModuleLoadData(&kernel->module, machine_code)) CALL(cuModuleLoadData, &kernel->module, ptx);
        CALL(cuModuleGetFunction, &kernel->function, kernel->module, name);
        CALL(cuFuncSetAttribute, kernel->function, MOST_SHARED_BYTES, kernel->shared_bytes);
    }
    CALL(cuStreamSynchronize, NULL);
    return 0;
}

static void unload(Loaded *loaded) {
    for (long number = 0; number < loaded->kernel_count; number++)
        if (loaded->kernels[number].module) driver.cuModuleUnload(loaded->kernels[number].module);
    if (loaded->weights) driver.cuMemFree_v2(loaded->weights);
    free(loaded);
}

static int share_loaded(Device *device) {
    Loaded *loaded = all_loaded;
    while (loaded && loaded->context != device->context) loaded = loaded->next;
    if (!loaded) {
        if (!(loaded = calloc(1, sizeof *loaded + device->program->kernel_count * sizeof(Kernel)))) return fail_for_memory();
        loaded->kernel_count = device->program->kernel_count;
        if (load(loaded, device->program)) return unload(loaded), FAILED;
        loaded->context = device->context, loaded->next = all_loaded, all_loaded = loaded;
    }
    loaded->users++, device->loaded = loaded;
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

static int allocate(Device *device) {
    const Program *program = device->program;
    long buffer_count = FIRST_PORT + program->port_count, index_bytes = 1;
    if (!(device->own = calloc(2 * buffer_count, sizeof(char *)))) return fail_for_memory();
    CALL(cuEventCreate, &device->queued, WITHOUT_TIMING);
    device->own[WEIGHTS] = device->loaded->weights;
    for (long buffer = SCRATCH; buffer < buffer_count; buffer++) {
        const Port *port = buffer == SCRATCH ? NULL : program->ports + buffer - FIRST_PORT;
        long bytes = port ? port->bytes : program->scratch_bytes + 1;
        CALL(cuMemAlloc_v2, device->own + buffer, bytes);
        if (queue_zeros(device, device->own[buffer], bytes)) return FAILED;
        if (port && port->index_limit != NONE && bytes > index_bytes) index_bytes = bytes;
    }
    device->buffers = memcpy(device->own + buffer_count, device->own, buffer_count * sizeof(char *));
    return (device->indices = calloc(1, index_bytes)) ? 0 : fail_for_memory();
}

// With no node it adds one to the graph. With one, it points that at the buffers as they are now.
static int set_node(Device *device, Graph *graph, const Launch *launch, Handle node) {
    // From the port at which a kernel lets the next one start, and of the type that may wait for it.
    static const unsigned char overlapping_edge[8] = {1, 0, 1};
    void *addresses[launch->operand_count], *arguments[launch->operand_count];
    for (long slot = 0; slot < launch->operand_count; slot++)
        addresses[slot] = device->buffers[launch->operands[slot].buffer] + launch->operands[slot].offset, arguments[slot] = addresses + slot;
    const Kernel *kernel = device->loaded->kernels + launch->kernel;
    KernelNode settings = {kernel->function, {launch->pieces, 1, 1}, {kernel->threads, 1, 1}, kernel->shared_bytes, arguments};
    if (node) {
        CALL(cuGraphExecKernelNodeSetParams, graph->ready, node, &settings);
        return 0;
    }
    if (!graph->whole) CALL(cuGraphCreate, &graph->whole, 0);
    CALL(cuGraphAddKernelNode, &node, graph->whole, NULL, 0, &settings);
    if (graph->last_node && device->loaded->overlaps && driver.cuGraphAddDependencies_v2)
        CALL(cuGraphAddDependencies_v2, graph->whole, &graph->last_node, &node, overlapping_edge, 1);
    else if (graph->last_node) CALL(cuGraphAddDependencies, graph->whole, &graph->last_node, &node, 1);
    graph->last_node = node;
    return 0;
}

static int finish_graph(Graph *graph) {
    CALL(cuGraphInstantiateWithFlags, &graph->ready, graph->whole, 0);
    return 0;
}

static void free_graph(Graph *graph) {
    if (graph->ready) driver.cuGraphExecDestroy(graph->ready);
    if (graph->whole) driver.cuGraphDestroy(graph->whole);
}

static int reads_one_of(const Launch *launch, long first_port, long end_port) {
    for (long slot = 0; slot < launch->operand_count; slot++)
        if (launch->operands[slot].buffer >= FIRST_PORT + first_port && launch->operands[slot].buffer < FIRST_PORT + end_port) return 1;
    return 0;
}

static int build_graph(Device *device, Graph *graph, const Stage *stage) {
    EACH_RUN(at, stage) {
        if (set_node(device, graph, at.launch, NULL)) return FAILED;
        if (reads_one_of(at.launch, 0, device->program->input_count)) device->readers[device->reader_count++] = (Node){graph, graph->last_node, at.launch};
    }
    return finish_graph(graph);
}

static int build_graphs(Device *device) {
    const Program *program = device->program;
    long room = 1;
    for (const Stage *stage = program->stages; stage < program->stages + program->stage_count; stage++)
        EACH_RUN(at, stage) room += reads_one_of(at.launch, 0, program->input_count);
    device->readers = calloc(room, sizeof(Node)), device->graphs = calloc(program->stage_count + 1, sizeof(Graph));
    if (!device->readers || !device->graphs) return fail_for_memory();
    for (long stage = 0; stage < program->stage_count; stage++)
        if (!program->stages[stage].inner_stages && build_graph(device, device->graphs + stage, program->stages + stage)) return FAILED;
    return 0;
}

static int open_device(Device *device, const Program *program, long threads) {
    device->program = program;
    pthread_mutex_lock(&loading);
    int status = open_driver() || find_context(device) || enter_device(device);
    if (!status) {
        status = share_loaded(device) || allocate(device) || build_graphs(device);
        leave_device(device);
    }
    pthread_mutex_unlock(&loading);
    return status;
}

static void close_device(Device *device) {
    if (device->loaded && !enter_device(device)) {
        // The caller may have destroyed its stream by now. Freeing memory waits for the GPU.
        for (long buffer = SCRATCH; device->own && buffer < FIRST_PORT + device->program->port_count; buffer++)
            if (device->own[buffer]) driver.cuMemFree_v2(device->own[buffer]);
        if (device->queued) driver.cuEventDestroy_v2(device->queued);
        for (long stage = 0; device->graphs && stage < device->program->stage_count; stage++) free_graph(device->graphs + stage);
        release_loaded(device->loaded);
        leave_device(device);
    }
    free(device->indices), free(device->readers), free(device->graphs), free(device->own);
}

// Managed memory does not count, since the host may read that as soon as a step returns.
static int is_on_the_gpu(const void *address) {
    unsigned type = 0, is_managed = 0;
    if (driver.cuPointerGetAttribute(&type, MEMORY_TYPE, address) || type != DEVICE_MEMORY) return 0;
    return !driver.cuPointerGetAttribute(&is_managed, IS_MANAGED, address) && !is_managed;
}

// It cannot if the step would write over it, as when a caller hands the last results back as the state.
static int can_read_in_place(Device *device, long variant, const Port *input, const char *given) {
    const Program *program = device->program;
    for (long port = program->input_count; port < program->port_count; port++)
        if (program->ports[port].variant == variant && overlap(given, input->bytes, own_memory(device, port), program->ports[port].bytes)) return 0;
    return (uintptr_t)given % ALIGNMENT == 0 && is_on_the_gpu(given);
}

static int point_input_at(Device *device, long port, char *address) {
    if (device->buffers[FIRST_PORT + port] == address) return 0;
    device->buffers[FIRST_PORT + port] = address;
    for (Node *node = device->readers; node < device->readers + device->reader_count; node++)
        if (reads_one_of(node->launch, port, port + 1) && set_node(device, node->graph, node->launch, node->handle))
            return device->buffers[FIRST_PORT + port] = NULL, FAILED;
    return 0;
}

static int start_step(Device *device, long variant, void *const *given, int options) {
    const Program *program = device->program;
    device->must_wait = !device->has_callers_stream && !(options & LEAVES_QUEUED);
    for (long port = 0; port < program->port_count && !device->must_wait; port++) device->must_wait = given[port] && !is_on_the_gpu(given[port]);
    for (long port = 0; port < program->input_count; port++) {
        const Port *input = program->ports + port;
        if (!may_use(input, variant)) continue;
        int is_in_place = given[port] && options & READS_IN_PLACE && can_read_in_place(device, variant, input, given[port]);
        if (given[port] && !is_in_place && queue_copy(device, own_memory(device, port), given[port], input->bytes)) return FAILED;
        if (point_input_at(device, port, is_in_place ? given[port] : own_memory(device, port))) return FAILED;
    }
    return 0;
}

static int launch_graph(Device *device, const Graph *graph) {
    CALL(cuGraphLaunch, graph->ready, device->stream);
    return 0;
}

static int run_stage(Device *device, const Stage *stage) { return launch_graph(device, device->graphs + (stage - device->program->stages)); }

static int deliver_outputs(Device *device, void *const *given) {
    const Program *program = device->program;
    for (long port = program->input_count; port < program->port_count; port++)
        if (given[port] && queue_copy(device, given[port], own_memory(device, port), program->ports[port].bytes)) return FAILED;
    return 0;
}

static int finish_step(Device *device) { return device->must_wait ? wait_for_stream(device) : leave_queued(device); }

// Even pinned memory on the host may be waiting for earlier work on the stream.
static const void *on_the_host(Device *device, const void *given, long bytes) {
    return copy_and_wait(device, device->indices, given, bytes) ? NULL : device->indices;
}

static int run_launch(Device *device, const Launch *launch) {
    Graph graph = {0};
    int status = set_node(device, &graph, launch, NULL) || finish_graph(&graph) || launch_graph(device, &graph) || wait_for_stream(device);
    free_graph(&graph);
    return status;
}

enum { TIMED_REPEATS = 16, TIMED_TRIES = 3 };

static int time_graph(Device *device, const Graph *graph, Handle *events, float *least_milliseconds) {
    for (int number = 0; number <= TIMED_TRIES; number++) {
        CALL(cuEventCreate, events + number, 0);
        CALL(cuGraphLaunch, graph->ready, device->stream);
        CALL(cuEventRecord, events[number], device->stream);
    }
    CALL(cuStreamSynchronize, device->stream);
    for (int number = 0; number < TIMED_TRIES; number++) {
        float milliseconds;
        CALL(cuEventElapsedTime, &milliseconds, events[number], events[number + 1]);
        if (!number || milliseconds < *least_milliseconds) *least_milliseconds = milliseconds;
    }
    return 0;
}

// One launch is shorter than the GPU's clock can tell, so it is timed in a row of its like.
static int time_launch(Device *device, const Launch *launch, double *seconds) {
    Graph graph = {0};
    Handle events[TIMED_TRIES + 1] = {0};
    float milliseconds = 0;
    int status = 0;
    for (int repeat = 0; repeat < TIMED_REPEATS && !status; repeat++) status = set_node(device, &graph, launch, NULL);
    status = status || finish_graph(&graph) || time_graph(device, &graph, events, &milliseconds);
    for (int number = 0; number <= TIMED_TRIES && events[number]; number++) driver.cuEventDestroy_v2(events[number]);
    free_graph(&graph);
    *seconds = milliseconds / 1e3 / TIMED_REPEATS;
    return status;
}

// Copies a part of a camera frame from pinned memory to the same place in an input.
static int queue_rows(Device *device, long port, const char *frame, long start, long width, long stride, long rows) {
    RectangleCopy copy = {.width = width, .height = rows};
    copy.source = (RectangleEnd){.memory = HOST_MEMORY, .host = frame + start, .pitch = stride};
    copy.target = (RectangleEnd){.memory = DEVICE_MEMORY, .device = own_memory(device, port) + start, .pitch = stride};
    CALL(cuMemcpy2DAsync_v2, &copy, device->stream);
    return 0;
}

// Work on the new stream waits for what is queued on the old one.
static int change_stream(Device *device, void *stream) {
    if (!device->stream) CALL(cuEventRecord, device->queued, NULL);
    CALL(cuStreamWaitEvent, stream, device->queued, 0);
    device->stream = stream, device->has_callers_stream = 1;
    return leave_queued(device);
}

#define DRIVES_NVIDIA
