// A library's public functions, which check what a C caller gives.
#include "cpu_features.c"

enum { DEFAULT_THREADS = 4 };

typedef struct {
    Model model;
    WeightsFile file;
    int is_busy;
    _Atomic int is_state_lost;
    uint64_t seed;
    long last_variants[ENTRY_COUNT];  // counted from each entry's first
    int64_t lengths[ENTRY_COUNT][LENGTH_COUNT + 1];
} Instance;

static __thread char last_failure[512];

static int fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int start = snprintf(last_failure, sizeof last_failure / 2, "%s: ", MODEL_NAME);
    vsnprintf(last_failure + start, sizeof last_failure - start, format, arguments);
    va_end(arguments);
    return FAILED;
}

static int occupy(Instance *instance) {
    if (!instance) return fail("the model is NULL. Check what opening it gave.");
    return __atomic_exchange_n(&instance->is_busy, 1, __ATOMIC_ACQUIRE) && fail("another thread is using it. Open one for each thread.");
}

static int vacate(Instance *instance, int status) { return __atomic_store_n(&instance->is_busy, 0, __ATOMIC_RELEASE), status; }

#define EXCLUSIVELY(instance, work) (occupy(instance) ? FAILED : vacate(instance, ON_DEVICE(&(instance)->model, work)))

static int check_places(const Program *program, long variant, void *const *given) {
    for (long port = 0; port < program->port_count; port++) {
        const Port *own = program->ports + port;
        if (own->member == NONE || own->variant != variant) continue;
        if (!given[port]) return fail("%s is NULL. Point it at %ld elements.", own->title, own->size);
        if ((uintptr_t)given[port] % own->element_bytes) return fail("%s is not aligned to its elements. Align it.", own->title);
    }
    return 0;
}

static const int64_t *sizes_in(const Entry *entry, const void *inputs) { return (const int64_t *)((void *const *)inputs + entry->pointer_count); }

static int takes(const Entry *entry, long variant, long side, int64_t size) {
    const Span *span = entry->spans + variant * entry->side_count + side;
    return span->low <= size && size <= span->high && (size - span->low) % span->step == 0;
}

// Finds the variant for the sizes that follow the pointers in the caller's inputs.
static int choose_variant(const Entry *entry, const void *inputs, long *chosen) {
    if (!entry->side_count) return *chosen = 0;
    if (!inputs) return fail("the inputs are NULL. Point them at a struct.");
    const int64_t *given = sizes_in(entry, inputs);
    for (*chosen = 0; *chosen < entry->variant_count; ++*chosen) {
        long side = 0;
        while (side < entry->side_count && takes(entry, *chosen, side, given[side])) side++;
        if (side == entry->side_count) return 0;
    }
    for (long side = 0; side < entry->side_count; side++) {
        long variant = 0;
        while (variant < entry->variant_count && !takes(entry, variant, side, given[side])) variant++;
        if (variant == entry->variant_count && *entry->sides[side].if_too_large && given[side] > entry->spans[side].high)
            return fail("%s", entry->sides[side].if_too_large);
        if (variant == entry->variant_count)
            return fail("%s is %ld, and it was built for %s. Set it to one of those.", entry->sides[side].field, (long)given[side], entry->sides[side].sizes);
    }
    return fail("sides that the model gives one name have different sizes. Set them alike.");
}

static long shape_of(const Port *port, const int64_t *sizes, int64_t *shape) {
    long count = 1;
    for (long axis = 0; axis < port->axis_count; axis++) {
        const Axis *own = port->axes + axis;
        int64_t size = own->source == NONE ? own->room : sizes[own->source];
        count *= shape[axis] = size < 0 ? 0 : size < own->room ? size : own->room;  // after a failed check it may be any
    }
    return count;
}

