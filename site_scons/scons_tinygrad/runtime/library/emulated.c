// The engine with which a cross-build for a GPU is checked. Its kernels are built as backends/cuda/host.h describes.
#include "host_memory.c"

enum { MACHINE_BYTES = 20 << 20 };
typedef void Blocks(void *machine, void **operands, unsigned first, unsigned end);
typedef struct { Blocks *blocks; void *machine, **operands; unsigned first, end; pthread_t thread; } Share;

struct Engine {
    Memory memory;
    int threads;
    Share shares[MOST_THREADS];
};

static Memory *memory_of(Engine *engine) { return &engine->memory; }

static int open_engine(Engine *engine, int threads) {
    engine->threads = threads ? threads : 1;
    for (int thread = 0; thread < engine->threads; thread++)
        if (posix_memalign(&engine->shares[thread].machine, 4096, MACHINE_BYTES)) return fail_for_memory();
    return open_memory(&engine->memory);
}

static void close_engine(Engine *engine) {
    for (int thread = 0; thread < engine->threads; thread++) free(engine->shares[thread].machine);
    free(engine->memory.owned);
}

static void *run_share(void *argument) {
    Share *share = argument;
    share->blocks(share->machine, share->operands, share->first, share->end);
    return NULL;
}

static int run_launch(Engine *engine, const Launch *launch, const Operand *operands) {
    void *addresses[launch->operand_count];
    for (long slot = 0; slot < launch->operand_count; slot++)
        addresses[slot] = engine->memory.buffers[operands[slot].buffer] + operands[slot].offset;
    int count = engine->threads < launch->tasks ? engine->threads : launch->tasks, is_started[count];
    for (int thread = count - 1; thread >= 0; thread--) {
        Share *share = engine->shares + thread;
        share->blocks = (Blocks *)(code + kernel_offsets[launch->kernel]), share->operands = addresses;
        share->first = launch->tasks * thread / count, share->end = launch->tasks * (thread + 1) / count;
        is_started[thread] = thread && !pthread_create(&share->thread, NULL, run_share, share);
        if (!is_started[thread]) run_share(share);
    }
    for (int thread = 0; thread < count; thread++)
        if (is_started[thread]) pthread_join(engine->shares[thread].thread, NULL);
    return 0;
}

static int start_step(Engine *engine, void *const *given) {
    const Table *program = (const Table *)table;
    const Launch *end = program->launches + program->launch_count;
    point_at(&engine->memory, given);
    for (Cursor at = {program->launches}; at.launch < end; advance(&at))
        run_launch(engine, at.launch, (const Operand *)end + at.launch->first_operand);
    return 0;
}
