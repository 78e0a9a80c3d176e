// Greedy suppression of one class: up to MOST of COUNT boxes. A box's ends lie END_STRIDE apart, and boxes BOX_STRIDE.

enum { ROOM = (MOST + LANES - 1) / LANES * LANES };
typedef struct { f32 ends[4][ROOM], areas[ROOM]; } Kept;

// Larger for a higher score, and then for an earlier box.
INLINE u64 merit_of(f32 score, long box) {
    i32 bits = ((union { f32 real; i32 bits; }){score + 0.0f}).bits;
    return (u64)(u32)(bits < 0 ? ~bits : bits ^ 1u << 31) << 32 | (u32)~box;
}

INLINE long list_candidates(u64 *heap, const f32 *scores, f32 threshold) {
    long listed = 0, box = 0;
    for (; box + LANES <= COUNT; box += LANES)
        for (unsigned lanes = BITS_OF(LOAD(f32, scores + box) > threshold); lanes; lanes &= lanes - 1) {
            long found = box + __builtin_ctz(lanes);
            heap[listed++] = merit_of(scores[found], found);
        }
    for (; box < COUNT; box++)
        if (scores[box] > threshold) heap[listed++] = merit_of(scores[box], box);
    return listed;
}

INLINE void sink(u64 *heap, long size, long hole, u64 merit) {
    for (long child; (child = 2 * hole + 1) < size; hole = child) {
        child += child + 1 < size && heap[child + 1] > heap[child];
        if (heap[child] < merit) break;
        heap[hole] = heap[child];
    }
    heap[hole] = merit;
}

INLINE int is_suppressed(const f32 *ends, f32 area, const Kept *kept, long count, f32 most_overlap) {
    for (long first = 0; first < count; first += LANES) {
        vec sides[2];
        for (int axis = 0; axis < 2; axis++) {
            vec low = LOAD(f32, kept->ends[axis] + first), high = LOAD(f32, kept->ends[axis + 2] + first);
            sides[axis] = SELECT(vec, vi32, high < ends[axis + 2], high, (vec)ends[axis + 2]) - larger(low, ends[axis]);
        }
        vec shared = sides[0] * sides[1];
        vec overlap = shared / (LOAD(f32, kept->areas + first) + area - shared);
        if (BITS_OF(sides[0] > 0 & sides[1] > 0 & overlap > most_overlap)) return 1;
    }
    return 0;
}

INLINE void suppress(i32 *chosen, const f32 *boxes, const f32 *scores, f32 most_overlap, f32 threshold, u64 *heap) {
    Kept *kept = (Kept *)(heap + COUNT);
    long left = list_candidates(heap, scores, threshold), count = 0;
    for (long place = left / 2 - 1; place >= 0; place--) sink(heap, left, place, heap[place]);
    while (left && count < MOST) {
        long box = (u32)~heap[0];
        left--, sink(heap, left, 0, heap[left]);
        f32 ends[4];
        for (int end = 0; end < 4; end++) ends[end] = boxes[box * BOX_STRIDE + end * END_STRIDE];
        f32 area = (ends[2] - ends[0]) * (ends[3] - ends[1]);
        if (is_suppressed(ends, area, kept, count, most_overlap)) continue;
        // The lanes after the last box hold boxes of no area, which overlap nothing.
        for (int end = 0; end < 4 && count % LANES == 0; end++) STORE(f32, kept->ends[end] + count, (vec)0);
        for (int end = 0; end < 4; end++) kept->ends[end][count] = ends[end];
        kept->areas[count] = area, chosen[count++] = box;
    }
    for (; count < MOST; count++) chosen[count] = -1;
}
