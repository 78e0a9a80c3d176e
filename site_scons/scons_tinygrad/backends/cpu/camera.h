// One row of a model's picture, from a camera's frame. camera.py gives the capitals and makes the tables.
// The frame covers COLUMNS by ROWS of the picture, from LEFT and TOP on.

#define FOR(index, count) _Pragma("unroll") for (int index = 0; index < (count); index++)
typedef struct { vec of[3]; } Colours;

INLINE vec at_least(vec x, f32 bound) { return SELECT(vec, vi32, x > bound, x, (vec)bound); }
INLINE vec at_most(vec x, f32 bound) { return SELECT(vec, vi32, x < bound, x, (vec)bound); }

INLINE Colours between(Colours first, Colours second, vec weight) {
    FOR(colour, 3) first.of[colour] += (second.of[colour] - first.of[colour]) * weight;
    return first;
}

INLINE Colours from_yuv(Colours yuv) {
    const f32 u_gains[] = {U_GAINS}, v_gains[] = {V_GAINS};
    vec luma = at_least(yuv.of[0] - BLACK, 0) * LUMA_GAIN, u = yuv.of[1] - 128, v = yuv.of[2] - 128;
    Colours rgb = {{luma + v * v_gains[0], luma + u * u_gains[1] + v * v_gains[1], luma + u * u_gains[2]}};
    FOR(colour, 3) rgb.of[colour] = at_most(at_least(rgb.of[colour], 0), 255);
    return rgb;
}

// Some neighbouring pixels of the picture, as one row of the frame has them.
INLINE Colours sampled(const u8 *rows[2], const i32 *starts, const i32 *shifts, vec weights) {
    vu32 words[2];
    FOR(word, 2) EACH_LANE {
        u32 loaded;
        __builtin_memcpy(&loaded, rows[word] + starts[word * COLUMNS + lane], sizeof loaded);
        words[word][lane] = loaded;
    }
    Colours taps[2];
    FOR(right, 2) {
        FOR(colour, 3) {
            int component = colour % COMPONENTS;
            vu32 shift = LOAD(u32, shifts + (2 * component + right) * COLUMNS);
            taps[right].of[colour] = CONVERT(vec, (vi32)(words[WORD_OF] >> shift & 255));
        }
        if (IS_YUV) taps[right] = from_yuv(taps[right]);
    }
    return between(taps[0], taps[1], weights);
}

INLINE vec channel_of(Colours rgb, int channel) {
    const f32 shares[] = {GRAY_SHARES};
    if (CHANNELS == 3 || COMPONENTS == 1) return rgb.of[IS_BGR ? 2 - channel : channel];
    return rgb.of[0] * shares[0] + rgb.of[1] * shares[1] + rgb.of[2] * shares[2];
}

INLINE void pad(f32 *target, int first, int end) {
    const f32 padding[] = {PADDING};
    FOR(channel, CHANNELS)
        _Pragma("unroll 1") for (int column = first; column < end; column++) target[channel * CHANNEL_STRIDE + column] = padding[channel];
}

// `row` counts from the first that the frame covers.
INLINE void fit_row(long row, f32 *target, const u8 *frame, const i32 *starts, const i32 *shifts, const f32 *across,
                    const i32 *row_starts, const f32 *down) {
    if (row < 0 || row >= ROWS) return pad(target, 0, WIDTH);
    pad(target, 0, LEFT);
    pad(target, LEFT + COLUMNS, WIDTH);
    const f32 means[] = {MEANS}, scales[] = {SCALES};
    const u8 *rows[2][2];
    FOR(lower, 2) FOR(word, 2) rows[lower][word] = frame + row_starts[(2 * word + lower) * ROWS + row];
    _Pragma("unroll 1") for (int next = 0; next < COLUMNS; next += LANES) {
        int column = MIN(next, COLUMNS - LANES);
        vec weights = LOAD(f32, across + column);
        Colours upper = sampled(rows[0], starts + column, shifts + column, weights);
        Colours rgb = between(upper, sampled(rows[1], starts + column, shifts + column, weights), (vec)down[row]);
        FOR(channel, CHANNELS)
            STORE(f32, target + channel * CHANNEL_STRIDE + LEFT + column, (channel_of(rgb, channel) - means[channel]) * scales[channel]);
    }
}
