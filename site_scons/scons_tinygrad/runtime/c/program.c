// A Program as the runtime holds it, read from the stream of words that program/description.py writes.

enum { FAILED = 1, CHECK_FAILED = 2 };
enum { NONE = -1 };
enum { WEIGHTS, SCRATCH, FIRST_PORT };  // the numbers of the buffers
enum { MAX_LOOP_DEPTH = 8, MAX_AXES = 64 };

// Records the cause of a failure, and returns FAILED. The format may hold %s and %ld.
static __attribute__((format(printf, 1, 2))) int fail(const char *format, ...);

static int fail_for_memory(void) { return fail("out of memory. Close other models."); }

typedef struct { long room, source; } Axis;  // `source` is the place of its size among a step's sizes or lengths, or NONE

// An input or an output that is not empty. The inputs come first.
typedef struct {
    const char *title;
    long kind, element_bytes;  // as numpy has them
    long size, bytes;
    long member;       // its place in the struct of a library's caller, or NONE if the runtime has memory for it
    long variant;      // that it belongs to, or NONE for state, which they all share
    long index_limit;  // or NONE
    // If its shape varies, the kernels find it padded to these rooms, in the runtime's own memory. Otherwise it has no axes.
    long axis_count;
    const Axis *axes;
} Port;

typedef struct { const char *complaint; long is_of_capacity; } Check;
typedef struct { long buffer, offset; } Operand;

typedef struct {
    long kernel;
    long pieces;  // that are independent of each other: a CPU's tasks, or a GPU's blocks
    // The last launch of a loop's body goes `back` so many launches, `repeats` times. `depth` counts the loops inside it.
    long back, repeats, depth;
    long operand_count;
    const Operand *operands;
} Launch;

// A run of launches that a device takes at once. With `inner_stages`, it is a loop over so many stages after it.
typedef struct {
    const Launch *first, *end;
    long iterations, inner_stages;
    Operand condition;  // a byte that is tested before each iteration, unless its buffer is NONE
} Stage;

typedef struct { long target, source; } Carry;  // the ports of some state, and of what a step sets it to

// One entry at one set of sizes. A step runs one variant.
typedef struct {
    const Stage *stages;
    const Check *checks;
    const Carry *carries;
    long stage_count, check_count, carry_count;
    long checks_port, lengths_port, sizes_port;  // or NONE
} Variant;

typedef struct {
    const char *kernels, *weights;  // each device knows the form of its own kernels
    long weight_bytes, scratch_bytes, kernel_count;
    long input_count, port_count, check_count, launch_count, stage_count, variant_count;
    Port *ports;
    Check *checks;
    Launch *launches;
    Stage *stages;
    Variant *variants;
} Program;

static int may_use(const Port *port, long variant) { return port->variant == variant || port->variant == NONE; }

typedef struct { const long *next; } Reader;

static long read_word(Reader *reader) { return *reader->next++; }

// Its number of words comes first.
static const void *read_block(Reader *reader) {
    const long *start = reader->next + 1;
    reader->next = start + *reader->next;
    return start;
}

static void read_port_record(Reader *reader, Port *port) {
    port->title = read_block(reader);
    port->kind = read_word(reader);
    port->element_bytes = read_word(reader);
    port->size = read_word(reader);
    port->bytes = port->size * port->element_bytes;
    port->member = read_word(reader);
    port->variant = read_word(reader);
    port->index_limit = read_word(reader);
    port->axis_count = read_word(reader);
    port->axes = read_block(reader);
}

static void read_launch_record(Reader *reader, Launch *launch) {
    launch->kernel = read_word(reader);
    launch->pieces = read_word(reader);
    launch->back = read_word(reader);
    launch->repeats = read_word(reader);
    launch->depth = read_word(reader);
    launch->operand_count = read_word(reader);
    launch->operands = read_block(reader);
}

