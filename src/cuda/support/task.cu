/* Runs a Task, with a warp for each row. */
#include "cuda/common/lanes.h"

DEVICE double value_in_lane(double x, int32_t lane) {
    uint32_t words[2];
    memcpy(words, &x, sizeof x);
    words[0] = shuffle(words[0], lane), words[1] = shuffle(words[1], lane);
    memcpy(&x, words, sizeof x);
    return x;
}

#define TASK_LANES WARP
#include "tasks/run.h"

KERNEL(KERNEL_NAME, Task, WARPGROUP, 1) {
    const int32_t warps = WARPGROUP / WARP;
    pdl_wait();
    pdl_launch_dependents();
    for (int64_t row = (int64_t)block_index() * warps + warp_index(); row < params.rows;
         row += (int64_t)block_count() * warps)
        run_task_row(&params, row, lane_index());
}
