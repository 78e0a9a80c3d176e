// OpenCL's driver, opened by name at run time, so that a program links and starts without one. Only OpenCL 1.2 is used.

typedef void *Handle;
typedef struct { unsigned order, type; } ImageFormat;
typedef struct { unsigned type; size_t width, height, depth, count, pitches[2]; unsigned levels, samples; Handle buffer; } ImageShape;

enum {
    CL_DEVICE_TYPE_GPU = 4, CL_PLATFORM_VERSION = 0x901, CL_DEVICE_MAX_WORK_GROUP_SIZE = 0x1004, CL_DEVICE_MAX_WORK_ITEM_SIZES = 0x1005,
    CL_DEVICE_MAX_MEM_ALLOC_SIZE = 0x1010, CL_DEVICE_IMAGE_SUPPORT = 0x1016, CL_DEVICE_ENDIAN_LITTLE = 0x1026,
    CL_DEVICE_AVAILABLE = 0x1027, CL_DEVICE_COMPILER_AVAILABLE = 0x1028, CL_DEVICE_NAME = 0x102B, CL_DRIVER_VERSION = 0x102D,
    CL_DEVICE_PROFILE = 0x102E, CL_DEVICE_VERSION = 0x102F, CL_DEVICE_EXTENSIONS = 0x1030, CL_DEVICE_PLATFORM = 0x1031,
    CL_DEVICE_IMAGE_MAX_BUFFER_SIZE = 0x1040, CL_CONTEXT_PLATFORM = 0x1084, CL_QUEUE_CONTEXT = 0x1090, CL_QUEUE_DEVICE = 0x1091,
    CL_QUEUE_PROPERTIES = 0x1093, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE = 1, CL_QUEUE_PROFILING_ENABLE = 2,
    CL_MEM_READ_WRITE = 1, CL_MEM_WRITE_ONLY = 2, CL_MEM_READ_ONLY = 4, CL_MEM_USE_HOST_PTR = 8, CL_MEM_ALLOC_HOST_PTR = 16,
    CL_MEM_COPY_HOST_PTR = 32, CL_MAP_READ = 1, CL_MAP_WRITE = 2,
    CL_RGBA = 0x10B5, CL_HALF_FLOAT = 0x10DD, CL_FLOAT = 0x10DE, CL_MEM_OBJECT_BUFFER = 0x10F0, CL_MEM_OBJECT_IMAGE1D_BUFFER = 0x10F6,
    CL_MEM_TYPE = 0x1100, CL_MEM_FLAGS = 0x1101, CL_MEM_SIZE = 0x1102, CL_MEM_HOST_PTR = 0x1103, CL_MEM_CONTEXT = 0x1106,
    CL_PROGRAM_NUM_DEVICES = 0x1162, CL_PROGRAM_DEVICES = 0x1163, CL_PROGRAM_BINARY_SIZES = 0x1165, CL_PROGRAM_BINARIES = 0x1166,
    CL_PROGRAM_BUILD_LOG = 0x1183, CL_KERNEL_WORK_GROUP_SIZE = 0x11B0, CL_PROFILING_COMMAND_START = 0x1282, CL_PROFILING_COMMAND_END = 0x1283,
    CL_EVENT_COMMAND_EXECUTION_STATUS = 0x11D3, CL_MEM_OBJECT_ALLOCATION_FAILURE = -4, CL_OUT_OF_RESOURCES = -5, CL_OUT_OF_HOST_MEMORY = -6,
};

