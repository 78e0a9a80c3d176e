// Every kernel starts with a definition of LANES, codegen/types.h and this. A vector holds LANES elements.

#define VECTOR_OF(type) typedef type v##type __attribute__((ext_vector_type(LANES)));
VECTOR_OF(f16) VECTOR_OF(f32) VECTOR_OF(f64)
VECTOR_OF(i8) VECTOR_OF(i16) VECTOR_OF(i32) VECTOR_OF(i64)
VECTOR_OF(u8) VECTOR_OF(u16) VECTOR_OF(u32) VECTOR_OF(u64)
typedef vf32 vec;
// A truth value has all its bits set or none. In memory it is a byte that holds 1 or 0.
typedef vi32 mask;

#define EACH(index, count) _Pragma("unroll") for (int index = 0; index < (count); index++)
#define EACH_LANE EACH(lane, LANES)
#define CONVERT(vector, ...) __builtin_convertvector(__VA_ARGS__, vector)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

// Tensors are aligned to their elements only.
#define LOAD(type, from) ({ v##type loaded; __builtin_memcpy(&loaded, from, LANES * sizeof(type)); loaded; })
#define STORE(type, to, value) ({ v##type stored = value; __builtin_memcpy(to, &stored, LANES * sizeof(type)); })
#define GATHER(type, from, stride) ({ v##type loaded; EACH_LANE loaded[lane] = (from)[lane * (long)(stride)]; loaded; })
#define SCATTER(type, to, stride, value) ({ v##type stored = value; EACH_LANE (to)[lane * (long)(stride)] = stored[lane]; })
#define LOOK_UP(type, table, places) ({ v##type loaded; EACH_LANE loaded[lane] = (table)[(places)[lane]]; loaded; })

// In a table of 256 bytes.
#if defined(__AVX512VBMI__) && LANES == 16
INLINE vi32 permuted(const void *table, vi32 places) {
    __asm__("vpermi2b %2, %1, %0" : "+v"(places) : "v"(LOAD(i32, table)), "v"(LOAD(i32, (const char *)table + 64)));
    return places;
}
#define LOOK_UP_BYTE(type, table, places) \
    CONVERT(v##type, SELECT(vi32, vi32, places > 127, permuted(table + 128, places), permuted(table, places)))
#else
#define LOOK_UP_BYTE LOOK_UP
#endif

// The lanes in which a comparison holds, as the bits of a number.
#define BITS_OF(truths) ({ vi32 bits; EACH_LANE bits[lane] = 1 << lane; __builtin_reduce_or(bits & CONVERT(vi32, truths)); })

// `bits` is the signed vector of the same width.
#define SELECT(vector, bits, condition, yes, no) \
    ((vector)((CONVERT(bits, condition) & (bits)(yes)) | (~CONVERT(bits, condition) & (bits)(no))))
// Without an instruction for it, the built-in would call the C library.
#if defined(__SSE4_1__) || defined(__aarch64__)
#define NEAREST(x, by_formula) __builtin_elementwise_roundeven(x)
#else
#define NEAREST(x, by_formula) (by_formula)
#endif
#define SQUARE_ROOT(root, x) ({ __auto_type roots = x; EACH_LANE roots[lane] = root(roots[lane]); roots; })

// One instruction on x86. A NaN in `x` is passed over.
INLINE vec larger(vec x, vec so_far) { return SELECT(vec, vi32, x > so_far, x, so_far); }
