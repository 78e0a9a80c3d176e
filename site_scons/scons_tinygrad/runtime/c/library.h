// What a model's library starts with. package/library.py makes one translation unit of the runtime and the model.
// No name in the runtime ends as a public one does, so none can collide with a model's.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>
#include <utime.h>

// A shared library that is linked from an archive must reach its own copy, whatever else the process has of that name.
#if IS_ARCHIVE && defined(__ELF__)
#define EXPORTED __attribute__((visibility("protected")))
#else
#define EXPORTED __attribute__((visibility("default")))
#endif
// The plain name is for dlsym and other languages. The header links to the sealed one, which no other model has.
#define PUBLIC(result, name, parameters, work) \
    EXPORTED result PLAIN(name) parameters { return work; } \
    EXPORTED result SEALED(name) parameters { return work; }

#ifdef __APPLE__
enum { on_macos = 1 };
#define READ_ONLY "__TEXT,__const"
#define EXECUTABLE "__TEXT,__text,regular,pure_instructions"
#else
enum { on_macos = 0 };
#define READ_ONLY ".rodata.model,\"a\""
#define EXECUTABLE ".text.model,\"ax\""
#endif
// A file's bytes, at the start of a page, where the system maps them once for all processes.
#define INCLUDE_BYTES(name, file, section) \
    __asm__(".pushsection " section "\n.p2align 12\nincluded." #name ":\n.incbin \"" file "\"\n.zero 64\n.popsection"); \
    extern __attribute__((visibility("hidden"))) const char name[] __asm__("included." #name);

typedef struct { const char *name; unsigned leaf, subleaf, word, bit, registers; } Feature;

// A function that runs a step. Each of its variants takes a span of sizes for each side. Those with ranges come last.
typedef struct { const char *field, *sizes, *if_too_large; } Side;
typedef struct { int64_t low, high, step; } Span;
typedef struct { long first_variant, variant_count, pointer_count, side_count, ranged_count; const Side *sides; const Span *spans; } Entry;

// How a test vector fills an input, as verify/samples.py does. Only a port whose shape varies has a `shape`.
typedef enum { GIVEN, BYTES, SIGNED_FLOATS, POSITIVE_FLOATS, INDICES, BITS, ONES } Filling;
typedef struct { int port; Filling filling; const char *text; long length; const int64_t *shape; } Source;  // the text seeds it, or is its bytes
typedef struct { int port; long stride, count, may_differ; const double (*values_and_limits)[2]; const int64_t *shape; } Expectation;
typedef struct { const Source *sources; const Expectation *expectations; int source_count, expectation_count, variant; } Vector;