#define INFO unsigned, size_t, void *, size_t *
#define EVENTS unsigned, const Handle *, Handle *
#define RECTANGLE const size_t *, const size_t *, const size_t *, size_t, size_t, size_t, size_t
#define EACH_CALL(DO) \
    DO(int, clGetPlatformIDs, unsigned, Handle *, unsigned *) DO(int, clGetPlatformInfo, Handle, INFO) \
    DO(int, clGetDeviceIDs, Handle, uint64_t, unsigned, Handle *, unsigned *) DO(int, clGetDeviceInfo, Handle, INFO) \
    DO(void *, clGetExtensionFunctionAddressForPlatform, Handle, const char *) \
    DO(Handle, clCreateContext, const long *, unsigned, const Handle *, void *, void *, int *) \
    DO(int, clRetainContext, Handle) DO(int, clReleaseContext, Handle) \
    DO(Handle, clCreateCommandQueue, Handle, Handle, uint64_t, int *) DO(int, clGetCommandQueueInfo, Handle, INFO) \
    DO(int, clRetainCommandQueue, Handle) DO(int, clReleaseCommandQueue, Handle) DO(int, clFlush, Handle) DO(int, clFinish, Handle) \
    DO(Handle, clCreateBuffer, Handle, uint64_t, size_t, const void *, int *) \
    DO(Handle, clCreateImage, Handle, uint64_t, const ImageFormat *, const ImageShape *, void *, int *) \
    DO(int, clGetMemObjectInfo, Handle, INFO) DO(int, clRetainMemObject, Handle) DO(int, clReleaseMemObject, Handle) \
    DO(Handle, clCreateProgramWithSource, Handle, unsigned, const char **, const size_t *, int *) \
    DO(Handle, clCreateProgramWithBinary, Handle, unsigned, const Handle *, const size_t *, const char **, int *, int *) \
    DO(int, clBuildProgram, Handle, unsigned, const Handle *, const char *, void *, void *) DO(int, clReleaseProgram, Handle) \
    DO(int, clGetProgramInfo, Handle, INFO) DO(int, clGetProgramBuildInfo, Handle, Handle, INFO) \
    DO(Handle, clCreateKernel, Handle, const char *, int *) DO(int, clReleaseKernel, Handle) \
    DO(int, clSetKernelArg, Handle, unsigned, size_t, const void *) DO(int, clGetKernelWorkGroupInfo, Handle, Handle, INFO) \
    DO(int, clEnqueueNDRangeKernel, Handle, Handle, unsigned, const size_t *, const size_t *, const size_t *, EVENTS) \
    DO(int, clEnqueueReadBuffer, Handle, Handle, unsigned, size_t, size_t, void *, EVENTS) \
    DO(int, clEnqueueWriteBuffer, Handle, Handle, unsigned, size_t, size_t, const void *, EVENTS) \
    DO(int, clEnqueueCopyBuffer, Handle, Handle, Handle, size_t, size_t, size_t, EVENTS) \
    DO(int, clEnqueueReadBufferRect, Handle, Handle, unsigned, RECTANGLE, void *, EVENTS) \
    DO(int, clEnqueueWriteBufferRect, Handle, Handle, unsigned, RECTANGLE, const void *, EVENTS) \
    DO(int, clEnqueueCopyBufferRect, Handle, Handle, Handle, RECTANGLE, EVENTS) \
    DO(int, clEnqueueFillBuffer, Handle, Handle, const void *, size_t, size_t, size_t, EVENTS) \
    DO(void *, clEnqueueMapBuffer, Handle, Handle, unsigned, uint64_t, size_t, size_t, EVENTS, int *) \
    DO(int, clEnqueueUnmapMemObject, Handle, Handle, void *, EVENTS) \
    DO(int, clGetEventInfo, Handle, INFO) DO(int, clGetEventProfilingInfo, Handle, INFO) DO(int, clReleaseEvent, Handle)
#define NO_EVENTS 0, NULL, NULL

#define AS_MEMBER(result, name, ...) result (*name)(__VA_ARGS__);
static struct { EACH_CALL(AS_MEMBER) pid_t process; } driver;  // `process` is the one that opened it, or 0

