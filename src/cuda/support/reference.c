/* Launches the kernels that give a warp to each row: the reference backend and tasks. */
#include "reference/reference.h"
#include "cuda/backends.h"
#include "cuda/common/params.h"
#include "cuda/runtime/launch.h"
#include "reference/definition.h"

static rapt_status launch_rows(const Device *device, void *stream, KernelId kernel, int64_t rows,
                               const void *params) {
    const int64_t blocks =
        min_i64(ceil_div(rows, REFERENCE_THREADS / WARP), 16L * device->processors);
    return rapt_launch(device, stream,
                       &(Launch){kernel, (int32_t)blocks, REFERENCE_THREADS, 0, params});
}

rapt_status rapt_launch_task(const Device *device, void *stream, const Task *task) {
    return launch_rows(device, stream, KERNEL_task, task->rows, task);
}

static rapt_status run(const Problem *p, const Device *device, const Plan *plan,
                       const Resources *resources) {
    return launch_rows(device, resources->stream, KERNEL_reference, row_numbers(p), p);
}

const Backend rapt_gpu_reference = {RAPT_BACKEND_REFERENCE,  rapt_reference_refusal,
                                    rapt_reference_plan,     rapt_reference_workspace_bound,
                                    rapt_reference_describe, run};
