/* Plans and runs the cpu backend's backward pass. */
#include "core/arena.h"
#include "cpu/platform.h"
#include "cpu/pool.h"
#include "reference/reference.h"

enum { WANTED_ITEMS = 64 };

static const char *refusal(const Backward *call) {
    return call->problem.q.dtype == RAPT_FLOAT64 ? "q is float64" : NULL;
}

/* Heads and sequences that add to the same part of d_bias go to one worker. */
static void divide_work(GradientJob *job, const GradientKernels *kernels) {
    const Problem *p = job->problem;
    const View *d_bias = &job->gradients->d_bias;
    const int32_t sequences = p->sequences + (p->q_offsets.dtype ? 2 : 0);
    const bool own_rows = d_bias->stride[BATCH] || (p->q_offsets.dtype && d_bias->stride[ROW]);
    job->sequence_run = d_bias->dtype && !own_rows ? sequences : 1;
    job->head_run = d_bias->dtype && !d_bias->stride[HEAD] ? p->kv_heads : 1;
    const int64_t runs = (int64_t)(sequences / job->sequence_run) * (p->kv_heads / job->head_run);
    const int64_t tile_pairs = ceil_div(p->q_len, 2L * max_i32(kernels->tile_rows / p->group, 1));
    const bool whole =
        job->sequence_run > 1 || job->head_run > 1 || (d_bias->dtype && !d_bias->stride[ROW]);
    const int64_t part_pairs = ceil_div(tile_pairs, max_i64(WANTED_ITEMS / runs, 1));
    job->parts = whole ? 1 : (int32_t)ceil_div(tile_pairs, part_pairs);
    job->items = runs * job->parts;
}

static uint64_t lay_out(const Backward *call, void *workspace, GradientJob *job) {
    const GradientKernels *kernels = rapt_cpu_kernels(&call->device, false)->gradients;
    const Problem *p = job->problem = &call->problem;
    job->gradients = &call->gradients;
    divide_work(job, kernels);
    job->workers = rapt_cpu_workers(p, &call->device, job->items);
    Arena arena = {workspace, 0};
    job->scratch_bytes = kernels->scratch_bytes(p);
    job->scratch = arena_take(&arena, job->workers * job->scratch_bytes);
    if (job->parts > 1)
        job->joined_sums = arena_take(&arena, job->items / job->parts * kernels->key_sum_bytes(p));
    return arena.used;
}

static uint64_t workspace(const Backward *call) { return lay_out(call, NULL, &(GradientJob){0}); }

static rapt_status run(const Backward *call) {
    _Atomic int32_t joined_parts[WANTED_ITEMS] = {0};
    GradientJob job = {.joined_parts = joined_parts};
    lay_out(call, call->resources.workspace, &job);
    rapt_run_tasks(&call->resources, job.workers,
                   rapt_cpu_kernels(&call->device, false)->gradients->differentiate, &job);
    return rapt_reference_sink_gradient(call);
}

const BackwardBackend rapt_cpu_backward = {RAPT_BACKEND_CPU, refusal, workspace, run};