// Returns the specification's name for an error, without its CL_.
static const char *error_name(int status) {
    static const char of_running[] =
        "DEVICE_NOT_FOUND\0DEVICE_NOT_AVAILABLE\0COMPILER_NOT_AVAILABLE\0MEM_OBJECT_ALLOCATION_FAILURE\0OUT_OF_RESOURCES\0"
        "OUT_OF_HOST_MEMORY\0PROFILING_INFO_NOT_AVAILABLE\0MEM_COPY_OVERLAP\0IMAGE_FORMAT_MISMATCH\0IMAGE_FORMAT_NOT_SUPPORTED\0"
        "BUILD_PROGRAM_FAILURE\0MAP_FAILURE\0MISALIGNED_SUB_BUFFER_OFFSET\0EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST\0";
    static const char of_arguments[] =
        "INVALID_VALUE\0INVALID_DEVICE_TYPE\0INVALID_PLATFORM\0INVALID_DEVICE\0INVALID_CONTEXT\0INVALID_QUEUE_PROPERTIES\0"
        "INVALID_COMMAND_QUEUE\0INVALID_HOST_PTR\0INVALID_MEM_OBJECT\0INVALID_IMAGE_FORMAT_DESCRIPTOR\0INVALID_IMAGE_SIZE\0"
        "INVALID_SAMPLER\0INVALID_BINARY\0INVALID_BUILD_OPTIONS\0INVALID_PROGRAM\0INVALID_PROGRAM_EXECUTABLE\0INVALID_KERNEL_NAME\0"
        "INVALID_KERNEL_DEFINITION\0INVALID_KERNEL\0INVALID_ARG_INDEX\0INVALID_ARG_VALUE\0INVALID_ARG_SIZE\0INVALID_KERNEL_ARGS\0"
        "INVALID_WORK_DIMENSION\0INVALID_WORK_GROUP_SIZE\0INVALID_WORK_ITEM_SIZE\0INVALID_GLOBAL_OFFSET\0INVALID_EVENT_WAIT_LIST\0"
        "INVALID_EVENT\0INVALID_OPERATION\0INVALID_GL_OBJECT\0INVALID_BUFFER_SIZE\0INVALID_MIP_LEVEL\0INVALID_GLOBAL_WORK_SIZE\0"
        "INVALID_PROPERTY\0INVALID_IMAGE_DESCRIPTOR\0";
    const char *name = status <= -30 ? of_arguments : of_running;
    for (int number = status <= -30 ? -30 : -1; *name; number--, name += strlen(name) + 1)
        if (number == status) return name;
    return "an error of its own";
}

static int fail_in_driver(const char *function, int status) {
    int is_full = status == CL_MEM_OBJECT_ALLOCATION_FAILURE || status == CL_OUT_OF_RESOURCES || status == CL_OUT_OF_HOST_MEMORY;
    return fail("OpenCL's driver fails in %s with %s (%ld). %s", function, error_name(status), (long)status,
                is_full ? "Close other models, or build a smaller one." : "Check the device with clinfo, or upgrade its driver.");
}

// These return from their caller if the driver fails. MAKE is for the functions that give a new object.
#define CALL(function, ...) do { \
    int status = driver.function(__VA_ARGS__); \
    if (status) return fail_in_driver(#function, status); \
} while (0)
#define MAKE(target, function, ...) do { \
    int status = 0; \
    if (!((target) = driver.function(__VA_ARGS__, &status))) return fail_in_driver(#function, status); \
} while (0)

// A child shares the driver's queues with its parent and lacks its threads, so it would hang or be wrong.
static int is_inherited(void) { return driver.process && driver.process != getpid(); }

static int refuse_inherited(void) {
    return is_inherited() && fail("this process was forked after its parent opened OpenCL's driver, which does not survive a fork. Fork before opening a model.");
}

