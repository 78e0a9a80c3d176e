// What each of our OpenCL kernels starts with. It is plain OpenCL C 1.2, and needs no extension.
// ../host_opencl.h gives the same things on a CPU. Many are as in ../prelude.h, with a warp of one thread. The others are:
//
//   PLAIN_KERNEL(name, (parameters))       starts a kernel that is right in workgroups of any size
//   WORKGROUP_KERNEL(name, (parameters))   starts one that has barriers, and needs workgroups of THREADS
//   BUFFER, WEIGHTS, IMAGE (type, name)    a parameter. Unless IMAGES is defined as 1, an image is a buffer too
//   WITH_START(name), START_OF(name)       a further parameter, which says where in its buffer an operand starts
//   LOAD(type, count, array, first, name, index)   copies 2 or 4 aligned elements to an array, from its place `first` on
//   LOAD_PIXEL(...)                        the same for 4 elements of an image
//   STORE(type, count, array, first, address)
//   READ_HALF(address), WRITE_HALF(address, value)
//   LOCAL_ARRAY(type, name, rows, columns, place)  `place` counts the bytes of the arrays before it

// Otherwise each driver would decide for itself which roundings to leave out.
#pragma OPENCL FP_CONTRACT OFF

#define INLINE static inline __attribute__((always_inline))
#define GLOBAL __global
#define f16 half
typedef float f32;
typedef char i8;
typedef short i16;
typedef int i32;
typedef long i64;
typedef uchar u8;
typedef ushort u16;
typedef uint u32;
typedef ulong u64;
typedef bool flag;

#define NATIVE_f32 float
#define NATIVE_f64 double
#define NATIVE_i8 char
#define NATIVE_i16 short
#define NATIVE_i32 int
#define NATIVE_i64 long
#define NATIVE_u8 uchar
#define NATIVE_u16 ushort
#define NATIVE_u32 uint
#define NATIVE_u64 ulong
#define PASTED(first, second) first##second
#define JOINED(first, second) PASTED(first, second)

#define PLAIN_KERNEL(name, parameters) __kernel void name parameters
#define WORKGROUP_KERNEL(name, parameters) __kernel __attribute__((reqd_work_group_size(THREADS, 1, 1))) void name parameters
#define BUFFER(type, name) __global type *name
#define WEIGHTS(type, name) __global const type *restrict name
#define WITH_START(name) , int name##_start
#define START_OF(name) name##_start

