// What staging.h describes, on this machine's CPU.

// A copy lands as late as it may, and its place holds NaNs from when it starts. So a wait that is missing gives wrong
// results here too, and so does a copy over what is still in use.
static __attribute__((noinline)) void copy_ahead(Thread *self, u32 place, const Fragment *source) {
    if (place + sizeof(Fragment) > SHARED_BYTES || self->started - self->landed == MOST_COPIES) __builtin_trap();
    STAGED_FRAGMENT(place) = (Fragment)-1;
    self->copies[self->started++ % MOST_COPIES] = (Copy){source, place, self->groups};
}

static __attribute__((noinline)) void await_copies(Thread *self, unsigned pending) {
    for (; self->landed < self->started; self->landed++) {
        const Copy *copy = &self->copies[self->landed % MOST_COPIES];
        if (copy->group + pending >= self->groups) return;
        STAGED_FRAGMENT(copy->place) = copy->source ? *(const Fragment *)copy->source : (Fragment)0;
    }
}

#define COPY_AHEAD(place, address, is_inside) copy_ahead(self, place, (is_inside) ? (const Fragment *)ALIGNED(address, 16) : 0)
#define END_COPIES() self->groups++
#define AWAIT_COPIES(pending) await_copies(self, pending)
#define SETTLE(count, sums)
#define START_STEPS(count, sums)
#define END_STEPS()
#define AWAIT_STEPS(pending)

// The first lane works for its whole warp, with a vector that holds one column of 16 rows.
typedef VECTOR_OF(f32, 16) Column;
typedef struct { Sum *sums; const f32 *weights; } Share;
enum { DEEPEST_STEP = 128 };
#define UNROLLED(index, count) _Pragma("unroll") for (int index = 0; index < (count); index++)

// Gives the eight elements of a line that start at 8 `run`.
#define STAGED_FLOATS(type, panel, line, run) \
    AS_FLOATS(type, STAGED_FRAGMENT((panel) + FRAGMENT_PLACE(line, (run) / PARTS)), (run) % PARTS)

// Multiplies by eight columns, whose element at depth k is right[k * down + column * across].
INLINE void add_columns(
    Share **lanes, int place, int adds, const Column *left, const f32 *right, int depth, int down, int across
) {
    Column sums[8];
    UNROLLED(column, 8) sums[column] = 0;
    ROLLED(k, depth) UNROLLED(column, 8) sums[column] += left[k] * right[k * down + column * across];
    f32 (*found)[16] = (void *)sums;
    ROLLED(g, 8) UNROLLED(q, 4) {
        typedef Sums Unaligned __attribute__((aligned(4)));
        Unaligned *own = (Unaligned *)lanes[4 * g + q]->sums + place;
        Sums more = {found[2 * q][g], found[2 * q + 1][g], found[2 * q][8 + g], found[2 * q + 1][8 + g]};
        *own = adds ? *own + more : more;
    }
}

INLINE Share **shares_of_warp(Thread *self, Share *own) {
    Share **lanes = (Share **)next_exchange(self)->words;
    lanes[LANE] = own;
    await_warp(self);
    return lanes;
}

static __attribute__((noinline)) void staged_step(Thread *self, int m, int n, int depth, int adds, Sum *sums, u32 left, u32 right) {
    Share own = {sums}, **lanes = shares_of_warp(self, &own);
    if (LANE) return;
    Column rows[64 * PARTS];
    Floats columns[8][8 * PARTS];
    ROLLED(i, m) {
        ROLLED(row, 16) ROLLED(run, 2 * PARTS * depth) {
            Floats found = STAGED_FLOATS(LEFT_TYPE, left, 16 * i + row, run);
            UNROLLED(k, 8) ((f32 *)&rows[8 * run + k])[row] = found[k];
        }
        ROLLED(j, n) {
            ROLLED(column, 8) UNROLLED(run, 8 * PARTS) columns[column][run] = STAGED_FLOATS(Right, right, 8 * j + column, run);
            add_columns(lanes, i * n + j, adds, rows, (f32 *)columns, 16 * PARTS * depth, 1, 64 * PARTS);
        }
    }
}

static __attribute__((noinline)) void weighed_step(Thread *self, int n, int depth, Sum *sums, const f32 *weights, u32 values, u32 panel_bytes) {
    Share own = {sums, weights}, **lanes = shares_of_warp(self, &own);
    if (LANE) return;
    Column rows[DEEPEST_STEP];
    Floats lines[DEEPEST_STEP];
    ROLLED(lane, 32) ROLLED(j, 2 * depth) UNROLLED(e, 4)
        ((f32 *)&rows[8 * j + lane % 4 * 2 + e % 2])[e / 2 * 8 + lane / 4] = (Right)lanes[lane]->weights[4 * j + e];
    ROLLED(j, n) {
        ROLLED(line, 16 * depth) lines[line] = STAGED_FLOATS(Right, values + j / 8 * panel_bytes, line, j % 8);
        add_columns(lanes, j, 1, rows, (f32 *)lines, 16 * depth, 8, 1);
    }
}

#define STAGED_STEP(m, n, depth, adds, sums, left, right) staged_step(self, m, n, depth, adds, (Sum *)(sums), left, right)
#define WEIGHED_STEP(n, depth, sums, weights, values, panel_bytes) \
    weighed_step(self, n, depth, (Sum *)(sums), (f32 *)(weights), values, panel_bytes)
