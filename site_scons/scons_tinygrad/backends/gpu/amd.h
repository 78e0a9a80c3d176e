// What prelude.h describes, on an AMD GPU with warps of 32. GFX is its generation, 11 or 12.

// An older clang takes the block's size only in OpenCL. It then leaves registers for 1024 threads, and may spill.
#if __clang_major__ >= 22
#define KERNEL(name, ...) __attribute__((amdgpu_kernel, amdgpu_flat_work_group_size(THREADS, THREADS))) void name(__VA_ARGS__)
#else
#define KERNEL(name, ...) __attribute__((amdgpu_kernel)) void name(__VA_ARGS__)
#endif
#define BLOCK ((unsigned)__builtin_amdgcn_workgroup_id_x())
#define THREAD ((unsigned)__builtin_amdgcn_workitem_id_x() % THREADS)
#define EACH(index, count) _Pragma("unroll") for (int index = 0; index < (count); index++)
#define ALIGNED(address, bytes) (address)
#define AWAIT_OPERANDS()

#if SHARED_BYTES
static __attribute__((address_space(3), loader_uninitialized, aligned(16))) char shared_memory[SHARED_BYTES];
#define SHARED ((void *)shared_memory)
#endif
// The instruction alone does not wait for memory.
#define BARRIER() ({ \
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup"); \
    __builtin_amdgcn_s_barrier(); \
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup"); \
})

INLINE u32 shuffle_word(u32 word, int mask) { return __builtin_amdgcn_ds_bpermute(4 * (LANE ^ mask), word); }
#define SHUFFLE(x, mask) SHUFFLE_BY_WORDS(x, mask)

// The instruction multiplies 16 lines by 16 lines, and gives a lane eight sums for its own line of the second operand.
// So the rows go second. As on NVIDIA's, the depths may be in any order that both operands share.
typedef VECTOR_OF(f32, 8) SquareSums;
INLINE void multiply_square(Sums *sums, const Fragment *row, const Fragment *column) {
    SquareSums all = __builtin_shufflevector(sums[0], sums[1], 0, 1, 2, 3, 4, 5, 6, 7);
#if GFX == 11
#define JOINED(pair) (VECTOR_OF(f16, 16))__builtin_shufflevector(pair[0], pair[1], 0, 1, 2, 3, 4, 5, 6, 7)
    all = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(JOINED(column), JOINED(row), all);
#else
    EACH(half, 2) all = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12((Halves)column[half], (Halves)row[half], all);
#endif
    // Else clang may move the instruction into a branch that uses its sums, where idle lanes have no operands to give.
    asm volatile("" : "+v"(all));
    sums[0] = all.lo, sums[1] = all.hi;
}
#define MATRIX_STEP(m, n, sums, left, right) \
    EACH(i, m) EACH(j, n / 2) multiply_square(&(sums)[i][2 * j], &(left)[2 * i], &(right)[2 * j])

INLINE f32 quick_quotient(f32 dividend, f32 divisor) { return dividend * __builtin_amdgcn_rcpf(divisor); }
INLINE f32 quotient_of(f32 dividend, f32 divisor) { return dividend / divisor; }
#define NEAREST(x, by_formula) (by_formula)
#define NEAREST_BFLOAT(x, by_formula) (by_formula)
#define EXPONENTIAL(x, by_formula) __builtin_amdgcn_exp2f((x) * 1.442695041f)
