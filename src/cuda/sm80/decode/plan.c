/* Plans and launches the decode backend. */
#include "cuda/backends.h"
#include "cuda/common/decode_params.h"
#include "cuda/support/repack.h"
#include "cuda/support/tiling.h"
#include "cuda/variants.h"

static const Variant variants[] = {
#define DECODE(...) VARIANT_ENTRIES(decode, __VA_ARGS__)
#include "cuda/kernel_list.h"
};

enum {
    MOST_QUERIES = 16,
    MOST_ROWS = 64,
    MOST_RAGGED_SEQUENCES = 1024, /* every block reads all their lengths */
};

static int64_t mean_queries(const Problem *p) {
    return p->q_offsets.dtype ? ceil_div(p->q_len, max_i32(p->sequences, 1)) : p->q_len;
}

/* Two small tiles, the second served by the L2 cache, beat one large one that is half empty. */
static const Variant *choose_variant(const Problem *p) {
    const bool many_rows = mean_queries(p) * p->group > 32 && !p->batch_invariant;
    const Variant *chosen = NULL;
    for (size_t i = 0; i < sizeof variants / sizeof *variants; i++)
        if (can_serve(&variants[i], p) && (variants[i].scores != SCORES_plain || !p->mask.dtype) &&
            (!chosen || (many_rows && variants[i].rows > chosen->rows)))
            chosen = &variants[i];
    return chosen;
}

/* A batch-invariant call has splits of one size, and the smallest tiles. */
static int64_t invariant_units(const Problem *p) {
    const int64_t splits = max_i64(ceil_div(p->k_len, INVARIANT_SPLIT_BLOCKS * KEY_BLOCK), 1);
    const int64_t tiles =
        p->kv_heads * ceil_div((int64_t)min_i32(p->q_len, MOST_QUERIES) * p->group, 16);
    if (!p->q_offsets.dtype) return tiles * p->sequences * splits;
    return tiles * (p->k_offsets.dtype ? splits + p->sequences + 2 : splits * p->sequences + 2);
}

/* It leaves its longer packed sequences to the backend that would take them alone. */
static const Backend *backend_for_the_rest(const Problem *p, const Device *device) {
    if (!p->batch_invariant || !p->q_offsets.dtype || p->q_len <= MOST_QUERIES) return NULL;
    return rapt_hopper_backend.refusal(p, device) ? &rapt_mma_backend : &rapt_hopper_backend;
}

/* Whether tiles of one head's queries would be of some use, and keep the GPU busy. */
static bool is_prefill(const Problem *p, const Device *device) {
    const bool idles = p->k_len >= 2048 && 4 * rapt_count_work_tiles(p, 128) <= device->processors;
    return mean_queries(p) > MOST_QUERIES && !idles;
}

static const char *refusal(const Problem *p, const Device *device) {
    if (!choose_variant(p)) return "it takes widths up to 256 in 16 bits, and up to 128 in float32";
    if (!p->v_width) return "v has width 0";
    if ((int64_t)p->q_len * p->group > INT32_MAX / 2) return "a K/V head has more than 2^30 rows";
    if (p->batch_invariant && invariant_units(p) > INT32_MAX)
        return "there are more than 2^31 splits";
    if (p->batch_invariant)
        return p->q_len <= MOST_QUERIES || p->q_offsets.dtype
                   ? rapt_size_refusal(p)
                   : "there are more than 16 queries to a sequence";
    if (p->q_offsets.dtype && p->sequences > MOST_RAGGED_SEQUENCES)
        return "more than 1,024 sequences are packed";
    if (is_prefill(p, device) && mean_queries(p) * p->group > MOST_ROWS)
        return "there are more than 16 queries to a sequence";
    return rapt_size_refusal(p);
}

static const char *drawback(const Problem *p, const Device *device) {
    const bool suits_hopper = dtype_bytes(p->q.dtype) == 2 && !p->batch_invariant &&
                              is_prefill(p, device) && !rapt_hopper_backend.refusal(p, device);
    return suits_hopper ? "it is slower with more than 16 queries to a sequence" : NULL;
}

