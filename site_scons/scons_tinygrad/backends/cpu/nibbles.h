// Returns the low (0) or the high (1) four bits of each lane's byte, less ZERO, as floats.
INLINE vec level_at(int place, vi32 codes) {
#if defined(__AVX512F__) && LANES == 16  // a permutation reads just four bits, so it does all three steps
    vec levels;
    EACH_LANE levels[lane] = lane - ZERO;
    return __builtin_ia32_permvarsf512(levels, codes >> 4 * place);
#elif defined(__AVX2__) && LANES == 8
    // Shifts and conversions compete for the same units. So the bits stay where they are, in a float in which they count ones.
    vi32 marked = codes | 0x4b000000;
    __asm__("" : "+x"(marked));  // else clang marks each place's bits on their own
    return place ? (vec)(marked & 0x490000f0) - (0x1p19f + ZERO) : (vec)(marked & 0x4b00000f) - (0x1p23f + ZERO);
#else
    return CONVERT(vec, (codes >> 4 * place & 15) - ZERO);
#endif
}