// A compiler must be able to see that a test of BLOCK has one result for a whole workgroup, if a barrier follows it.
#define BLOCK (COOPERATES ? (u32)get_group_id(0) : (u32)get_global_id(0) / THREADS)
#define THREAD (COOPERATES ? (u32)get_local_id(0) : (u32)get_global_id(0) % THREADS)
#define LANE 0
#define WARP THREAD
#define EACH(index, count) _Pragma("unroll") for (int index = 0; index < (count); index++)
#define LOCAL_ARRAY(type, name, rows, columns, place) __local type name[rows][columns]
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE)
#define AWAIT_OPERANDS()

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define BITCAST(to, from, x) JOINED(as_, NATIVE_##to)((from)(x))
#define MULTIPLY_ADD(a, b, c) mad(a, b, c)  // an Adreno has no fused one, and takes very long to imitate it
#define NEAREST(x, by_formula) rint(x)
#define NEAREST_BFLOAT(x, by_formula) (by_formula)
#define EXPONENTIAL(x, by_formula) exp(x)

// These read and write the vectors of each type, as in read_f32_4. Those of halves convert to and from floats.
#define ACCESSES(type, vector, count) \
    INLINE vector read_##type##_##count(__global const type *address) { return *(__global const vector *)address; } \
    INLINE void write_##type##_##count(__global type *address, vector value) { *(__global vector *)address = value; }
#define VECTORS(type, native) ACCESSES(type, native##2, 2) ACCESSES(type, native##4, 4)
VECTORS(f32, float) VECTORS(i8, char) VECTORS(i16, short) VECTORS(i32, int) VECTORS(i64, long)
VECTORS(u8, uchar) VECTORS(u16, ushort) VECTORS(u32, uint) VECTORS(u64, ulong)
#define NATIVE_f16 float
#define read_f16_2(address) vloada_half2(0, address)
#define read_f16_4(address) vloada_half4(0, address)
#define write_f16_2(address, value) vstorea_half2_rte(value, 0, address)
#define write_f16_4(address, value) vstorea_half4_rte(value, 0, address)
#define READ_HALF(address) vload_half(0, address)
#define WRITE_HALF(address, value) vstore_half_rte((f32)(value), 0, address)

#define SPREAD_2(array, first, whole) (array)[first] = whole.s0, (array)[first + 1] = whole.s1
#define SPREAD_4(array, first, whole) SPREAD_2(array, first, whole), (array)[first + 2] = whole.s2, (array)[first + 3] = whole.s3
#define GATHERED_2(array, first) (array)[first], (array)[first + 1]
#define GATHERED_4(array, first) GATHERED_2(array, first), (array)[first + 2], (array)[first + 3]
#define LOAD(type, count, array, first, name, index) \
    { JOINED(NATIVE_##type, count) whole = read_##type##_##count(name + (index)); SPREAD_##count(array, first, whole); }
#define STORE(type, count, array, first, address) \
    { JOINED(NATIVE_##type, count) whole = {GATHERED_##count(array, first)}; write_##type##_##count(address, whole); }

#if IMAGES
#define IMAGE(type, name) __read_only image1d_buffer_t name
#define LOAD_PIXEL(type, count, array, first, name, index) \
    { float4 whole = read_imagef(name, (int)(index) >> 2); SPREAD_4(array, first, whole); }
#else
#define IMAGE(type, name) __global const type *name
#define LOAD_PIXEL LOAD
#endif

#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double f64;
VECTORS(f64, double)
#define root_of_f64 sqrt
#endif

#ifdef cl_khr_fp16
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
INLINE f32 nearest_half(f32 x) { return convert_half_rte(x); }
#else
INLINE f32 nearest_half(f32 x) {
    u16 bits;
    vstore_half_rte(x, 0, (__private half *)&bits);
    return vload_half(0, (__private const half *)&bits);
}
#endif

INLINE int clamped(i64 index, int count) { return index < 0 ? 0 : index < count ? index : count - 1; }

// OpenCL lets a quotient and a root be some units of the last place off, so that 6 / 3 may be under 2. These correct them.
// The upper or lower twelve bits of one float times those of another are exact, so the remainder needs no fused operation.
INLINE f32 upper_bits(f32 x) { return as_float(as_uint(x) & 0xfffff000u); }

INLINE f32 remainder_after(f32 whole, f32 first, f32 second) {
    f32 first_upper = upper_bits(first), first_lower = first - first_upper;
    f32 second_upper = upper_bits(second), second_lower = second - second_upper;
    return whole - first_upper * second_upper - first_upper * second_lower - first_lower * second_upper - first_lower * second_lower;
}

// With a tiny operand those products would underflow, so the guess stays.
INLINE f32 corrected(f32 guess, f32 remainder, f32 slope, f32 smallest) {
    f32 better = guess + remainder / slope;
    return smallest > 0x1p-76f && fabs(better) < INFINITY ? better : guess;
}

INLINE f32 quick_quotient(f32 dividend, f32 divisor) { return dividend / divisor; }

INLINE f32 quotient_of(f32 dividend, f32 divisor) {
    f32 guess = dividend / divisor, smallest = fmin(fmin(fabs(dividend), fabs(divisor)), fabs(guess));
    return corrected(guess, remainder_after(dividend, divisor, guess), divisor, smallest);
}

INLINE f32 root_of_f32(f32 x) {
    f32 guess = sqrt(x);
    return corrected(guess, remainder_after(x, guess, guess), 2 * guess, x);
}
