// The device for any GPU with OpenCL. A step queues the copies of its inputs, each kernel, and the copies of its outputs.
// Its kernels are a stream of words, which backends/gpu/opencl/sources.py writes and `read_heading` and `read_kernel` read.
#include "opencl_driver.c"
#include "opencl_cache.c"
#include "opencl_memory.c"

enum { MOST_THREADS = 256 };  // it uses none, and takes the same numbers as a CPU
enum { LAUNCHES_PER_FLUSH = 16 };  // a mobile GPU's driver starts nothing until it is flushed

typedef struct { const char *digest, *prelude; Needs needs; long part_counts[2]; const long *starts[2]; Reader kernels; } Heading;
typedef struct { long element_bytes, is_image, has_start; } Argument;
typedef struct { long threads, needs_its_workgroup; const char *name, *source; const Argument *arguments; } Kernel;

// The compiled kernels and the weights, which the instances on one device and in one context share.
typedef struct Loaded {
    struct Loaded *next;
    Handle gpu, context;
    Parts weights;
    long users, is_the_callers, has_images, program_count;
    Handle programs[];
} Loaded;

static int is_loading;
static Loaded *all_loaded;

typedef struct { Handle kernel; size_t items, workgroup; } Ready;  // a launch, with its arguments set
typedef struct { Handle kernel; long argument, port; } InputArgument;

struct Device {
    const Program *program;
    Handle callers_queue;  // a library may set this before it opens the device
    Memory memory;
    Loaded *loaded;
    Ready *launches;
    InputArgument *input_arguments;
    long input_argument_count, unflushed;
    char **inputs;  // where the kernels read each
    char *indices;  // on the host
};

// No mutex has the same initial bytes on Linux and on macOS, and only opening and closing wait here.
static void lock_loading(void) { while (__atomic_exchange_n(&is_loading, 1, __ATOMIC_ACQUIRE)) usleep(1000); }
static void unlock_loading(void) { __atomic_store_n(&is_loading, 0, __ATOMIC_RELEASE); }

static Heading read_heading(const Program *program) {
    Reader reader = {(const long *)program->kernels};
    Heading heading = {0};
    heading.digest = read_block(&reader), heading.prelude = read_block(&reader);
    heading.needs.has_doubles = read_word(&reader), heading.needs.workgroup = read_word(&reader), heading.needs.widest_image = read_word(&reader);
    for (int buffer = WEIGHTS; buffer <= SCRATCH; buffer++) heading.part_counts[buffer] = read_word(&reader), heading.starts[buffer] = read_block(&reader);
    heading.kernels = reader;
    return heading;
}

static Kernel read_kernel(Reader *reader) {
    Kernel kernel;
    kernel.threads = read_word(reader), kernel.needs_its_workgroup = read_word(reader);
    kernel.name = read_block(reader), kernel.source = read_block(reader), kernel.arguments = read_block(reader);
    return kernel;
}

static const char *options_for(const Loaded *loaded) { return loaded->has_images ? "-w -DIMAGES=1" : "-w -DIMAGES=0"; }

static Handle program_from_cache(const Loaded *loaded, Cache *cache) {
    size_t bytes;
    const char *binary = next_binary(cache, &bytes);
    Handle program = binary ? driver.clCreateProgramWithBinary(loaded->context, 1, &loaded->gpu, &bytes, &binary, NULL, NULL) : NULL;
    if (program && driver.clBuildProgram(program, 1, &loaded->gpu, options_for(loaded), NULL, NULL)) return driver.clReleaseProgram(program), NULL;
    return program;
}

