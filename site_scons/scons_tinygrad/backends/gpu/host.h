// What prelude.h describes, on this machine's CPU, so that a kernel's own source can be checked with no GPU.
// The threads of a cluster are coroutines. One runs until it needs the others, and then hands over to the next.

enum { STACK_BYTES = (32 << 10) + 192, LARGEST_TILE = 64, MOST_COPIES = 256, ALL_THREADS = CLUSTER * THREADS };
typedef VECTOR_OF(f32, 8) Floats;

// Bytes are multiplied as floats too, in which the sums of one step are exact. A fragment of them fills two vectors.
enum { PARTS = IN_A_FRAGMENT / 8 };
#define AS_FLOATS(type, fragment, part) \
    ({ typedef VECTOR_OF(type, 8) Part; __builtin_convertvector(((const Part *)&(fragment))[part], Floats); })

// A lane may put down its next share while others still read the last, so there are two of these, used alternately.
typedef struct {
    Floats rows[LARGEST_TILE][4 * PARTS], columns[LARGEST_TILE][4 * PARTS];
    u64 words[32];
} Exchange;

typedef struct {
    Exchange exchanges[2];
    Floats shared[CLUSTER][SHARED_BYTES / sizeof(Floats) + 1];
    void **operands;
    unsigned first_block, end_block, starting;
    void *paused[ALL_THREADS + 1];  // each thread's stack pointer, and the caller's
    _Alignas(16) char stacks[ALL_THREADS][STACK_BYTES];
} Machine;

typedef struct { const void *source; u32 place, group; } Copy;

typedef struct {
    Machine *machine;
    unsigned block, number, exchanges;
    unsigned started, landed, groups;  // of copies to shared memory, which host_staging.h makes
    Copy *copies;
} Thread;

static void run_kernel(Thread *self, void **operands);
static void start_thread(void **from, void **to, Machine *machine);
static void switch_stacks(void **from, void **to, Machine *machine);

#ifdef __x86_64__
enum { SAVED_WORDS = 8, RETURN_ADDRESS = 6 };
#else
enum { SAVED_WORDS = 20, RETURN_ADDRESS = 11 };
#endif

// The first thing in the code. The caller gives memory for a Machine, aligned to a page.
// A cluster belongs to the call that has its first block.
void run_blocks(Machine *machine, void **operands, unsigned first_block, unsigned end_block) {
    if (!COOPERATES) {
        for (Thread self = {machine, first_block}; self.block < end_block; self.block++)
            for (self.number = 0; self.number < THREADS; self.number++) run_kernel(&self, operands);
        return;
    }
    machine->operands = operands, machine->starting = 0;
    machine->first_block = (first_block + CLUSTER - 1) / CLUSTER * CLUSTER;
    machine->end_block = (end_block + CLUSTER - 1) / CLUSTER * CLUSTER;
    if (machine->first_block == machine->end_block) return;
    for (int thread = 0; thread < ALL_THREADS; thread++) {
        void **saved = (void **)(machine->stacks[thread] + STACK_BYTES) - SAVED_WORDS;
        saved[RETURN_ADDRESS] = start_thread;
        machine->paused[thread] = saved;
    }
    switch_stacks(&machine->paused[ALL_THREADS], &machine->paused[0], machine);
}

// Saves the registers that a function must keep, and takes up those of another stack. The third argument passes through.
static __attribute__((naked, noinline)) void switch_stacks(void **from, void **to, Machine *machine) {
#ifdef __x86_64__
    asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
        "mov %rsp, (%rdi); mov (%rsi), %rsp;"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
#else
#define PAIRS(op) \
    op " x19, x20, [sp]\n" op " x21, x22, [sp, 16]\n" op " x23, x24, [sp, 32]\n" op " x25, x26, [sp, 48]\n" \
    op " x27, x28, [sp, 64]\n" op " x29, x30, [sp, 80]\n" op " d8, d9, [sp, 96]\n" op " d10, d11, [sp, 112]\n" \
    op " d12, d13, [sp, 128]\n" op " d14, d15, [sp, 144]\n"
    asm("sub sp, sp, 160\n" PAIRS("stp") "mov x9, sp\n str x9, [x0]\n ldr x9, [x1]\n mov sp, x9\n" PAIRS("ldp")
        "add sp, sp, 160\n ret");
#endif
}

