// A loaded model on any device: its steps, its checks and its state. library.c and embedded.c make these public.

enum { MOST_ITERATIONS = 1 << 20 };  // in one step, of all the loops that are stages. It bounds those that are nested

typedef struct {
    Program program;
    Device device;
    uint8_t *failed_checks;
    long iterations;
} Model;

#define ON_DEVICE(model, work) ({ \
    int outcome = enter_device(&(model)->device); \
    if (!outcome) outcome = (work), leave_device(&(model)->device); \
    outcome; \
})

static int read_port(Model *model, long port, void *target) {
    return copy_and_wait(&model->device, target, own_memory(&model->device, port), model->program.ports[port].bytes);
}

static int write_port(Model *model, long port, const void *source) {
    return copy_and_wait(&model->device, own_memory(&model->device, port), source, model->program.ports[port].bytes);
}

// Copies between the start of each of a port's axes, from `axis` on, and an array that has no padding.
static int queue_axes(Model *model, const Port *port, long axis, const int64_t *shape, char *padded, char *dense, int is_written) {
    long rows = 1, width = port->element_bytes, pitch = port->element_bytes, cut = axis + 1, cuts = 0;
    for (long inner = port->axis_count - 1; inner > axis; inner--)
        if (shape[inner] < port->axes[inner].room) cut = cuts++ ? cut : inner;
    for (long own = axis; own < port->axis_count; own++) {
        if (own < (cuts > 1 ? axis + 1 : cut)) rows *= shape[own];
        else width *= shape[own], pitch *= port->axes[own].room;
    }
    if (!rows || !width) return 0;
    if (cuts > 1) {
        for (long row = 0; row < rows; row++)
            if (queue_axes(model, port, axis + 1, shape, padded + row * pitch, dense + row * width, is_written)) return FAILED;
        return 0;
    }
    if (!cuts) width *= rows, rows = 1;
    return is_written ? queue_rectangle(&model->device, padded, pitch, dense, width, width, rows)
                      : queue_rectangle(&model->device, dense, width, padded, pitch, width, rows);
}

// For a port whose shape varies. No side of `shape` may be larger than its room.
static int queue_part(Model *model, long port, const int64_t *shape, void *dense, int is_written) {
    return queue_axes(model, model->program.ports + port, 0, shape, own_memory(&model->device, port), dense, is_written);
}

// State that grows is emptied by its size, which is state of its own.
static int clear_state(Model *model) {
    const Port *ports = model->program.ports;
    for (long port = 0; port < model->program.input_count; port++)
        if (ports[port].variant == NONE && !ports[port].axis_count && queue_zeros(&model->device, own_memory(&model->device, port), ports[port].bytes)) return FAILED;
    return 0;
}

static int carry_state(Model *model, const Variant *variant) {
    Device *device = &model->device;
    for (const Carry *carry = variant->carries; carry < variant->carries + variant->carry_count; carry++) {
        char *target = own_memory(device, carry->target), *source = address_of(device, FIRST_PORT + carry->source);
        if (source != target && queue_copy(device, target, source, model->program.ports[carry->target].bytes)) return FAILED;
    }
    return 0;
}

static int check_index_input(Model *model, long port, const void *given, long count) {
    const Port *input = model->program.ports + port;
    if (input->index_limit == NONE || !count) return 0;
    const void *indices = on_the_host(&model->device, given, count * input->element_bytes);
    if (!indices) return FAILED;
    for (long place = 0; place < count; place++) {
        double index = number_at(input, indices, place);
        if (index < -input->index_limit || index >= input->index_limit)
            return fail("%s holds %ld, and indexes a table of %ld rows. Check what produces it.", input->title,
                        index < 0x1p63 ? (long)index : __LONG_MAX__, input->index_limit);
    }
    return 0;
}

