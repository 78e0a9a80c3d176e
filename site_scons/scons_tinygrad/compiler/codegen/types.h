// The names that every kernel has for the types of elements.
#define INLINE static inline __attribute__((always_inline))
#define GLOBAL  // marks a pointer to an operand, which OpenCL puts in an address space of its own
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
typedef _Float16 f16;
typedef float f32;
typedef double f64;
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long u64;