INLINE unsigned place_in_cluster(Thread *self) { return self->block % CLUSTER * THREADS + self->number; }

INLINE void hand_over(Thread *self, unsigned next) {
    switch_stacks(&self->machine->paused[place_in_cluster(self)], &self->machine->paused[next], self->machine);
}

// Returns when all of a run of `count` threads have come as far. The first of them is the first to return.
INLINE void await_others(Thread *self, unsigned count) {
    unsigned place = place_in_cluster(self);
    hand_over(self, place / count * count + (place + 1) % count);
}

static void start_thread(void **from, void **to, Machine *machine) {
    Copy copies[MOST_COPIES];
    unsigned place = machine->starting++;
    for (unsigned block = machine->first_block + place / THREADS; block < machine->end_block; block += CLUSTER) {
        Thread self = {machine, block, place % THREADS, .copies = copies};
        run_kernel(&self, machine->operands);
        flag is_last = block + 1 == machine->end_block && self.number + 1 == THREADS;
        hand_over(&self, is_last ? ALL_THREADS : (place + 1) % ALL_THREADS);
    }
}

#define KERNEL(name, ...) \
    INLINE void kernel(Thread *self, __VA_ARGS__); \
    static void run_kernel(Thread *self, void **operands) { kernel(self, EACH_OF(operands)); } \
    INLINE void kernel(Thread *self, __VA_ARGS__)
#define BLOCK (self->block)
#define THREAD (self->number)
#define ROLLED(index, count) _Pragma("nounroll") for (int index = 0; index < (count); index++)
// Unrolled, a float32 product keeps its sums in registers and runs five times as fast. Light kernels would only compile slower.
#ifdef IS_HEAVY
#define EACH(index, count) _Pragma("unroll") for (int index = 0; index < (count); index++)
#else
#define EACH(index, count) for (int index = 0; index < (count); index++)
#endif
#define ALIGNED(address, bytes) ({ __auto_type checked = address; if ((u64)checked % (bytes)) __builtin_trap(); checked; })
#define SHARED ((void *)self->machine->shared[BLOCK % CLUSTER])
#define BARRIER() await_others(self, THREADS)
#define CLUSTER_BARRIER() await_others(self, ALL_THREADS)
#define IN_BLOCK(rank, address) ((__typeof__(address))((char *)self->machine->shared[rank] + ((char *)(address) - (char *)SHARED)))
#define AWAIT_OPERANDS()
#define FETCH_TO_CACHE(address, bytes) ALIGNED(address, 16)

INLINE Exchange *next_exchange(Thread *self) { return &self->machine->exchanges[self->exchanges++ % 2]; }
INLINE void await_warp(Thread *self) { await_others(self, 32); }

#define SHUFFLE(x, mask) ({ \
    Exchange *exchange = next_exchange(self); \
    *(__typeof__(x) *)&exchange->words[LANE] = x; \
    await_warp(self); \
    *(__typeof__(x) *)&exchange->words[LANE ^ (mask)]; \
})

INLINE Floats terms_of(const Floats *row, const Floats *column) {
    Floats terms = row[0] * column[0];
    _Pragma("unroll") for (int part = 1; part < 4 * PARTS; part++) terms += row[part] * column[part];
    return terms;
}

// Neighbours are added up, within each half: those of the first, then those of the second.
INLINE Floats in_pairs(Floats first, Floats second) {
    return __builtin_shufflevector(first, second, 0, 2, 8, 10, 4, 6, 12, 14) +
           __builtin_shufflevector(first, second, 1, 3, 9, 11, 5, 7, 13, 15);
}

