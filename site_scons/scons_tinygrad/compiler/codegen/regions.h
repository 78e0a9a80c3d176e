// RoiAlign for CHANNELS neighbouring channels of one bin, in the type REAL. SAMPLES is 0 for one in each pixel, and LARGEST 0 for a mean.
// The image has ROWS and COLUMNS, which lie ROW_STRIDE and COLUMN_STRIDE apart.

typedef struct { REAL start, size, count; int first, end; } Samples;
typedef struct { int low, high; REAL low_weight, high_weight; int is_outside; } Taps;

INLINE int within(REAL place, int lowest, int highest) { return place > highest ? highest : place > lowest ? (int)place : lowest; }

INLINE REAL larger_real(REAL term, REAL so_far) { return (term > so_far) | (term != term) ? term : so_far; }

// A region may be of any size, so of the samples that lie outside the image only the nearest are taken.
INLINE Samples samples_of(REAL start, REAL size, int bin, int side) {
    REAL offset = bin * size;
    Samples samples = {start + offset, size, SAMPLES, 0, SAMPLES};
    if (SAMPLES) return samples;
    int count = within(size, 0, 1 << 30);
    count += count < size;
    samples.count = count > 1 ? count : 1;
    samples.first = within((-1 - samples.start) / size * count - 2, 0, count);
    samples.end = MIN(count, samples.first + 2 * side + 8);
    return samples;
}

INLINE Taps taps_of(Samples samples, int sample, int side) {
    REAL place = samples.start + (sample + 0.5f) * samples.size / samples.count;
    if (place < -1 || place > side) return (Taps){0, 0, 0, 0, 1};
    int low = within(place, 0, side - 1);
    REAL fraction = place <= 0 || low == side - 1 ? 0 : place - low;
    return (Taps){low, MIN(low + 1, side - 1), 1 - fraction, fraction, 0};
}

INLINE void pool_bin(GLOBAL REAL *restrict pooled, GLOBAL const REAL *restrict image, Samples down, Samples across) {
    REAL start = LARGEST && down.first < down.end && across.first < across.end ? -INFINITY : 0;
    for (int channel = 0; channel < CHANNELS; channel++) pooled[channel] = start;
    for (int row = down.first; row < down.end; row++)
        for (int column = across.first; column < across.end; column++) {
            Taps y = taps_of(down, row, ROWS), x = taps_of(across, column, COLUMNS);
            if (y.is_outside || x.is_outside) {  // the sample is 0, even beside a NaN
                for (int channel = 0; channel < CHANNELS * LARGEST; channel++) pooled[channel] = larger_real(0, pooled[channel]);
                continue;
            }
            GLOBAL const REAL *upper = image + y.low * ROW_STRIDE, *lower = image + y.high * ROW_STRIDE;
            for (int channel = 0; channel < CHANNELS; channel++) {
                int left = x.low * COLUMN_STRIDE + channel, right = x.high * COLUMN_STRIDE + channel;
                REAL terms[] = {
                    y.low_weight * x.low_weight * upper[left], y.low_weight * x.high_weight * upper[right],
                    y.high_weight * x.low_weight * lower[left], y.high_weight * x.high_weight * lower[right],
                };
                if (!LARGEST) pooled[channel] += terms[0] + terms[1] + terms[2] + terms[3];
                else for (int term = 0; term < 4; term++) pooled[channel] = larger_real(terms[term], pooled[channel]);
            }
        }
    for (int channel = 0; channel < CHANNELS * !LARGEST; channel++) pooled[channel] /= down.count * across.count;
}
