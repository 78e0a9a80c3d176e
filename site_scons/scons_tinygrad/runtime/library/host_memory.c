// The half of an engine that keeps its memory on the host.

typedef struct {
    char *buffers[FIRST_PORT + COUNT(ports)];
    char *owned;
} Memory;
static Memory *memory_of(Engine *);

static long whole_lines(long bytes) { return (bytes + 255) / 256 * 256; }

static int open_memory(Memory *memory) {
    long bytes = whole_lines(SCRATCH_BYTES + 1);
    for (int port = 0; port < COUNT(ports); port++) bytes += ports[port].member == NONE ? whole_lines(ports[port].bytes) : 0;
    if (posix_memalign((void **)&memory->owned, 256, bytes)) return fail_for_memory();
    // This also maps every page now, and not in a step. The barrier keeps it from becoming a calloc.
    __asm__ volatile("" : "+r"(memory->owned));
    memset(memory->owned, 0, bytes);
    memory->buffers[CONSTANTS] = (char *)weights, memory->buffers[SCRATCH] = memory->owned;
    char *next = memory->owned + whole_lines(SCRATCH_BYTES + 1);
    for (int port = 0; port < COUNT(ports); port++)
        if (ports[port].member == NONE) memory->buffers[FIRST_PORT + port] = next, next += whole_lines(ports[port].bytes);
    return 0;
}

static void point_at(Memory *memory, void *const *given) {
    for (int port = 0; port < COUNT(ports); port++)
        if (given[port]) memory->buffers[FIRST_PORT + port] = given[port];
}

static char *address_of(Engine *engine, int port) { return memory_of(engine)->buffers[FIRST_PORT + port]; }

static int enter_engine(Engine *engine) { return 0; }
static void leave_engine(Engine *engine) {}
static int finish_step(Engine *engine) { return 0; }
static const void *on_the_host(Engine *engine, int port, const void *given) { return given; }

static int read_port(Engine *engine, int port, void *target) {
    memcpy(target, address_of(engine, port), ports[port].bytes);
    return 0;
}

static int read_buffer(Engine *engine, long buffer, long first, long bytes, void *target) {
    memcpy(target, memory_of(engine)->buffers[buffer] + first, bytes);
    return 0;
}

static int write_port(Engine *engine, int port, const void *source) {
    if (source) memcpy(address_of(engine, port), source, ports[port].bytes);
    else memset(address_of(engine, port), 0, ports[port].bytes);
    return 0;
}

static int feed_port(Engine *engine, int input, int output) { return write_port(engine, input, address_of(engine, output)); }
