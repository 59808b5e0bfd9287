#define _GNU_SOURCE
#include "runtime.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "memory.h"

enum {
    MAX_THREADS = 256,
    CACHE_LINE = 64,
    STACK_SCRATCH_BYTES = 32 * 1024,
    /* Waking a thread costs tens of microseconds, so an idle worker polls for about that long. Any longer and it
       would take a core from the framework that runs next. */
    POLL_NANOSECONDS = 50 * 1000,
};

typedef struct {
    const tbe_kernel *kernel;
    const int64_t *sizes;
    void *const *tensors;
    const float *scalars;
    tbe_plan plan;
    char *scratch; /* the shared part, then one local part a thread */
    int64_t step;
    atomic_int status;
} job;

/* Each thread owns a contiguous share of the tasks, so that it meets the same rows in successive calls, and takes from
   the other shares when its own is done. A worker that is slow to wake therefore delays nothing. */
typedef struct {
    _Alignas(CACHE_LINE) _Atomic int64_t next;
    int64_t end;
} share;

static struct {
    atomic_bool taken; /* by the one caller that the workers serve */
    int workers;
    share shares[MAX_THREADS];
    _Alignas(CACHE_LINE) job *_Atomic current;
    atomic_uint generation;
    atomic_int inside; /* workers that may be reading `current` */
    atomic_int sleeping;
} pool;

static int thread_count = 1;
static _Thread_local tbe_team borrowed;
static bool is_forked; /* an OpenMP library does not notice that its threads are gone */

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void run_task(job *work, int thread, int64_t task) {
    char *local = work->scratch + work->plan.shared_bytes + thread * work->plan.local_bytes;
    int32_t status = TBE_OK;
    work->kernel->run(work->sizes, thread_count, work->tensors, work->scalars, work->scratch, local, work->step, task,
                      &status);
#if defined(__x86_64__)
    __builtin_ia32_sfence(); /* a kernel's non-temporal stores are not ordered otherwise */
#endif
    if (status != TBE_OK) work->status = status;
}

static void run_shares(job *work, int thread) {
    for (int turn = 0; turn < thread_count; turn++) {
        share *tasks = &pool.shares[(thread + turn) % thread_count];
        for (int64_t task; tasks->next < tasks->end && (task = tasks->next++) < tasks->end;)
            run_task(work, thread, task);
    }
}

static unsigned await_new_generation(unsigned seen) {
    int64_t deadline = nanoseconds() + POLL_NANOSECONDS;
    while (pool.generation == seen && nanoseconds() < deadline) relax();
    while (pool.generation == seen) {
        pool.sleeping++;
        syscall(SYS_futex, &pool.generation, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
        pool.sleeping--;
    }
    return pool.generation;
}

static void *serve(void *thread) {
    for (unsigned seen = pool.generation;; seen = await_new_generation(seen)) {
        pool.inside++;
        job *work = pool.current;
        if (work) run_shares(work, (int)(intptr_t)thread);
        pool.inside--;
    }
    return NULL;
}

/* If the system refuses a thread, the others take its share. */
static void start_workers(void) {
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous); /* signals belong to the host program's threads */
    while (pool.workers < thread_count - 1) {
        pthread_t worker;
        if (pthread_create(&worker, NULL, serve, (void *)(intptr_t)++pool.workers) != 0) continue;
        pthread_setname_np(worker, "tbe-ops");
        pthread_detach(worker);
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
}

static void deal_shares(const job *work) {
    for (int thread = 0; thread < thread_count; thread++) {
        atomic_store_explicit(&pool.shares[thread].next, work->plan.tasks * thread / thread_count, memory_order_relaxed);
        pool.shares[thread].end = work->plan.tasks * (thread + 1) / thread_count;
    }
}

static void run_step_on_pool(job *work) {
    if (pool.workers < thread_count - 1) start_workers();
    deal_shares(work);
    pool.current = work;
    pool.generation++;
    if (pool.sleeping) syscall(SYS_futex, &pool.generation, FUTEX_WAKE_PRIVATE, MAX_THREADS, NULL, NULL, 0);
    run_shares(work, 0);
    pool.current = NULL;
    for (int64_t deadline = nanoseconds() + POLL_NANOSECONDS; pool.inside;) {
        if (nanoseconds() < deadline) relax();
        else sched_yield();
    }
}

typedef struct {
    job *work;
    int (*thread_number)(void);
} team_job;

static void serve_in_team(void *argument) {
    team_job *task = argument;
    int thread = task->thread_number();
    if (thread < thread_count) run_shares(task->work, thread);
}

static void run_step_on_team(job *work) {
    deal_shares(work);
    borrowed.parallel(serve_in_team, &(team_job){work, borrowed.thread_number}, borrowed.size, 0);
}

void tbe_borrow_team(tbe_team team) { borrowed = team; }

static void forget_workers(void) {
    is_forked = true;
    pool.workers = pool.inside = pool.sleeping = 0;
    pool.current = NULL;
    pool.taken = false;
}

__attribute__((constructor)) static void handle_fork(void) { pthread_atfork(NULL, NULL, forget_workers); }

void tbe_set_threads(int threads) { thread_count = threads < 1 ? 1 : threads > MAX_THREADS ? MAX_THREADS : threads; }

int tbe_launch(const tbe_kernel *kernel, const int64_t *sizes, void *const *tensors, const float *scalars) {
    job work = {.kernel = kernel, .sizes = sizes, .tensors = tensors, .scalars = scalars};
    kernel->plan(sizes, thread_count, &work.plan);

    /* A caller that finds the pool taken works alone: the cores are busy anyway. */
    bool on_pool = work.plan.tasks > 1 && thread_count > 1 && borrowed.size != 1 && !atomic_exchange(&pool.taken, true);
    size_t bytes = work.plan.shared_bytes + work.plan.local_bytes * (on_pool ? thread_count : 1);
    _Alignas(CACHE_LINE) char small[STACK_SCRATCH_BYTES];
    work.scratch = bytes <= sizeof small ? small : tbe_allocate(bytes);
    if (!work.scratch) work.status = TBE_NO_MEMORY;

    for (; work.step < work.plan.steps && work.status == TBE_OK; work.step++) {
        if (on_pool) (borrowed.size && !is_forked ? run_step_on_team : run_step_on_pool)(&work);
        else for (int64_t task = 0; task < work.plan.tasks; task++) run_task(&work, 0, task);
    }
    if (work.scratch != small) tbe_release(work.scratch);
    if (on_pool) pool.taken = false;
    return work.status;
}
