// Lets a library's caller give a step its own cl_mem or DMA-BUF. Each gets an address, as opencl_memory.c describes.

enum {
    CL_IMPORT_TYPE_ARM = 0x40B2, CL_IMPORT_TYPE_DMA_BUF_ARM = 0x40B4, CL_MEM_EXT_HOST_PTR_QCOM = 1 << 29,
    CL_DEVICE_EXT_MEM_PADDING_IN_BYTES_QCOM = 0x40A0, CL_DEVICE_PAGE_SIZE_QCOM = 0x40A1, CL_MEM_HOST_UNCACHED_QCOM = 0x40A4,
    CL_MEM_ION_HOST_PTR_QCOM = 0x40A8, CL_MEM_DMABUF_HOST_PTR_QCOM = 0x411D,
};

enum { WIDEST_LOAD = 16 };  // bytes

static uint64_t fact_of_buffer(Handle buffer, unsigned fact) {
    uint64_t number = 0;
    driver.clGetMemObjectInfo(buffer, fact, sizeof number, &number, NULL);
    return number;
}

// The instance keeps a reference to the buffer until it is closed.
static int share_buffer(Device *device, Handle buffer, void **address) {
    Memory *memory = &device->memory;
    Shared *shared = memory->shared;
    for (; shared < memory->shared + memory->shared_count; shared++)
        if (shared->part.buffer == buffer) return *address = address_of_shared(shared), 0;
    if (!buffer || fact_of_buffer(buffer, CL_MEM_TYPE) != CL_MEM_OBJECT_BUFFER) return fail("that cl_mem is not a buffer. Give one from clCreateBuffer.");
    if ((Handle)fact_of_buffer(buffer, CL_MEM_CONTEXT) != memory->context)
        return fail("that cl_mem belongs to another context. Open the model on a queue of the same context.");
    if (memory->shared_count == MOST_SHARED) return fail("it shares %ld buffers already. Share each once, and use it again.", (long)MOST_SHARED);
    shared->part.bytes = fact_of_buffer(buffer, CL_MEM_SIZE);
    if (!(shared->reserved = malloc(shared->part.bytes + 1))) return fail_for_memory();
    driver.clRetainMemObject(shared->part.buffer = buffer);
    // The kernels load aligned vectors, and a buffer over the caller's own memory is only as aligned as that is.
    uint64_t flags = fact_of_buffer(buffer, CL_MEM_FLAGS);
    int is_aligned = flags & CL_MEM_EXT_HOST_PTR_QCOM || fact_of_buffer(buffer, CL_MEM_HOST_PTR) % WIDEST_LOAD == 0;
    shared->can_be_read_in_place = is_aligned && !(flags & CL_MEM_WRITE_ONLY);
    return memory->shared_count++, *address = address_of_shared(shared), 0;
}

static Handle imported_by_arm(const Memory *memory, int descriptor, size_t bytes) {
    if (!has_extension(memory->gpu, "cl_arm_import_memory_dma_buf")) return NULL;
    Handle (*import)(Handle, uint64_t, const long *, void *, size_t, int *) =
        driver.clGetExtensionFunctionAddressForPlatform((Handle)number_of(memory->gpu, CL_DEVICE_PLATFORM), "clImportMemoryARM");
    long properties[] = {CL_IMPORT_TYPE_ARM, CL_IMPORT_TYPE_DMA_BUF_ARM, 0};
    return import ? import(memory->context, CL_MEM_READ_WRITE, properties, &descriptor, bytes, NULL) : NULL;
}

// The driver wants whole pages, and may read some bytes past the end of the buffer that it makes.
static Handle imported_by_qualcomm(const Memory *memory, int descriptor, void *mapped, size_t bytes) {
    int is_recent = has_extension(memory->gpu, "cl_qcom_dmabuf_host_ptr");
    if (!is_recent && !has_extension(memory->gpu, "cl_qcom_ion_host_ptr")) return NULL;
    uint64_t page = number_of(memory->gpu, CL_DEVICE_PAGE_SIZE_QCOM), padding = number_of(memory->gpu, CL_DEVICE_EXT_MEM_PADDING_IN_BYTES_QCOM);
    if (!page || (uintptr_t)mapped % page || (bytes + page - 1) / page * page < bytes + padding) return NULL;
    struct { unsigned kind, caching; int descriptor; void *mapped; } outside = {
        is_recent ? CL_MEM_DMABUF_HOST_PTR_QCOM : CL_MEM_ION_HOST_PTR_QCOM, CL_MEM_HOST_UNCACHED_QCOM, descriptor, mapped};
    return driver.clCreateBuffer(memory->context, CL_MEM_READ_WRITE | CL_MEM_USE_HOST_PTR | CL_MEM_EXT_HOST_PTR_QCOM, bytes, &outside, NULL);
}

// Where the driver cannot import it, steps copy from the caller's mapping, as from any of the host's memory.
static int share_dma_buf(Device *device, int descriptor, void *mapped, size_t bytes, void **address) {
    if (descriptor < 0 || !mapped || !bytes) return fail("a DMA-BUF needs its descriptor, its mapping and its size. Give all three.");
    Handle buffer = imported_by_arm(&device->memory, descriptor, bytes) ?: imported_by_qualcomm(&device->memory, descriptor, mapped, bytes);
    if (!buffer) return *address = mapped, 0;
    int status = share_buffer(device, buffer, address);
    driver.clReleaseMemObject(buffer);
    return status;
}
