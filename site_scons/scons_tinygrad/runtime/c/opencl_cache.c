// Keeps the binaries that the driver has compiled for a Program in one file, in the folder that cache/folder.py names.
//
// The file is a run of words: a checksum of the rest, the Key, and for each kernel its number of bytes and those bytes.
// One that is damaged, or is for another driver, counts as missing. No failure here is an error.

enum { CACHE_FORMAT = 1, PATH_BYTES = 4096, MOST_CACHED_BYTES = 1 << 30, MOST_DEVICES = 64 };

// All that a binary depends on. It has no padding, and its texts end in zeros, so that it can be compared whole.
typedef struct { long format, has_images; char sources[64]; Text platform, device, device_version, driver_version; } Key;
typedef struct { Key key; char path[PATH_BYTES]; long *words, *next, *end; } Cache;

static uint64_t hash_of(const void *data, long bytes) {  // FNV-1a
    uint64_t hash = 0xCBF29CE484222325;
    for (long place = 0; place < bytes; place++) hash = (hash ^ ((const uint8_t *)data)[place]) * 0x100000001B3;
    return hash;
}

static char *with_text(char *end, const char *text, long length) { return (char *)memcpy(end, text, length) + length; }

static char *with_digits(char *end, uint64_t number) {
    for (int shift = 60; shift >= 0; shift -= 4) *end++ = "0123456789abcdef"[number >> shift & 15];
    return end;
}

static const char *variable(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static void name_cache_file(Cache *cache) {
    const char *start = variable("TINYGRAD_CACHE"), *rest = "";
    if (start && start[0] == '~' && start[1] == '/') rest = start + 1, start = variable("HOME");
    else if (!start && (start = variable("XDG_CACHE_HOME"))) rest = "/scons-tinygrad";
    else if (!start && (!access("/AGNOS", 0) || !access("/TICI", 0))) start = "/data/scons-tinygrad-cache";
    else if (!start && (start = variable("HOME"))) rest = on_macos ? "/Library/Caches/scons-tinygrad" : "/.cache/scons-tinygrad";
    if (!start || strlen(start) + strlen(rest) > PATH_BYTES - 128) return;
    char *end = with_text(with_text(with_text(cache->path, start, strlen(start)), rest, strlen(rest)), "/opencl/", 8);
    with_digits(with_text(end, cache->key.sources, 48), hash_of(&cache->key, sizeof(Key)));
}

// The cache starts as zeros.
static void read_cache(Cache *cache, Handle gpu, const char *digest, long has_images) {
    Key *key = &cache->key;
    key->format = CACHE_FORMAT, key->has_images = has_images, memcpy(key->sources, digest, sizeof key->sources);
    driver.clGetPlatformInfo((Handle)number_of(gpu, CL_DEVICE_PLATFORM), CL_PLATFORM_VERSION, sizeof(Text), key->platform.text, NULL);
    key->device = text_of(gpu, CL_DEVICE_NAME);
    key->device_version = text_of(gpu, CL_DEVICE_VERSION), key->driver_version = text_of(gpu, CL_DRIVER_VERSION);
    name_cache_file(cache);
    FILE *file = fopen(cache->path, "rbe");
    if (!file) return;
    long bytes = fseek(file, 0, SEEK_END) ? 0 : ftell(file), *words = NULL;
    if (bytes >= (long)(sizeof(long) + sizeof(Key)) && bytes <= MOST_CACHED_BYTES) cache->words = words = calloc(1, bytes);
    if (words && !fseek(file, 0, SEEK_SET) && fread(words, bytes, 1, file) && (uint64_t)words[0] == hash_of(words + 1, bytes - sizeof(long))
        && !memcmp(words + 1, key, sizeof(Key))) {
        cache->next = words + 1 + sizeof(Key) / sizeof(long), cache->end = words + bytes / sizeof(long);
        utime(cache->path, NULL);  // the least recently used are pruned first
    }
    fclose(file);
}

static long words_for(long bytes) { return (bytes + sizeof(long) - 1) / sizeof(long); }

// Returns the next kernel's binary, or NULL.
static const char *next_binary(Cache *cache, size_t *bytes) {
    long *record = cache->next;
    if (record == cache->end || *record <= 0 || *record > MOST_CACHED_BYTES || words_for(*record) >= cache->end - record) return NULL;
    *bytes = *record, cache->next += 1 + words_for(*record);
    return (const char *)(record + 1);
}

// Returns the size of a program's binary for one of its context's devices, or 0. It is copied to the target, if there is one.
static size_t copy_binary(Handle program, Handle gpu, void *target) {
    Handle devices[MOST_DEVICES] = {0};
    size_t sizes[MOST_DEVICES];
    void *targets[MOST_DEVICES] = {0};
    unsigned count = 0, own = 0;
    if (driver.clGetProgramInfo(program, CL_PROGRAM_NUM_DEVICES, sizeof count, &count, NULL) || count > MOST_DEVICES) return 0;
    driver.clGetProgramInfo(program, CL_PROGRAM_DEVICES, count * sizeof(Handle), devices, NULL);
    while (own < count && devices[own] != gpu) own++;
    if (own == count || driver.clGetProgramInfo(program, CL_PROGRAM_BINARY_SIZES, count * sizeof(size_t), sizes, NULL)) return 0;
    targets[own] = target;
    return target && driver.clGetProgramInfo(program, CL_PROGRAM_BINARIES, count * sizeof(void *), targets, NULL) ? 0 : sizes[own];
}

// Other processes see the old file or the new one, and never a part.
static void replace_file(const char *path, const void *data, long bytes) {
    char own[PATH_BYTES] = {0};
    for (const char *end = path + 1; *end; end++)
        if (*end == '/') memcpy(own, path, end - path), mkdir(own, 0755);
    with_digits(with_text(with_text(own, path, strlen(path)), ".", 1), (uintptr_t)data << 16 ^ getpid());
    FILE *file = fopen(own, "wbxe");
    if (!file) return;
    int is_whole = fwrite(data, bytes, 1, file);
    if (fclose(file) || !is_whole || rename(own, path)) remove(own);
}

static void write_cache(const Cache *cache, Handle gpu, const Handle *programs, long count) {
    if (!*cache->path) return;
    long first = 1 + sizeof(Key) / sizeof(long), total = first;
    for (long number = 0; number < count; number++) total += 1 + words_for(copy_binary(programs[number], gpu, NULL));
    long *words = calloc(total, sizeof(long)), *record = words + first, copied = 0;
    for (; words && copied < count && (*record = copy_binary(programs[copied], gpu, record + 1)); copied++) record += 1 + words_for(*record);
    if (words && copied == count) {
        memcpy(words + 1, &cache->key, sizeof(Key));
        words[0] = hash_of(words + 1, (total - 1) * sizeof(long));
        replace_file(cache->path, words, total * sizeof(long));
    }
    free(words);
}