static int64_t most_tiles(const Problem *p, int32_t tile_rows) {
    const int64_t rows = (int64_t)p->q_len * p->group;
    return p->kv_heads * (p->q_offsets.dtype ? rows / tile_rows + p->sequences + 2
                                             : p->batch * ceil_div(rows, tile_rows));
}

/* No tile's last split counts towards the decode tiles that choose_split_blocks aims for. */
static int64_t most_units(const Problem *p, const Device *device, int32_t tile_rows) {
    const int64_t tiles = most_tiles(p, tile_rows);
    const double key_blocks = (double)tiles * (double)ceil_div(p->k_len, KEY_BLOCK);
    const double aimed = fmin(fmax(device->processors, key_blocks / SHORT_SPLIT_BLOCKS),
                              MOST_SPLITS_PER_PROCESSOR * device->processors);
    return tiles + (int64_t)fmin(aimed + 1, key_blocks);
}

/* Sets the plan's workers and splits; 0 splits if only the device knows. */
static uint64_t lay_out(const Problem *p, const Device *device, Plan *plan, void *workspace,
                        DecodeParams *params) {
    Arena arena = {workspace, 0};
    *params = (DecodeParams){*p, rapt_scaling(p, variants[plan->variant].scores != SCORES_plain),
                             plan->tile_rows, device->processors,
                             takes_four_elements(&p->out, p->v_width)};
    rapt_place_copies(&params->problem, WHOLE_VECTORS, &arena);
    const int64_t tiles = most_tiles(p, plan->tile_rows);
    if (p->batch_invariant) {
        params->split_blocks = p->q_offsets.dtype ? 0 : INVARIANT_SPLIT_BLOCKS;
        params->problem.first_skipped = MOST_QUERIES + 1;
        params->problem.last_skipped = INT32_MAX;
        plan->key_splits = is_ragged(p) ? 0 : (int32_t)(invariant_units(p) / tiles);
    } else if (!is_ragged(p)) {
        const Sequence first = sequence_at(p, 0);
        const Demand demand = demand_of(params, &first);
        params->split_blocks = choose_split_blocks((float)tiles * (float)demand.key_blocks,
                                                   device->processors, 2 * SHORT_SPLIT_BLOCKS);
        /* Two decode tiles fit a multiprocessor. If they nearly fill the GPU, a few more would only
         * make a tail that runs below the memory's speed. Rows that end inside a cache line are
         * slower unsplit. */
        const int64_t fitting = 2 * device->processors / tiles;
        const int32_t fewest = p->qk_width % 64 || p->v_width % 64 ? 2 : 1;
        if (fitting >= fewest && fitting * tiles >= 7 * device->processors / 4)
            params->split_blocks =
                max_i32(params->split_blocks, (int32_t)ceil_div(demand.key_blocks, fitting));
        plan->key_splits = count_splits(demand, params->split_blocks);
    } else if (p->sequences > MOST_RAGGED_SEQUENCES ||
               (p->k_len <= KEY_BLOCK && !p->q_offsets.dtype)) {
        params->split_blocks = INT32_MAX / KEY_BLOCK + 1;
    } else {
        plan->key_splits = 0;
    }
    plan->workers = (int32_t)(plan->key_splits ? tiles * plan->key_splits
                                               : most_units(p, device, plan->tile_rows));
    if (p->batch_invariant) plan->workers = (int32_t)invariant_units(p);
    if (!plan->key_splits)
        params->partials.tiles = arena_take(&arena, plan->workers * (int64_t)sizeof(DecodeTile));
    if (plan->key_splits != 1)
        rapt_take_partials(&params->partials, (int64_t)plan->workers * plan->tile_rows, p->v_width,
                           &arena);
    return arena.used;
}

