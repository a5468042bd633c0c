/* The embedded kernels, each loaded when it is first needed. The build writes their list. */
#pragma once

#include "core/plan.h"
#include "cuda/runtime/types.h"

enum {
#define EACH_KERNEL(name, needs_hopper) KERNEL_##name,
#include "kernel_list.h"
    KERNEL_COUNT
};

/* For a supporting kernel: its `run` function, blocks, threads and any shared bytes follow. */
#define LAUNCH(name, run, blocks, ...) \
    ((Launch){#name, run, KERNEL_##name, (int32_t)(blocks), __VA_ARGS__})

/* Loads every kernel that can run on the device. */
rapt_status rapt_load_kernels(const Device *device);

rapt_status rapt_launch(const Device *device, void *stream, const Launch *launch,
                        const void *params);

/* Launches the call's own kernel of the variant's name. */
rapt_status rapt_launch_generated(const Launch *launch, const Run *run, const void *params);

/* The last step of a launch's `run` function. */
static inline rapt_status launch_bound(const Launch *launch, const Run *run, const void *params) {
    if (run->score_function && launch->variant) return rapt_launch_generated(launch, run, params);
    return rapt_launch(run->device, run->resources.stream, launch, params);
}

/* For a kernel that gives a warp to each row, in blocks of a warpgroup. */
static inline int64_t count_row_blocks(const Device *device, int64_t rows) {
    return min_i64(ceil_div(rows, WARPGROUP / WARP), 16L * device->processors);
}

rapt_status rapt_launch_task(const Device *device, void *stream, const Task *task);
