// What staging.h describes, on an NVIDIA GPU.

#define SHARED_ADDRESS(place) ((u32)(u64)shared_memory + (place))

#define COPY_AHEAD(place, address, is_inside) \
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(SHARED_ADDRESS(place)), "l"(address), "r"((is_inside) ? 16 : 0))
#define END_COPIES() asm volatile("cp.async.commit_group;")

INLINE u32 rounded_pair(f32 first, f32 second) {
    u32 pair;
    asm("cvt.rn" RIGHT_NAME "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

// The sums of two neighbouring runs of eight columns lie in a lane just as a left operand does.
#define AS_LEFT_OPERAND(left, depth, weights) \
    u32 left[depth][4]; \
    EACH(k, depth) EACH(word, 4) { \
        const f32 *pair = &(weights)[0][2 * k + word / 2][word % 2 * 2]; \
        left[k][word] = rounded_pair(pair[0], pair[1]); \
    }

#if WARPGROUPS
// Tensor cores read shared memory by a path of their own, which sees a thread's writes only after this fence.
#define AWAIT_COPIES(pending) asm volatile("cp.async.wait_group %0; fence.proxy.async.shared::cta;" :: "n"(pending) : "memory")
#define SETTLE(count, sums) EACH(number, count) asm volatile("" : SUM_REGISTER(((Sum *)(sums))[number]) :: "memory")
#define START_STEPS(count, sums) { SETTLE(count, sums); asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
#define END_STEPS() asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory")
#define AWAIT_STEPS(pending) asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(pending) : "memory")

// PTX's matrix descriptor, in units of 16 bytes: the start, the distance between panels, the distance between runs of
// eight lines, and the code for our order of fragments. warpgroups.py writes the instructions that take it.
#define DESCRIPTOR(place, panel_bytes) \
    ((u64)(SHARED_ADDRESS(place) >> 4 & 0x3fff) | (u64)((panel_bytes) >> 4) << 16 | 64ul << 32 | 1ul << 62)
#define STAGED_STEP(m, n, depth, adds, sums, left, right) { \
    u64 rows = DESCRIPTOR((left) - WARP % 4 * 16 * 128, 16), columns = DESCRIPTOR(right, 16); \
    EACH(k, depth) MULTIPLY_STAGED_##n((sums)[0], rows + 2 * k, columns + 2 * k, (adds) || k); \
}
#define WEIGHED_STEP(n, depth, sums, weights, values, panel_bytes) { \
    AS_LEFT_OPERAND(left, depth, weights); \
    EACH(k, depth) EACH(word, 4) asm volatile("" : "+r"(left[k][word])); \
    START_STEPS(4 * n, sums); \
    u64 lines = DESCRIPTOR(values, panel_bytes); \
    EACH(k, depth) MULTIPLY_WEIGHED_##n((sums)[0], left[k], lines + 128 * k); \
}
#else
#define AWAIT_COPIES(pending) asm volatile("cp.async.wait_group %0;" :: "n"(pending) : "memory")
#define SETTLE(count, sums)
#define START_STEPS(count, sums)
#define END_STEPS()
#define AWAIT_STEPS(pending)

// Each eight lanes name the lines of one matrix of 8 by 8, and each lane gets two halves of all four.
#define LOAD_MATRICES(words, place, transposed) \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" transposed ".shared.b16 {%0,%1,%2,%3}, [%4];" \
        : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(SHARED_ADDRESS(place)))
#define MULTIPLY(sums, left, right) TENSOR_CORE(sums, (left)[0], (left)[1], (left)[2], (left)[3], (right)[0], (right)[1])
#define STAGED_STEP(m, n, depth, adds, sums, left, right) { \
    if (!(adds)) EACH(i, m) EACH(j, n) EACH(e, 4) (sums)[i][j][e] = 0; \
    EACH(k, depth) { \
        u32 rows[m][4], columns[n / 2][4]; \
        EACH(i, m) LOAD_MATRICES(rows[i], (left) + FRAGMENT_PLACE(LANE % 16, 2 * k + LANE / 16) + i * 16 * 128, ""); \
        EACH(j, n / 2) \
            LOAD_MATRICES(columns[j], (right) + FRAGMENT_PLACE(LANE / 16 * 8 + LANE % 8, 2 * k + LANE / 8 % 2) + j * 16 * 128, ""); \
        EACH(i, m) EACH(j, n) MULTIPLY((sums)[i][j], rows[i], columns[j / 2] + j % 2 * 2); \
    } \
}
#define WEIGHED_STEP(n, depth, sums, weights, values, panel_bytes) { \
    AS_LEFT_OPERAND(left, depth, weights); \
    EACH(k, depth) EACH(j, (n + 1) / 2) { \
        u32 columns[4], panel = (values) + j / 4 * (panel_bytes); \
        LOAD_MATRICES(columns, panel + FRAGMENT_PLACE(LANE % 16, j % 4 * 2 + LANE / 16) + k * 16 * 128, ".trans"); \
        EACH(e, MIN(2, n - 2 * j)) MULTIPLY((sums)[0][2 * j + e], left[k], columns + 2 * e); \
    } \
}
#endif