static int open_driver(void) {
    if (driver.process) return 0;
    const char *named = getenv("OPENCL_PATH");
    void *library = NULL;
    if (named && *named) library = dlopen(named, RTLD_NOW);
    else if (on_macos) library = dlopen("/System/Library/Frameworks/OpenCL.framework/OpenCL", RTLD_NOW);
    else library = dlopen("libOpenCL.so.1", RTLD_NOW) ?: dlopen("libOpenCL.so", RTLD_NOW);
    if (!library) return fail("built for OpenCL, and there is no driver (%s). Install the GPU's, or name its library in OPENCL_PATH.", dlerror());
#define FIND(result, name, ...) \
    if (!(driver.name = dlsym(library, #name))) return fail("OpenCL's driver lacks " #name ". Install one for OpenCL 1.2 or later.");
    EACH_CALL(FIND)
    driver.process = getpid();
    return 0;
}

// Any of a device's numbers is little-endian and at most this wide. One that the driver does not know is 0.
static uint64_t number_of(Handle gpu, unsigned fact) {
    uint64_t numbers[8] = {0};
    driver.clGetDeviceInfo(gpu, fact, sizeof numbers, numbers, NULL);
    return numbers[0];
}

// A driver gives nothing of a text that does not fit, and Qualcomm's version names its commit, branch and compiler.
typedef struct { char text[1024]; } Text;

static Text text_of(Handle gpu, unsigned fact) {
    Text found = {0};
    driver.clGetDeviceInfo(gpu, fact, sizeof found - 1, found.text, NULL);
    return found;
}

static int has_extension(Handle gpu, const char *name) {
    size_t bytes = 0, length = strlen(name);
    driver.clGetDeviceInfo(gpu, CL_DEVICE_EXTENSIONS, 0, NULL, &bytes);
    char *all = calloc(1, bytes + 1), *found = all;
    if (all) driver.clGetDeviceInfo(gpu, CL_DEVICE_EXTENSIONS, bytes, all, NULL);
    while (found && (found = strstr(found, name)) && found[length] > ' ') found++;
    free(all);
    return found != NULL;
}

// What a Program's kernels need of a device.
typedef struct { long has_doubles, workgroup, widest_image; } Needs;

static long largest_workgroup(Handle gpu) {
    uint64_t whole = number_of(gpu, CL_DEVICE_MAX_WORK_GROUP_SIZE), side = number_of(gpu, CL_DEVICE_MAX_WORK_ITEM_SIZES);
    return whole < side ? whole : side;
}

static int refuse_workgroup(Handle gpu, long wanted, long most) {
    return fail("it needs workgroups of %ld, and %s allows it %ld. Build it with a profile that has \"workgroup\": %ld.", wanted,
                text_of(gpu, CL_DEVICE_NAME).text, most, most);
}

static int check_device(Handle gpu, const Needs *needs) {
    Text name = text_of(gpu, CL_DEVICE_NAME), version = text_of(gpu, CL_DEVICE_VERSION);
    if (!number_of(gpu, CL_DEVICE_AVAILABLE)) return fail("%s is not available. Check it with clinfo.", name.text);
    if (strstr(version.text, "OpenCL 1.0 ") == version.text || strstr(version.text, "OpenCL 1.1 ") == version.text)
        return fail("%s has %s. Install a driver for OpenCL 1.2 or later.", name.text, version.text);
    if (!number_of(gpu, CL_DEVICE_COMPILER_AVAILABLE)) return fail("the driver of %s has no compiler. Install one that has.", name.text);
    int is_embedded = strstr(text_of(gpu, CL_DEVICE_PROFILE).text, "EMBEDDED") != NULL;
    if (!number_of(gpu, CL_DEVICE_ENDIAN_LITTLE) || (is_embedded && !has_extension(gpu, "cles_khr_int64")))
        return fail("%s has no little-endian integers of 64 bits. Build the model for the CPU.", name.text);
    if (needs->has_doubles && !has_extension(gpu, "cl_khr_fp64"))
        return fail("it computes in float64, which %s lacks. Export the model in float32.", name.text);
    return needs->workgroup > largest_workgroup(gpu) ? refuse_workgroup(gpu, needs->workgroup, largest_workgroup(gpu)) : 0;
}

// Takes the first fit GPU. Another kind of device will do only if there is no GPU at all, since it would be far slower.
static int choose_device(const Needs *needs, Handle *chosen) {
    enum { MOST = 16 };
    Handle platforms[MOST], devices[MOST];
    unsigned platform_count = 0, count, tried = 0;
    if (driver.clGetPlatformIDs(MOST, platforms, &platform_count)) platform_count = 0;
    for (int takes_any = 0; takes_any < 2 && !tried; takes_any++)
        for (unsigned platform = 0; platform < platform_count && platform < MOST; platform++) {
            if (driver.clGetDeviceIDs(platforms[platform], takes_any ? 0xFFFFFFFF : CL_DEVICE_TYPE_GPU, MOST, devices, &count)) continue;
            for (unsigned number = 0; number < count && number < MOST; number++, tried++)
                if (!check_device(*chosen = devices[number], needs)) return 0;
        }
    return tried ? FAILED : fail("built for OpenCL, and its driver finds no device. Install the GPU's driver, and check it with clinfo.");
}
