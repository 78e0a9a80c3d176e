// The entry of a stage. PARAMETERS and BUFFERS list its buffers; the last of them starts with the table below.
// `task` is {-1} to run everything on this thread, or {step, task} to run one piece.

typedef struct { long kernel, tasks, first_operand, operand_count; } Step;
typedef struct { long buffer, offset; } Operand;
typedef struct { long step_count; Step steps[]; } Table;

__attribute__((visibility("hidden"))) void stage(PARAMETERS, const long *task) {
    char *buffers[] = {BUFFERS};
    const Table *table = (const Table *)buffers[sizeof buffers / sizeof *buffers - 1];
    const Operand *operands = (const Operand *)(table->steps + table->step_count);
    const long *code_offsets = (const long *)((char *)stage + CODE_OFFSETS);
    int whole = task[0] < 0;
    for (long index = whole ? 0 : task[0]; index < (whole ? table->step_count : task[0] + 1); index++) {
        const Step *step = table->steps + index;
        char *pointers[MAX_OPERANDS];
        for (long slot = 0; slot < step->operand_count; slot++) {
            const Operand *operand = operands + step->first_operand + slot;
            pointers[slot] = buffers[operand->buffer] + operand->offset;
        }
        void (*kernel)(char **, long) = (void (*)(char **, long))((char *)stage + code_offsets[step->kernel]);
        for (long piece = whole ? 0 : task[1]; piece < (whole ? step->tasks : task[1] + 1); piece++)
            kernel(pointers, piece);
    }
}
