// Every kernel starts with this, after a definition of LANES. `vec` holds LANES floats.
#define INLINE static inline __attribute__((always_inline))
#define VECTOR(type) vector_of_##type
#define DEFINE_VECTOR(type) typedef type vector_of_##type __attribute__((ext_vector_type(LANES)));
typedef unsigned char uint8;
typedef signed char int8;
DEFINE_VECTOR(float) DEFINE_VECTOR(_Float16) DEFINE_VECTOR(uint8) DEFINE_VECTOR(int8) DEFINE_VECTOR(int) DEFINE_VECTOR(long)
typedef VECTOR(float) vec;
typedef VECTOR(int) ivec;

// Tensors are aligned to their elements only.
#define LOAD(type, from) ({ VECTOR(type) loaded; __builtin_memcpy(&loaded, from, LANES * sizeof(type)); loaded; })
#define STORE(type, to, value) ({ VECTOR(type) stored = value; __builtin_memcpy(to, &stored, LANES * sizeof(type)); })
#define GATHER(type, from, stride) \
    ({ VECTOR(type) loaded; _Pragma("unroll") for (int lane = 0; lane < LANES; lane++) loaded[lane] = (from)[lane * (long)(stride)]; loaded; })
#define SCATTER(type, to, stride, value) \
    ({ VECTOR(type) stored = value; _Pragma("unroll") for (int lane = 0; lane < LANES; lane++) (to)[lane * (long)(stride)] = stored[lane]; })
#define WIDEN(...) __builtin_convertvector(__VA_ARGS__, vec)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

INLINE vec choose(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }
// These two pass a NaN in their first argument on, so that an activation never hides one.
INLINE vec at_least(vec x, vec bound) { return choose(x < bound, bound, x); }
INLINE vec at_most(vec x, vec bound) { return choose(x > bound, bound, x); }
INLINE vec larger(vec a, vec b) { return choose(b != b, b, at_least(a, b)); }
INLINE vec smaller(vec a, vec b) { return choose(b != b, b, at_most(a, b)); }
INLINE vec absolute(vec x) { return (vec)((ivec)x & 0x7fffffff); }
INLINE vec with_sign(vec magnitude, vec sign) { return (vec)((ivec)magnitude | ((ivec)sign & (int)0x80000000)); }

INLINE vec square_root(vec x) {
    _Pragma("unroll") for (int lane = 0; lane < LANES; lane++) x[lane] = __builtin_sqrtf(x[lane]);
    return x;
}

// e^x = 2^n * e^r with |r| <= ln(2) / 2, and e^r by its Taylor series. Results under 2^-125 become 0.
INLINE vec exponential(vec x) {
    const float rounder = 12582912.0f;
    vec clamped = at_most(at_least(x, -86.5f), 88.8f);
    vec shifted = clamped * 1.44269504f + rounder, n = shifted - rounder;
    vec r = (clamped - n * 0.693359375f) + n * 2.12194440e-4f;
    vec twice = 2 + r * (2 + r * (1 + r * (1.0f / 3 + r * (1.0f / 12 + r * (1.0f / 60 + r * (1.0f / 360))))));
    return choose(x < -86.5f, 0, twice * (vec)((((ivec)shifted & 0x1ff) + 126) << 23));
}

INLINE vec sigmoid(vec x) { return 1 / (1 + exponential(-x)); }

INLINE vec hyperbolic_tangent(vec x) {
    vec size = absolute(x), square = x * x;
    vec near_zero = size + size * square * (-1.0f / 3 + square * (2.0f / 15 + square * (-17.0f / 315)));
    return with_sign(choose(size < 0.2f, near_zero, 1 - 2 / (exponential(2 * size) + 1)), x);
}

// Abramowitz and Stegun's formula 7.1.28, within 3e-7 before rounding.
INLINE vec error_function(vec x) {
    vec size = at_most(absolute(x), 6);
    vec p = size * (0.0705230784f + size * (0.0422820123f + size * (0.0092705272f
        + size * (0.0001520143f + size * (0.0002765672f + size * 0.0000430638f)))));
    // (1 + p)^16 - 1, by squaring without ever adding the 1, which would lose the low bits.
    p = p * (p + 2), p = p * (p + 2), p = p * (p + 2), p = p * (p + 2);
    return with_sign(p / (p + 1), x);
}
