/* Plans and runs the cpu backend. */
#include "core/arena.h"
#include "cpu/platform.h"
#include "cpu/pool.h"
#include <stdlib.h>

enum {
    /* Keys are split into about this many items, whatever the threads, so that bits do not vary. */
    SPLIT_ITEMS = 64,
    MAX_SPLIT_ROWS = 64,
    LEAST_SPLIT_KEYS = 384,
};

static const char *refusal(const Problem *p, const Device *device) {
    return p->q.dtype == RAPT_FLOAT64 ? "q is float64" : NULL;
}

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
static Tiling choose_tiling(const Problem *p, const Device *device) {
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
    Tiling tiling = choose_tiling(p, device);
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

static uint64_t lay_out(Job *job, const CpuKernels *kernels, int32_t workers, void *workspace) {
    const Tiling *tiling = &job->tiling;
    const int32_t tile_rows = tiling->positions * tiling->pack;
    Arena arena = {workspace, 0};
    job->scratch_bytes =
        kernels->scratch_bytes(job->problem, rows_held(tiling, kernels->panel_rows));
    job->scratch = arena_take(&arena, workers * job->scratch_bytes);
    if (tiling->splits > 1)
        job->partials = arena_take(
            &arena, partial_bytes(job->problem, tiling->tiles * tiling->splits * tile_rows));
    return arena.used;
}

int32_t rapt_cpu_workers(const Problem *p, const Device *device, int64_t items) {
    const double work = (double)p->batch * p->kv_heads * fmax((double)rows_per_kv_head(p), 8) *
                        (p->k_len + 16.0) * (p->qk_width + p->v_width + 16);
    return rapt_threads_for(work, items, device);
}

static void plan(const Problem *p, const Device *device, Plan *chosen) {
    const CpuKernels *kernels = kernels_for(p, device);
    Job job = {p, choose_items(p, device)};
    *chosen = (Plan){.kernel = kernels->name,
                     .tile_rows = job.tiling.positions * job.tiling.pack,
                     .tile_keys = kernels->tile_keys,
                     .key_splits = job.tiling.splits,
                     .workers = rapt_cpu_workers(p, device, job.tiling.tiles * job.tiling.splits)};
    chosen->workspace_bytes = lay_out(&job, kernels, chosen->workers, NULL);
}

static uint64_t workspace_bound(const Problem *p, const Device *device) {
    const int64_t scratch =
        max_i64(rapt_cpu_kernels(device, false)->scratch_bytes(p, MAX_TILE_ROWS),
                kernels_for(p, device)->scratch_bytes(p, MAX_TILE_ROWS));
    const int64_t split_rows = SPLIT_ITEMS * min_i64(rows_per_kv_head(p), MAX_SPLIT_ROWS);
    return device->processors * scratch +
           round_up(partial_bytes(p, split_rows), WORKSPACE_ALIGNMENT);
}

static void describe(const Problem *p, const Device *device, const Plan *plan, Text *text) {
    rapt_append(text, "tiles: %d rows by %d keys, on %d threads\nkey splits: %d\n", plan->tile_rows,
                plan->tile_keys, plan->workers, plan->key_splits);
}

static rapt_status run(const Problem *p, const Device *device, const Plan *plan,
                       const Resources *resources) {
    const CpuKernels *kernels = kernels_for(p, device);

    Job job = {p, choose_items(p, device)};
    lay_out(&job, kernels, plan->workers, resources->workspace);
    rapt_run_tasks(resources, plan->workers, kernels->attend, &job);
    if (!job.partials) return RAPT_OK;
    job.next_item = 0;
    rapt_run_tasks(resources, plan->workers, kernels->merge, &job);
    return RAPT_OK;
}

const Backend rapt_cpu_backend = {RAPT_BACKEND_CPU, refusal, plan, workspace_bound, describe, run};
