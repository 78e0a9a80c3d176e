// Runs a program on the caller's thread and on helpers that sleep between steps.
// A task computes the same numbers whichever thread takes it. Each thread has a seat, and starts with that seat's share
// of a launch, which is the rows that it has just written. Tasks are numbered on from stage to stage, so a helper
// that wakes a stage late finds nothing to take.

enum { MOST_THREADS = 256, MOST_SEATS = 16 };
enum { SPIN_NANOSECONDS = 100000, SPINS_PER_LOOK = 64 };
#ifdef __x86_64__
#define PAUSE __asm__ volatile("pause")
#else
#define PAUSE __asm__ volatile("yield")
#endif

typedef struct { char before[64]; long value; char after[56]; } Counter;  // it shares its cache line with nothing
typedef struct { int policy; struct sched_param parameters; } Priority;

typedef struct { const Stage *stage; long first_task; } Offer;

typedef struct {
    Device *device;
    long helper_count, started_count;
    Offer offer;  // the latest. Without a stage, it tells the helpers to end
    Counter done, sleepers, next_tasks[MOST_SEATS];
    pthread_mutex_t lock;
    pthread_cond_t offer_made, launch_ended;
    long offers, arrivals;
    pid_t process;      // that has the helpers
    Priority priority;  // that they were given last
    pthread_t helpers[MOST_THREADS];
} Pool;

static long tasks_of(const Launch *);
static void run_tasks(Device *, long seat, const Launch *, long first, long end);

static long nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

static int has_done(Pool *pool, long tasks) { return __atomic_load_n(&pool->done.value, __ATOMIC_SEQ_CST) >= tasks; }

// The thread that we wait for may need our core, and under a real-time policy only sleeping is sure to give it up.
static __attribute__((noinline)) void wait_for(Pool *pool, long tasks) {
    for (long spins = 1, start = 0; !has_done(pool, tasks); spins++) {
        PAUSE;
        if (spins % SPINS_PER_LOOK) continue;
        long now = nanoseconds();
        start = start ? start : now;
        if (now - start < SPIN_NANOSECONDS) continue;
        pthread_mutex_lock(&pool->lock);
        __atomic_add_fetch(&pool->sleepers.value, 1, __ATOMIC_SEQ_CST);
        while (!has_done(pool, tasks)) pthread_cond_wait(&pool->launch_ended, &pool->lock);
        __atomic_sub_fetch(&pool->sleepers.value, 1, __ATOMIC_SEQ_CST);
        pthread_mutex_unlock(&pool->lock);
    }
}

static void wake_sleepers(Pool *pool) {
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    if (!__atomic_load_n(&pool->sleepers.value, __ATOMIC_SEQ_CST)) return;
    pthread_mutex_lock(&pool->lock);
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_broadcast(&pool->launch_ended);
}