static int compile(const Loaded *loaded, const char *prelude, const Kernel *kernel, Handle *program) {
    MAKE(*program, clCreateProgramWithSource, loaded->context, 2, ((const char *[]){prelude, kernel->source}), NULL);
    int status = driver.clBuildProgram(*program, 1, &loaded->gpu, options_for(loaded), NULL, NULL);
    if (!status) return 0;
    size_t bytes = 0, length = 0;
    driver.clGetProgramBuildInfo(*program, loaded->gpu, CL_PROGRAM_BUILD_LOG, 0, NULL, &bytes);
    char *log = calloc(1, bytes + 1);
    if (!log) return fail_for_memory();
    driver.clGetProgramBuildInfo(*program, loaded->gpu, CL_PROGRAM_BUILD_LOG, bytes, log, NULL);
    char *cause = strstr(log, "error") ?: log;
    while (cause[length] >= ' ' && length < 160) length++;
    cause[length] = 0;
    fail("the driver of %s cannot compile the kernel %s (%s). Upgrade the driver, or build for another profile.",
         text_of(loaded->gpu, CL_DEVICE_NAME).text, kernel->name, length ? cause : error_name(status));
    return free(log), FAILED;
}

static int load_programs(Loaded *loaded, Heading heading) {
    Cache cache = {0};
    read_cache(&cache, loaded->gpu, heading.digest, loaded->has_images);
    int status = 0, has_compiled = 0;
    for (Handle *program = loaded->programs; program < loaded->programs + loaded->program_count && !status; program++) {
        Kernel kernel = read_kernel(&heading.kernels);
        if (!(*program = program_from_cache(loaded, &cache))) status = compile(loaded, heading.prelude, &kernel, program), has_compiled = 1;
    }
    if (has_compiled && !status) write_cache(&cache, loaded->gpu, loaded->programs, loaded->program_count);
    return free(cache.words), status;
}

static void release_loaded(Loaded *loaded) {
    if (--loaded->users) return;
    Loaded **link = &all_loaded;
    while (*link != loaded) link = &(*link)->next;
    *link = loaded->next;
    for (long number = 0; number < loaded->program_count; number++)
        if (loaded->programs[number]) driver.clReleaseProgram(loaded->programs[number]);
    release_parts(&loaded->weights);
    if (loaded->context) driver.clReleaseContext(loaded->context);
    free(loaded);
}

static int load(Device *device, Loaded *loaded, const Heading *heading) {
    Memory *memory = &device->memory;
    long properties[] = {CL_CONTEXT_PLATFORM, number_of(memory->gpu, CL_DEVICE_PLATFORM), 0};
    if (memory->context) driver.clRetainContext(loaded->context = memory->context);
    else MAKE(loaded->context, clCreateContext, properties, 1, &memory->gpu, NULL, NULL);
    memory->context = loaded->context;
    // On a device that has no images, or none so wide, the same kernels read buffers.
    // So they do on NVIDIA's, whose assembler of CUDA 13.0 loses a predicate among many image reads.
    int suits_images = number_of(memory->gpu, CL_DEVICE_IMAGE_SUPPORT) && !has_extension(memory->gpu, "cl_nv_compiler_options");
    long widest = suits_images ? number_of(memory->gpu, CL_DEVICE_IMAGE_MAX_BUFFER_SIZE) : 0;
    loaded->has_images = heading->needs.widest_image && heading->needs.widest_image <= widest;
    const Program *program = device->program;
    return allocate_parts(memory, &loaded->weights, heading->starts[WEIGHTS], heading->part_counts[WEIGHTS], program->weight_bytes, program->weights)
        || load_programs(loaded, *heading);
}

static int share_loaded(Device *device, const Heading *heading) {
    Memory *memory = &device->memory;
    Loaded *loaded = all_loaded;
    while (loaded && (loaded->gpu != memory->gpu || (memory->context ? loaded->context != memory->context : loaded->is_the_callers))) loaded = loaded->next;
    if (loaded) return loaded->users++, device->loaded = loaded, memory->context = loaded->context, 0;
    if (!(loaded = calloc(1, sizeof *loaded + device->program->kernel_count * sizeof(Handle)))) return fail_for_memory();
    *loaded = (Loaded){all_loaded, memory->gpu, .users = 1, .is_the_callers = !!memory->context, .program_count = device->program->kernel_count};
    all_loaded = loaded;
    if (load(device, loaded, heading)) return release_loaded(loaded), FAILED;
    return device->loaded = loaded, 0;
}

