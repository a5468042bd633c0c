/* Runs a Task, with a warp for each row. */
#include "cuda/common/lanes.h"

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
