// NVIDIA's driver, opened at run time, so that a program links and starts without one.

typedef void *Handle;
typedef struct { Handle function; unsigned blocks[3], threads[3], shared_bytes; void **arguments, **extra; } KernelNode;
typedef struct { size_t x, y; int memory; const void *host, *device, *array; size_t pitch; } RectangleEnd;
typedef struct { RectangleEnd source, target; size_t width, height; } RectangleCopy;
enum { MEMORY_TYPE = 2, IS_MANAGED = 8, HOST_MEMORY = 1, DEVICE_MEMORY = 2, UNIFIED_MEMORY = 4, WITHOUT_TIMING = 2, GENERATION_MAJOR = 75, GENERATION_MINOR = 76 };
enum { MOST_SHARED_BYTES = 8 };  // an attribute of a function

#define EACH_CALL(DO) \
    DO(cuInit, unsigned) DO(cuGetErrorString, int, const char **) \
    DO(cuDeviceGet, int *, int) DO(cuDeviceGetAttribute, int *, int, int) DO(cuDevicePrimaryCtxRetain, Handle *, int) \
    DO(cuCtxGetCurrent, Handle *) DO(cuCtxSetCurrent, Handle) DO(cuCtxGetDevice, int *) \
    DO(cuMemAlloc_v2, char **, size_t) DO(cuMemFree_v2, char *) DO(cuPointerGetAttribute, void *, int, const void *) \
    DO(cuMemcpyAsync, void *, const void *, size_t, Handle) DO(cuMemsetD8Async, void *, unsigned char, size_t, Handle) \
    DO(cuMemcpy2DAsync_v2, const RectangleCopy *, Handle) DO(cuEventElapsedTime, float *, Handle, Handle) \
    DO(cuStreamSynchronize, Handle) DO(cuStreamWaitEvent, Handle, Handle, unsigned) \
    DO(cuEventCreate, Handle *, unsigned) DO(cuEventRecord, Handle, Handle) DO(cuEventDestroy_v2, Handle) \
    DO(cuModuleLoadData, Handle *, const void *) DO(cuModuleGetFunction, Handle *, Handle, const char *) DO(cuModuleUnload, Handle) \
    DO(cuFuncSetAttribute, Handle, int, int) \
    DO(cuGraphCreate, Handle *, unsigned) DO(cuGraphDestroy, Handle) DO(cuGraphExecDestroy, Handle) \
    DO(cuGraphAddKernelNode, Handle *, Handle, const Handle *, size_t, const KernelNode *) \
    DO(cuGraphExecKernelNodeSetParams, Handle, Handle, const KernelNode *) \
    DO(cuGraphAddDependencies, Handle, const Handle *, const Handle *, size_t) \
    DO(cuGraphInstantiateWithFlags, Handle *, Handle, unsigned long long) DO(cuGraphLaunch, Handle, Handle)

#define AS_MEMBER(name, ...) int (*name)(__VA_ARGS__);
static struct {
    EACH_CALL(AS_MEMBER)
    AS_MEMBER(cuGraphAddDependencies_v2, Handle, const Handle *, const Handle *, const void *, size_t)  // since CUDA 12.3
    int is_open;
} driver;

static int fail_in_driver(const char *function, int status) {
    const char *cause = NULL;
    driver.cuGetErrorString(status, &cause);
    return fail("NVIDIA's driver fails in %s: %s. Check the GPU with nvidia-smi.", function, cause ? cause : "unknown error");
}

// Returns from its caller if the driver fails.
#define CALL(function, ...) do { \
    int status = driver.function(__VA_ARGS__); \
    if (status) return fail_in_driver(#function, status); \
} while (0)

static int open_driver(void) {
    if (driver.is_open) return 0;
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library) return fail("built for an NVIDIA GPU, and there is no driver (%s). Install it.", dlerror());
#define FIND(name, ...) \
    if (!(driver.name = dlsym(library, #name))) return fail("NVIDIA's driver lacks " #name ". Install one for CUDA 11.4 or later.");
    EACH_CALL(FIND)
    driver.cuGraphAddDependencies_v2 = dlsym(library, "cuGraphAddDependencies_v2");
    CALL(cuInit, 0);
    driver.is_open = 1;
    return 0;
}
