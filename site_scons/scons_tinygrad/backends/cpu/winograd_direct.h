// One square of 4x4 results by plain sums, for a square whose pixels Winograd's transform would mix too roughly.
// It follows winograd.h. The weights are those of winograd_products.h, and the results go to the square's first
// four points of its first four rows.

typedef Weight Stored __attribute__((ext_vector_type(LANES), aligned(1)));

// `pixels` has the channels of each of the square's 6x6 pixels.
static __attribute__((noinline)) void sum_directly(f32 *products, const f32 *const *pixels, const void *panels) {
    #pragma unroll 1
    for (long item = 0; item < PANELS * VECTORS * 2; item++) {
        long vector = item / 2, first = item % 2 * 12;  // two rows at a time, whose sums fill the machine's pipeline
        const Stored *weights = (const Stored *)panels + (vector / VECTORS * DEPTH * VECTORS + vector % VECTORS) * 9;
        vec sums[8] = {};
        #pragma unroll 1
        for (long tap = 0; tap < 9; tap++) {
            const f32 *const *seen = pixels + first + tap / 3 * 6 + tap % 3;
            #pragma unroll 1
            for (long channel = 0; channel < DEPTH; channel++) {
                vec taps = CONVERT(vec, weights[channel * VECTORS * 9 + tap]);
                EACH(place, 8) sums[place] += seen[place / 4 * 6 + place % 4][channel] * taps;
            }
        }
        EACH(place, 8) STORE(f32, products + ((first + place / 4 * 6 + place % 4) * PANELS * VECTORS + vector) * LANES, sums[place]);
    }
}
