/* rapt_cache_append in fp32, with a block for each token. */
#include "cuda/common/lanes.h"

typedef float Real;
#define TASK_LANES WARPGROUP
#include "tasks/append.h"

KERNEL(KERNEL_NAME, Append, WARPGROUP, 8) {
    pdl_wait();
    pdl_launch_dependents();
    append_row(&params, block_index(), thread_index());
}
