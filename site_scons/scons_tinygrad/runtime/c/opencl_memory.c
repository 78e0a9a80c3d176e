// An OpenCL device's memory, and copies to and from it.
//
// OpenCL has objects where the rest of the runtime expects addresses. So each of a Program's buffers, and each that the
// caller shares, gets a range of addresses that no process can have, and these are looked up when they are used.
// A shared buffer's range is unique in the process, so that no other instance or model can take it for one of its own.

enum { BUFFER_SHIFT = 40, SHARED_SHIFT = 54, MARK_SHIFT = 55, MOST_SHARED = 256 };

// One OpenCL buffer. Its images, of floats and of halves, lie over it.
typedef struct { long start, bytes; Handle buffer, images[2]; } Part;
typedef struct { Part *parts; long count; } Parts;

// One of the caller's buffers. `reserved` is host memory of its size, which is never touched and only lends its addresses.
typedef struct { Part part; void *reserved; int can_be_read_in_place; } Shared;

enum { LAST_LAUNCH, LAST_READ, WATCHED_COMMANDS };

// NVIDIA's driver takes long over each copy to or from ordinary memory. So small ones pass through this, which it has pinned.
enum { RELAY_BYTES = 1 << 20, MOST_RELAYED_BYTES = 1 << 18, MOST_DELIVERIES = 64 };
typedef struct { char *target; const char *source; long bytes; } Delivery;
typedef struct { Handle buffer; char *start; long used, delivery_count; Delivery deliveries[MOST_DELIVERIES]; } Relay;

typedef struct {
    Handle gpu, context, queue;
    Parts *buffers;      // the Program's, by number
    Shared shared[MOST_SHARED];
    long buffer_count, shared_count;
    Handle events[WATCHED_COMMANDS];
    Relay relay;
    int is_using_host;   // a queued copy may still touch the caller's memory
} Memory;

static char *address_in(long buffer) { return (char *)((1L << MARK_SHIFT) + (buffer << BUFFER_SHIFT)); }
static int is_on_the_gpu(const void *address) { return (uintptr_t)address >> MARK_SHIFT == 1; }
static long buffer_at(const void *address) { return ((uintptr_t)address - (1L << MARK_SHIFT)) >> BUFFER_SHIFT; }

static char *address_of_shared(const Shared *shared) { return (char *)(1L << MARK_SHIFT | 1L << SHARED_SHIFT | (uintptr_t)shared->reserved % (1L << SHARED_SHIFT)); }

typedef struct { Part *part; size_t offset; const Shared *shared; } Place;

static int locate_shared(Memory *memory, const void *address, long bytes, Place *place) {
    for (Shared *shared = memory->shared; shared < memory->shared + memory->shared_count; shared++) {
        *place = (Place){&shared->part, (uintptr_t)address - (uintptr_t)address_of_shared(shared), shared};
        if (place->offset > (size_t)shared->part.bytes) continue;
        if ((long)place->offset + bytes <= shared->part.bytes) return 0;
        return fail("a shared buffer has %ld bytes, and %ld are needed. Share a larger one.", shared->part.bytes, (long)place->offset + bytes);
    }
    return fail("a pointer is to no buffer that this instance shares. Share the buffer with it, and use the pointer that it gives.");
}

static int locate(Memory *memory, const void *address, long bytes, Place *place) {
    long buffer = buffer_at(address), offset = (const char *)address - address_in(buffer), low = 0;
    if (buffer >= memory->buffer_count) return locate_shared(memory, address, bytes, place);
    const Parts *own = memory->buffers + buffer;
    for (long high = own->count; high - low > 1;) *(own->parts[(low + high) / 2].start <= offset ? &low : &high) = (low + high) / 2;
    *place = (Place){own->parts + low, offset - own->parts[low].start};
    if ((long)place->offset + bytes <= place->part->bytes) return 0;
    return fail("one of its buffers has %ld bytes, and %ld are needed. Build it again.", place->part->bytes, (long)place->offset + bytes);
}

// `starts` says where each part begins. With no `data`, they start as zeros.
static int allocate_parts(Memory *memory, Parts *all, const long *starts, long count, long bytes, const char *data) {
    if (!(all->parts = calloc(count + 1, sizeof(Part)))) return fail_for_memory();
    long most = number_of(memory->gpu, CL_DEVICE_MAX_MEM_ALLOC_SIZE);
    for (; all->count < count; all->count++) {
        Part *part = all->parts + all->count;
        part->start = starts[all->count], part->bytes = (all->count + 1 < count ? starts[all->count + 1] : bytes) - part->start;
        if (part->bytes > most)
            return fail("one of its tensors has %ld bytes, and %s allows %ld. Build it for smaller sizes, or with smaller weights.",
                        part->bytes, text_of(memory->gpu, CL_DEVICE_NAME).text, most);
        uint64_t flags = data ? CL_MEM_READ_ONLY | CL_MEM_COPY_HOST_PTR : CL_MEM_READ_WRITE;
        MAKE(part->buffer, clCreateBuffer, memory->context, flags, part->bytes, data ? data + part->start : NULL);
    }
    // A driver may put off finding the memory until its first use, which must not be in a step.
    for (Part *part = all->parts; !data && part < all->parts + count; part++)
        CALL(clEnqueueFillBuffer, memory->queue, part->buffer, &(char){0}, 1, 0, part->bytes, NO_EVENTS);
    return 0;
}

static void release_parts(Parts *all) {
    for (Part *part = all->parts; part < all->parts + all->count; part++) {
        for (int kind = 0; kind < 2; kind++)
            if (part->images[kind]) driver.clReleaseMemObject(part->images[kind]);
        driver.clReleaseMemObject(part->buffer);
    }
    free(all->parts);
}

