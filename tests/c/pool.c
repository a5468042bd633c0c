/* Usage: pool LIBRARY. How many threads the library takes, where they run, and when they end.
 * Each check loads the library afresh, in a process of its own. */
#include "rapt.h"
#include <dirent.h>
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SKIPPED = 77 };

static void *library;
static cpu_set_t all_cpus;
static const char *const *files; /* paths and their texts, in turns, up to a NULL */

/* Replaces libc's for the library, which thus sees only the check's cgroups. */
__attribute__((visibility("default"))) FILE *fopen(const char *path, const char *mode) {
    for (const char *const *file = files; file && *file; file += 2)
        if (strcmp(path, file[0]) == 0) return fmemopen((char *)file[1], strlen(file[1]), "r");
    return NULL;
}

static long described_threads(void) {
    rapt_status (*describe)(int32_t, int32_t, char *, size_t) =
        dlsym(library, "rapt_describe_device");
    char text[256];
    return describe(RAPT_CPU, 0, text, sizeof text) ? 0 : strtol(strchr(text, ',') + 1, NULL, 10);
}

static void prepare(void) {
    rapt_status (*function)(int32_t, int32_t) = dlsym(library, "rapt_prepare");
    if (function(RAPT_CPU, 0)) exit(EXIT_FAILURE);
}

/* The process's threads that may run on all its CPUs. */
static int unpinned_threads(void) {
    int count = 0;
    DIR *tasks = opendir("/proc/self/task");
    if (!tasks) exit(EXIT_FAILURE);
    for (const struct dirent *task; (task = readdir(tasks));) {
        const pid_t id = (pid_t)strtol(task->d_name, NULL, 10);
        cpu_set_t cpus;
        count += id && !sched_getaffinity(id, sizeof cpus, &cpus) && CPU_EQUAL(&cpus, &all_cpus);
    }
    closedir(tasks);
    return count;
}

static void *pin_and_prepare(void *unused) {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    sched_setaffinity(0, sizeof one, &one);
    prepare();
    return NULL;
}

static bool uses_all_cpus(void) {
    return described_threads() == CPU_COUNT(&all_cpus) &&
           unpinned_threads() >= CPU_COUNT(&all_cpus);
}

static bool first_caller_is_pinned(void) {
    pthread_t thread;
    return !pthread_create(&thread, NULL, pin_and_prepare, NULL) && !pthread_join(thread, NULL) &&
           uses_all_cpus();
}

static bool process_is_pinned_for_a_while(void) {
    pin_and_prepare(NULL);
    const bool keeps_to_one = described_threads() == 1;
    sched_setaffinity(0, sizeof all_cpus, &all_cpus);
    prepare();
    return keeps_to_one && uses_all_cpus();
}

static bool threads_end_with_the_library(void) {
    prepare();
    const long own = described_threads() - 1, others = unpinned_threads() - own;
    dlclose(library);
    for (int tries = 0; tries < 1000 && unpinned_threads() > others; tries++)
        usleep(1000); /* Linux lists a joined thread for a moment longer */
    return own > 0 && unpinned_threads() == others;
}

static long threads_under(const char *const *given) {
    files = given;
    return described_threads();
}

#define UNIFIED_GROUPS                                                   \
    "/proc/self/cgroup", "0::/jobs/mine/step\n", "/proc/self/mountinfo", \
        ("20 1 8:1 / / rw - ext4 /dev/sda1 rw\n"                         \
         "30 20 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n")

static bool an_ancestor_has_the_least_quota(void) {
    return 1 == threads_under((const char *[]){
                    UNIFIED_GROUPS, "/sys/fs/cgroup/jobs/mine/step/cpu.max", "max 100000\n",
                    "/sys/fs/cgroup/jobs/mine/cpu.max", "100000 100000\n",
                    "/sys/fs/cgroup/jobs/cpu.max", "800000 100000\n", NULL});
}

static bool a_quota_rounds_up_and_ignores_siblings(void) {
    return 2 == threads_under((const char *[]){UNIFIED_GROUPS, "/sys/fs/cgroup/jobs/other/cpu.max",
                                               "100000 100000\n", "/sys/fs/cgroup/jobs/cpu.max",
                                               "150000 100000\n", NULL});
}

static bool a_version_1_quota_inside_a_container(void) {
    return 1 == threads_under((const char *[]){
                    "/proc/self/cgroup", "5:cpuset:/box\n4:cpu,cpuacct:/box/inner\n",
                    "/proc/self/mountinfo",
                    "31 20 0:27 /box /sys/fs/cgroup/cpu ro - cgroup cgroup rw,cpu,cpuacct\n",
                    "/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n",
                    "/sys/fs/cgroup/cpu/inner/cpu.cfs_quota_us", "50000\n",
                    "/sys/fs/cgroup/cpu/inner/cpu.cfs_period_us", "100000\n", NULL});
}

static bool passes(const char *path, const char *name, bool (*check)(void)) {
    const pid_t child = fork();
    if (!child) exit((library = dlopen(path, RTLD_NOW)) && check() ? EXIT_SUCCESS : EXIT_FAILURE);
    int status = 0;
    if (child > 0 && waitpid(child, &status, 0) == child && !status) return true;
    fprintf(stderr, "failed: %s\n", name);
    return false;
}

int main(int count, char **arguments) {
    if (count != 2) return fputs("usage: pool LIBRARY\n", stderr), EXIT_FAILURE;
    if (sched_getaffinity(0, sizeof all_cpus, &all_cpus) || CPU_COUNT(&all_cpus) < 2)
        return puts("skipped: it takes two CPUs"), SKIPPED;
    int failures = 0;
#define CHECK(check) failures += !passes(arguments[1], #check, check)
    CHECK(first_caller_is_pinned);
    CHECK(process_is_pinned_for_a_while);
    CHECK(threads_end_with_the_library);
    CHECK(an_ancestor_has_the_least_quota);
    CHECK(a_quota_rounds_up_and_ignores_siblings);
    CHECK(a_version_1_quota_inside_a_container);
    return failures != 0;
}
