/* Plans and runs the cpu backend's backward pass. */

#include "cpu/platform.h"
#include "cpu/pool.h"
#include "reference/reference.h"

enum { WANTED_ITEMS = 64 };

/* Heads and sequences that add to the same part of d_bias go to one worker. */
static void divide_work(GradientJob *job, const GradientKernels *kernels) {
    const Problem *p = job->problem;
    const View *d_bias = &job->gradients->d_bias;
    const int32_t sequences = p->sequences + (p->q_offsets.dtype ? 2 : 0);
    const bool own_rows = d_bias->stride[BATCH] || (p->q_offsets.dtype && d_bias->stride[ROW]);
    job->sequence_run = d_bias->dtype && !own_rows ? sequences : 1;
    job->head_run = d_bias->dtype && !d_bias->stride[HEAD] ? p->kv_heads : 1;
    const int64_t runs = (int64_t)(sequences / job->sequence_run) * (p->kv_heads / job->head_run);
    const int64_t tile_pairs =
        ceil_div(p->q_len, 2L * (kernels->tile_rows / heads_per_tile(p, kernels->tile_rows)));
    const bool whole =
        job->sequence_run > 1 || job->head_run > 1 || (d_bias->dtype && !d_bias->stride[ROW]);
    const int64_t part_pairs = ceil_div(tile_pairs, max_i64(WANTED_ITEMS / runs, 1));
    job->parts = whole ? 1 : (int32_t)ceil_div(tile_pairs, part_pairs);
    job->items = runs * job->parts;
}

typedef struct Params {
    Request request;
    GradientJob job;
} Params;

static rapt_status differentiate(void *argument, const Launch *launch, const Run *run) {
    Params *params = argument;
    GradientJob *job = &params->job;
    _Atomic int32_t joined_parts[WANTED_ITEMS] = {0};
    rapt_bind_problem(run, &params->request.problem);
    rapt_bind_gradients(run, &params->request.gradients);
    job->problem = &params->request.problem;
    job->gradients = &params->request.gradients;
    job->joined_parts = joined_parts;
    BIND(run, job->scratch);
    BIND(run, job->joined_sums);
    rapt_run_tasks(&run->resources, job->workers,
                   rapt_cpu_kernels(run->device, false)->gradients->differentiate, job);
    job->joined_parts = NULL;
    return RAPT_OK;
}

static void lay_out(const Request *r, const Candidate *chosen, Plan *plan) {
    const CpuKernels *set = rapt_cpu_kernels(&r->device, false);
    const GradientKernels *kernels = set->gradients;
    const Problem *p = &r->problem;
    Params params = {*r, {p, &r->gradients}};
    GradientJob *job = &params.job;
    divide_work(job, kernels);
    job->workers = rapt_cpu_workers(p, &r->device, job->items);
    job->scratch_bytes = kernels->scratch_bytes(p);
    job->scratch = arena_take(&plan->arena, job->workers * job->scratch_bytes);
    if (job->parts > 1)
        job->joined_sums =
            arena_take(&plan->arena, job->items / job->parts * kernels->key_sum_bytes(p));
    rapt_add_launch(
        plan,
        (Launch){set->name, differentiate, .blocks = job->workers, .variant = chosen->variant},
        &params, sizeof params);
    rapt_add_sink_gradient(plan, r);
}

const Family rapt_cpu_backward = {RAPT_BACKEND_CPU, true, .variants = rapt_cpu_variants,
                                  .lay_out = lay_out};
