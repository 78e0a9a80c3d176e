// What a kernel adds to prelude.h if its operands pass through shared memory. nvidia_staging.h or host_staging.h follows.
//
// A panel is a run of lines of 128 bytes each, and starts at a multiple of 1024 bytes. A line has eight fragments, whose
// order differs from line to line, so that eight lines' first fragments lie in different banks. Every place in shared
// memory is given as a distance in bytes from its start.
//
//   COPY_AHEAD(place, address, is_inside)   starts to copy a fragment, or zeros, to shared memory
//   END_COPIES()                            makes a group of the thread's copies since the last
//   AWAIT_COPIES(pending)                   waits for all but the latest groups. Other threads see them after a barrier
//   START_STEPS(count, sums), END_STEPS()   enclose the steps below, which may run while the warp goes on
//   AWAIT_STEPS(pending)                    waits for all but the latest such groups
//   SETTLE(count, sums)                     comes between that wait and any use of the sums
//
//   STAGED_STEP(m, n, depth, adds, sums, left, right)
//       A warp multiplies 16 m lines from `left` on by 8 n lines from `right` on, over the first 32 `depth` bytes of
//       each. With g = LANE / 4 and q = LANE % 4, sums[i][j][2 h + e] is for row 16 i + 8 h + g and column 8 j + 2 q + e.
//       Unless `adds`, the products replace the sums.
//   WEIGHED_STEP(n, depth, sums, weights, values, panel_bytes)
//       A warp adds up 16 `depth` lines of 8 n halves, from `values` on, with weights that are laid out as the sums of a
//       STAGED_STEP are. Lines of more than 64 halves go on in the next panel. It includes its own START_STEPS.
//
// With WARPGROUPS, four warps in a row take each step together. They must have adjacent rows, and m must be 1.

#define FRAGMENT_PLACE(line, fragment) ((line) * 128 + (((fragment) ^ (line) % 8) << 4))
#define STAGED_FRAGMENT(place) (*(Fragment *)((char *)SHARED + (place)))
