// The steps of attention on one block of keys. attention.py gives the sizes, and writes the loops around these.
// A line is one query, key or value. The scores of a query run along the lanes, as do the columns of its result.

enum { KEY_VECTORS = BLOCK / LANES, VALUE_VECTORS = (WIDTH + LANES - 1) / LANES };
typedef const f32 *Line;

// A query's softmax so far. Its total and its weighted sums are all scaled by e to the power of -peak.
typedef struct {
    vec total, sums[VALUE_VECTORS];
    f32 peak;
} Running;

INLINE vec exponential(vec x);

INLINE void start(Running *running) {
    // Were it -infinity, a first block that is wholly masked would give NaN.
    running->peak = -__FLT_MAX__, running->total = 0;
    EACH(vector, VALUE_VECTORS) running->sums[vector] = 0;
}

// The last vector of a line overlaps the one before it.
INLINE long start_of(long vector, long length) { return MIN(vector * LANES, length - LANES); }

INLINE void fetch(Line line, long length) {
    for (long place = 0; place < length; place += 16) __builtin_prefetch(line + place, 0, 2);
}

// Transposes keys to (depth, key). The list of lines must be filled up to a whole vector.
// With few queries there is little arithmetic to hide a fetch behind, so each packing fetches what the next one reads.
INLINE void pack_keys(vec *packed, const Line *lines, long count, const Line *values, int fetches) {
    for (long vector = 0; vector * LANES < count; vector++, lines += LANES) {
        for (long lane = 0; fetches && lane < LANES; lane++) fetch(values[vector * LANES + lane], WIDTH);
#if DEPTH < LANES
        for (long k = 0; k < DEPTH; k++) EACH_LANE packed[k * KEY_VECTORS + vector][lane] = lines[lane][k];
#else
        _Pragma("nounroll") for (long part = 0; part * LANES < DEPTH; part++) {
            long k = start_of(part, DEPTH);
            vec square[LANES], zipped[LANES];
            EACH_LANE square[lane] = LOAD(f32, lines[lane] + k);
            EACH(round, __builtin_ctz(LANES)) {
                EACH(pair, LANES / 2) {
                    zipped[2 * pair] = __builtin_shufflevector(square[pair], square[pair + LANES / 2], LOW_HALVES);
                    zipped[2 * pair + 1] = __builtin_shufflevector(square[pair], square[pair + LANES / 2], HIGH_HALVES);
                }
                EACH_LANE square[lane] = zipped[lane];
            }
            EACH_LANE packed[(k + lane) * KEY_VECTORS + vector] = square[lane];
        }
#endif
    }
}

// In place, values often lie a power of two apart, where they would compete for a few sets of the cache.
INLINE void pack_values(vec *packed, const Line *lines, long count, const Line *keys, int fetches) {
    _Pragma("nounroll") for (long key = 0; key < count; key++) {
        if (fetches) fetch(keys[key] + TO_NEXT_KEYS, DEPTH);
        EACH(vector, VALUE_VECTORS) packed[key * VALUE_VECTORS + vector] = LOAD(f32, lines[key] + start_of(vector, WIDTH));
    }
}

// Computes a register tile: each row's `sums` are `initial` plus the products of its `left` with the packed lines.
#define MULTIPLY(vectors, sums, initial, left, packed, pitch, steps) do { \
    vec tile[TILE_ROWS][vectors], right[vectors]; \
    EACH(row, TILE_ROWS) EACH(vector, vectors) tile[row][vector] = initial; \
    _Pragma("unroll 2") for (long k = 0; k < (steps); k++) { \
        EACH(vector, vectors) right[vector] = (packed)[k * pitch + vector]; \
        EACH(row, TILE_ROWS) EACH(vector, vectors) tile[row][vector] += (left)[k] * right[vector]; \
        __asm__ volatile("" ::: "memory"); /* else clang shares loads among steps, and spills sums */ \
    } \
    EACH(row, TILE_ROWS) EACH(vector, vectors) sums = tile[row][vector]; \
} while (0)

INLINE void score(vec (*scores)[KEY_VECTORS], const Line *queries, const vec *packed, long count) {
    long first = 0, needed = (count + LANES - 1) / LANES;
    Line own[TILE_ROWS];
    EACH(row, TILE_ROWS) own[row] = queries[row];
    _Pragma("nounroll") for (; first + KEY_TILE <= needed; first += KEY_TILE)
        MULTIPLY(KEY_TILE, scores[row][first + vector], 0, own[row], packed + first, KEY_VECTORS, DEPTH);
#if LAST_KEY_TILE
    _Pragma("nounroll") for (; first < needed; first += LAST_KEY_TILE)
        MULTIPLY(LAST_KEY_TILE, scores[row][first + vector], 0, own[row], packed + first, KEY_VECTORS, DEPTH);
#endif
}

INLINE vec hidden_from(long count, vec scores) {
    vi32 places;
    EACH_LANE places[lane] = lane;
    return SELECT(vec, vi32, places < (i32)count, scores, (vec)-__builtin_inff());
}

// Turns a query's scores into weights. `highest` has each lane's highest score.
INLINE void soften(Running *running, vec *scores, vec highest, long vectors) {
    // After the first few blocks this is rare, so most need no step across the lanes.
    if (__builtin_reduce_or(highest > running->peak)) {
        f32 peak = __builtin_reduce_max(highest);
        vec factor = exponential(running->peak - peak);
        running->peak = peak, running->total *= factor;
        EACH(vector, VALUE_VECTORS) running->sums[vector] *= factor;
    }
    vec total = running->total, peak = running->peak;
    _Pragma("unroll 4") for (long vector = 0; vector < vectors; vector++) total += scores[vector] = exponential(scores[vector] - peak);
    running->total = total;
}

INLINE void weigh(Running *running, vec (*weights)[KEY_VECTORS], const vec *packed, long count) {
#define SUMS running[row].sums[first + vector]
    long first = 0;
    _Pragma("nounroll") for (; first + VALUE_TILE <= VALUE_VECTORS; first += VALUE_TILE)
        MULTIPLY(VALUE_TILE, SUMS, SUMS, (Line)weights[row], packed + first, VALUE_VECTORS, count);
#if LAST_VALUE_TILE
    MULTIPLY(LAST_VALUE_TILE, SUMS, SUMS, (Line)weights[row], packed + first, VALUE_VECTORS, count);
#endif
}

// Divides the sums by the total. A query that has no keys at all gets zeros, as an empty product does.
INLINE void normalise(Running *running, long keys) {
    f32 lanes[LANES];
    STORE(f32, lanes, running->total);
    EACH(round, __builtin_ctz(LANES)) EACH(lane, LANES / 2 >> round) lanes[lane] += lanes[lane + (LANES / 2 >> round)];
    f32 total = lanes[0], factor = total == 0 && (ZEROES_NANS || !keys) ? 1 : 1 / total;
    EACH(vector, VALUE_VECTORS) running->sums[vector] = ZEROES_NANS && total != total ? 0 : running->sums[vector] * factor;
}
