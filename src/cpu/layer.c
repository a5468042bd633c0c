/* The layer's projections on the CPU. */
#include "cpu/platform.h"
#include "cpu/pool.h"

static uint64_t workspace(const Device *device) {
    return (uint64_t)device->processors * PROJECTION_SCRATCH_BYTES;
}

static rapt_status project(const Projection *p, const Device *device, const Resources *resources) {
    const int64_t rows = (int64_t)p->batch * p->rows;
    ProjectionJob job = {p, resources->workspace,
                         ceil_div(rows, PROJECTION_ROWS) *
                             ceil_div(p->outputs, PROJECTION_OUTPUTS)};
    const int32_t workers =
        rapt_threads_for((double)rows * p->inputs * p->outputs, job.items, device);
    rapt_run_tasks(resources, workers, rapt_cpu_kernels(device, false)->project, &job);
    return RAPT_OK;
}

const LayerBackend rapt_cpu_layers = {.projection_workspace = workspace, .project = project};