static int check_indices(Model *model, void *const *given) {
    for (long port = 0; port < model->program.input_count; port++)
        if (given[port] && check_index_input(model, port, given[port], model->program.ports[port].size)) return FAILED;
    return 0;
}

static int read_checks(Model *model, const Variant *variant) {
    return variant->check_count && read_port(model, variant->checks_port, model->failed_checks);
}

static int run_stages(Model *model, const Stage *stage, const Stage *end);

static int run_loop(Model *model, const Stage *loop) {
    Device *device = &model->device;
    for (long iteration = 0; iteration < loop->iterations; iteration++) {
        char goes_on = 1;
        Operand tested = loop->condition;
        if (tested.buffer != NONE && copy_and_wait(device, &goes_on, address_of(device, tested.buffer) + tested.offset, 1)) return FAILED;
        if (!goes_on) break;
        if (iteration && ++model->iterations > MOST_ITERATIONS)
            return fail("its loops have not ended after %ld iterations in all. Check the inputs.", (long)MOST_ITERATIONS);
        if (run_stages(model, loop + 1, loop + 1 + loop->inner_stages)) return FAILED;
    }
    return 0;
}

static int run_stages(Model *model, const Stage *stage, const Stage *end) {
    for (; stage < end; stage += 1 + stage->inner_stages)
        if (stage->inner_stages ? run_loop(model, stage) : run_stage(&model->device, stage)) return FAILED;
    return 0;
}

// `given` is NULL for the ports of other variants. A step that fails leaves the state as it was.
static int step(Model *model, long number, void *const *given, int options) {
    const Variant *variant = model->program.variants + number;
    if (options & STOPS_AT_CHECKS && check_indices(model, given)) return FAILED;
    model->iterations = 0;
    if (start_step(&model->device, number, given, options)) return FAILED;
    if (run_stages(model, variant->stages, variant->stages + variant->stage_count) || deliver_outputs(&model->device, given)) return FAILED;
    if (options & STOPS_AT_CHECKS) {
        if (read_checks(model, variant)) return FAILED;
        for (long check = 0; check < variant->check_count; check++)
            if (model->failed_checks[check]) return fail("%s", variant->checks[check].complaint), CHECK_FAILED;
    }
    return (options & CARRIES_STATE && carry_state(model, variant)) || finish_step(&model->device);
}

// Calling this for each launch in order repeats the last step. A loop runs whole when its last launch is named.
static int run_alone(Model *model, long number) {
    const Program *program = &model->program;
    const Launch *launch = program->launches + number;
    for (const Launch *later = launch + 1; later < program->launches + program->launch_count; later++)
        if (later - launch < later->back) return 0;
    model->iterations = 0;
    for (const Stage *stage = program->stages; stage < program->stages + program->stage_count; stage++)
        if (stage->inner_stages && stage->end == launch + 1) return run_loop(model, stage);
    Stage own = {launch + 1 - (launch->back ?: 1), launch + 1};
    EACH_RUN(at, &own) if (run_launch(&model->device, at.launch)) return FAILED;
    return 0;
}

// Reads from where a launch's operand starts. With `run_alone`, this shows the tensors inside a step.
static int read_operand(Model *model, long launch, long slot, long first, long bytes, void *target) {
    Operand operand = model->program.launches[launch].operands[slot];
    return copy_and_wait(&model->device, target, address_of(&model->device, operand.buffer) + operand.offset + first, bytes);
}

// The model starts as zeros, and is closed even if this fails. Its state starts as zeros too.
static int open_model(Model *model, const void *description, const char *kernels, const char *weights, long threads) {
    model->program.kernels = kernels, model->program.weights = weights;
    if (read_program(&model->program, description)) return FAILED;
    if (!(model->failed_checks = calloc(1, model->program.check_count + 1))) return fail_for_memory();
    return open_device(&model->device, &model->program, threads);
}

static void close_model(Model *model) {
    close_device(&model->device);
    free_program(&model->program);
    free(model->failed_checks);
}
