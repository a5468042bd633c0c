/* Plans and runs the cpu backend's tangent pass. */

#include "core/tangents.h"
#include "cpu/platform.h"
#include "cpu/pool.h"

static rapt_status push_forward(void *argument, const Launch *launch, const Run *run) {
    TangentJob *job = argument;
    rapt_bind_problem(run, &job->problem);
    rapt_bind_problem(run, &job->tangents);
    BIND(run, job->scratch);
    rapt_run_tasks(&run->resources, launch->blocks,
                   rapt_cpu_kernels(run->device, false)->tangents->push_forward, job);
    return RAPT_OK;
}

static void lay_out(const Request *r, const Candidate *chosen, Plan *plan) {
    const Problem *p = &r->problem;
    const CpuKernels *set = rapt_cpu_kernels(&r->device, false);
    TangentJob job = {*p, tangents_of(p, &r->gradients), rapt_cpu_tiling(p, &r->device)};
    const int32_t workers = rapt_cpu_workers(p, &r->device, job.tiling.tiles);
    job.scratch_bytes = set->tangents->scratch_bytes(p, rows_held(&job.tiling, set->panel_rows));
    job.scratch = arena_take(&plan->arena, workers * job.scratch_bytes);
    rapt_add_launch(
        plan, (Launch){set->name, push_forward, .blocks = workers, .variant = chosen->variant},
        &job, sizeof job);
}

const Family rapt_cpu_tangent = {RAPT_BACKEND_CPU, MODE_TANGENT, .variants = rapt_cpu_variants,
                                 .lay_out = lay_out};
