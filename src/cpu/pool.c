/* The library's threads serve one call at a time. A call that finds them busy runs its tasks
 * itself, as the cores are then in use anyway. */
#include "cpu/pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { SPIN_NANOSECONDS = 100000, WORK_PER_THREAD = 1 << 19 };

/* `lock` guards every field. The atomic ones are also watched without it, while spinning. */
typedef struct Pool {
    pthread_mutex_t lock;
    pthread_cond_t posted, drained;
    rapt_task task; /* NULL when idle */
    void *argument;
    int32_t threads;
    _Atomic int32_t unclaimed, unfinished;
} Pool;

#define IDLE_POOL \
    { PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, PTHREAD_COND_INITIALIZER }
static Pool pool = IDLE_POOL;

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
    while (pool.unclaimed) {
        const int32_t index = --pool.unclaimed;
        pthread_mutex_unlock(&pool.lock);
        pool.task(pool.argument, index);
        pthread_mutex_lock(&pool.lock);
        if (--pool.unfinished == 0) pthread_cond_signal(&pool.drained);
    }
}

static void *serve(void *unused) {
    lock_pool();
    for (;;) {
        await_count(&pool.unclaimed, false, &pool.posted);
        run_unclaimed_tasks();
    }
    return NULL;
}

/* Signals stay with the program's own threads. Fewer threads than asked for only cost time. */
static void grow_pool(int32_t threads) {
    if (pool.threads >= threads) return;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t thread; pool.threads < threads && !pthread_create(&thread, NULL, serve, NULL);
         pool.threads++)
        pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void rapt_start_threads(int32_t count) {
    lock_pool();
    grow_pool(count - 1);
    pthread_mutex_unlock(&pool.lock);
}

static bool run_on_pool(int32_t count, rapt_task task, void *argument) {
    lock_pool();
    const bool idle = !pool.task;
    if (idle) {
        grow_pool(count - 1);
        pool.task = task;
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

/* Reads up to two numbers. Anything else, such as "max", gives 0. */
static void read_numbers(const char *path, int64_t *numbers) {
    char line[64] = "", *rest;
    FILE *file = fopen(path, "re");
    if (!file) return;
    if (fgets(line, sizeof line, file)) {
        numbers[0] = strtoll(line, &rest, 10);
        numbers[1] = strtoll(rest, NULL, 10);
    }
    fclose(file);
}

static int32_t cgroup_quota(void) {
    int64_t numbers[3] = {0}; /* the quota, its period, and room to spare */
    read_numbers("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", numbers);
    read_numbers("/sys/fs/cgroup/cpu/cpu.cfs_period_us", numbers + 1);
    read_numbers("/sys/fs/cgroup/cpu.max", numbers);
    if (numbers[0] <= 0 || numbers[1] <= 0) return INT32_MAX;
    return clamp_to_i32(ceil_div(numbers[0], numbers[1]), 1, INT32_MAX);
}

int32_t rapt_available_threads(void) {
    cpu_set_t allowed;
    const int32_t cpus = sched_getaffinity(0, sizeof allowed, &allowed) ? 1 : CPU_COUNT(&allowed);
    return min_i32(cpus, cgroup_quota());
}
