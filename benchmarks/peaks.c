// The most that one core can do. Each function returns how many operations or bytes it got through.

#if defined(__AVX512F__)
enum { BYTES = 64 };
#elif defined(__AVX__)
enum { BYTES = 32 };
#else
enum { BYTES = 16 };
#endif
enum { SUMS = 12, STEPS = 10 * 1000 * 1000 };  // enough sums to hide an instruction's latency
typedef float Floats __attribute__((vector_size(BYTES)));

#ifdef __x86_64__
#define IN_A_REGISTER "+v"
#else
#define IN_A_REGISTER "+w"
#endif
#define EACH_SUM _Pragma("GCC unroll 12") for (int sum = 0; sum < SUMS; sum++)

double floats(void) {
    Floats sums[SUMS] = {0}, factor = {0};
    __asm__ volatile("" : IN_A_REGISTER(factor));
    for (long step = 0; step < STEPS; step++) EACH_SUM {
        sums[sum] = sums[sum] * factor + factor;
        __asm__ volatile("" : IN_A_REGISTER(sums[sum]));
    }
    return 2.0 * STEPS * SUMS * BYTES / sizeof(float);
}

#ifdef __AVX512VNNI__
double bytes(void) {
    Floats sums[SUMS] = {0}, factor = {0};
    for (long step = 0; step < STEPS; step++) EACH_SUM __asm__ volatile("vpdpbusd %1, %1, %0" : "+v"(sums[sum]) : "v"(factor));
    return 2.0 * STEPS * SUMS * BYTES;
}
#endif

double reading(const char *memory, long size) {
    for (long place = 0; place < size; place += 64) {
        __builtin_prefetch(memory + place + 4096, 0, 2);
        (void)*(const volatile char *)(memory + place);
    }
    return size;
}
