// What the runtime uses of the C library, declared by hand for a pickle, whose one machine code serves Linux and macOS.
// runtime/binding.py finds each function by name. None takes variable arguments, which those systems pass differently.

typedef __SIZE_TYPE__ size_t;
typedef __UINTPTR_TYPE__ uintptr_t;
typedef __INT8_TYPE__ int8_t;
typedef __UINT8_TYPE__ uint8_t;
typedef __INT16_TYPE__ int16_t;
typedef __UINT16_TYPE__ uint16_t;
typedef __INT32_TYPE__ int32_t;
typedef __UINT32_TYPE__ uint32_t;
typedef __INT64_TYPE__ int64_t;
typedef __UINT64_TYPE__ uint64_t;
#define NULL ((void *)0)

static int on_macos;
#define CLOCK_MONOTONIC (on_macos ? 6 : 1)
#define SIG_SETMASK (on_macos ? 3 : 2)
enum { RTLD_NOW = 2, SEEK_SET = 0, SEEK_END = 2, SCHED_RESET_ON_FORK = 0x40000000 };

// Each of these is at least as large as either system's own.
typedef struct { _Alignas(16) char opaque[128]; } pthread_mutex_t, pthread_cond_t, sigset_t;
struct sched_param { int sched_priority; char opaque[60]; };
struct timespec { long tv_sec, tv_nsec; };
typedef void *pthread_t;
typedef int pid_t;
typedef struct FILE FILE;
#define PTHREAD_MUTEX_INITIALIZER {0}  // Linux's. Only cuda.c uses it

void *calloc(size_t, size_t), *memcpy(void *, const void *, size_t), *memset(void *, int, size_t);
void free(void *);
int posix_memalign(void **, size_t, size_t), clock_gettime(int, struct timespec *), sigfillset(sigset_t *);
char *strerror(int), *dlerror(void);
void *dlopen(const char *, int), *dlsym(void *, const char *);
pid_t getpid(void);
pthread_t pthread_self(void);
int pthread_create(pthread_t *, const void *, void *(*)(void *), void *), pthread_join(pthread_t, void **);
int pthread_mutex_init(pthread_mutex_t *, const void *), pthread_mutex_destroy(pthread_mutex_t *);
int pthread_mutex_lock(pthread_mutex_t *), pthread_mutex_unlock(pthread_mutex_t *);
int pthread_cond_init(pthread_cond_t *, const void *), pthread_cond_destroy(pthread_cond_t *);
int pthread_cond_wait(pthread_cond_t *, pthread_mutex_t *), pthread_cond_broadcast(pthread_cond_t *);
int pthread_sigmask(int, const sigset_t *, sigset_t *);
int pthread_getschedparam(pthread_t, int *, struct sched_param *), pthread_setschedparam(pthread_t, int, const struct sched_param *);
int sched_getscheduler(pid_t), sched_getparam(pid_t, struct sched_param *);
int memcmp(const void *, const void *, size_t), usleep(unsigned), access(const char *, int), mkdir(const char *, unsigned);
int fseek(FILE *, long, int), fclose(FILE *), rename(const char *, const char *), remove(const char *), utime(const char *, const void *);
size_t strlen(const char *), fread(void *, size_t, size_t, FILE *), fwrite(const void *, size_t, size_t, FILE *);
char *getenv(const char *), *strstr(const char *, const char *);
FILE *fopen(const char *, const char *);
long ftell(FILE *);
