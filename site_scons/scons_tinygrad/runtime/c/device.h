// What model.c needs of a device, which owns the memory and runs the kernels. Functions that give an int give 0 on success.

// How a step runs.
enum {
    STOPS_AT_CHECKS = 1,  // an index beyond its table, or a check of the model's own, fails it
    CARRIES_STATE = 2,
    READS_IN_PLACE = 4,   // inputs that are on the GPU are not copied. A CPU always reads in place
    LEAVES_QUEUED = 8,    // it need not wait for the GPU, unless one of the caller's pointers is on the host
};

typedef struct Device Device;
static int open_device(Device *, const Program *, long threads);
static void close_device(Device *);  // even after its opening failed
static int enter_device(Device *);   // around all the rest
static void leave_device(Device *);

// `given` has a pointer for each port, where NULL stands for the device's own memory.
static int start_step(Device *, long variant, void *const *given, int options);
static int run_stage(Device *, const Stage *);  // one with no inner stages
static int deliver_outputs(Device *, void *const *given);
static int finish_step(Device *);
static char *own_memory(Device *, long port);
static char *address_of(Device *, long buffer);  // as the last step had it
static const void *on_the_host(Device *, const void *given, long bytes);  // for an input of indices. NULL is a failure

static int copy_and_wait(Device *, void *target, const void *source, long bytes);
static int queue_copy(Device *, void *target, const void *source, long bytes);  // within the device
// Copies rows of `width` bytes between the device and any memory. Each pitch is the distance from one row to the next.
static int queue_rectangle(Device *, char *target, long target_pitch, const char *source, long source_pitch, long width, long rows);
static int wait_for_copies(Device *);
static int queue_zeros(Device *, void *target, long bytes);

// These run one launch alone, on the memory of the last step.
static int run_launch(Device *, const Launch *);
static int time_launch(Device *, const Launch *, double *seconds);
