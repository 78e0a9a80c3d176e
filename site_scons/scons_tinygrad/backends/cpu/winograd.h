// Winograd's F(4, 3) along one side: six products give four results of a filter of three taps.
// Its points are 0, A, -A, B, -B and infinity. winograd.py gives IS_EXACT, and Vector, the type that is transformed.

#if IS_EXACT
// Whole numbers, which keep pixels and taps within 16 bits. Each side makes the results 24 times too large.
#define A 1
#define B 2
enum { AT_ZERO = 6, AT_A = -4, AT_B = 1, AT_INFINITY = 6, REST_AT_INFINITY = 4 };
// Sums wrap around. Their product with the inverse of 9 is 64 times the result all the same, as that fits.
#define RESULT(found) ((vi32)(found * 0x38E38E39u) >> 6)
#else
// These round several times less than 1 and 2.
#define A 0.625f
#define B 1.5f
static const f32 AT_ZERO = 1 / (A * A * B * B), AT_INFINITY = 1, REST_AT_INFINITY = 1;
static const f32 AT_A = 1 / (2 * A * A * (A * A - B * B)), AT_B = 1 / (2 * B * B * (B * B - A * A));
#define RESULT(found) found
#endif

typedef struct { Vector at[6]; } Line;

INLINE Line of_pixels(Line line) {
    const Vector *d = line.at;
    Vector even_a = d[4] - B * B * d[2], odd_a = d[3] - B * B * d[1];
    Vector even_b = d[4] - A * A * d[2], odd_b = d[3] - A * A * d[1];
    return (Line){{A * A * B * B * d[0] + (d[4] - (A * A + B * B) * d[2]),
                   even_a + A * odd_a, even_a - A * odd_a, even_b + B * odd_b, even_b - B * odd_b,
                   A * A * B * B * d[1] + (d[5] - (A * A + B * B) * d[3])}};
}

INLINE Line of_taps(Line line) {
    const Vector *g = line.at;
    Vector even_a = (g[0] + A * A * g[2]) * AT_A, even_b = (g[0] + B * B * g[2]) * AT_B;
    return (Line){{g[0] * AT_ZERO, even_a + A * AT_A * g[1], even_a - A * AT_A * g[1],
                   even_b + B * AT_B * g[1], even_b - B * AT_B * g[1], g[2] * AT_INFINITY}};
}

INLINE Line of_products(Line line) {
    const Vector *m = line.at;
    Vector even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
    return (Line){{m[0] + even_a + even_b, A * odd_a + B * odd_b, A * A * even_a + B * B * even_b,
                   A * A * A * odd_a + (B * B * B * odd_b + m[5] * REST_AT_INFINITY)}};
}

#if !IS_EXACT
INLINE f32 total_of(vec terms) {
    #pragma clang fp reassociate(on)
    f32 total = 0;
    EACH_LANE total += terms[lane];
    return total;
}

// Given the sums of squares of all of a square's pixels, and of each middle one. A NaN or an overflow is uneven too.
INLINE int is_uneven(vec of_all, const vec of_middles[4], f32 least_share) {
    f32 least = total_of(of_all) * least_share;
    int is_even = least < __builtin_inff();
    EACH(place, 4) is_even &= total_of(of_middles[place]) >= least;
    return !is_even;
}
#endif
