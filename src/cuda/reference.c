/* Launches the reference backend on a GPU. */
#include "reference/reference.h"
#include "cuda/backends.h"
#include "cuda/kernels/params.h"
#include "cuda/launch.h"
#include "reference/definition.h"

static rapt_status run(const Problem *p, const Device *device, const Plan *plan,
                       const Resources *resources) {
    const int64_t blocks = ceil_div(row_numbers(p), REFERENCE_THREADS / WARP);
    const Launch launch = {KERNEL_reference, (int32_t)min_i64(blocks, 16L * device->processors),
                           REFERENCE_THREADS, 0, p};
    return rapt_launch(device, resources->stream, &launch);
}

const Backend rapt_gpu_reference = {RAPT_BACKEND_REFERENCE,  rapt_reference_refusal,
                                    rapt_reference_plan,     rapt_reference_workspace_bound,
                                    rapt_reference_describe, run};
