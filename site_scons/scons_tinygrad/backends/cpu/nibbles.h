// Returns the low four bits of each lane, less ZERO, as floats.
INLINE vec level_of(vi32 codes) {
#if defined(__AVX512F__) && LANES == 16  // a permutation reads just those bits, so it does all three steps
    vec levels;
    EACH_LANE levels[lane] = lane - ZERO;
    return __builtin_ia32_permvarsf512(levels, codes);
#else
    return CONVERT(vec, (codes & 15) - ZERO);
#endif
}
