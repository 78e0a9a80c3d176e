// The engine for a CPU: the caller's thread, and helpers that sleep between steps.
#include <sched.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

#define IN_A_LIBRARY
#include "share_tasks.c"
#include "cpu_features.c"
#include "host_memory.c"

enum { SPIN_NANOSECONDS = 100000, SPINS_PER_LOOK = 64, DEFAULT_THREADS = 4 };
typedef struct { int policy; struct sched_param parameters; } Priority;

struct Engine {
    Run run;  // first, so that a Run is its Engine
    Memory memory;
    pthread_mutex_t lock;
    pthread_cond_t step_started, launch_ended;
    long steps, sleepers;
    int is_closing, helper_count;
    pthread_t helpers[MOST_THREADS];
    pid_t process;
    Priority priority;  // that the helpers were given last
};

static Memory *memory_of(Engine *engine) { return &engine->memory; }

static long nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

static int has_done(Run *run, long tasks) { return __atomic_load_n(&run->done, __ATOMIC_SEQ_CST) >= tasks; }

// The thread that we wait for may need our core, and under a real-time policy only sleeping is sure to give it up.
static void wait_for(Run *run, long tasks) {
    for (long spins = 1, start = 0; !has_done(run, tasks); spins++) {
        PAUSE;
        if (spins % SPINS_PER_LOOK) continue;
        long now = nanoseconds();
        start = start ? start : now;
        if (now - start < SPIN_NANOSECONDS) continue;
        Engine *engine = (Engine *)run;
        pthread_mutex_lock(&engine->lock);
        __atomic_add_fetch(&engine->sleepers, 1, __ATOMIC_SEQ_CST);
        while (!has_done(run, tasks)) pthread_cond_wait(&engine->launch_ended, &engine->lock);
        __atomic_sub_fetch(&engine->sleepers, 1, __ATOMIC_SEQ_CST);
        pthread_mutex_unlock(&engine->lock);
    }
}

static void end_launch(Run *run) {
    Engine *engine = (Engine *)run;
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    if (!__atomic_load_n(&engine->sleepers, __ATOMIC_SEQ_CST)) return;
    pthread_mutex_lock(&engine->lock);
    pthread_mutex_unlock(&engine->lock);
    pthread_cond_broadcast(&engine->launch_ended);
}

static void *help(void *argument) {
    Engine *engine = argument;
    for (long seen = 0, seat = helpers_seat(&engine->run);;) {
        pthread_mutex_lock(&engine->lock);
        while (engine->steps == seen) pthread_cond_wait(&engine->step_started, &engine->lock);
        int is_closing = engine->is_closing;
        seen = engine->steps;
        pthread_mutex_unlock(&engine->lock);
        if (is_closing) return NULL;
        take_tasks(&engine->run, seat);
    }
}

static void wake_helpers(Engine *engine, int is_closing) {
    pthread_mutex_lock(&engine->lock);
    engine->steps++, engine->is_closing = is_closing;
    pthread_mutex_unlock(&engine->lock);
    pthread_cond_broadcast(&engine->step_started);
}

// A fork copies no threads.
static int has_helpers(Engine *engine) { return engine->helper_count && engine->process == getpid(); }

static Priority own_priority(void) {
    Priority priority = {0};
#ifdef __linux__
    // pthread_getschedparam would give what it has cached, and miss a sched_setscheduler.
    priority.policy = sched_getscheduler(0) & ~SCHED_RESET_ON_FORK;
    sched_getparam(0, &priority.parameters);
#else
    pthread_getschedparam(pthread_self(), &priority.policy, &priority.parameters);
#endif
    return priority;
}

// If that is not allowed they keep their own, which is slower and no less right.
static void pass_priority_on(Engine *engine) {
    Priority own = own_priority(), *last = &engine->priority;
    if (own.policy == last->policy && own.parameters.sched_priority == last->parameters.sched_priority) return;
    for (int helper = 0; helper < engine->helper_count; helper++)
        pthread_setschedparam(engine->helpers[helper], own.policy, &own.parameters);
    *last = own;
}

static int usable_cores(void) {
#ifdef __linux__
    cpu_set_t cores;
    if (!sched_getaffinity(0, sizeof cores, &cores)) return CPU_COUNT(&cores);
#endif
    return sysconf(_SC_NPROCESSORS_ONLN);
}

static int start_helpers(Engine *engine, int count) {
    sigset_t all, callers;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &callers);  // signals are for the program's own threads
    int status = 0;
    while (engine->helper_count < count && !(status = pthread_create(engine->helpers + engine->helper_count, NULL, help, engine)))
        engine->helper_count++;
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    return status ? fail("cannot start a thread (%s). Ask for fewer.", strerror(status)) : 0;
}

static int open_engine(Engine *engine, int threads) {
    pthread_mutex_init(&engine->lock, NULL);
    pthread_cond_init(&engine->step_started, NULL);
    pthread_cond_init(&engine->launch_ended, NULL);
    engine->process = getpid(), engine->priority.policy = NONE;
    engine->run.program = (Program){(const Table *)table, engine->memory.buffers, code, kernel_offsets};
    if (!threads) threads = usable_cores() < DEFAULT_THREADS ? usable_cores() : DEFAULT_THREADS;
    if (threads > USEFUL_THREADS) threads = USEFUL_THREADS;
    engine->run.helpers = threads - 1;
    return check_features() || open_memory(&engine->memory) || start_helpers(engine, threads - 1);
}

static void close_engine(Engine *engine) {
    if (has_helpers(engine)) {
        wake_helpers(engine, 1);
        for (int helper = 0; helper < engine->helper_count; helper++) pthread_join(engine->helpers[helper], NULL);
    }
    if (engine->process == getpid()) {
        pthread_cond_destroy(&engine->step_started);
        pthread_cond_destroy(&engine->launch_ended);
        pthread_mutex_destroy(&engine->lock);
    }
    free(engine->memory.owned);
}

static int start_step(Engine *engine, void *const *given) {
    const Program *program = &engine->run.program;
    point_at(&engine->memory, given);
    if (!has_helpers(engine)) {
        const Launch *end = program->table->launches + program->table->launch_count;
        for (Cursor at = {program->table->launches}; at.launch < end; advance(&at)) run_tasks(program, at.launch, 0, at.launch->tasks);
        return 0;
    }
    pass_priority_on(engine);
    // The tasks are offered before the helpers wake, or one that is quick would find none and sleep through the step.
    offer_tasks(&engine->run);
    wake_helpers(engine, 0);
    take_tasks(&engine->run, 0);
    wait_for(&engine->run, engine->run.offered);
    return 0;
}

static int run_launch(Engine *engine, const Launch *launch, const Operand *operands) {
    run_tasks(&engine->run.program, launch, 0, launch->tasks);
    return 0;
}

static int pin_threads(Engine *engine, const int *cores, int count) {
#ifdef __linux__
    if (!cores || count < 1) return fail("no cores were given to pin its threads to. Give at least one.");
    for (int thread = 0; thread <= (has_helpers(engine) ? engine->helper_count : 0); thread++) {
        int core = cores[thread % count];
        cpu_set_t set;
        CPU_ZERO(&set);
        if (core >= 0 && core < CPU_SETSIZE) CPU_SET(core, &set);
        if (pthread_setaffinity_np(thread ? engine->helpers[thread - 1] : pthread_self(), sizeof set, &set))
            return fail("cannot pin a thread to core %d. Name cores that this process may use.", core);
    }
    return 0;
#else
    return fail("this system cannot pin threads. Leave them where it puts them.");
#endif
}
