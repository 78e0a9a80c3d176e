// Every kernel starts with its launch's sizes, codegen/types.h, this, and nvidia.h, amd.h or host.h. Those give the same things:
//
//   KERNEL(name, ...)      starts the definition of the kernel
//   BLOCK, THREAD          which block of the launch this is, and which thread of the block
//   EACH(index, count)     a loop that a GPU unrolls in full
//   SHARED                 SHARED_BYTES of memory that belong to the block
//   BARRIER()              waits for all the threads of the block
//   CLUSTER_BARRIER()      waits for all the threads of a cluster, which is CLUSTER blocks in a row. Only NVIDIA has them
//   IN_BLOCK(rank, address)   the same place in the shared memory of another block of the cluster
//   SHUFFLE(x, mask)       the x of the lane whose number differs from this one's by the bits of the mask
//   MATRIX_STEP(m, n, sums, left, right)   see below
//   AWAIT_OPERANDS()       comes before any memory but the weights is touched: a kernel may start before the last has ended
//   FETCH_TO_CACHE(address, bytes)   starts to bring weights into the GPU's cache. Only NVIDIA's have it
//   reciprocal_root, POWER_OF_TWO   for float32, within two units of the last place. Likewise
//   quotient_of, quick_quotient, EXPONENTIAL, NEAREST, NEAREST_BFLOAT   for float32
//   LARGER, BOUNDED, QUOTIENT_BY_RECIPROCAL   scalar_text.py names their formulas. Only NVIDIA's kernels use them
//
// All the lanes of a warp must reach the same shuffles and matrix steps, and all the threads of a block the same barriers.
//
// In a matrix step a warp adds the product of 16 m rows and 8 n columns to its sums. A lane has Fragments left[2 m] and
// right[n], and Sums sums[m][n]. What they hold, and how deep a step is, depends on the GPU: see fragments.py.
//
// On NVIDIA's it is 32 deep. With g = LANE / 4 and q = LANE % 4, a lane holds the eight halves from depth 8 q on of row
// 8 i + g in left[i], and of column n g + j in right[j]. Its sums[i][j][2 h + e] is that of row 16 i + 8 h + g and
// column n (2 q + e) + j. LEFT_TYPE may also be bf16, or a byte: then there are 16 from depth 16 q on, in a step of 64.

typedef _Bool flag;

#define VECTOR_OF(type, count) type __attribute__((ext_vector_type(count)))
#ifndef GFX
typedef __bf16 bf16;
#endif
#ifndef LEFT_TYPE
#define LEFT_TYPE f16
#endif
#if MULTIPLIES_BYTES
typedef i8 Right;
typedef i32 Sum;
#else
typedef LEFT_TYPE Right;
typedef f32 Sum;
#endif
enum { IN_A_FRAGMENT = 16 / sizeof(Right) };
typedef VECTOR_OF(u32, 4) Fragment;
typedef VECTOR_OF(f16, 8) Halves;
typedef VECTOR_OF(LEFT_TYPE, IN_A_FRAGMENT) LeftElements;
typedef VECTOR_OF(Sum, 4) Sums;

#define LANE (THREAD % 32)
#define WARP (THREAD / 32)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define BITCAST(to, from, x) ((union { from given; to taken; }){x}).taken

// Of `count` elements at once, which must be aligned to their size together, or to 16 bytes.
#define ALIGNMENT(type, count) MIN(16, count * sizeof(type))
#define LOAD(type, count, array, address) { \
    typedef VECTOR_OF(type, count) Whole; \
    typedef Whole Aligned __attribute__((aligned(ALIGNMENT(type, count)))); \
    Whole whole = *(const Aligned *)ALIGNED(address, ALIGNMENT(type, count)); \
    EACH(lane, count) (array)[lane] = whole[lane]; \
}
// The value is an expression in `lane`.
#define STORE(type, count, address, value) { \
    typedef VECTOR_OF(type, count) Whole; \
    typedef Whole Aligned __attribute__((aligned(ALIGNMENT(type, count)))); \
    Whole whole; \
    EACH(lane, count) whole[lane] = value; \
    *(Aligned *)ALIGNED(address, ALIGNMENT(type, count)) = whole; \
}
#define LOAD_FRAGMENT(address) (*(const Fragment *)ALIGNED(address, 16))
#define FRAGMENT_OF(array) ({ LeftElements all; EACH(lane, IN_A_FRAGMENT) all[lane] = (array)[lane]; (Fragment)all; })
#define SHUFFLE_BY_WORDS(x, mask) ({ \
    union { __typeof__(x) value; u32 words[2]; } moved = {.words = {0, 0}}; \
    moved.value = x; \
    EACH(word, sizeof(x) > 4 ? 2 : 1) moved.words[word] = shuffle_word(moved.words[word], mask); \
    moved.value; \
})

INLINE int clamped(i64 index, int count) { return index < 0 ? 0 : index < count ? index : count - 1; }

// Returns (code - zero) * scale for eight codes that lie as codes.py says. With the bits of 1024 above it, a code is the
// half that is 1024 more, so two at a time are converted by one logical instruction.
INLINE Fragment unpacked(int bits, u64 codes, int zero, f32 scale) {
    Fragment pairs;
    for (int pair = 0; pair < 4; pair++) {
        int shift = bits == 4 ? 4 * pair : pair / 2 * 32 + pair % 2 * 8;
        pairs[pair] = (u32)(codes >> shift) & ((1 << bits) - 1) * 0x10001 | 0x64006400;
    }
    Halves levels = (Halves)pairs - (Halves)(Fragment)(zero * 0x10001 | 0x64006400);
    return (Fragment)(levels * (f16)scale);
}