static int find_image(const Memory *memory, Part *part, long element_bytes, Handle *found) {
    int has_halves = element_bytes == 2;
    ImageFormat format = {CL_RGBA, has_halves ? CL_HALF_FLOAT : CL_FLOAT};
    ImageShape shape = {CL_MEM_OBJECT_IMAGE1D_BUFFER, part->bytes / (4 * element_bytes), .buffer = part->buffer};
    if (!part->images[has_halves]) MAKE(part->images[has_halves], clCreateImage, memory->context, CL_MEM_READ_ONLY, &format, &shape, NULL);
    *found = part->images[has_halves];
    return 0;
}

// Releases the event of one of the watched commands, and returns the place for the next one's.
static Handle *cleared_event(Memory *memory, int command) {
    if (memory->events[command]) driver.clReleaseEvent(memory->events[command]);
    return memory->events[command] = NULL, memory->events + command;
}

static int open_relay(Memory *memory) {
    Relay *relay = &memory->relay;
    MAKE(relay->buffer, clCreateBuffer, memory->context, CL_MEM_READ_WRITE | CL_MEM_ALLOC_HOST_PTR, RELAY_BYTES, NULL);
    MAKE(relay->start, clEnqueueMapBuffer, memory->queue, relay->buffer, 1, CL_MAP_READ | CL_MAP_WRITE, 0, RELAY_BYTES, NO_EVENTS);
    return 0;
}

static void close_relay(Memory *memory) {
    if (memory->relay.start) driver.clEnqueueUnmapMemObject(memory->queue, memory->relay.buffer, memory->relay.start, NO_EVENTS);
    if (memory->relay.buffer) driver.clReleaseMemObject(memory->relay.buffer);
}

// Returns room that lasts until the queue is next waited for, or NULL.
static char *room_in(Relay *relay, long bytes) {
    if (!relay->start || bytes > MOST_RELAYED_BYTES || relay->used + bytes > RELAY_BYTES || relay->delivery_count == MOST_DELIVERIES) return NULL;
    char *room = relay->start + relay->used;
    return relay->used += (bytes + 63) / 64 * 64, room;
}

static char *relayed_target(Relay *relay, char *target, long bytes) {
    char *room = room_in(relay, bytes);
    if (room) relay->deliveries[relay->delivery_count++] = (Delivery){target, room, bytes};
    return room ?: target;
}

static const char *relayed_source(Relay *relay, const char *source, long bytes) {
    char *room = room_in(relay, bytes);
    return room ? memcpy(room, source, bytes) : source;
}

static void forget_host(Memory *memory) { memory->is_using_host = memory->relay.used = memory->relay.delivery_count = 0; }

// clFinish may succeed although the driver has abandoned commands, as after a GPU's reset. Only their events say so.
static int wait_for_queue(Memory *memory) {
    const Delivery *first = memory->relay.deliveries, *end = first + memory->relay.delivery_count;
    forget_host(memory);
    CALL(clFinish, memory->queue);
    for (const Delivery *own = first; own < end; own++) memcpy(own->target, own->source, own->bytes);
    int worst = 0;
    for (int command = 0; command < WATCHED_COMMANDS; command++) {
        int status = 0;
        if (memory->events[command]) driver.clGetEventInfo(memory->events[command], CL_EVENT_COMMAND_EXECUTION_STATUS, sizeof status, &status, NULL);
        worst = status < worst ? status : worst, cleared_event(memory, command);
    }
    return worst && fail("OpenCL's driver abandoned its work with %s (%ld). Open the model again, and look for a fault of the GPU in the system's log.",
                         error_name(worst), (long)worst);
}

static int copy_rows(Memory *memory, char *target, long target_pitch, const char *source, long source_pitch, long width, long rows) {
    Place to = {0}, from = {0};
    if (!width) return 0;
    if (is_on_the_gpu(target) && locate(memory, target, (rows - 1) * target_pitch + width, &to)) return FAILED;
    if (is_on_the_gpu(source) && locate(memory, source, (rows - 1) * source_pitch + width, &from)) return FAILED;
    if (!to.part && !from.part) {
        for (long row = 0; row < rows; row++) memcpy(target + row * target_pitch, source + row * source_pitch, width);
        return 0;
    }
    memory->is_using_host |= !to.part || !from.part;
    Handle queue = memory->queue, *read = to.part ? NULL : cleared_event(memory, LAST_READ);
    if (rows == 1) {
        if (!to.part) CALL(clEnqueueReadBuffer, queue, from.part->buffer, 0, from.offset, width, relayed_target(&memory->relay, target, width), 0, NULL, read);
        else if (!from.part) CALL(clEnqueueWriteBuffer, queue, to.part->buffer, 0, to.offset, width, relayed_source(&memory->relay, source, width), NO_EVENTS);
        else CALL(clEnqueueCopyBuffer, queue, from.part->buffer, to.part->buffer, from.offset, to.offset, width, NO_EVENTS);
        return 0;
    }
    size_t at[3] = {to.offset % target_pitch, to.offset / target_pitch}, start[3] = {from.offset % source_pitch, from.offset / source_pitch};
    size_t region[3] = {width, rows, 1};
    if (!to.part) CALL(clEnqueueReadBufferRect, queue, from.part->buffer, 0, start, at, region, source_pitch, 0, target_pitch, 0, target, 0, NULL, read);
    else if (!from.part) CALL(clEnqueueWriteBufferRect, queue, to.part->buffer, 0, at, start, region, target_pitch, 0, source_pitch, 0, source, NO_EVENTS);
    else CALL(clEnqueueCopyBufferRect, queue, from.part->buffer, to.part->buffer, start, at, region, source_pitch, 0, target_pitch, 0, NO_EVENTS);
    return 0;
}
