// A loaded model on any device: its steps, its checks and its state. library.c and embedded.c make these public.

typedef struct {
    Program program;
    Device device;
    uint8_t *failed_checks;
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

static int clear_state(Model *model) {
    const Port *ports = model->program.ports;
    for (long port = 0; port < model->program.input_count; port++)
        if (ports[port].fed_by != NONE && queue_zeros(&model->device, own_memory(&model->device, port), ports[port].bytes)) return FAILED;
    return 0;
}

static int carry_state(Model *model) {
    const Port *ports = model->program.ports;
    Device *device = &model->device;
    for (long port = 0; port < model->program.input_count; port++)
        if (ports[port].fed_by != NONE && queue_copy(device, own_memory(device, port), address_of(device, FIRST_PORT + ports[port].fed_by), ports[port].bytes))
            return FAILED;
    return 0;
}

static int check_indices(Model *model, void *const *given) {
    for (long port = 0; port < model->program.input_count; port++) {
        const Port *input = model->program.ports + port;
        if (input->index_limit == NONE || !given[port]) continue;
        const void *indices = on_the_host(&model->device, port, given[port]);
        if (!indices) return FAILED;
        for (long place = 0; place < input->size; place++) {
            double index = number_at(input, indices, place);
            if (index < -input->index_limit || index >= input->index_limit)
                return fail("%s holds %ld, and indexes a table of %ld rows. Check what produces it.", input->title,
                            index < 0x1p63 ? (long)index : __LONG_MAX__, input->index_limit);
        }
    }
    return 0;
}

static int read_checks(Model *model) { return model->program.check_count && read_port(model, model->program.checks_port, model->failed_checks); }

// A step that fails leaves the state as it was.
static int step(Model *model, void *const *given, int options) {
    if (options & STOPS_AT_CHECKS && check_indices(model, given)) return FAILED;
    if (start_step(&model->device, given, options)) return FAILED;
    if (options & STOPS_AT_CHECKS) {
        if (read_checks(model)) return FAILED;
        for (long check = 0; check < model->program.check_count; check++)
            if (model->failed_checks[check]) return fail("%s", model->program.checks[check].complaint), CHECK_FAILED;
    }
    return (options & CARRIES_STATE && carry_state(model)) || finish_step(&model->device);
}

// Reads from where a launch's operand starts. With `run_launch`, this shows the tensors inside a step.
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
