// The places of the COUNT least of a row's keys, from the least on. A KEY is an integer of at least LOWEST.

// A key with its place, which orders equal keys.
#if IS_WIDE
typedef unsigned __int128 Pair __attribute__((aligned(8)));
#else
typedef u64 Pair;
#endif
typedef KEY Keys __attribute__((ext_vector_type(LANES)));
enum { FEW = 8, GROUPS = (2 * COUNT + LANES - 1) / LANES * LANES };

INLINE Pair pair_of(KEY key, long place) { return (Pair)((u64)key - (u64)LOWEST) << 32 | place; }

INLINE Keys keys_at(const KEY *first) {
    Keys keys;
    __builtin_memcpy(&keys, first, LANES * sizeof(KEY));
    return keys;
}

// Nearly the least key that COUNT keys are not above: that of the minima of GROUPS groups, found by halving.
INLINE KEY bound_of(const KEY *keys, long columns, KEY *minima) {
    for (long group = 0; group < GROUPS; group += LANES) {
        Keys least = keys_at(keys + group);
        for (long first = group + GROUPS; first + LANES <= columns; first += GROUPS)
            least = __builtin_elementwise_min(least, keys_at(keys + first));
        __builtin_memcpy(minima + group, &least, LANES * sizeof(KEY));
    }
    u64 above_lowest = 0;
    for (u64 bit = 1ul << (8 * sizeof(KEY) - 1); bit; bit /= 2) {
        KEY trial = (u64)LOWEST + (above_lowest | bit);
        vi32 below = 0;
        for (long group = 0; group < GROUPS; group += LANES) below -= CONVERT(vi32, keys_at(minima + group) < trial);
        above_lowest |= __builtin_reduce_add(below) < COUNT ? bit : 0;
    }
    return (u64)LOWEST + above_lowest;
}

// Lists at least the COUNT least keys, and returns how many it has listed.
INLINE long list_candidates(Pair *list, const KEY *keys, long columns) {
    long listed = 0, place = 0;
    if (columns >= 2 * GROUPS) {
        KEY bound = bound_of(keys, columns, (KEY *)list);
        for (; place + LANES <= columns; place += LANES)
            for (unsigned lanes = BITS_OF(keys_at(keys + place) <= bound); lanes; lanes &= lanes - 1) {
                long found = place + __builtin_ctz(lanes);
                list[listed++] = pair_of(keys[found], found);
            }
    }
    for (; place < columns; place++) list[listed++] = pair_of(keys[place], place);
    return listed;
}

// Merges runs of twice the length each time, of which only the first COUNT matter. Returns the list that is sorted.
INLINE Pair *sorted(Pair *from, Pair *to, long length) {
    for (long run = 1; run < length; run *= 2) {
        for (long start = 0; start < length; start += 2 * run) {
            long left = start, right = MIN(start + run, length), out = start;
            long left_end = MIN(right, left + COUNT), right_end = MIN(MIN(right + run, length), right + COUNT);
            for (; left < left_end & right < right_end & out < start + COUNT; out++) {
                Pair first = from[left], second = from[right];
                to[out] = MIN(first, second);
                left += first < second, right += second < first;
            }
            _Pragma("clang loop vectorize(disable)") for (; left < left_end; left++) to[out++] = from[left];
            _Pragma("clang loop vectorize(disable)") for (; right < right_end; right++) to[out++] = from[right];
        }
        Pair *merged = to;
        to = from, from = merged;
    }
    return from;
}

INLINE Pair *best_few(Pair *best, const KEY *keys, long columns) {
    for (long place = 0; place < columns; place++) {
        Pair pair = pair_of(keys[place], place);
        if (place >= COUNT && pair > best[COUNT - 1]) continue;
        long hole = MIN(place, COUNT - 1);
        for (; hole > 0 && best[hole - 1] > pair; hole--) best[hole] = best[hole - 1];
        best[hole] = pair;
    }
    return best;
}

INLINE void rank(i64 *places, const KEY *keys, long columns, Pair *lists) {
    int is_small = COUNT <= FEW && columns < 64 * LANES;
    Pair *best = is_small ? best_few(lists, keys, columns) : sorted(lists, lists + columns + 1, list_candidates(lists, keys, columns));
    for (long place = 0; place < COUNT; place++) places[place] = place < columns ? (u32)best[place] : place;
}
