/* Plans and runs the cpu backend. */

#include "cpu/platform.h"
#include "cpu/pool.h"
#include <stdlib.h>

enum {
    /* Keys are split into about this many items, whatever the threads, so that bits do not vary. */
    SPLIT_ITEMS = 64,
    MAX_SPLIT_ROWS = 128,
    LEAST_SPLIT_KEYS = 384,
    LEAST_TILE_ROWS = 64,
};

const Variant rapt_cpu_variants[] = {
    {DTYPE_BIT(RAPT_FLOAT16) | DTYPE_BIT(RAPT_BFLOAT16) | DTYPE_BIT(RAPT_FLOAT32),
     FEATURE_BOUNDS | FEATURE_MASK | FEATURE_SINKS | FEATURE_OFFSETS | FEATURE_CACHE |
         FEATURE_NARROW_KV | FEATURE_FP8_KV | FEATURE_TREE_MASK | FEATURE_INDICES |
         FEATURE_BLOCK_MASK | SCORE_MOD_FEATURES | FEATURE_PRECISE | FEATURE_LSE_REST |
         FEATURE_NO_KEYS | FEATURE_EMPTY_QK | FEATURE_EMPTY_V | FEATURE_D_BIAS |
         FEATURE_DETERMINISTIC,
     MAX_WIDTH, MAX_WIDTH, "cpu"},
    {0}};

static int32_t queries_sharing_keys(const Problem *p) { return p->indices.dtype ? 1 : p->q_len; }

static int64_t rows_sharing_keys(const Problem *p) {
    return (int64_t)queries_sharing_keys(p) * p->group;
}

static int32_t keys_per_row(const Problem *p) {
    return p->indices.dtype ? p->listed_keys : p->k_len;
}

/* Few rows, or few queries of any number of heads. */
static bool is_decode(const Problem *p) {
    const int64_t sequences = p->q_offsets.dtype ? p->sequences : 1;
    return rows_sharing_keys(p) <= LEAST_TILE_ROWS ||
           queries_sharing_keys(p) <= MOST_SHORT_QUERIES * sequences;
}

static bool may_round_weights(const Problem *p) {
    return p->q.dtype == RAPT_BFLOAT16 && !p->precise;
}

/* With few rows, staging for AMX takes longer than vectors do. Packed sequences are taken to have a
 * query each, but for the longest. */
static const CpuKernels *kernels_for(const Problem *p, const Device *device) {
    const int64_t others = p->q_offsets.dtype ? p->sequences - 1L : 0;
    const int64_t rows = max_i64(queries_sharing_keys(p) - others, 1) * p->group;
    const bool repays_staging = rows > (p->qk_width > 256 ? 4 : 8);
    return rapt_cpu_kernels(device, may_round_weights(p) && (repays_staging || p->batch_invariant));
}

static Tiling tile_with(const Problem *p, int32_t tile_rows) {
    Tiling tiling = {.pack = heads_per_tile(p, tile_rows), .together = 1, .splits = 1};
    tiling.positions = min_i32(tile_rows / tiling.pack, queries_sharing_keys(p));
    tiling.packs = (int32_t)ceil_div(p->group, tiling.pack);
    tiling.slots = query_slots(p, tiling.positions);
    tiling.tiles = tiling.slots * tiling.packs * p->kv_heads * p->batch;
    return tiling;
}

/* Large tiles read K and V less often; small ones share out better. Where splits begin depends on
 * the tile, whose size must then not follow the threads. */
Tiling rapt_cpu_tiling(const Problem *p, const Device *device) {
    if (is_decode(p) && !p->batch_invariant) {
        Tiling tiling = tile_with(p, MAX_SPLIT_ROWS);
        tiling.splits =
            (int32_t)min_i64(SPLIT_ITEMS / tiling.tiles, keys_per_row(p) / LEAST_SPLIT_KEYS);
        if (tiling.splits > 1) return tiling;
    }
    const bool even = is_decode(p) || (p->left == UNBOUNDED && p->right == UNBOUNDED &&
                                       !p->mask.stride[ROW] && !p->block_mask.dtype);
    const int64_t wanted = (even ? 3L : 6L) * device->processors;
    int32_t rows = MAX_TILE_ROWS;
    while (rows > LEAST_TILE_ROWS && tile_with(p, rows).tiles < wanted)
        rows -= LEAST_TILE_ROWS;
    return tile_with(p, rows);
}

static Tiling choose_items(const Problem *p, const Device *device) {
    Tiling tiling = rapt_cpu_tiling(p, device);
    if (rows_sharing_keys(p) > kernels_for(p, device)->panel_rows || tiling.slots > 1 ||
        p->indices.dtype || llabs(p->k.stride[HEAD]) > llabs(p->k.stride[ROW]))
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
    const double lists = p->indices.dtype ? p->q_len : 1;
    const double work = lists * p->batch * p->kv_heads * fmax((double)rows_sharing_keys(p), 8) *
                        (keys_per_row(p) + 16.0) * (p->qk_width + p->v_width + 16);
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
    int64_t most = 0;
    for (int32_t rounds = 0; rounds <= may_round_weights(p); rounds++) {
        const CpuKernels *kernels = rapt_cpu_kernels(device, rounds);
        const int64_t together = (p->q_offsets.dtype ? 1L : MOST_TOGETHER) * kernels->panel_rows;
        const int64_t rows = max_i64(min_i64(tile_rows, rows_sharing_keys(p)), together);
        most = max_i64(most, kernels->scratch_bytes(p, (int32_t)rows));
    }
    return rapt_cpu_workers(p, device, INT32_MAX) * most;
}

/* Of a tile whose keys are split. Packed sequences take a slot each, and three more in all. */
static int64_t most_split_rows(const Problem *p) {
    const int64_t spare_slots = SPLIT_ITEMS / 2 / p->kv_heads - (p->q_offsets.dtype ? 3 : 1),
                  sequences = p->q_offsets.dtype ? spare_slots : 1;
    if (spare_slots < 0 || keys_per_row(p) < 2 * LEAST_SPLIT_KEYS || p->batch_invariant) return 0;
    const int64_t rows = max_i64(LEAST_TILE_ROWS, sequences * MOST_SHORT_QUERIES * p->group);
    return min_i64(min_i64(rows, rows_sharing_keys(p)), MAX_SPLIT_ROWS);
}

/* A smaller problem may have fewer rows, and then split its keys. */
static uint64_t workspace_bound(const Request *r, const Variant *variant, uint64_t unsplit_bytes) {
    const Problem *p = &r->problem;
    const int64_t rows = most_split_rows(p), partials = partial_bytes(p, SPLIT_ITEMS * rows);
    return max_i64(most_scratch(p, &r->device, MAX_TILE_ROWS),
                   most_scratch(p, &r->device, rows) + round_up(partials, WORKSPACE_ALIGNMENT));
}

const Family rapt_cpu_forward = {RAPT_BACKEND_CPU, .variants = rapt_cpu_variants, .offer = offer,
                                 lay_out, workspace_bound};
