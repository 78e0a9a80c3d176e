// The device for a CPU. Its kernels start with a word for each: the distance to its code.
// With EMULATES defined, they are a GPU's kernels, built as backends/gpu/host.h describes, which checks a cross-build.
#include "thread_pool.c"

struct Device {
    const Program *program;
    char *allocation;
    char **own, **buffers;  // by the buffers' numbers: the device's own memory, and what the step uses
    Pool pool;
};

#ifdef EMULATES
enum { BYTES_PER_THREAD = 40 << 20, MOST_TASKS = 64 };  // nearly all for stacks, of which little is ever touched
#else
enum { BYTES_PER_THREAD = 0, MOST_TASKS = 1 << 30 };
#endif

static long tasks_of(const Launch *launch) { return launch->pieces < MOST_TASKS ? launch->pieces : MOST_TASKS; }

static __attribute__((noinline)) void run_tasks(Device *device, long seat, const Launch *launch, long first, long end) {
    char *operands[launch->operand_count];
    for (long slot = 0; slot < launch->operand_count; slot++)
        operands[slot] = device->buffers[launch->operands[slot].buffer] + launch->operands[slot].offset;
    const char *kernels = device->program->kernels, *code = kernels + ((const long *)kernels)[launch->kernel];
#ifdef EMULATES
    ((void (*)(void *, char **, unsigned, unsigned))code)(
        device->allocation + seat * BYTES_PER_THREAD, operands, launch->pieces * first / tasks_of(launch), launch->pieces * end / tasks_of(launch));
#else
    for (long task = first; task < end; task++) ((void (*)(char **, long))code)(operands, task);
#endif
}

static long whole_lines(long bytes) { return (bytes + 255) / 256 * 256; }

static long own_bytes(const Port *port) { return port->member == NONE || port->axis_count ? whole_lines(port->bytes) : 0; }

static int open_device(Device *device, const Program *program, long threads) {
    long buffer_count = FIRST_PORT + program->port_count, bytes = whole_lines(program->scratch_bytes + 1);
    for (long port = 0; port < program->port_count; port++) bytes += own_bytes(program->ports + port);
    device->program = program, device->own = calloc(2 * buffer_count, sizeof(char *));
    if (!device->own || posix_memalign((void **)&device->allocation, 4096, threads * BYTES_PER_THREAD + bytes)) return fail_for_memory();
    char *next = device->allocation + threads * BYTES_PER_THREAD;
    // Clearing also maps every page now, and not in a step. The barrier keeps it from becoming a calloc.
    // Memory that only a large size needs is left to the first step of that size, which may never come.
    __asm__ volatile("" : "+r"(next));
    device->own[WEIGHTS] = (char *)program->weights, device->own[SCRATCH] = next;
    next += whole_lines(program->scratch_bytes + 1);
    int has_ranges = 0;
    for (long port = 0; port < program->port_count; port++) {
        const Port *own = program->ports + port;
        if (!own->axis_count || own->variant == NONE) memset(next, 0, own_bytes(own));
        device->own[FIRST_PORT + port] = next, next += own_bytes(own), has_ranges |= own->axis_count > 0;
    }
    if (!has_ranges) memset(device->own[SCRATCH], 0, program->scratch_bytes);
    device->buffers = memcpy(device->own + buffer_count, device->own, buffer_count * sizeof(char *));
    return open_pool(&device->pool, device, program, threads);
}

static void close_device(Device *device) {
    close_pool(&device->pool);
    free(device->allocation), free(device->own);
}

static char *own_memory(Device *device, long port) { return device->own[FIRST_PORT + port]; }
static char *address_of(Device *device, long buffer) { return device->buffers[buffer]; }

// It cannot if the step would write over it, as when a caller hands the last results back as the state.
static int can_read_in_place(Device *device, long variant, const Port *input, const char *given) {
    const Program *program = device->program;
    for (long port = program->input_count; port < program->port_count; port++)
        if (program->ports[port].variant == variant && overlap(given, input->bytes, device->buffers[FIRST_PORT + port], program->ports[port].bytes)) return 0;
    return (uintptr_t)given % input->element_bytes == 0;
}

static int start_step(Device *device, long variant, void *const *given, int options) {
    const Program *program = device->program;
    for (long port = 0; port < program->port_count; port++) device->buffers[FIRST_PORT + port] = given[port] ?: own_memory(device, port);
    for (long port = 0; port < program->input_count; port++) {
        const Port *input = program->ports + port;
        if (given[port] && input->member == NONE && !can_read_in_place(device, variant, input, given[port]))
            device->buffers[FIRST_PORT + port] = memcpy(own_memory(device, port), given[port], input->bytes);
    }
    return 0;
}

static int run_stage(Device *device, const Stage *stage) { return run_on_pool(&device->pool, stage); }
static int deliver_outputs(Device *device, void *const *given) { return 0; }
static int enter_device(Device *device) { return 0; }
static void leave_device(Device *device) {}
static int wait_for_copies(Device *device) { return 0; }
static int finish_step(Device *device) { return 0; }
static const void *on_the_host(Device *device, const void *given, long bytes) { return given; }
static int queue_copy(Device *device, void *target, const void *source, long bytes) { return memcpy(target, source, bytes), 0; }
static int copy_and_wait(Device *device, void *target, const void *source, long bytes) { return queue_copy(device, target, source, bytes); }
static int queue_zeros(Device *device, void *target, long bytes) { return memset(target, 0, bytes), 0; }
static int run_launch(Device *device, const Launch *launch) { return run_tasks(device, 0, launch, 0, tasks_of(launch)), 0; }

static int queue_rectangle(Device *device, char *target, long target_pitch, const char *source, long source_pitch, long width, long rows) {
    for (long row = 0; row < rows; row++) memcpy(target + row * target_pitch, source + row * source_pitch, width);
    return 0;
}

static int time_launch(Device *device, const Launch *launch, double *seconds) {
    long start = nanoseconds();
    run_launch(device, launch);
    *seconds = (nanoseconds() - start) * 1e-9;
    return 0;
}