#ifdef GFX
// As AMD's instruction goes by lanes. On gfx11 each half of the warp has whole lines; on gfx12 the two share the depth.
static __attribute__((noinline)) void matrix_step(
    Thread *self, int m, int n, Sums *sums, const Fragment *left, const Fragment *right
) {
    Exchange *exchange = next_exchange(self);
    unsigned line = LANE % 16, half = LANE / 16;
    ROLLED(i, 2 * m)
        exchange->rows[i / 2 * 16 + line][2 * half + i % 2] = __builtin_convertvector((Halves)left[i], Floats);
    ROLLED(j, n)
        exchange->columns[j / 2 * 16 + line][2 * half + j % 2] = __builtin_convertvector((Halves)right[j], Floats);
    await_warp(self);
    ROLLED(i, m) ROLLED(j, n) {
        const Floats *row = exchange->rows[16 * i + line];
        Floats terms[4];
        EACH(place, 4) {
            int sum = j % 2 * 4 + place;
            const Floats *column = exchange->columns[j / 2 * 16 + (GFX == 11 ? 2 * sum + half : 8 * half + sum)];
            terms[place] = GFX == 11 ? row[2 * half] * column[2 * half] + row[2 * half + 1] * column[2 * half + 1]
                                     : terms_of(row, column);
        }
        Floats halves = in_pairs(in_pairs(terms[0], terms[1]), in_pairs(terms[2], terms[3]));
        sums[i * n + j] += halves.lo + halves.hi;
    }
}
#else
static __attribute__((noinline)) void matrix_step(
    Thread *self, int m, int n, Sums *sums, const Fragment *left, const Fragment *right
) {
    Exchange *exchange = next_exchange(self);
    unsigned g = LANE / 4, q = LANE % 4;
    ROLLED(part, PARTS) {
        ROLLED(i, 2 * m) exchange->rows[8 * i + g][4 * part + q] = AS_FLOATS(LEFT_TYPE, left[i], part);
        ROLLED(j, n) exchange->columns[n * g + j][4 * part + q] = AS_FLOATS(Right, right[j], part);
    }
    await_warp(self);
    ROLLED(i, m) ROLLED(j, n) {
        const Floats *upper = exchange->rows[16 * i + g], *lower = exchange->rows[16 * i + 8 + g];
        const Floats *even = exchange->columns[n * 2 * q + j], *odd = exchange->columns[n * (2 * q + 1) + j];
        Floats halves = in_pairs(in_pairs(terms_of(upper, even), terms_of(upper, odd)),
                                 in_pairs(terms_of(lower, even), terms_of(lower, odd)));
        sums[i * n + j] += __builtin_convertvector(halves.lo + halves.hi, Sums);
    }
}
#endif
#define MATRIX_STEP(m, n, sums, left, right) matrix_step(self, m, n, (sums)[0], left, right)

INLINE f32 quick_quotient(f32 dividend, f32 divisor) { return dividend / divisor; }
INLINE f32 quotient_of(f32 dividend, f32 divisor) { return dividend / divisor; }
INLINE f32 reciprocal_root(f32 x) { return 1 / __builtin_sqrtf(x); }
#define POWER_OF_TWO(x, by_formula) (by_formula)
#define EXPONENTIAL(x, by_formula) (by_formula)
#define LARGER(first, second, by_formula) by_formula
#define BOUNDED(x, low, high, by_formula) by_formula
#define QUOTIENT_BY_RECIPROCAL(dividend, divisor, reciprocal, by_formula) by_formula
#define NEAREST(x, by_formula) (by_formula)
#define NEAREST_BFLOAT(x, by_formula) (by_formula)

// The compiler calls this where the CPU has no instruction for it, and reads the low 16 bits of a float's register.
// Declared to return a __bf16, it would call itself to make one.
__attribute__((visibility("hidden"))) f32 __truncsfbf2(f32 x) {
    u32 bits = BITCAST(u32, f32, x);
    return BITCAST(f32, u32, x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// The compiler may call these for an array, and there is no C library.
#define BY_BYTES __attribute__((visibility("hidden"), no_builtin, optnone, noinline))
BY_BYTES void *memset(void *to, int byte, u64 count) {
    ROLLED(place, count) ((char *)to)[place] = byte;
    return to;
}
BY_BYTES void *memcpy(void *to, const void *from, u64 count) {
    ROLLED(place, count) ((char *)to)[place] = ((const char *)from)[place];
    return to;
}
