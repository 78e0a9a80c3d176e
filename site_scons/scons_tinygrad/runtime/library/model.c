// The public functions, on any engine: they check what the caller gives, and carry the state.

typedef struct {
    Engine engine;
    int is_busy;
    _Atomic int is_state_lost;
    int64_t lengths[LENGTH_COUNT + 1];
    uint8_t failed_checks[CHECK_COUNT + 1];
} Model;

static int take_turn(Model *model) {
    if (!model) return fail("the model is NULL. Check what opening it gave.");
    if (__atomic_exchange_n(&model->is_busy, 1, __ATOMIC_ACQUIRE)) return fail("another thread is using it. Open one for each thread.");
    if (!enter_engine(&model->engine)) return 0;
    __atomic_store_n(&model->is_busy, 0, __ATOMIC_RELEASE);
    return FAILED;
}

static int end_turn(Model *model, int status) {
    leave_engine(&model->engine);
    __atomic_store_n(&model->is_busy, 0, __ATOMIC_RELEASE);
    return status;
}

#define IN_TURN(model, work) (take_turn(model) ? FAILED : end_turn(model, work))

static int clear_state(Model *model) {
    for (int port = 0; port < INPUT_COUNT; port++)
        if (ports[port].fed_by != NONE && write_port(&model->engine, port, NULL)) return FAILED;
    return 0;
}

// An output that shared memory with anything else would be written while that is still being read.
static int check_places(void *const *given) {
    for (int port = 0; port < COUNT(ports); port++) {
        const Port *own = ports + port;
        uintptr_t start = (uintptr_t)given[port];
        if (own->member == NONE) continue;
        if (!start) return fail("%s is NULL. Point it at %ld elements.", own->title, own->size);
        if (start % (own->bytes / own->size)) return fail("%s is not aligned to its elements. Align it.", own->title);
        for (int other = 0; port >= INPUT_COUNT && other < port; other++)
            if (given[other] && start < (uintptr_t)given[other] + ports[other].bytes && (uintptr_t)given[other] < start + own->bytes)
                return fail("%s overlaps %s. Give it %ld elements of its own.", own->title, ports[other].title, own->size);
    }
    return 0;
}

static int check_indices(Model *model, void *const *given) {
    for (const Port *port = ports; port < ports + INPUT_COUNT; port++) {
        if (port->index_limit == NONE || !given[port - ports]) continue;
        const void *indices = on_the_host(&model->engine, port - ports, given[port - ports]);
        if (!indices) return FAILED;
        for (long place = 0; place < port->size; place++) {
            double index = number_at(port, indices, place);
            if (index < -port->index_limit || index >= port->index_limit)
                return fail("%s holds %.0f, and indexes a table of %ld rows. Check what produces it.", port->title, index, port->index_limit);
        }
    }
    return 0;
}

// Without carrying the state.
static int compute(Model *model, void *const *given) {
    Engine *engine = &model->engine;
    return start_step(engine, given) || (LENGTH_COUNT && read_port(engine, LENGTHS_PORT, model->lengths)) ||
           (CHECK_COUNT && read_port(engine, CHECKS_PORT, model->failed_checks));
}

static int step(Model *model, const void *inputs, const void *outputs) {
    if (model->is_state_lost) return fail("its last reset failed, so its state is unknown. Reset it again.");
    void *given[COUNT(ports)] = {0};
    for (int port = 0; port < COUNT(ports); port++) {
        const char *members = port < INPUT_COUNT ? inputs : outputs;
        if (members && ports[port].member != NONE) memcpy(given + port, members + ports[port].member * sizeof(void *), sizeof(void *));
    }
    if (check_places(given) || check_indices(model, given) || compute(model, given)) return FAILED;
    for (int check = 0; check < CHECK_COUNT; check++)
        if (model->failed_checks[check]) return fail("%s", checks[check].complaint), CHECK_FAILED;
    for (int port = 0; port < INPUT_COUNT; port++)
        if (ports[port].fed_by != NONE && feed_port(&model->engine, port, ports[port].fed_by)) return FAILED;
    return finish_step(&model->engine);
}

static void close_model(Model *model) {
    if (model) close_engine(&model->engine);
    free(model);
}

static Model *open_model(int threads) {
    if (threads < 0 || threads > MOST_THREADS) return fail("threads is %d. Give 1 to %d, or 0 for the default.", threads, MOST_THREADS), NULL;
    Model *model = calloc(1, sizeof *model);
    if (!model) return fail_for_memory(), NULL;
    if (!open_engine(&model->engine, threads) && !IN_TURN(model, clear_state(model))) return model;
    close_model(model);
    return NULL;
}

// It gives no status, so the steps after a failure must fail instead.
static void reset_model(Model *model) {
    if (!STATE_COUNT) return;
    int status = IN_TURN(model, clear_state(model));
    if (model) model->is_state_lost = status;
}

static int exchange_port(Model *model, int port, void *memory, int is_written) {
    return is_written ? write_port(&model->engine, port, memory) : read_port(&model->engine, port, memory);
}

static int exchange_state(Model *model, void *const *members, int is_written) {
    if (!members) return fail("the state is NULL. Point it at a struct of pointers.");
    for (int port = 0; port < INPUT_COUNT; port++) {
        void *memory = ports[port].fed_by == NONE ? NULL : *members++;
        if (memory && exchange_port(model, port, memory, is_written)) return FAILED;
    }
    return 0;
}

static int run_one(Model *model, long number) {
    const Table *program = (const Table *)table;
    const Launch *launch = program->launches + number;
    return run_launch(&model->engine, launch, (const Operand *)(program->launches + program->launch_count) + launch->first_operand);
}

static int read_operand(Model *model, long number, long slot, long first, long bytes, void *target) {
    const Table *program = (const Table *)table;
    Operand operand = ((const Operand *)(program->launches + program->launch_count))[program->launches[number].first_operand + slot];
    return read_buffer(&model->engine, operand.buffer, operand.offset + first, bytes, target);
}

PUBLIC(Model *, open, (int threads), open_model(threads))
PUBLIC(void, close, (Model *model), close_model(model))
PUBLIC(void, reset, (Model *model), reset_model(model))
PUBLIC(int, run, (Model *model, const void *inputs, const void *outputs), IN_TURN(model, step(model, inputs, outputs)))
PUBLIC(int, get_state, (Model *model, const void *state), IN_TURN(model, exchange_state(model, state, 0)))
PUBLIC(int, set_state, (Model *model, const void *state), IN_TURN(model, exchange_state(model, state, 1)))
PUBLIC(const char *, error, (void), last_failure)
// Not in the header. It lets engine.py see and set what the caller has no pointer for.
PUBLIC(int, exchange, (Model *model, int port, void *memory), IN_TURN(model, exchange_port(model, port, memory, port < INPUT_COUNT)))
// Nor are these. After a step, they let it repeat that step one launch at a time, and read the tensors in between.
PUBLIC(int, launch, (Model *model, long number), IN_TURN(model, run_one(model, number)))
PUBLIC(int, operand, (Model *model, long number, long slot, long first, long bytes, void *target),
       IN_TURN(model, read_operand(model, number, slot, first, bytes, target)))
