// Runs the table that runtime/cpu_engine.py builds. Any number of threads may enter, at any time: each takes the next
// row, and a row computes the same numbers whoever takes it.

typedef unsigned long word;
enum { FUNCTION, AFTER, COUNT, ARGUMENTS };
enum { MAX_ARGUMENTS = 64, SPINS = 2000 };
typedef struct { word waiting, apart[15], done; } Control;  // on separate cache lines

#define EIGHT(a, i) a[i], a[i + 1], a[i + 2], a[i + 3], a[i + 4], a[i + 5], a[i + 6], a[i + 7]
#define WORDS word, word, word, word, word, word, word, word
#ifdef __x86_64__
#define PAUSE __asm__ volatile("pause")
#else
#define PAUSE __asm__ volatile("yield")
#endif

static inline __attribute__((always_inline)) void wait_for(Control *control, word rows, void (*yield)(void)) {
    // The thread that we wait for may have no core, so spinning soon gives way.
    for (word spins = 0; __atomic_load_n(&control->done, __ATOMIC_ACQUIRE) < rows; spins++) {
        if (spins < SPINS) PAUSE;
        else yield();
    }
}

void dispatch(Control *control, const word *table, word rows, word width, void (*yield)(void), word leads) {
    if (leads) {
        __atomic_store_n(&control->done, 0, __ATOMIC_RELAXED);
        __atomic_store_n(&control->waiting, rows, __ATOMIC_RELEASE);
    }
    long left;
    while ((left = __atomic_fetch_sub(&control->waiting, 1, __ATOMIC_ACQ_REL)) > 0) {
        const word *row = table + (rows - left) * width;
        wait_for(control, row[AFTER], yield);
        word a[MAX_ARGUMENTS];
        for (word index = 0; index < MAX_ARGUMENTS; index++) a[index] = index < row[COUNT] ? row[ARGUMENTS + index] : 0;
        if (!row[FUNCTION]) {
            char *restrict to = (char *)a[0];
            const char *restrict from = (const char *)a[1];
            for (word index = 0, size = a[2]; index < size; index++) to[index] = from[index];
        } else {
            // Both ABIs let a callee ignore extra arguments.
            ((void (*)(WORDS, WORDS, WORDS, WORDS, WORDS, WORDS, WORDS, WORDS))row[FUNCTION])(
                EIGHT(a, 0), EIGHT(a, 8), EIGHT(a, 16), EIGHT(a, 24), EIGHT(a, 32), EIGHT(a, 40), EIGHT(a, 48), EIGHT(a, 56));
        }
        __atomic_fetch_add(&control->done, 1, __ATOMIC_RELEASE);
    }
    if (leads) wait_for(control, rows, yield);
}
