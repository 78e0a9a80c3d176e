// Makes this machine's OpenCL driver pass for another, as the variables that start with OTHER_ say. It prints each call
// that a test counts. A program finds it by OPENCL_PATH, and finds the functions that it lacks in the real driver.
#define _GNU_SOURCE
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl_ext.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#define REAL(name) ((__typeof__(name) *)dlsym(dlopen("libOpenCL.so.1", RTLD_NOW), #name))
#define NOTE(text) (getenv("OTHER_NOTES") && puts(text))

static cl_int give(const void *value, size_t bytes, size_t room, void *target, size_t *size) {
    if (size) *size = bytes;
    if (target && room < bytes) return CL_INVALID_VALUE;
    if (target) memcpy(target, value, bytes);
    return CL_SUCCESS;
}

#define TEXT(fact, variable) if (asked == fact && getenv(variable)) return give(getenv(variable), strlen(getenv(variable)) + 1, room, target, size);
#define NUMBER(fact, type, variable) if (asked == fact && getenv(variable)) return give(&(type){atol(getenv(variable))}, sizeof(type), room, target, size);

cl_int clGetDeviceInfo(cl_device_id device, cl_device_info asked, size_t room, void *target, size_t *size) {
    TEXT(CL_DEVICE_NAME, "OTHER_NAME") TEXT(CL_DRIVER_VERSION, "OTHER_DRIVER") TEXT(CL_DEVICE_VERSION, "OTHER_VERSION")
    TEXT(CL_DEVICE_EXTENSIONS, "OTHER_EXTENSIONS")
    NUMBER(CL_DEVICE_MAX_WORK_GROUP_SIZE, size_t, "OTHER_WORKGROUP") NUMBER(CL_DEVICE_IMAGE_SUPPORT, cl_bool, "OTHER_IMAGES")
    NUMBER(CL_DEVICE_IMAGE_MAX_BUFFER_SIZE, size_t, "OTHER_PIXELS") NUMBER(CL_DEVICE_MAX_MEM_ALLOC_SIZE, cl_ulong, "OTHER_BYTES")
    if (asked == CL_DEVICE_PAGE_SIZE_QCOM) return give(&(size_t){4096}, sizeof(size_t), room, target, size);
    return REAL(clGetDeviceInfo)(device, asked, room, target, size);
}

cl_int clEnqueueNDRangeKernel(cl_command_queue queue, cl_kernel kernel, cl_uint axes, const size_t *offset, const size_t *items,
                              const size_t *workgroup, cl_uint count, const cl_event *after, cl_event *event) {
    if (getenv("OTHER_WORKGROUP") && *workgroup > atol(getenv("OTHER_WORKGROUP"))) return CL_INVALID_WORK_GROUP_SIZE;
    return REAL(clEnqueueNDRangeKernel)(queue, kernel, axes, offset, items, workgroup, count, after, event);
}

// With OTHER_ABANDONED, commands of that type end as they do after a GPU's reset, which clFinish need not report.
cl_int clGetEventInfo(cl_event event, cl_event_info asked, size_t room, void *target, size_t *size) {
    cl_command_type type;
    REAL(clGetEventInfo)(event, CL_EVENT_COMMAND_TYPE, sizeof type, &type, NULL);
    if (asked == CL_EVENT_COMMAND_EXECUTION_STATUS && getenv("OTHER_ABANDONED") && type == atol(getenv("OTHER_ABANDONED")))
        return give(&(cl_int){CL_OUT_OF_RESOURCES}, sizeof(cl_int), room, target, size);
    return REAL(clGetEventInfo)(event, asked, room, target, size);
}

// OTHER_SOURCE goes between the prelude and the kernel, to stand for a faulty compiler.
cl_program clCreateProgramWithSource(cl_context context, cl_uint count, const char **texts, const size_t *lengths, cl_int *status) {
    NOTE("compiles");
    const char *changed[] = {texts[0], getenv("OTHER_SOURCE") ?: "\n", texts[1]};
    return REAL(clCreateProgramWithSource)(context, 3, changed, NULL, status);
}

cl_mem clCreateImage(cl_context context, cl_mem_flags flags, const cl_image_format *format, const cl_image_desc *shape, void *data, cl_int *status) {
    NOTE("makes an image");
    return REAL(clCreateImage)(context, flags, format, shape, data, status);
}

// A second mapping of the descriptor, so that nothing works through the caller's.
static cl_mem over_descriptor(cl_context context, int descriptor, size_t bytes, cl_int *status) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    return REAL(clCreateBuffer)(context, CL_MEM_USE_HOST_PTR, bytes, memory, status);
}

cl_mem clCreateBuffer(cl_context context, cl_mem_flags flags, size_t bytes, void *data, cl_int *status) {
    NOTE("makes a buffer");
    if (!(flags & CL_MEM_EXT_HOST_PTR_QCOM)) return REAL(clCreateBuffer)(context, flags, bytes, data, status);
    cl_mem_ion_host_ptr *outside = data;
    if (!(flags & CL_MEM_USE_HOST_PTR) || outside->ext_host_ptr.allocation_type != CL_MEM_ION_HOST_PTR_QCOM) return NULL;
    return over_descriptor(context, outside->ion_filedesc, bytes, status);
}

cl_mem clImportMemoryARM(cl_context context, cl_mem_flags flags, const cl_import_properties_arm *properties, void *memory, size_t bytes, cl_int *status) {
    if (properties[0] != CL_IMPORT_TYPE_ARM || properties[1] != CL_IMPORT_TYPE_DMA_BUF_ARM || properties[2]) return NULL;
    return over_descriptor(context, *(int *)memory, bytes, status);
}

void *clGetExtensionFunctionAddressForPlatform(cl_platform_id platform, const char *name) {
    return strcmp(name, "clImportMemoryARM") ? NULL : clImportMemoryARM;
}

cl_int clEnqueueWriteBuffer(cl_command_queue queue, cl_mem buffer, cl_bool waits, size_t offset, size_t bytes, const void *data, cl_uint count,
                            const cl_event *after, cl_event *event) {
    NOTE("uploads");
    return REAL(clEnqueueWriteBuffer)(queue, buffer, waits, offset, bytes, data, count, after, event);
}

cl_int clEnqueueCopyBuffer(cl_command_queue queue, cl_mem source, cl_mem target, size_t from, size_t to, size_t bytes, cl_uint count,
                           const cl_event *after, cl_event *event) {
    NOTE("copies");
    return REAL(clEnqueueCopyBuffer)(queue, source, target, from, to, bytes, count, after, event);
}
