#include "cpu/processors.h"

#include "core/view.h"
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { LINE_BYTES = 2048, PATH_BYTES = 512, NO_QUOTA = INT32_MAX };
#define WORD "%511s" /* fits PATH_BYTES */

cpu_set_t rapt_allowed_cpus(void) {
    cpu_set_t cpus, own;
    if (sched_getaffinity(getpid(), sizeof cpus, &cpus)) CPU_ZERO(&cpus);
    if (!sched_getaffinity(0, sizeof own, &own)) CPU_OR(&cpus, &cpus, &own);
    return cpus;
}

static int32_t cpus_at_load;

__attribute__((constructor)) static void count_cpus_at_load(void) {
    const cpu_set_t cpus = rapt_allowed_cpus();
    cpus_at_load = CPU_COUNT(&cpus);
}

/* Reads up to two numbers. Anything else, such as "max", gives 0. */
static void read_numbers(const char *mount, const char *group, const char *name, int64_t *numbers) {
    char text[LINE_BYTES], *rest;
    (void)snprintf(text, sizeof text, "%s%s/%s", mount, group, name);
    FILE *file = fopen(text, "re");
    if (!file) return;
    if (fgets(text, sizeof text, file)) {
        numbers[0] = strtoll(text, &rest, 10);
        numbers[1] = strtoll(rest, NULL, 10);
    }
    fclose(file);
}

/* The least quota of a group and its ancestors, in whole CPUs. It shortens `group`. */
static int32_t quota_along(const char *mount, char *group) {
    int32_t least = NO_QUOTA;
    for (char *end = strchr(group, 0); end; end = strrchr(group, '/')) {
        *end = 0;
        int64_t numbers[3] = {0}; /* the quota, its period, and room to spare */
        read_numbers(mount, group, "cpu.cfs_quota_us", numbers);
        read_numbers(mount, group, "cpu.cfs_period_us", numbers + 1);
        read_numbers(mount, group, "cpu.max", numbers);
        if (numbers[0] > 0 && numbers[1] > 0)
            least = clamp_to_i32(ceil_div(numbers[0], numbers[1]), 1, least);
    }
    return least;
}

static bool lists_cpu(const char *names) {
    char enclosed[PATH_BYTES + 2];
    (void)snprintf(enclosed, sizeof enclosed, ",%s,", names);
    return strstr(enclosed, ",cpu,");
}

/* The process's group in version 2's one hierarchy, or in version 1's that controls the CPU. */
static bool find_group(bool unified, char *group) {
    FILE *file = fopen("/proc/self/cgroup", "re");
    if (!file) return false;
    char line[LINE_BYTES], names[PATH_BYTES];
    bool found = false;
    while (!found && fgets(line, sizeof line, file))
        found = unified
                    ? sscanf(line, "0::" WORD, group) == 1
                    : sscanf(line, "%*[0-9]:%511[^:]:" WORD, names, group) == 2 && lists_cpu(names);
    fclose(file);
    return found;
}

/* For a line of mountinfo. A container's mount shows only the groups under its `root`. */
static int32_t quota_under_mount(const char *line) {
    char root[PATH_BYTES], mount[PATH_BYTES], type[PATH_BYTES], options[PATH_BYTES],
        group[PATH_BYTES];
    const char *tail = strstr(line, " - ");
    if (!tail || sscanf(line, "%*s %*s %*s " WORD " " WORD, root, mount) != 2 ||
        sscanf(tail, " - " WORD " %*s " WORD, type, options) != 2)
        return NO_QUOTA;
    const bool unified = strcmp(type, "cgroup2") == 0;
    if (!unified && (strcmp(type, "cgroup") != 0 || !lists_cpu(options))) return NO_QUOTA;
    const size_t hidden = strcmp(root, "/") == 0 ? 0 : strlen(root);
    const bool is_shown = find_group(unified, group) && strncmp(group, root, hidden) == 0;
    return quota_along(mount, is_shown ? group + hidden : (char[]){""});
}

static int32_t cgroup_quota(void) {
    FILE *file = fopen("/proc/self/mountinfo", "re");
    if (!file) return quota_along("/sys/fs/cgroup", (char[]){"/cpu"});
    int32_t least = NO_QUOTA;
    for (char line[LINE_BYTES]; fgets(line, sizeof line, file);)
        least = min_i32(least, quota_under_mount(line));
    fclose(file);
    return least;
}

int32_t rapt_most_threads(void) {
    const cpu_set_t cpus = rapt_allowed_cpus();
    return clamp_to_i32(max_i32(CPU_COUNT(&cpus), cpus_at_load), 1, cgroup_quota());
}
