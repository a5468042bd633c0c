/* How many CPUs the process may use: its affinity, and its cgroups' quotas. */
#pragma once

#include <sched.h>
#include <stdint.h>

/* The affinity of the process's main thread and of the calling one, together, as they are now. */
cpu_set_t rapt_allowed_cpus(void);

/* The CPUs that are allowed now, or were as the library loaded if that is more, within the quota.
 * Workspaces are sized for so many threads, so it is asked once. */
int32_t rapt_most_threads(void);