static void read_stage_record(Reader *reader, Stage *stage, const Launch *launches) {
    stage->first = launches + read_word(reader);
    stage->end = launches + read_word(reader);
    stage->iterations = read_word(reader);
    stage->inner_stages = read_word(reader);
    stage->condition.buffer = read_word(reader);
    stage->condition.offset = read_word(reader);
}

static void read_variant_record(Reader *reader, Variant *variant, const Program *program) {
    variant->stages = program->stages + read_word(reader);
    variant->stage_count = read_word(reader);
    variant->checks = program->checks + read_word(reader);
    variant->check_count = read_word(reader);
    variant->checks_port = read_word(reader);
    variant->lengths_port = read_word(reader);
    variant->sizes_port = read_word(reader);
    variant->carry_count = read_word(reader);
    variant->carries = read_block(reader);
}

// The Program points into the description, which must outlive it.
static int read_program(Program *program, const void *description) {
    Reader reader = {description};
    program->weight_bytes = read_word(&reader);
    program->scratch_bytes = read_word(&reader);
    program->kernel_count = read_word(&reader);
    program->input_count = read_word(&reader);
    program->ports = calloc(1 + (program->port_count = read_word(&reader)), sizeof(Port));
    program->checks = calloc(1 + (program->check_count = read_word(&reader)), sizeof(Check));
    program->launches = calloc(1 + (program->launch_count = read_word(&reader)), sizeof(Launch));
    program->stages = calloc(1 + (program->stage_count = read_word(&reader)), sizeof(Stage));
    program->variants = calloc(program->variant_count = read_word(&reader), sizeof(Variant));
    if (!program->ports || !program->checks || !program->launches || !program->stages || !program->variants) return fail_for_memory();
    for (long port = 0; port < program->port_count; port++) read_port_record(&reader, program->ports + port);
    for (long check = 0; check < program->check_count; check++) {
        program->checks[check].complaint = read_block(&reader);
        program->checks[check].is_of_capacity = read_word(&reader);
    }
    for (long launch = 0; launch < program->launch_count; launch++) read_launch_record(&reader, program->launches + launch);
    for (long stage = 0; stage < program->stage_count; stage++) read_stage_record(&reader, program->stages + stage, program->launches);
    for (long variant = 0; variant < program->variant_count; variant++) read_variant_record(&reader, program->variants + variant, program);
    return 0;
}

static void free_program(Program *program) {
    free(program->ports), free(program->checks), free(program->launches), free(program->stages), free(program->variants);
}

// Walks a stage's launches in the order in which they run.
typedef struct { const Launch *launch; long repeated[MAX_LOOP_DEPTH]; } Cursor;

static void advance(Cursor *cursor) {
    const Launch *launch = cursor->launch++;
    if (!launch->repeats) return;
    if (cursor->repeated[launch->depth]++ < launch->repeats) cursor->launch -= launch->back;
    else cursor->repeated[launch->depth] = 0;
}

#define EACH_RUN(cursor, stage) for (Cursor cursor = {(stage)->first}; cursor.launch < (stage)->end; advance(&cursor))

#define EACH_TYPE(DO) \
    DO('b', uint8_t) DO('i', int8_t) DO('u', uint8_t) DO('i', int16_t) DO('u', uint16_t) DO('i', int32_t) \
    DO('u', uint32_t) DO('i', int64_t) DO('u', uint64_t) DO('f', float) DO('f', double)
#define HAS_TYPE(port, letter, type) ((port)->kind == letter && (port)->element_bytes == sizeof(type))

static double number_at(const Port *port, const void *memory, long place) {
#define READ_AS(letter, type) if (HAS_TYPE(port, letter, type)) return ((const type *)memory)[place];
    EACH_TYPE(READ_AS)
    return 0;
}

static int overlap(const void *first, long first_bytes, const void *second, long second_bytes) {
    return (uintptr_t)first < (uintptr_t)second + second_bytes && (uintptr_t)second < (uintptr_t)first + first_bytes;
}