static int take_callers_queue(Device *device, const Needs *needs) {
    Memory *memory = &device->memory;
    uint64_t properties;
    CALL(clGetCommandQueueInfo, device->callers_queue, CL_QUEUE_PROPERTIES, sizeof properties, &properties, NULL);
    if (properties & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE) return fail("that queue may run its commands out of order. Give one that runs them in order.");
    CALL(clGetCommandQueueInfo, device->callers_queue, CL_QUEUE_CONTEXT, sizeof(Handle), &memory->context, NULL);
    CALL(clGetCommandQueueInfo, device->callers_queue, CL_QUEUE_DEVICE, sizeof(Handle), &memory->gpu, NULL);
    driver.clRetainCommandQueue(memory->queue = device->callers_queue);
    return check_device(memory->gpu, needs);
}

static char *own_memory(Device *device, long port) { return address_in(FIRST_PORT + port); }

static char *address_of(Device *device, long buffer) {
    return buffer >= FIRST_PORT && buffer < FIRST_PORT + device->program->input_count ? device->inputs[buffer - FIRST_PORT] : address_in(buffer);
}

static int allocate(Device *device, const Heading *heading) {
    const Program *program = device->program;
    Memory *memory = &device->memory;
    long buffer_count = FIRST_PORT + program->port_count, index_bytes = 1;
    if (buffer_count > 1L << (SHARED_SHIFT - BUFFER_SHIFT)) return fail("it has too many inputs and outputs. Build it with fewer listed sizes.");
    if (!memory->queue) MAKE(memory->queue, clCreateCommandQueue, memory->context, memory->gpu, 0);
    // The relay reads an input at once, when earlier work on the caller's queue may not have written it yet.
    if (!device->callers_queue && open_relay(memory)) return FAILED;
    memory->buffers = calloc(buffer_count, sizeof(Parts)), device->inputs = calloc(program->input_count + 1, sizeof(char *));
    if (!memory->buffers || !device->inputs) return fail_for_memory();
    memory->buffer_count = buffer_count, memory->buffers[WEIGHTS] = device->loaded->weights;
    if (allocate_parts(memory, memory->buffers + SCRATCH, heading->starts[SCRATCH], heading->part_counts[SCRATCH], program->scratch_bytes, NULL)) return FAILED;
    for (long number = 0; number < program->port_count; number++) {
        const Port *port = program->ports + number;
        if (allocate_parts(memory, memory->buffers + FIRST_PORT + number, &(long){0}, 1, port->bytes, NULL)) return FAILED;
        if (number < program->input_count) device->inputs[number] = own_memory(device, number);
        if (port->index_limit != NONE && port->bytes > index_bytes) index_bytes = port->bytes;
    }
    return (device->indices = calloc(1, index_bytes)) ? wait_for_queue(memory) : fail_for_memory();
}

static int set_arguments(Device *device, const Launch *launch, const Argument *argument, Handle kernel) {
    unsigned number = 0;
    for (const Operand *operand = launch->operands; operand < launch->operands + launch->operand_count; operand++, argument++) {
        Place place;
        if (locate(&device->memory, address_in(operand->buffer) + operand->offset, 0, &place)) return FAILED;
        Handle object = place.part->buffer;
        if (argument->is_image && device->loaded->has_images && find_image(&device->memory, place.part, argument->element_bytes, &object)) return FAILED;
        long port = operand->buffer - FIRST_PORT;
        if (port >= 0 && port < device->program->input_count) device->input_arguments[device->input_argument_count++] = (InputArgument){kernel, number, port};
        CALL(clSetKernelArg, kernel, number++, sizeof object, &object);
        if (argument->has_start) CALL(clSetKernelArg, kernel, number++, sizeof(int), &(int){place.offset / argument->element_bytes});
    }
    return 0;
}

static int prepare_launch(Device *device, const Launch *launch, const Kernel *kernel, Ready *ready) {
    Handle gpu = device->memory.gpu;
    size_t most, of_device = largest_workgroup(gpu);
    MAKE(ready->kernel, clCreateKernel, device->loaded->programs[launch->kernel], kernel->name);
    CALL(clGetKernelWorkGroupInfo, ready->kernel, gpu, CL_KERNEL_WORK_GROUP_SIZE, sizeof most, &most, NULL);
    most = most < of_device ? most : of_device;
    if (kernel->needs_its_workgroup && (size_t)kernel->threads > most) return refuse_workgroup(gpu, kernel->threads, most);
    ready->items = launch->pieces * kernel->threads, ready->workgroup = kernel->threads;
    while (ready->workgroup > most && ready->workgroup > 1) ready->workgroup /= 2;
    return set_arguments(device, launch, kernel->arguments, ready->kernel);
}

