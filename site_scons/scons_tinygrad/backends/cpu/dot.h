// Sums of products of narrow integers. gemm.py gives GROUP and Step, the type of the left operand.
// Each lane holds a group of weights, and all take the same group of steps.

#define LANES_OF(type, count) type __attribute__((ext_vector_type(LANES * (count))))
typedef LANES_OF(i8, GROUP) Weights;
typedef LANES_OF(i16, GROUP) Shorts;

// In each lane's word, the narrow integer at a place.
#define PART(type, word, place) ({ \
    enum { BITS = 8 * sizeof(type) }; \
    vu32 at_top = (vu32)(word) << (32 - BITS * (place + 1)); \
    (type)-1 < 0 ? (vi32)at_top >> (32 - BITS) : (vi32)(at_top >> (32 - BITS)); \
})

#if GROUP == 2
#define from_shorts(shorts) (vi32)(shorts)
#else
#define from_shorts(shorts) CONVERT(vi32, shorts)
#endif

INLINE vi32 weights_at(const void *from) {
    Weights loaded;
    __builtin_memcpy(&loaded, from, LANES * GROUP);
#if GROUP == 4
    return (vi32)loaded;
#else
    return from_shorts(CONVERT(Shorts, loaded));
#endif
}

INLINE vi32 steps_at(const Step *from) {
    i32 word = *from;
    if (GROUP > 1) __builtin_memcpy(&word, from, sizeof word);
    return word;
}

// Sums may wrap around.
#define PLUS(sums, terms) (vi32)((vu32)(sums) + (vu32)(terms))

INLINE vi32 dot(vi32 sums, vi32 steps, vi32 weights) {
#if GROUP == 1
    sums = PLUS(sums, steps * weights);
#elif GROUP == 4 && LANES >= 4 && !IS_SIGNED && defined(__AVX512VNNI__)
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(steps), "v"(weights));
#elif GROUP == 4 && (LANES == 4 || LANES == 8) && !IS_SIGNED && defined(__AVXVNNI__)
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(steps), "x"(weights));
#elif GROUP == 4 && LANES == 4 && IS_SIGNED && defined(__ARM_FEATURE_DOTPROD)
    __asm__("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sums) : "w"(weights), "w"(((vec)steps)[0]));
#elif GROUP == 2 && LANES == 16 && defined(__AVX512BW__)
    sums = PLUS(sums, __builtin_ia32_pmaddwd512((Shorts)steps, (Shorts)weights));
#elif GROUP == 2 && LANES == 8 && defined(__AVX2__)
    sums = PLUS(sums, __builtin_ia32_pmaddwd256((Shorts)steps, (Shorts)weights));
#elif GROUP == 2 && LANES == 4 && defined(__SSE2__)
    sums = PLUS(sums, __builtin_ia32_pmaddwd128((Shorts)steps, (Shorts)weights));
#elif GROUP == 2
    _Pragma("unroll") for (int place = 0; place < 2; place++) sums = PLUS(sums, PART(i16, steps, place) * PART(i16, weights, place));
#else
    _Pragma("unroll") for (int place = 0; place < 4; place++) sums += PART(Step, steps, place) * PART(i8, weights, place);
#endif
    return sums;
}