static void plan(const Problem *p, const Device *device, Plan *chosen) {
    DecodeParams params;
    *chosen = plan_for(variants, choose_variant(p));
    chosen->workspace_bytes = lay_out(p, device, chosen, NULL, &params);
    const Backend *other = backend_for_the_rest(p, device);
    Plan rest = {0};
    if (other) other->plan(p, device, &rest);
    if (rest.workspace_bytes > chosen->workspace_bytes)
        chosen->workspace_bytes = rest.workspace_bytes;
}

/* A smaller call has at most the decode tiles that MOST_QUERIES or an idle GPU allow. */
static uint64_t workspace_bound(const Problem *p, const Device *device) {
    if (!choose_variant(p)) return 0;
    Problem largest = *p;
    if (!p->q_offsets.dtype) largest.q_len = min_i32(p->q_len, 32 * device->processors);
    uint64_t most = 0;
    for (int32_t rows = 16; rows <= MOST_ROWS; rows *= 4) {
        Arena arena = {0};
        DecodeParams params = {*p, .tile_rows = rows};
        int64_t units = most_units(&largest, device, rows);
        if (!is_ragged(p))
            units = min_i64(units, 2L * (MOST_SPLITS_PER_PROCESSOR * device->processors + 1));
        if (p->batch_invariant) units = rows == 16 ? invariant_units(p) : 0;
        rapt_place_copies(&params.problem, WHOLE_VECTORS, &arena);
        arena_take(&arena, units * (int64_t)sizeof(DecodeTile));
        rapt_take_partials(&params.partials, units * rows, p->v_width, &arena);
        if (arena.used > most) most = arena.used;
    }
    const Backend *other = backend_for_the_rest(p, device);
    return other ? (uint64_t)max_i64((int64_t)most, (int64_t)other->workspace_bound(p, device))
                 : most;
}

static void describe(const Problem *p, const Device *device, const Plan *plan, Text *text) {
    rapt_append(text, "tiles: %d rows of packed heads by %d keys, on %d blocks\n", plan->tile_rows,
                plan->tile_keys * variants[plan->variant].key_warps, plan->workers);
    if (plan->key_splits)
        rapt_append(text, "key splits: %d\n", plan->key_splits);
    else
        rapt_append(text, "key splits: chosen on the device, from the lengths\n");
    rapt_describe_copies(p, WHOLE_VECTORS, text);
}

static rapt_status run_the_rest(const Problem *p, const Device *device,
                                const Resources *resources) {
    const Backend *other = backend_for_the_rest(p, device);
    if (!other) return RAPT_OK;
    Problem rest = *p;
    Plan plan;
    rest.last_skipped = MOST_QUERIES;
    other->plan(&rest, device, &plan);
    return other->run(&rest, device, &plan, resources);
}

/* Where one block fills a Hopper multiprocessor, the next call's starts just as it ends. */
static int32_t shared_bytes(const Device *device, const Plan *plan) {
    const bool alone = device->architecture == 90 && plan->workers <= device->processors;
    return alone ? HOPPER_SHARED_BYTES / 2 + 2048 : DECODE_STAGES * DECODE_STAGE_BYTES;
}

static rapt_status run(const Problem *p, const Device *device, const Plan *plan,
                       const Resources *resources) {
    const Variant *variant = &variants[plan->variant];
    DecodeParams params;
    Plan same = *plan;
    lay_out(p, device, &same, resources->workspace, &params);
    TRY(run_the_rest(p, device, resources));
    TRY(rapt_fill_copies(p, &params.problem, device, resources->stream));
    const Launch decode = {variant->kernel, plan->workers,
                           WARP * variant->key_warps * variant->rows / 16,
                           shared_bytes(device, plan), &params};
    TRY(rapt_launch(device, resources->stream, &decode));
    if (plan->key_splits == 1) return RAPT_OK;
    const Launch join = {KERNEL_combine, plan->workers, COMBINE_THREADS, 0, &params};
    return rapt_launch(device, resources->stream, &join);
}

const Backend rapt_decode_backend = {
    RAPT_BACKEND_DECODE, refusal, plan, workspace_bound, describe, run, drawback};
