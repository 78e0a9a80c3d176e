// Finds, maps and checks the weights of a library that keeps them in a file, which package/weights_file.py describes.
// The library's own source defines WEIGHTS_FILE, which is the file's name, with WEIGHT_BYTES and WEIGHTS_CHECKSUM.

#ifndef WEIGHTS_FILE
// The weights are inside the library, so there is nothing to find or to check.
typedef struct { const char *weights; } WeightsFile;
static int open_weights_file(WeightsFile *file, const char *path) { return file->weights = weights, 0; }
static int check_unwritten(const WeightsFile *file) { return 0; }
static void close_weights_file(WeightsFile *file) {}
#else
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sys/mman.h>
#include <sys/stat.h>

enum { WEIGHTS_FORMAT = 1, HEADER_BYTES = 4096, SPARE_BYTES = 64 };
static const long WEIGHT_WORDS = WEIGHT_BYTES / 8, FILE_BYTES = HEADER_BYTES + WEIGHT_BYTES + SPARE_BYTES;

typedef struct { char magic[8]; uint64_t format, weight_bytes, checksum; } WeightsHeader;
typedef struct { const char *weights; int is_open, descriptor; struct stat status; } WeightsFile;

#ifdef __APPLE__
#define st_mtim st_mtimespec
static int read_status(int descriptor, struct stat *status) { return fstat(descriptor, status); }

static int find_own_file(char path[PATH_MAX]) {
    Dl_info found;
    return !dladdr(description, &found) || !realpath(found.dli_fname, path);
}
#else
#include <sys/syscall.h>

// The name by which a program links to glibc's fstat changed in version 2.33, and an archive must link on both sides of that.
static int read_status(int descriptor, struct stat *status) { return syscall(SYS_fstat, descriptor, status); }

// Gives the path of the program or shared library that holds this code. Unlike dladdr, the kernel gives it whole, so it
// holds after a change of folder.
static int find_own_file(char path[PATH_MAX]) {
    FILE *mappings = fopen("/proc/self/maps", "re");
    if (!mappings) return FAILED;
    char *line = NULL, *rest;
    size_t room = 0;
    int status = FAILED;
    while (status && getline(&line, &room, mappings) > 0) {
        uintptr_t start = strtoul(line, &rest, 16), end = strtoul(rest + 1, &rest, 16);
        if (start <= (uintptr_t)description && (uintptr_t)description < end && (rest = strchr(rest, '/')))
            snprintf(path, PATH_MAX, "%s", rest), status = 0;
    }
    free(line), fclose(mappings);
    return status;
}
#endif

static uint64_t checksum_of(const uint64_t *words) {
    uint64_t sum = 0, place = 0;
    for (long number = 0; number < WEIGHT_WORDS; number++) {
        uint64_t mixed = words[number] + (place += 0x9E3779B97F4A7C15);
        mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9;
        mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB;
        sum += mixed ^ mixed >> 31;
    }
    return sum;
}

// A long path loses its start, so that the message has room for the remedy.
static int refuse_weights(const char *path, const char *cause) {
    long excess = (long)strlen(path) - 200;
    return fail("%s%s: %s. Put the file of weights that was built with this library there.", excess > 0 ? "..." : "", path + (excess > 0 ? excess : 0), cause);
}

static int map_weights(WeightsFile *file, const char *path) {
    // Without O_NONBLOCK, a path that names a pipe would hang the program.
    file->is_open = (file->descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)) >= 0;
    if (!file->is_open || read_status(file->descriptor, &file->status)) return refuse_weights(path, strerror(errno));
    WeightsHeader header;
    if (pread(file->descriptor, &header, sizeof header, 0) != sizeof header || memcmp(header.magic, "STGWGHT", 8))
        return refuse_weights(path, "this is not a file of weights");
    if (header.format != WEIGHTS_FORMAT) return refuse_weights(path, "another version of scons-tinygrad wrote these weights");
    if (header.weight_bytes != WEIGHT_BYTES || header.checksum != WEIGHTS_CHECKSUM) return refuse_weights(path, "these are the weights of another build");
    if (file->status.st_size != FILE_BYTES) return refuse_weights(path, file->status.st_size < FILE_BYTES ? "the weights are cut short" : "the weights are damaged");
    const char *mapped = mmap(NULL, FILE_BYTES, PROT_READ, MAP_PRIVATE, file->descriptor, 0);
    if (mapped == MAP_FAILED) return fail("cannot map its weights (%s). Close other models, or move the file to a local disk.", strerror(errno));
    file->weights = mapped + HEADER_BYTES;
    // This also brings every page in now, and not in a step.
    return checksum_of((const uint64_t *)file->weights) != WEIGHTS_CHECKSUM && refuse_weights(path, "the weights are damaged");
}

// With no path, the file lies beside the one that holds this code. The caller closes it even if this fails.
static int open_weights_file(WeightsFile *file, const char *path) {
    if (path) return map_weights(file, path);
    char beside[PATH_MAX + sizeof WEIGHTS_FILE];
    if (find_own_file(beside)) return fail("cannot tell where this program lies, and so where its weights do. Open it with their path.");
    strcpy(strrchr(beside, '/') + 1, WEIGHTS_FILE);
    return map_weights(file, beside);
}

// The pages are the system's cache of the file, so `cp` onto it would change them. A rename leaves them as they were.
static int check_unwritten(const WeightsFile *file) {
    struct stat now;
    if (!file->is_open) return 0;
    if (!read_status(file->descriptor, &now) && now.st_size == FILE_BYTES && !memcmp(&now.st_mtim, &file->status.st_mtim, sizeof now.st_mtim)) return 0;
    return fail("its file of weights was written to while the model was open. Open it again, and replace that file with `mv`, not with `cp`.");
}

static void close_weights_file(WeightsFile *file) {
    if (file->weights) munmap((char *)file->weights - HEADER_BYTES, FILE_BYTES);
    if (file->is_open) close(file->descriptor);
    file->weights = NULL, file->is_open = 0;
}
#endif
