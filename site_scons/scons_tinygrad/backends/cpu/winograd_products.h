// The products of POINT_ROWS rows of six points, for a panel of filters. It follows winograd.h, and dot.h if that is exact.
// The taps are transformed here, a chunk of the depth at a time, so that they never leave the cache.
// A step is GROUP channels. Weights are (step, vector, tap y, tap x), and each holds a vector of filters.

typedef Weight Stored __attribute__((ext_vector_type(LANES * GROUP), aligned(1)));
#if IS_EXACT
typedef i16 Pixel;
typedef i32 Sum;
#define ADD(sums, pixel, taps) sums = dot(sums, steps_at(pixel), from_shorts(taps))
#else
typedef f32 Pixel, Sum;
#define ADD(sums, pixel, taps) sums += *(pixel) * taps
#endif
typedef Sum Sums __attribute__((ext_vector_type(LANES), aligned(4)));
typedef Vector Taps[CHUNK][VECTORS];

INLINE void transform_taps(Taps taps[6], const Stored *weights, long steps, long y) {
    Vector shares[3];  // of each row of taps in this row of points
    EACH(tap, 3) {
        Line unit = {};
        unit.at[tap] = 1;
        shares[tap] = of_taps(unit).at[y];
    }
    #pragma unroll 1
    for (long place = 0; place < steps * VECTORS; place++, weights += 9) {
        Line line;
        EACH(x, 3) line.at[x] = shares[0] * CONVERT(Vector, weights[x]);
        EACH(x, 3) line.at[x] += shares[1] * CONVERT(Vector, weights[3 + x]);
        EACH(x, 3) line.at[x] += shares[2] * CONVERT(Vector, weights[6 + x]);
        line = of_taps(line);
        EACH(x, 6) ((Vector *)taps[x])[place] = line.at[x];
    }
}

INLINE void add_tile(Sum *products, const Pixel *pixels, const Taps taps, long steps, int is_first) {
    Sums sums[ROWS][VECTORS];
    EACH(row, ROWS) EACH(vector, VECTORS) sums[row][vector] = 0;
    if (!is_first) EACH(row, ROWS) EACH(vector, VECTORS) sums[row][vector] = ((Sums *)(products + row * PRODUCTS_APART))[vector];
    #pragma unroll 2
    for (long step = 0; step < steps; step++) {
        EACH(row, ROWS) EACH(vector, VECTORS) ADD(sums[row][vector], pixels + row * PIXELS_APART + step * GROUP, taps[step][vector]);
        __asm__ volatile("" ::: "memory");  // as in gemm.py
    }
    EACH(row, ROWS) EACH(vector, VECTORS) ((Sums *)(products + row * PRODUCTS_APART))[vector] = sums[row][vector];
}

INLINE void multiply(Sum *products, const Pixel *pixels, const void *panels, long panel, long first_y, long strips) {
    enum { PANEL = STEPS * VECTORS * 9, LINES = CHUNK * VECTORS * 9 * sizeof(Stored) / 64 };
    enum { LINES_A_TILE = IS_STREAMED * (LINES / (POINT_ROWS * 6 * STRIPS) + 1) };
    #pragma unroll 1
    for (long start = 0; start < STEPS; start += CHUNK) {
        long steps = STEPS % CHUNK ? MIN(CHUNK, STEPS - start) : CHUNK;
        const Stored *weights = (const Stored *)panels + panel * PANEL + start * VECTORS * 9;
        const char *ahead = (const char *)(weights + steps * VECTORS * 9);
        #pragma unroll 1
        for (long y = first_y; y < first_y + POINT_ROWS; y++) {
            Taps taps[6];
            transform_taps(taps, weights, steps, y);
            #pragma unroll 1
            for (long tile = 0; tile < 6 * strips; tile++) {
                long x = tile / strips, square = tile % strips * ROWS, point = 6 * y + x;
                EACH(line, LINES_A_TILE) __builtin_prefetch(ahead, 0, 2), ahead += 64;
                add_tile(products + square * PRODUCTS_APART + (point * PANELS + panel) * VECTORS * LANES,
                         pixels + square * PIXELS_APART + (point * STEPS + start) * GROUP, taps[x], steps, start == 0);
            }
        }
    }
}
