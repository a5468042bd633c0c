/* Runs a Task, with a warp for each row. */
#include "cuda/kernels/lanes.h"
#include "cuda/kernels/params.h"

#define TASK_LANES WARP
#include "tasks/run.h"

KERNEL(KERNEL_NAME, Task, REFERENCE_THREADS, 1) {
    const int32_t warps = REFERENCE_THREADS / WARP;
    await_previous_kernel();
    allow_next_kernel();
    for (int64_t row = (int64_t)block_index() * warps + warp_index(); row < params.rows;
         row += (int64_t)block_count() * warps)
        run_task_row(&params, row, lane_index());
}