// The caller's array for a port whose shape varies has only the step's elements. With no `sizes` yet, it counts as empty.
static long bytes_of(const Port *port, const int64_t *sizes) {
    int64_t shape[MAX_AXES];
    return !port->axis_count ? port->bytes : sizes ? shape_of(port, sizes, shape) * port->element_bytes : 0;
}

// An output that shared memory with anything else would be written while that is still being read.
static int check_overlaps(const Program *program, void *const *given, const int64_t *sizes, const int64_t *lengths) {
    long bytes[PORT_COUNT];
    for (long port = 0; port < PORT_COUNT; port++) {
        const Port *own = program->ports + port;
        bytes[port] = given[port] ? bytes_of(own, port < program->input_count ? sizes : lengths) : 0;
        for (long other = 0; port >= program->input_count && bytes[port] && other < port; other++)
            if (bytes[other] && overlap(given[port], bytes[port], given[other], bytes[other]))
                return fail("%s overlaps %s. Give it %ld elements of its own.", own->title, program->ports[other].title, bytes[port] / own->element_bytes);
    }
    return 0;
}

// Copies the caller's inputs whose shapes vary into their padded ports, and checks any indices in them.
static int take_varying(Model *model, const Variant *variant, const int64_t *sizes, void *const *given) {
    for (long port = 0; port < model->program.input_count; port++) {
        if (!given[port] || !model->program.ports[port].axis_count) continue;
        int64_t shape[MAX_AXES];
        long count = shape_of(model->program.ports + port, sizes, shape);
        if (check_index_input(model, port, given[port], count) || queue_part(model, port, shape, given[port], 1)) return FAILED;
    }
    return write_port(model, variant->sizes_port, sizes);  // which waits for those copies too
}

static int deliver_varying(Model *model, const int64_t *lengths, void *const *given) {
    for (long port = model->program.input_count; port < PORT_COUNT; port++) {
        if (!given[port] || !model->program.ports[port].axis_count) continue;
        int64_t shape[MAX_AXES];
        shape_of(model->program.ports + port, lengths, shape);
        if (queue_part(model, port, shape, given[port], 0)) return FAILED;
    }
    return wait_for_copies(&model->device);
}

static int step_with_structs(Instance *instance, long entry, const void *inputs, const void *outputs) {
    if (instance->is_state_lost) return fail("its last reset failed, so its state is unknown. Reset it again.");
    Model *model = &instance->model;
    long chosen;
    if (choose_variant(entries + entry, inputs, &chosen)) return FAILED;
    long variant = entries[entry].first_variant + chosen, lengths_port = model->program.variants[variant].lengths_port;
    void *given[PORT_COUNT] = {0};
    for (long port = 0; port < PORT_COUNT; port++) {
        const char *members = port < model->program.input_count ? inputs : outputs;
        const Port *own = model->program.ports + port;
        if (members && own->member != NONE && own->variant == variant) memcpy(given + port, members + own->member * sizeof(void *), sizeof(void *));
    }
    const Program *program = &model->program;
    const Entry *own = entries + entry;
    const int64_t *sizes = own->ranged_count ? sizes_in(own, inputs) + own->side_count - own->ranged_count : NULL;
    if (check_places(program, variant, given) || check_overlaps(program, given, sizes, NULL) || check_unwritten(&instance->file)) return FAILED;
    if (sizes && take_varying(model, program->variants + variant, sizes, given)) return FAILED;
    void *fixed[PORT_COUNT];
    for (long port = 0; port < PORT_COUNT; port++) fixed[port] = program->ports[port].axis_count ? NULL : given[port];
    int status = step(model, variant, fixed, STOPS_AT_CHECKS | (lengths_port == NONE ? CARRIES_STATE : 0));
    if (status == FAILED || check_unwritten(&instance->file)) return FAILED;
    instance->last_variants[entry] = chosen;
    if (lengths_port == NONE) return status;
    // Only now is it known how large the outputs are. They may still be refused, so the state is carried last.
    int64_t *lengths = instance->lengths[entry];
    if (read_port(model, lengths_port, lengths) || (!status && check_overlaps(program, given, sizes, lengths))) return FAILED;
    if (deliver_varying(model, lengths, given)) return FAILED;
    return status ?: carry_state(model, program->variants + variant) || finish_step(&model->device);
}

