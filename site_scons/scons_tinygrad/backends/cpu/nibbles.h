// Each returns one code of each lane's byte, less ZERO, as floats. The low one must still be multiplied by LOW_UNIT.
// With IS_SIGNED, ZERO is 8, the codes' top bits are flipped, and the bytes have been widened with their sign.
#if defined(__AVX512F__) && LANES == 16  // a permutation reads just four bits, so it does all three steps
#define LOW_UNIT 1.0f
INLINE vec low_level(vi32 codes) {
    vec levels;
    EACH_LANE levels[lane] = (lane ^ 8 * IS_SIGNED) - ZERO;
    return __builtin_ia32_permvarsf512(levels, codes);
}
INLINE vec high_level(vi32 codes) { return low_level(codes >> 4); }
#elif IS_SIGNED
#define LOW_UNIT 0x1p-28f
INLINE vec low_level(vi32 codes) { return CONVERT(vec, codes << 28); }
INLINE vec high_level(vi32 codes) { return CONVERT(vec, codes >> 4); }
#else
#define LOW_UNIT 1.0f
INLINE vec low_level(vi32 codes) { return CONVERT(vec, (codes & 15) - ZERO); }
INLINE vec high_level(vi32 codes) { return low_level(codes >> 4); }
#endif
