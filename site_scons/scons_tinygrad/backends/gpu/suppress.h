typedef struct { f32 top, left, bottom, right; } Box;

// Larger for a higher score, and then for an earlier box. It is never 0.
INLINE u64 merit_of(f32 score, int box) {
    i32 bits = score == 0 ? 0 : BITCAST(i32, f32, score);
    return (u64)(u32)(bits < 0 ? ~bits : bits ^ 1u << 31) << 32 | (u32)~box;
}
INLINE int box_of(u64 merit) { return ~(u32)merit; }
INLINE u64 better(u64 first, u64 second) { return first > second ? first : second; }

INLINE f32 area_of(Box box) { return (box.bottom - box.top) * (box.right - box.left); }

INLINE flag overlaps(Box kept, Box other, f32 most_overlap) {
    f32 height = MIN(kept.bottom, other.bottom) - (kept.top > other.top ? kept.top : other.top);
    f32 width = MIN(kept.right, other.right) - (kept.left > other.left ? kept.left : other.left);
    f32 shared = height * width;
    return height > 0 && width > 0 && quotient_of(shared, area_of(kept) + area_of(other) - shared) > most_overlap;
}