static int prepare_launches(Device *device, Reader reader) {
    const Program *program = device->program;
    long operand_count = 1;
    for (long number = 0; number < program->launch_count; number++) operand_count += program->launches[number].operand_count;
    device->launches = calloc(program->launch_count + 1, sizeof(Ready)), device->input_arguments = calloc(operand_count, sizeof(InputArgument));
    Kernel *kernels = calloc(program->kernel_count + 1, sizeof(Kernel));
    int status = kernels && device->launches && device->input_arguments ? 0 : fail_for_memory();
    for (long number = 0; number < program->kernel_count && !status; number++) kernels[number] = read_kernel(&reader);
    for (long number = 0; number < program->launch_count && !status; number++)
        status = prepare_launch(device, program->launches + number, kernels + program->launches[number].kernel, device->launches + number);
    return free(kernels), status;
}

static int open_device(Device *device, const Program *program, long threads) {
    Heading heading = read_heading(device->program = program);
    if (refuse_inherited()) return FAILED;
    lock_loading();
    int status = open_driver() || (device->callers_queue ? take_callers_queue(device, &heading.needs) : choose_device(&heading.needs, &device->memory.gpu))
        || share_loaded(device, &heading) || allocate(device, &heading) || prepare_launches(device, heading.kernels);
    unlock_loading();
    return status;
}

static void close_device(Device *device) {
    Memory *memory = &device->memory;
    if (is_inherited()) return;
    close_relay(memory);
    if (memory->queue) driver.clFinish(memory->queue), driver.clReleaseCommandQueue(memory->queue);
    for (int command = 0; command < WATCHED_COMMANDS; command++) cleared_event(memory, command);
    for (Shared *own = memory->shared; own < memory->shared + memory->shared_count; own++) driver.clReleaseMemObject(own->part.buffer), free(own->reserved);
    for (long number = 0; device->launches && number < device->program->launch_count; number++)
        if (device->launches[number].kernel) driver.clReleaseKernel(device->launches[number].kernel);
    for (long buffer = SCRATCH; buffer < memory->buffer_count; buffer++) release_parts(memory->buffers + buffer);
    if (device->loaded) lock_loading(), release_loaded(device->loaded), unlock_loading();
    free(memory->buffers), free(device->launches), free(device->input_arguments), free(device->inputs), free(device->indices);
}

static int enter_device(Device *device) { return refuse_inherited(); }

// Even after a failure, the caller's memory is its own again when a call returns.
static void leave_device(Device *device) {
    if (device->memory.is_using_host) driver.clFinish(device->memory.queue), forget_host(&device->memory);
}

static int wait_for_copies(Device *device) { return wait_for_queue(&device->memory); }
static int queue_copy(Device *device, void *target, const void *source, long bytes) { return copy_rows(&device->memory, target, 0, source, 0, bytes, 1); }
static int copy_and_wait(Device *device, void *target, const void *source, long bytes) { return queue_copy(device, target, source, bytes) || wait_for_copies(device); }

static int queue_rectangle(Device *device, char *target, long target_pitch, const char *source, long source_pitch, long width, long rows) {
    return copy_rows(&device->memory, target, target_pitch, source, source_pitch, width, rows);
}

static int queue_zeros(Device *device, void *target, long bytes) {
    Place place;
    if (locate(&device->memory, target, bytes, &place)) return FAILED;
    CALL(clEnqueueFillBuffer, device->memory.queue, place.part->buffer, &(char){0}, 1, place.offset, bytes, NO_EVENTS);
    return 0;
}

static const void *on_the_host(Device *device, const void *given, long bytes) {
    return !is_on_the_gpu(given) ? given : copy_and_wait(device, device->indices, given, bytes) ? NULL : device->indices;
}

