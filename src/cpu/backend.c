/* Plans and runs the cpu backend. */

#include "cpu/platform.h"
#include "cpu/pool.h"
#include <stdlib.h>

enum {
    /* Keys are split into about this many items, whatever the threads, so that bits do not vary. */
    SPLIT_ITEMS = 64,
    MAX_SPLIT_ROWS = 64,
    LEAST_SPLIT_KEYS = 384,
};

const Variant rapt_cpu_variants[] = {
    {DTYPE_BIT(RAPT_FLOAT16) | DTYPE_BIT(RAPT_BFLOAT16) | DTYPE_BIT(RAPT_FLOAT32),
     FEATURE_BOUNDS | FEATURE_MASK | FEATURE_SINKS | FEATURE_OFFSETS | FEATURE_CACHE |
         FEATURE_NARROW_KV | FEATURE_FP8_KV | FEATURE_TREE_MASK | SCORE_MOD_FEATURES |
         FEATURE_PRECISE | FEATURE_LSE_REST | FEATURE_NO_KEYS | FEATURE_EMPTY_QK | FEATURE_EMPTY_V |
         FEATURE_D_BIAS | FEATURE_DETERMINISTIC,
     MAX_WIDTH, MAX_WIDTH, "cpu"},
    {0}};

static int64_t rows_per_kv_head(const Problem *p) { return (int64_t)p->q_len * p->group; }

static const CpuKernels *kernels_for(const Problem *p, const Device *device) {
    return rapt_cpu_kernels(device,
                            p->q.dtype == RAPT_BFLOAT16 && !p->precise &&
                                (rows_per_kv_head(p) > MOST_NARROW_ROWS || p->batch_invariant));
}

static Tiling tile_with(const Problem *p, int32_t tile_rows) {
    Tiling tiling = {.pack = min_i32(p->group, tile_rows), .together = 1, .splits = 1};
    tiling.positions = min_i32(tile_rows / tiling.pack, p->q_len);
    tiling.packs = (int32_t)ceil_div(p->group, tiling.pack);
    tiling.slots = query_slots(p, tiling.positions);
    tiling.tiles = tiling.slots * tiling.packs * p->kv_heads * p->batch;
    return tiling;
}

/* Large tiles read K and V less often; small ones share out better. */
Tiling rapt_cpu_tiling(const Problem *p, const Device *device) {
    const bool even = p->left == UNBOUNDED && p->right == UNBOUNDED && !p->mask.stride[ROW];
    const int64_t wanted = (even ? 3L : 6L) * device->processors;
    int32_t rows = MAX_TILE_ROWS;
    while (rows > MAX_SPLIT_ROWS && tile_with(p, rows).tiles < wanted)
        rows -= MAX_SPLIT_ROWS;
    Tiling tiling = tile_with(p, rows);
    if (rows_per_kv_head(p) <= MAX_SPLIT_ROWS && !p->batch_invariant)
        tiling.splits = clamp_to_i32(
            min_i64(SPLIT_ITEMS / tiling.tiles, p->k_len / LEAST_SPLIT_KEYS), 1, SPLIT_ITEMS);
    return tiling;
}

static Tiling choose_items(const Problem *p, const Device *device) {
    Tiling tiling = rapt_cpu_tiling(p, device);
    if (rows_per_kv_head(p) > kernels_for(p, device)->panel_rows || tiling.slots > 1 ||
        llabs(p->k.stride[HEAD]) > llabs(p->k.stride[ROW]))
        return tiling;
    while (tiling.together < MOST_TOGETHER && p->kv_heads % (2 * tiling.together) == 0 &&
           tiling.tiles * tiling.splits >= 8L * tiling.together * device->processors)
        tiling.together *= 2;
    return tiling;
}

static int64_t partial_bytes(const Problem *p, int64_t rows) {
    return rows * partial_floats(p) * (int64_t)sizeof(float);
}

int32_t rapt_cpu_workers(const Problem *p, const Device *device, int64_t items) {
    const double work = (double)p->batch * p->kv_heads * fmax((double)rows_per_kv_head(p), 8) *
                        (p->k_len + 16.0) * (p->qk_width + p->v_width + 16);
    return rapt_threads_for(work, items, device);
}

typedef struct Params {
    Problem problem;
    Job job;
} Params;

static rapt_status attend(void *argument, const Launch *launch, const Run *run) {
    Params *params = argument;
    Job *job = &params->job;
    rapt_bind_problem(run, &params->problem);
    job->problem = &params->problem;
    BIND(run, job->scratch);
    BIND(run, job->partials);
    const CpuKernels *kernels = kernels_for(job->problem, run->device);
    rapt_run_tasks(&run->resources, launch->blocks, kernels->attend, job);
    job->next_item = 0;
    if (job->partials) rapt_run_tasks(&run->resources, launch->blocks, kernels->merge, job);
    return RAPT_OK;
}

static int32_t offer(const Request *r, const Variant *variant, Candidate *offers) {
    offers->splits = rapt_cpu_tiling(&r->problem, &r->device).splits;
    return 1;
}

static void lay_out(const Request *r, const Candidate *chosen, Plan *plan) {
    const Problem *p = &r->problem;
    const CpuKernels *kernels = kernels_for(p, &r->device);
    const Tiling tiling = choose_items(p, &r->device);
    const int64_t items = tiling.tiles * tiling.splits;
    const int32_t workers = rapt_cpu_workers(p, &r->device, items);
    Params params = {*p, {NULL, tiling}};
    params.job.scratch_bytes = kernels->scratch_bytes(p, rows_held(&tiling, kernels->panel_rows));
    params.job.scratch = arena_take(&plan->arena, workers * params.job.scratch_bytes);
    if (tiling.splits > 1)
        params.job.partials =
            arena_take(&plan->arena, partial_bytes(p, items * tiling.positions * tiling.pack));
    rapt_add_launch(plan,
                    (Launch){kernels->name, attend, .blocks = workers, .variant = chosen->variant},
                    &params, sizeof params);
}

static int64_t most_scratch(const Problem *p, const Device *device, int64_t tile_rows) {
    const CpuKernels *kernels = kernels_for(p, device);
    const int32_t rows =
        (int32_t)max_i64(min_i64(tile_rows, rows_per_kv_head(p)),
                         (p->q_offsets.dtype ? 1L : MOST_TOGETHER) * kernels->panel_rows);
    return rapt_cpu_workers(p, device, INT32_MAX) *
           max_i64(rapt_cpu_kernels(device, false)->scratch_bytes(p, rows),
                   kernels->scratch_bytes(p, rows));
}

/* A smaller problem may have fewer rows, and then split its keys. */
static uint64_t workspace_bound(const Request *r, const Variant *variant, uint64_t unsplit_bytes) {
    const Problem *p = &r->problem;
    const bool may_split = p->k_len >= 2 * LEAST_SPLIT_KEYS && !p->batch_invariant &&
                           2L * p->kv_heads * (p->q_offsets.dtype ? 3 : 1) <= SPLIT_ITEMS;
    const int64_t partials = partial_bytes(
        p, may_split ? SPLIT_ITEMS * min_i64(rows_per_kv_head(p), MAX_SPLIT_ROWS) : 0);
    return max_i64(most_scratch(p, &r->device, MAX_TILE_ROWS),
                   most_scratch(p, &r->device, MAX_SPLIT_ROWS) +
                       round_up(partials, WORKSPACE_ALIGNMENT));
}

const Family rapt_cpu_forward = {RAPT_BACKEND_CPU, .variants = rapt_cpu_variants, .offer = offer,
                                 lay_out, workspace_bound};