// `shapes` has one for each of the entry's variants. A side below zero is the place of a length, counted from -1.
static __attribute__((unused)) void copy_shape(const Instance *instance, long entry, const int64_t *shapes, long rank, int64_t *shape) {
    for (long axis = 0; axis < rank; axis++) {
        int64_t side = shapes[instance->last_variants[entry] * rank + axis];
        shape[axis] = side < 0 ? instance->lengths[entry][-1 - side] : side;
    }
}

static long default_threads(void) {
    long cores = sysconf(_SC_NPROCESSORS_ONLN);
#ifdef __linux__
    cpu_set_t usable;
    if (!sched_getaffinity(0, sizeof usable, &usable)) cores = CPU_COUNT(&usable);
#endif
    return cores < DEFAULT_THREADS ? cores : DEFAULT_THREADS;
}

static void close_instance(Instance *instance) {
    if (instance) close_model(&instance->model), close_weights_file(&instance->file);
    free(instance);
}

static int start_instance(Instance *instance, const char *weights_path, long threads) {
    if (check_features() || open_weights_file(&instance->file, weights_path)) return FAILED;
    if (open_model(&instance->model, description, kernels, instance->file.weights, threads) || check_unwritten(&instance->file)) return FAILED;
#if defined(DRIVES_NVIDIA) || defined(DRIVES_OPENCL)
    close_weights_file(&instance->file);  // the GPU has its own copy
#endif
    return 0;
}

static int test_instance(Instance *);

static Instance *open_untested(const char *weights_path, int threads, void *queue) {
    if (threads < 0 || threads > MOST_THREADS) return fail("threads is %d. Give 1 to %d, or 0 for the default.", threads, MOST_THREADS), NULL;
    Instance *instance = calloc(1, sizeof *instance);
    if (!instance) return fail_for_memory(), NULL;
#ifdef DRIVES_OPENCL
    instance->model.device.callers_queue = queue;
#endif
    if (!start_instance(instance, weights_path, threads ?: default_threads())) return instance;
    close_instance(instance);
    return NULL;
}

static Instance *open_instance(const char *weights_path, int threads, void *queue) {
    Instance *instance = open_untested(weights_path, threads, queue);
#if defined(DRIVES_NVIDIA) || defined(DRIVES_OPENCL)
    // This machine's driver may have compiled the kernels, and the build may never have seen what that makes of them.
    if (instance && vectors->sources && ON_DEVICE(&instance->model, test_instance(instance))) return close_instance(instance), NULL;
#endif
    return instance;
}

static int start_generator(Instance *instance, uint64_t seed) {
    if (GENERATOR_PORT == NONE) return 0;
    uint64_t seed_and_calls[] = {seed, 0};
    if (write_port(&instance->model, GENERATOR_PORT, seed_and_calls)) return FAILED;
    return instance->seed = seed, 0;
}

// It gives no status, so the steps after a failure must fail instead.
static void reset_instance(Instance *instance) {
    if (!STATE_COUNT) return;
    int status = EXCLUSIVELY(instance, clear_state(&instance->model) || start_generator(instance, instance->seed));
    if (instance) instance->is_state_lost = status;
}

static int exchange_port(Model *model, long port, void *memory, int is_written) {
    return is_written ? write_port(model, port, memory) : read_port(model, port, memory);
}

static int exchange_state(Model *model, void *const *members, int is_written) {
    if (!members) return fail("the state is NULL. Point it at a struct of pointers.");
    for (long port = 0; port < model->program.input_count; port++) {
        void *memory = model->program.ports[port].variant == NONE ? *members++ : NULL;
        if (memory && exchange_port(model, port, memory, is_written)) return FAILED;
    }
    return 0;
}

