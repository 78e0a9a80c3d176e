// What prelude.h describes, on an NVIDIA GPU.

// Has the assembler use the registers that one block may have, and no more. Only CUDA's own C can put these directives
// on a kernel, so compilers.py moves them there.
#define QUOTED(text) #text
#if CLUSTER > 1
#define IN_CLUSTERS(blocks) " .explicitcluster .reqnctapercluster " QUOTED(blocks) ", 1, 1"
#else
#define IN_CLUSTERS(blocks)
#endif
#define DIRECTIVES(threads, resident, blocks) ".maxntid " QUOTED(threads) ", 1, 1\n.minnctapersm " QUOTED(resident) IN_CLUSTERS(blocks)
asm(DIRECTIVES(THREADS, RESIDENT_BLOCKS, CLUSTER));

#define KERNEL(name, ...) __attribute__((nvptx_kernel)) void name(__VA_ARGS__)
#define BLOCK ((unsigned)__nvvm_read_ptx_sreg_ctaid_x())
#define THREAD ((unsigned)__nvvm_read_ptx_sreg_tid_x() % THREADS)
#define EACH(index, count) _Pragma("unroll") for (int index = 0; index < (count); index++)
#define ALIGNED(address, bytes) (address)

// The launch gives its size, since a kernel can declare no more than 48 KiB.
extern __attribute__((address_space(3), aligned(1024))) char shared_memory[];
#define SHARED ((void *)shared_memory)
#define BARRIER() __syncthreads()
#define CLUSTER_BARRIER() asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory")
#define IN_BLOCK(rank, address) ({ \
    __auto_type mapped = address; \
    asm("mapa.u64 %0, %0, %1;" : "+l"(mapped) : "r"(rank)); \
    mapped; \
})

INLINE u32 shuffle_word(u32 word, int mask) { return __nvvm_shfl_sync_bfly_i32(-1, word, mask, 31); }
#define SHUFFLE(x, mask) SHUFFLE_BY_WORDS(x, mask)

// The parts of a matrix instruction's name that say what it multiplies.
#define NAME_OF_f16 ".f16"
#define NAME_OF_bf16 ".bf16"
#define NAME_OF_i8 ".s8"
#define NAME_OF_u8 ".u8"
#define PASTED(first, second) first##second
#define NAME_OF(type) PASTED(NAME_OF_, type)
#if MULTIPLIES_BYTES
#define STEP_DEPTH "k32"
#define SUM_NAME ".s32"
#define RIGHT_NAME ".s8"
#define SUM_REGISTER "+r"
#else
#define STEP_DEPTH "k16"
#define SUM_NAME ".f32"
#define RIGHT_NAME NAME_OF(LEFT_TYPE)
#define SUM_REGISTER "+f"
#endif
#define STEP_TYPES SUM_NAME NAME_OF(LEFT_TYPE) RIGHT_NAME

// The instruction is half a step deep. It takes other depths from a lane than those that the lane holds, which does no
// harm: a sum is the same in any order that both operands share.
#define TENSOR_CORE(sums, upper0, lower0, upper1, lower1, right0, right1) \
    asm volatile("mma.sync.aligned.m16n8" STEP_DEPTH ".row.col" STEP_TYPES SUM_NAME \
        " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
        : SUM_REGISTER((sums)[0]), SUM_REGISTER((sums)[1]), SUM_REGISTER((sums)[2]), SUM_REGISTER((sums)[3]) \
        : "r"(upper0), "r"(lower0), "r"(upper1), "r"(lower1), "r"(right0), "r"(right1))
#define MATRIX_STEP(m, n, sums, left, right) \
    EACH(half, 2) EACH(i, m) EACH(j, n) \
        TENSOR_CORE((sums)[i][j], (left)[2 * i][2 * half], (left)[2 * i + 1][2 * half], (left)[2 * i][2 * half + 1], \
                    (left)[2 * i + 1][2 * half + 1], (right)[j][2 * half], (right)[j][2 * half + 1])

#if OVERLAPS
#define AWAIT_OPERANDS() asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory")
#define FETCH_TO_CACHE(address, bytes) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(address), "r"(bytes))
#else
#define AWAIT_OPERANDS()
#endif

// A branch for rare operands, as exact division has, would keep a thread's elements from being worked on together.
// This one is within two units of the last place, for a divisor of ordinary size.
INLINE f32 quick_quotient(f32 dividend, f32 divisor) { return __nvvm_div_approx_ftz_f(dividend, divisor); }

// And this one is exact wherever the quotient can be, and else as good as always the nearest.
INLINE f32 quotient_of(f32 dividend, f32 divisor) {
    f32 size = __builtin_fabsf(divisor), scale = size < 0x1p-65f ? 0x1p64f : size > 0x1p100f ? 0x1p-32f : 1;
    dividend *= scale, divisor *= scale;  // so that the reciprocal is a normal number
    f32 reciprocal = quick_quotient(1, divisor), guess = dividend * reciprocal;
    f32 remainder = __builtin_fmaf(-divisor, guess, dividend);
    f32 corrected = __builtin_fmaf(remainder, reciprocal, guess);
    return remainder != 0 & __builtin_fabsf(corrected) < __builtin_inff() ? corrected : guess;
}

INLINE f32 reciprocal_root(f32 x) { return __nvvm_rsqrt_approx_f(x); }
#define POWER_OF_TWO(x, by_formula) __nvvm_ex2_approx_ftz_f(x)
#define EXPONENTIAL(x, by_formula) __nvvm_ex2_approx_ftz_f((x) * 1.442695041f)
#define NEAREST(x, by_formula) __builtin_rintf(x)
#define NEAREST_BFLOAT(x, by_formula) ((f32)(bf16)(x))
INLINE f32 larger_or_nan(f32 first, f32 second) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(first) : "f"(second));
    return first;
}
#define LARGER(first, second, by_formula) larger_or_nan(first, second)
#define BOUNDED(x, low, high, by_formula) __builtin_fminf(__builtin_fmaxf(x, low), high)
#define QUOTIENT_BY_RECIPROCAL(dividend, divisor, reciprocal, by_formula) \
    __builtin_fmaf(__builtin_fmaf(-(divisor), (dividend) * (reciprocal), dividend), reciprocal, (dividend) * (reciprocal))
