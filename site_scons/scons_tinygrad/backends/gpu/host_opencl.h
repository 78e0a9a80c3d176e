// What opencl/prelude.cl describes, on this machine's CPU. It follows host.h, and replaces the macros that differ.
// The runtime has already moved each operand's pointer to its start.

#define UNWRAPPED(...) __VA_ARGS__
#define PLAIN_KERNEL(name, parameters) KERNEL(name, UNWRAPPED parameters)
#define WORKGROUP_KERNEL PLAIN_KERNEL
#define BUFFER(type, name) type *name
#define WEIGHTS(type, name) const type *restrict name
#define IMAGE(type, name) const type *name
#define WITH_START(name)
#define START_OF(name) 0

#undef LANE
#undef WARP
#define LANE 0
#define WARP THREAD
#define LOCAL_ARRAY(type, name, rows, columns, place) type (*name)[columns] = (void *)((char *)SHARED + (place))

#undef LOAD
#undef STORE
#define WHOLE_AT(type, count, address) \
    typedef VECTOR_OF(type, count) Whole; \
    Whole *whole = (Whole *)ALIGNED(address, sizeof(Whole))
#define LOAD(type, count, array, first, name, index) \
    { WHOLE_AT(type, count, name + (index)); EACH(place, count) (array)[first + place] = (*whole)[place]; }
#define LOAD_PIXEL LOAD
#define STORE(type, count, array, first, address) \
    { WHOLE_AT(type, count, address); Whole value; EACH(place, count) value[place] = (array)[first + place]; *whole = value; }
#define READ_HALF(address) ((f32)*(address))
#define WRITE_HALF(address, value) (*(address) = (f32)(value))

#define MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))
#define root_of_f32 __builtin_sqrtf
#define root_of_f64 __builtin_sqrt
INLINE f32 nearest_half(f32 x) { return (f16)x; }