// Takes a share's next task, if one from `start` to `stop` is left. Otherwise it returns `stop` or more.
static long claim(Counter *next_task, long start, long stop) {
    long seen = __atomic_load_n(&next_task->value, __ATOMIC_RELAXED), task;
    do task = seen > start ? seen : start;
    while (task < stop && !__atomic_compare_exchange_n(&next_task->value, &seen, task + 1, 1, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
    return task;
}

// Returns when all the tasks on offer have been taken, with the number that follows theirs.
static __attribute__((noinline)) long take_tasks(Pool *pool, unsigned seat, Offer offer) {
    const unsigned seats = pool->helper_count < MOST_SEATS ? pool->helper_count + 1 : MOST_SEATS;
    long first = offer.first_task;
    EACH_RUN(at, offer.stage) {
        const unsigned tasks = tasks_of(at.launch);
        for (unsigned visited = 0; visited < seats; visited++) {
            // Another's share is taken only once it could run, which leaves it to its owner if that is there.
            if (visited == 1) wait_for(pool, first);
            unsigned owner = (seat + visited) % seats;
            long start = first + (tasks * owner + seats - 1) / seats, stop = first + (tasks * (owner + 1) + seats - 1) / seats;
            for (long task; start < stop && (task = claim(pool->next_tasks + owner, start, stop)) < stop;) {
                wait_for(pool, first);
                run_tasks(pool->device, seat, at.launch, task - first, task - first + 1);
                if (__atomic_add_fetch(&pool->done.value, 1, __ATOMIC_RELEASE) == first + tasks) wake_sleepers(pool);
            }
        }
        first += tasks;
    }
    return first;
}

static void *help(void *argument) {
    Pool *pool = argument;
    for (long seen = 0, seat = __atomic_add_fetch(&pool->arrivals, 1, __ATOMIC_RELAXED);;) {
        pthread_mutex_lock(&pool->lock);
        while (pool->offers == seen) pthread_cond_wait(&pool->offer_made, &pool->lock);
        Offer offer = pool->offer;
        seen = pool->offers;
        pthread_mutex_unlock(&pool->lock);
        if (!offer.stage) return NULL;
        take_tasks(pool, seat, offer);
    }
}

static void wake_helpers(Pool *pool, Offer offer) {
    pthread_mutex_lock(&pool->lock);
    pool->offers++, pool->offer = offer;
    pthread_mutex_unlock(&pool->lock);
    pthread_cond_broadcast(&pool->offer_made);
}

// If that is not allowed they keep their own, which is slower and no less right.
static void pass_priority_on(Pool *pool) {
    Priority own = {0}, *last = &pool->priority;
    if (on_macos) pthread_getschedparam(pthread_self(), &own.policy, &own.parameters);
#ifndef __APPLE__
    // Linux's pthread_getschedparam would give what it has cached, and miss a sched_setscheduler.
    else own.policy = sched_getscheduler(0) & ~SCHED_RESET_ON_FORK, sched_getparam(0, &own.parameters);
#endif
    if (own.policy == last->policy && own.parameters.sched_priority == last->parameters.sched_priority) return;
    for (long helper = 0; helper < pool->started_count; helper++) pthread_setschedparam(pool->helpers[helper], own.policy, &own.parameters);
    *last = own;
}

// A fork copies no threads, so a child does this again.
static __attribute__((noinline)) int start_helpers(Pool *pool) {
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->offer_made, NULL);
    pthread_cond_init(&pool->launch_ended, NULL);
    pool->process = getpid(), pool->priority.policy = NONE;
    pool->started_count = pool->offers = pool->arrivals = pool->sleepers.value = 0;
    sigset_t all, callers;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &callers);  // signals are for the program's own threads
    int status = 0;
    while (pool->started_count < pool->helper_count && !(status = pthread_create(pool->helpers + pool->started_count, NULL, help, pool)))
        pool->started_count++;
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    return status ? fail("cannot start a thread (%s). Ask for fewer.", strerror(status)) : 0;
}

static int is_worth_sharing(const Stage *stage) {
    enum { WORTH_WAKING_A_THREAD = 24 };  // tasks that others could take
    long spare_tasks = 0;
    for (const Launch *launch = stage->first; launch < stage->end && spare_tasks < WORTH_WAKING_A_THREAD; launch++) spare_tasks += tasks_of(launch) - 1;
    return !stage->inner_stages && spare_tasks >= WORTH_WAKING_A_THREAD;
}

static int open_pool(Pool *pool, Device *device, const Program *program, long threads) {
    long most_tasks = 1;
    for (const Stage *stage = program->stages; stage < program->stages + program->stage_count; stage++)
        for (const Launch *launch = is_worth_sharing(stage) ? stage->first : stage->end; launch < stage->end; launch++)
            most_tasks = tasks_of(launch) > most_tasks ? tasks_of(launch) : most_tasks;
    pool->device = device, pool->helper_count = (threads < most_tasks ? threads : most_tasks) - 1;
    return start_helpers(pool);
}

static void close_pool(Pool *pool) {
    if (pool->process != getpid()) return;
    wake_helpers(pool, (Offer){NULL});
    for (long helper = 0; helper < pool->started_count; helper++) pthread_join(pool->helpers[helper], NULL);
    pthread_cond_destroy(&pool->offer_made);
    pthread_cond_destroy(&pool->launch_ended);
    pthread_mutex_destroy(&pool->lock);
}

static int run_on_pool(Pool *pool, const Stage *stage) {
    if (!pool->helper_count || !is_worth_sharing(stage)) {
        EACH_RUN(at, stage) run_tasks(pool->device, 0, at.launch, 0, tasks_of(at.launch));
        return 0;
    }
    if (pool->process != getpid() && start_helpers(pool)) return FAILED;
    pass_priority_on(pool);
    Offer offer = {stage, __atomic_load_n(&pool->done.value, __ATOMIC_RELAXED)};
    wake_helpers(pool, offer);
    wait_for(pool, take_tasks(pool, 0, offer));
    return 0;
}
