// The entry points of the runtime in a pickle, which runtime/binding.py calls. Stored artifacts hold this code, so a
// change in what they take needs a new version of the Program file. Each load has its own copy of the variables.

static Model model;
static char last_failure[512];

static char *append(char *end, const char *text) {
    while (*text && end < last_failure + sizeof last_failure - 1) *end++ = *text++;
    return end;
}

static char *append_number(char *end, long number) {
    char digits[24] = {0}, *first = digits + sizeof digits - 1;
    unsigned long rest = number < 0 ? -(unsigned long)number : number;
    do *--first = '0' + rest % 10;
    while (rest /= 10);
    if (number < 0) *--first = '-';
    return append(end, first);
}

static int fail(const char *format, ...) {
    __builtin_va_list arguments;
    __builtin_va_start(arguments, format);
    char *end = last_failure;
    for (; *format; format++) {
        if (*format != '%') end = append(end, (char[]){*format, 0});
        else if (*++format == 's') end = append(end, __builtin_va_arg(arguments, const char *));
        else end = append_number(end, __builtin_va_arg(arguments, long)), format++;
    }
    __builtin_va_end(arguments);
    *end = 0;
    return FAILED;
}

int model_open(const void *description, const char *kernels, const char *weights, long threads, long is_macos) {
    on_macos = is_macos;
    return open_model(&model, description, kernels, weights, threads);
}

void model_close(void) { close_model(&model); }
const char *model_error(void) { return last_failure; }
char *model_memory(long port) { return own_memory(&model.device, port); }
int model_step(long variant, void *const *given, long options) { return ON_DEVICE(&model, step(&model, variant, given, options)); }
int model_reset(void) { return ON_DEVICE(&model, clear_state(&model)); }
int model_copy(void *target, const void *source, long bytes) { return ON_DEVICE(&model, copy_and_wait(&model.device, target, source, bytes)); }
int model_launch(long launch) { return ON_DEVICE(&model, run_alone(&model, launch)); }
int model_time(long launch, double *seconds) { return ON_DEVICE(&model, time_launch(&model.device, model.program.launches + launch, seconds)); }

int model_operand(long launch, long slot, long first, long bytes, void *target) {
    return ON_DEVICE(&model, read_operand(&model, launch, slot, first, bytes, target));
}

#ifdef DRIVES_OPENCL
// Leaving the device would wait too, but could not report a copy that failed.
int model_part(long port, const int64_t *shape, void *dense, long is_written) {
    return ON_DEVICE(&model, queue_part(&model, port, shape, dense, is_written) || wait_for_copies(&model.device));
}

long model_block_threads(long launch) { return model.device.launches[launch].workgroup; }
long model_pieces(long launch) { return model.device.launches[launch].items / model_block_threads(launch); }
#else
int model_part(long port, const int64_t *shape, void *dense, long is_written) { return ON_DEVICE(&model, queue_part(&model, port, shape, dense, is_written)); }
long model_pieces(long launch) { return model.program.launches[launch].pieces; }
#endif

#ifdef DRIVES_NVIDIA
long model_block_threads(long launch) { return model.device.loaded->kernels[model.program.launches[launch].kernel].threads; }

int model_upload_rows(long port, const char *frame, long start, long width, long stride, long rows) {
    return ON_DEVICE(&model, queue_rows(&model.device, port, frame, start, width, stride, rows));
}
#endif
