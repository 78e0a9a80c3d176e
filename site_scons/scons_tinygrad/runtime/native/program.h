// A compiled model as the CPU runs it. compiler/emit/native.py writes the table and lays out the code.
// Nothing here needs a C library, so it runs wherever the kernels do.

typedef struct { long kernel, first_task, tasks, first_operand, operand_count; } Launch;
typedef struct { long buffer, offset; } Operand;
// The operands of all the launches follow the launches.
typedef struct { long buffer_count, task_count, launch_count; Launch launches[]; } Table;
typedef void Kernel(char **operands, long task);

// The inputs and the outputs come after these two.
enum { CONSTANTS, SCRATCH };
enum { MAX_OPERANDS = 32 };

typedef struct {
    const Table *table;
    char **buffers;
    const char *code;
    const long *kernel_offsets;  // from `code`
} Program;

static inline __attribute__((always_inline)) void run_tasks(const Program *program, const Launch *launch, long first, long end) {
    const Table *table = program->table;
    const Operand *operands = (const Operand *)(table->launches + table->launch_count) + launch->first_operand;
    char *pointers[MAX_OPERANDS];
    for (long slot = 0; slot < launch->operand_count; slot++)
        pointers[slot] = program->buffers[operands[slot].buffer] + operands[slot].offset;
    Kernel *kernel = (Kernel *)(program->code + program->kernel_offsets[launch->kernel]);
    for (long task = first; task < end; task++) kernel(pointers, task);
}
