// Makes the seeded inputs of the build's verification again, and compares some of the outputs with the reference's.

enum { RATE = 168 };  // of SHAKE-128
typedef struct { union { uint64_t lanes[25]; uint8_t bytes[200]; }; int used; } Shake;

static uint64_t rotated(uint64_t lane, int bits) { return lane << (bits & 63) | lane >> (-bits & 63); }

// Keccak-f[1600], by the steps of FIPS 202.
static void permute(uint64_t lanes[25]) {
    for (int round = 0, feedback = 1; round < 24; round++) {
        uint64_t parity[5] = {0};
        for (int lane = 0; lane < 25; lane++) parity[lane % 5] ^= lanes[lane];
        for (int lane = 0; lane < 25; lane++) lanes[lane] ^= parity[(lane + 4) % 5] ^ rotated(parity[(lane + 1) % 5], 1);
        uint64_t moved[25] = {lanes[0]};
        for (int step = 0, x = 1, y = 0; step < 24; step++) {
            int next_y = (2 * x + 3 * y) % 5;
            moved[y + 5 * next_y] = rotated(lanes[x + 5 * y], (step + 1) * (step + 2) / 2);
            x = y, y = next_y;
        }
        for (int row = 0; row < 25; row += 5)
            for (int x = 0; x < 5; x++) lanes[row + x] = moved[row + x] ^ (~moved[row + (x + 1) % 5] & moved[row + (x + 2) % 5]);
        for (int bit = 0; bit < 7; bit++, feedback = feedback << 1 ^ (feedback >> 7) * 0x171)
            lanes[0] ^= (uint64_t)(feedback & 1) << ((1 << bit) - 1);
    }
}

static uint8_t *next_byte(Shake *shake) {
    if (shake->used == RATE) permute(shake->lanes), shake->used = 0;
    return shake->bytes + shake->used++;
}

static void seed(Shake *shake, const char *label, long length) {
    for (long place = 0; place < length; place++) *next_byte(shake) ^= label[place];
    *next_byte(shake) ^= 0x1f;
    shake->bytes[RATE - 1] ^= 0x80, shake->used = RATE;
}

static uint32_t next_word(Shake *shake, int bytes) {
    uint32_t word = 0;
    for (int place = 0; place < bytes; place++) word |= (uint32_t)*next_byte(shake) << 8 * place;
    return word;
}

static double next_number(Shake *shake, const Port *port, Filling filling) {
    switch (filling) {
    case BYTES: return port->kind == 'i' ? (int8_t)next_word(shake, 1) : (int)next_word(shake, 1);
    case POSITIVE_FLOATS: return (next_word(shake, 2) % 512 * 2 + 1) / 1024.0;
    case SIGNED_FLOATS: return next_number(shake, port, POSITIVE_FLOATS) * 2 - 1;
    case INDICES: return next_word(shake, 4) % port->index_limit;
    case BITS: return next_word(shake, 1) % 2;
    default: return 1;
    }
}

static void fill(const Port *port, const Source *source, void *memory) {
    if (source->filling == GIVEN) {
        memcpy(memory, source->text, source->length);
        return;
    }
    Shake shake = {0};
    seed(&shake, source->text, source->length);
    long count = source->shape ? 1 : port->size;
    for (long axis = 0; source->shape && axis < port->axis_count; axis++) count *= source->shape[axis];
    for (long place = 0; place < count; place++) {
        double number = next_number(&shake, port, source->filling);
#define WRITE_AS(letter, type) if (HAS_TYPE(port, letter, type)) ((type *)memory)[place] = number;
        EACH_TYPE(WRITE_AS)
    }
}

static int compare(const Port *port, const Expectation *expected, const void *memory) {
    for (long number = 0, differing = 0; number < expected->count; number++) {
        double found = number_at(port, memory, number * expected->stride), wanted = expected->values_and_limits[number][0];
        int is_same = found == wanted || (found != found && wanted != wanted);
        double apart = found != found ? __builtin_inf() : __builtin_fabs(found - wanted);
        if (!is_same && !(apart <= expected->values_and_limits[number][1]) && ++differing > expected->may_differ)
            return fail("its test vectors fail here: element %ld of %s is %.7g, not %.7g. Do not use it; build it again for this machine.",
                        number * expected->stride, port->title, found, wanted);
    }
    return 0;
}

static int exchange_part(Model *model, long port, const int64_t *shape, void *dense, int is_written) {
    return queue_part(model, port, shape, dense, is_written) || wait_for_copies(&model->device);
}

static int try_vector(Model *model, const Vector *vector, void *const *memory) {
    const Program *program = &model->program;
    const Variant *variant = program->variants + vector->variant;
    void *given[PORT_COUNT];
    for (long port = 0; port < PORT_COUNT; port++) {
        const Port *own = program->ports + port;
        given[port] = own->member != NONE && own->variant == vector->variant && !own->axis_count ? memory[port] : NULL;
    }
    for (const Source *source = vector->sources; source < vector->sources + vector->source_count; source++) {
        fill(program->ports + source->port, source, memory[source->port]);
        if (source->shape ? exchange_part(model, source->port, source->shape, memory[source->port], 1)
                          : !given[source->port] && write_port(model, source->port, memory[source->port])) return FAILED;
    }
    if (step(model, vector->variant, given, 0) || read_checks(model, variant)) return FAILED;
    for (long check = 0; check < variant->check_count; check++)
        if (model->failed_checks[check] && !variant->checks[check].is_of_capacity) return 0;  // a sample that the model does not take
    for (const Expectation *expected = vector->expectations; expected < vector->expectations + vector->expectation_count; expected++) {
        if (expected->shape ? exchange_part(model, expected->port, expected->shape, memory[expected->port], 0)
                            : !given[expected->port] && read_port(model, expected->port, memory[expected->port])) return FAILED;
        if (compare(program->ports + expected->port, expected, memory[expected->port])) return FAILED;
    }
    return 0;
}

static int try_vectors(Instance *instance, void *const *memory, void *const *state) {
    Model *model = &instance->model;
    for (long port = 0; port < PORT_COUNT; port++)
        if (state[port] && read_port(model, port, state[port])) return FAILED;
    int status = 0;
    for (const Vector *vector = vectors; vector->sources && !status; vector++) status = try_vector(model, vector, memory);
    for (long port = 0; port < PORT_COUNT; port++)
        if (state[port] && write_port(model, port, state[port])) status = instance->is_state_lost = FAILED;
    return status;
}

static int test_instance(Instance *instance) {
    if (!vectors->sources) return fail("it has no test vectors, since its build had no reference for seeded inputs. Test it with your own.");
    void *memory[PORT_COUNT] = {0}, *state[PORT_COUNT] = {0};
    int has_room = 1;
    for (long port = 0; port < PORT_COUNT; port++) {
        const Port *own = instance->model.program.ports + port;
        has_room &= !!(memory[port] = calloc(1, own->bytes));
        if (own->variant == NONE) has_room &= !!(state[port] = malloc(own->bytes));
    }
    int status = has_room ? try_vectors(instance, memory, state) : fail_for_memory();
    for (long port = 0; port < PORT_COUNT; port++) free(memory[port]), free(state[port]);
    return status;
}

PUBLIC(int, self_test, (Instance *it), EXCLUSIVELY(it, test_instance(it)))