#define ENTRY(name, number) \
    PUBLIC(int, name, (Instance *it, const void *inputs, const void *outputs), EXCLUSIVELY(it, step_with_structs(it, number, inputs, outputs)))

PUBLIC(Instance *, open, (int threads), open_instance(NULL, threads, NULL))
#ifdef WEIGHTS_FILE
PUBLIC(Instance *, open_with, (const char *weights_path, int threads), open_instance(weights_path, threads, NULL))
#endif
PUBLIC(void, close, (Instance *it), close_instance(it))
PUBLIC(void, reset, (Instance *it), reset_instance(it))
PUBLIC(int, seed, (Instance *it, uint64_t seed), EXCLUSIVELY(it, start_generator(it, seed)))
PUBLIC(int, get_state, (Instance *it, const void *state), EXCLUSIVELY(it, exchange_state(&it->model, state, 0)))
PUBLIC(int, set_state, (Instance *it, const void *state), EXCLUSIVELY(it, exchange_state(&it->model, state, 1)))
PUBLIC(const char *, error, (void), last_failure)

// These are not in the header. They let library_engine.py reach what a caller has no pointer for, and the tensors inside a step.
PUBLIC(Instance *, open_untested, (const char *weights_path, int threads), open_untested(weights_path, threads, NULL))
PUBLIC(int, exchange, (Instance *it, int port, void *memory), EXCLUSIVELY(it, exchange_port(&it->model, port, memory, port < it->model.program.input_count)))
PUBLIC(int, launch_alone, (Instance *it, long launch), EXCLUSIVELY(it, run_alone(&it->model, launch)))
PUBLIC(int, operand_bytes, (Instance *it, long launch, long slot, long first, long bytes, void *target),
       EXCLUSIVELY(it, read_operand(&it->model, launch, slot, first, bytes, target)))

#ifdef DRIVES_NVIDIA
PUBLIC(int, set_stream, (Instance *it, void *stream), EXCLUSIVELY(it, change_stream(&it->model.device, stream)))
#elif defined(DRIVES_OPENCL)
#include "opencl_sharing.c"

#define SHARED_BY(instance, share, ...) ({ void *address = NULL; EXCLUSIVELY(instance, share(&instance->model.device, __VA_ARGS__, &address)); address; })
PUBLIC(Instance *, open_on, (void *queue), queue ? open_instance(NULL, 0, queue) : (fail("the queue is NULL. Give a cl_command_queue."), NULL))
PUBLIC(void *, share_buffer, (Instance *it, void *buffer), SHARED_BY(it, share_buffer, buffer))
PUBLIC(void *, share_dma_buf, (Instance *it, int descriptor, void *mapped, size_t bytes), SHARED_BY(it, share_dma_buf, descriptor, mapped, bytes))
#else
static int pin_threads(Pool *pool, const int *cores, int count) {
#ifdef __linux__
    if (!cores || count < 1) return fail("no cores were given to pin its threads to. Give at least one.");
    if (pool->process != getpid() && start_helpers(pool)) return FAILED;
    for (long thread = 0; thread <= pool->started_count; thread++) {
        int core = cores[thread % count];
        cpu_set_t set;
        CPU_ZERO(&set);
        if (core >= 0 && core < CPU_SETSIZE) CPU_SET(core, &set);
        if (pthread_setaffinity_np(thread ? pool->helpers[thread - 1] : pthread_self(), sizeof set, &set))
            return fail("cannot pin a thread to core %d. Name cores that this process may use.", core);
    }
    return 0;
#else
    return fail("this system cannot pin threads. Leave them where it puts them.");
#endif
}

PUBLIC(int, pin, (Instance *it, const int *cores, int count), EXCLUSIVELY(it, pin_threads(&it->model.device.pool, cores, count)))
#endif
