/* The library's threads serve one call at a time. A call that finds them busy runs its tasks
 * itself, as the cores are then in use anyway. */
#include "cpu/pool.h"

#include "cpu/processors.h"
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

enum { SPIN_NANOSECONDS = 100000, WORK_PER_THREAD = 1 << 19, CLOSED = -1 };

/* `lock` guards every field. The atomic ones are also watched without it. */
typedef struct Pool {
    pthread_mutex_t lock;
    pthread_cond_t posted, drained;
    _Atomic rapt_task task; /* NULL when idle */
    void *argument;
    int32_t threads;
    _Atomic int32_t unclaimed; /* or CLOSED, which ends the threads */
    _Atomic int32_t unfinished;
} Pool;

#define IDLE_POOL \
    { PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, PTHREAD_COND_INITIALIZER }
static Pool pool = IDLE_POOL;
static pthread_t handles[CPU_SETSIZE]; /* of the pool's threads */

/* A forked child has none of the threads. */
static void forget_threads(void) {
    static const Pool idle = IDLE_POOL;
    memcpy(&pool, &idle, sizeof pool);
}

static void watch_forks(void) { pthread_atfork(NULL, NULL, forget_threads); }

static void lock_pool(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    pthread_mutex_lock(&pool.lock);
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

/* Spins for a moment first, because calls tend to come in runs and waking a thread is slow. */
static void await_count(const _Atomic int32_t *count, bool zero, pthread_cond_t *changed) {
    pthread_mutex_unlock(&pool.lock);
    for (const int64_t start = nanoseconds();
         (*count == 0) != zero && nanoseconds() - start < SPIN_NANOSECONDS;)
        sched_yield();
    pthread_mutex_lock(&pool.lock);
    while ((*count == 0) != zero)
        pthread_cond_wait(changed, &pool.lock);
}

static void run_unclaimed_tasks(void) {
    while (pool.unclaimed > 0) {
        const int32_t index = --pool.unclaimed;
        pthread_mutex_unlock(&pool.lock);
        pool.task(pool.argument, index);
        pthread_mutex_lock(&pool.lock);
        if (--pool.unfinished == 0) pthread_cond_signal(&pool.drained);
    }
}

static void *serve(void *unused) {
    lock_pool();
    while (pool.unclaimed != CLOSED) {
        await_count(&pool.unclaimed, false, &pool.posted);
        run_unclaimed_tasks();
    }
    pthread_mutex_unlock(&pool.lock);
    return NULL;
}

/* Signals stay with the program's own threads, and a pinned caller's affinity stays with it. Fewer
 * threads than asked for only cost time. */
static void grow_pool(int32_t threads) {
    if (pool.threads >= threads || pool.unclaimed == CLOSED) return;
    const cpu_set_t cpus = rapt_allowed_cpus();
    threads = min_i32(threads, CPU_COUNT(&cpus) - 1);
    if (pool.threads >= threads) return;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    while (pool.threads < threads && !pthread_create(&handles[pool.threads], NULL, serve, NULL))
        pthread_setaffinity_np(handles[pool.threads++], sizeof cpus, &cpus);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* Ends the threads before dlclose takes their code away. A pool that is busy means that the process
 * is exiting in the middle of a call, perhaps from a signal handler, and must not wait. */
__attribute__((destructor)) static void close_pool(void) {
    if (pool.task) return;
    pthread_mutex_lock(&pool.lock);
    const int32_t threads = pool.task ? 0 : pool.threads;
    if (threads) pool.unclaimed = CLOSED;
    pthread_cond_broadcast(&pool.posted);
    pthread_mutex_unlock(&pool.lock);
    for (int32_t i = 0; i < threads; i++)
        pthread_join(handles[i], NULL);
}

void rapt_start_threads(int32_t count) {
    lock_pool();
    grow_pool(count - 1);
    pthread_mutex_unlock(&pool.lock);
}

static bool run_on_pool(int32_t count, rapt_task task, void *argument) {
    lock_pool();
    const bool idle = !pool.task && pool.unclaimed != CLOSED;
    if (idle) {
        pool.task = task;
        grow_pool(count - 1);
        pool.argument = argument;
        pool.unclaimed = pool.unfinished = count;
        pthread_cond_broadcast(&pool.posted);
        run_unclaimed_tasks();
        await_count(&pool.unfinished, true, &pool.drained);
        pool.task = NULL;
    }
    pthread_mutex_unlock(&pool.lock);
    return idle;
}

int32_t rapt_threads_for(double work, int64_t items, const Device *device) {
    return (int32_t)fmax(fmin(work / WORK_PER_THREAD, (double)min_i64(device->processors, items)),
                         1);
}

void rapt_run_tasks(const Resources *resources, int32_t count, rapt_task task, void *argument) {
    if (count > 1 && resources->parallel_for)
        resources->parallel_for(resources->pool, count, task, argument);
    else if (count <= 1 || !run_on_pool(count, task, argument))
        for (int32_t i = 0; i < count; i++)
            task(argument, i);
}
