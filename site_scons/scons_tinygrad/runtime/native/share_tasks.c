// Runs a program on any number of threads. They may enter at any time, and a task computes the same numbers whoever
// takes it. Each thread has a seat, and starts with that seat's share of a launch: the rows that it has just written.
// Tasks are numbered on from run to run, so a helper that is a run behind finds nothing to take.
#include "program.h"

enum { MOST_SEATS = 16 };
typedef struct { long next_task, apart[15]; } Share;  // a counter has its cache lines to itself
typedef struct {
    Program program;
    void (*yield)(void);
    long helpers, offered, arrivals, before[8];
    long done, after[15];
    Share shares[MOST_SEATS];
} Run;

enum { SPINS = 2000 };
#ifdef __x86_64__
#define PAUSE __asm__ volatile("pause")
#else
#define PAUSE __asm__ volatile("yield")
#endif

#ifdef IN_A_LIBRARY  // whose threads sleep until they are woken
static void wait_for(Run *run, long tasks);
static void end_launch(Run *run);
#else
static inline __attribute__((always_inline)) void wait_for(Run *run, long tasks) {
    // The thread that we wait for may have no core, so spinning soon gives way.
    for (long spins = 0; __atomic_load_n(&run->done, __ATOMIC_ACQUIRE) < tasks; spins++) {
        if (spins < SPINS) PAUSE;
        else run->yield();
    }
}
#define end_launch(run)
#endif

static inline __attribute__((always_inline)) void offer_tasks(Run *run) {
    __atomic_add_fetch(&run->offered, run->program.table->task_count, __ATOMIC_RELEASE);
}

static inline __attribute__((always_inline)) long helpers_seat(Run *run) {
    return 1 + __atomic_fetch_add(&run->arrivals, 1, __ATOMIC_RELAXED) % (run->helpers ? run->helpers : 1);
}

// Takes the share's next task, if one from `start` to `stop` is left. Else gives `stop` or more.
static inline __attribute__((always_inline)) long claim(Share *share, long start, long stop) {
    long seen = __atomic_load_n(&share->next_task, __ATOMIC_RELAXED), task;
    do task = seen > start ? seen : start;
    while (task < stop && !__atomic_compare_exchange_n(&share->next_task, &seen, task + 1, 1, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
    return task;
}

// Returns when all the tasks that were on offer have been taken.
static inline __attribute__((always_inline)) void take_tasks(Run *run, unsigned seat) {
    const unsigned seats = run->helpers < MOST_SEATS ? run->helpers + 1 : MOST_SEATS;
    const long end = __atomic_load_n(&run->offered, __ATOMIC_ACQUIRE);
    Cursor at = {run->program.table->launches};
    for (long first = end - run->program.table->task_count; first < end; first += at.launch->tasks, advance(&at)) {
        const unsigned tasks = at.launch->tasks;
        for (unsigned turn = 0; turn < seats; turn++) {
            // Another's share is taken only once it could run, which leaves it to its owner if that is there.
            if (turn == 1) wait_for(run, first);
            unsigned owner = (seat + turn) % seats;
            long start = first + (tasks * owner + seats - 1) / seats, stop = first + (tasks * (owner + 1) + seats - 1) / seats;
            for (long task; start < stop && (task = claim(run->shares + owner, start, stop)) < stop;) {
                wait_for(run, first);
                run_tasks(&run->program, at.launch, task - first, task - first + 1);
                if (__atomic_add_fetch(&run->done, 1, __ATOMIC_RELEASE) == first + tasks) { end_launch(run); }
            }
        }
    }
}

#ifndef IN_A_LIBRARY
// The one thread that `leads` starts the run, and returns when it has ended. The others only help.
void share_tasks(Run *run, long leads) {
    if (leads) offer_tasks(run);
    take_tasks(run, leads ? 0 : helpers_seat(run));
    if (leads) wait_for(run, run->offered);
}
#endif