// The kernels read a shared buffer itself if the input is at its start. Any other input is copied.
static int take_input(Device *device, long port, char *given) {
    Place place = {0};
    long bytes = device->program->ports[port].bytes;
    if (is_on_the_gpu(given) && locate(&device->memory, given, bytes, &place)) return FAILED;
    int is_in_place = place.shared && !place.offset && place.shared->can_be_read_in_place;
    char *address = is_in_place ? given : own_memory(device, port);
    const Part *part = is_in_place ? place.part : device->memory.buffers[FIRST_PORT + port].parts;
    if (given && given != address && queue_copy(device, address, given, bytes)) return FAILED;
    if (device->inputs[port] == address) return 0;
    device->inputs[port] = NULL;
    for (const InputArgument *own = device->input_arguments; own < device->input_arguments + device->input_argument_count; own++)
        if (own->port == port) CALL(clSetKernelArg, own->kernel, own->argument, sizeof(Handle), &part->buffer);
    return device->inputs[port] = address, 0;
}

static int start_step(Device *device, long variant, void *const *given, int options) {
    for (long port = 0; port < device->program->input_count; port++)
        if (may_use(device->program->ports + port, variant) && take_input(device, port, given[port])) return FAILED;
    return device->unflushed = LAUNCHES_PER_FLUSH - 2, 0;  // the GPU starts while the rest is queued
}

static int queue_launch(Device *device, Handle queue, const Launch *launch, Handle *event) {
    const Ready *ready = device->launches + (launch - device->program->launches);
    CALL(clEnqueueNDRangeKernel, queue, ready->kernel, 1, NULL, &ready->items, &ready->workgroup, 0, NULL, event);
    return 0;
}

static int run_stage(Device *device, const Stage *stage) {
    EACH_RUN(at, stage) {
        Handle *event = at.launch + 1 == stage->end ? cleared_event(&device->memory, LAST_LAUNCH) : NULL;
        if (queue_launch(device, device->memory.queue, at.launch, event)) return FAILED;
        if (++device->unflushed % LAUNCHES_PER_FLUSH == 0) CALL(clFlush, device->memory.queue);
    }
    return 0;
}

static int deliver_outputs(Device *device, void *const *given) {
    const Program *program = device->program;
    for (long port = program->input_count; port < program->port_count; port++)
        if (given[port] && queue_copy(device, given[port], own_memory(device, port), program->ports[port].bytes)) return FAILED;
    return 0;
}

static int finish_step(Device *device) {
    if (!device->callers_queue || device->memory.is_using_host) return wait_for_copies(device);
    CALL(clFlush, device->memory.queue);
    return 0;
}

static int run_launch(Device *device, const Launch *launch) { return queue_launch(device, device->memory.queue, launch, NULL) || wait_for_copies(device); }

enum { TIMED_TRIES = 3 };

static int time_on(Device *device, Handle queue, const Launch *launch, Handle *events, double *seconds) {
    for (int number = 0; number < TIMED_TRIES; number++)
        if (queue_launch(device, queue, launch, events + number)) return FAILED;
    CALL(clFinish, queue);
    for (int number = 0; number < TIMED_TRIES; number++) {
        uint64_t start, end;
        CALL(clGetEventProfilingInfo, events[number], CL_PROFILING_COMMAND_START, sizeof start, &start, NULL);
        CALL(clGetEventProfilingInfo, events[number], CL_PROFILING_COMMAND_END, sizeof end, &end, NULL);
        if (!number || (end - start) * 1e-9 < *seconds) *seconds = (end - start) * 1e-9;
    }
    return 0;
}

// A queue that keeps times is slower, so steps do not use one.
static int time_launch(Device *device, const Launch *launch, double *seconds) {
    Handle queue, events[TIMED_TRIES] = {0};
    if (wait_for_copies(device)) return FAILED;
    MAKE(queue, clCreateCommandQueue, device->memory.context, device->memory.gpu, CL_QUEUE_PROFILING_ENABLE);
    int status = time_on(device, queue, launch, events, seconds);
    for (int number = 0; number < TIMED_TRIES && events[number]; number++) driver.clReleaseEvent(events[number]);
    driver.clReleaseCommandQueue(queue);
    return status;
}

#define DRIVES_OPENCL
