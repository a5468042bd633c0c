/* Plans the decode backend. */
#include "cuda/common/costs.h"
#include "cuda/support/combine.h"
#include "cuda/support/repack.h"
#include "cuda/support/tiling.h"

#define SERVED(scores)                                                   \
    (FEATURE_EMPTY_QK | BLOCKS_IF(NEEDS_OF_##scores & FEATURE_INDICES) | \
     (FEATURES_OF_##scores ? FEATURE_MASK | FEATURE_TREE_MASK : 0))
#define MOST_WIDTHS(element, qk_width, v_width) qk_width, v_width
static const Variant variants[] = {
#include "cuda/sm80/decode/variants.h"
    {0}};

enum { UNSPLIT_BLOCKS = INT32_MAX / KEY_BLOCK + 1 };

/* Even sequences have no long tail to fear, so their splits may be longer. */
enum { EVEN_SPLIT_BLOCKS = 2 * SHORT_SPLIT_BLOCKS };

/* Where no sequence has more, evening out the lengths takes longer than it saves. */
enum { FEW_KEYS = 4 * KEY_BLOCK };

/* If every sequence had as many queries as a short one can. */
static int64_t count_short_tiles(const Problem *p, int32_t tile_rows) {
    return p->kv_heads * (p->sequences + (p->q_offsets.dtype ? 2L : 0)) *
           count_row_tiles(p, min_i32(p->q_len, most_short_queries(p)), tile_rows);
}

/* Of rows. For packed sequences, the most that there can be. */
static int64_t count_tiles(const Problem *p, int32_t tile_rows) {
    const int64_t rows = (int64_t)p->q_len * p->group;
    const int64_t tiles =
        p->kv_heads * (p->q_offsets.dtype && !p->indices.dtype
                           ? rows / tile_rows + p->sequences + 2
                           : (int64_t)p->batch * count_row_tiles(p, p->q_len, tile_rows));
    return p->first_skipped ? min_i64(tiles, count_short_tiles(p, tile_rows)) : tiles;
}

static int64_t count_typical_tiles(const Problem *p, int32_t tile_rows) {
    int32_t sequences;
    const Sequence s = rapt_typical_sequence(p, &sequences);
    return (int64_t)sequences * p->kv_heads * count_row_tiles(p, s.q_len, tile_rows);
}

/* Long sequences are split only while their tiles leave the GPU idle, which bounds the workspace.
 */
static int64_t most_tiles_to_split(const Problem *p, const Device *device, int32_t tile_rows) {
    return count_short_tiles(p, tile_rows) +
           (p->q_offsets.dtype ? p->kv_heads * MOST_UNPARTITIONED_ROWS / tile_rows
                               : device->processors);
}

/* Hopper holds two for each multiprocessor, and most other GPUs one. */
static int64_t count_resident_blocks(const Device *device) {
    return (int64_t)device->processors *
           (device->shared_bytes / (DECODE_STAGES * DECODE_STAGE_BYTES));
}

static bool is_wide(const Problem *p) { return max_i32(p->qk_width, p->v_width) > 256; }

/* A wide block's steps are too slow to keep its multiprocessor's share of the memory bus busy. */
static int32_t count_processors(const Request *r) {
    return is_wide(&r->problem) ? (int32_t)count_resident_blocks(&r->device) : r->device.processors;
}

/* No tile's last split counts towards those that choose_split_blocks aims for. */
static int64_t most_splits(const Request *r, int64_t tiles, int32_t per_processor) {
    const double each = (double)ceil_div(most_keys_to_walk(&r->problem), KEY_BLOCK),
                 processors = count_processors(r);
    const double aimed = fmin(
        fmax(processors, (double)tiles * each /
                             (is_ragged(&r->problem) ? SHORT_SPLIT_BLOCKS : EVEN_SPLIT_BLOCKS)),
        per_processor * processors);
    return tiles + (int64_t)fmin(aimed + 1, (double)tiles * fmax(each - 1, 0));
}

static const char *refusal(const Request *r) {
    const Problem *p = &r->problem;
    if ((int64_t)p->q_len * p->group > INT32_MAX / 2) return "a K/V head has more than 2^30 rows";
    if (p->q_offsets.dtype && p->sequences > MOST_RAGGED_SEQUENCES && !p->batch_invariant)
        return "more than 1,024 sequences are packed";
    return rapt_size_refusal(r);
}

static int64_t most_even_splits(const Request *r, const Variant *v) {
    return (v->rows == WARP_ROWS ? 3L : r->problem.group > 2 ? 2L : 1L) * r->device.processors;
}

/* For sequences that are all like `s`. */
static int32_t even_split_blocks(const Request *r, const Variant *v, const Sequence *s,
                                 int64_t tiles, int32_t *splits) {
    const Problem *p = &r->problem;
    const int32_t processors = count_processors(r);
    const Demand demand = demand_of(p, s, WARP_ROWS);
    int32_t blocks =
        choose_split_blocks((float)tiles * (float)demand.key_blocks, processors, EVEN_SPLIT_BLOCKS);
    /* If the splits that fit the GPU at once nearly fill it, a few more would only make a tail that
     * runs below the memory's speed. Rows that end inside a cache line are slower unsplit. */
    const int64_t resident = count_resident_blocks(&r->device), fitting = resident / tiles;
    if (fitting >= (p->qk_width % 64 || p->v_width % 64 ? 2 : 1) &&
        fitting * tiles >= 7 * resident / 8)
        blocks = max_i32(blocks, (int32_t)ceil_div(demand.key_blocks, fitting));
    blocks = max_i32(
        blocks, (int32_t)ceil_div(demand.key_blocks, max_i64(most_even_splits(r, v) / tiles, 1)));
    *splits = count_splits(demand, blocks);
    return blocks;
}

/* Narrow tiles hide most of the time that a mask takes behind their copies. */
static double overlay_share(const Problem *p, const Variant *v) {
    return has_overlay(p) * (p->bias.dtype || v->qk_width > 128 ? 1 : 0.2);
}

static double estimate(const Request *r, const Variant *v, Load load, int32_t splits) {
    const Costs *costs = r->device.costs;
    const Load split = {load.tiles * splits, ceil(load.most / splits), ceil(load.mean / splits)};
    const bool has_many = r->problem.q_len > MOST_SHORT_QUERIES && !r->problem.first_skipped;
    return (1 + has_many * costs->many_queries * v->qk_width) *
               rapt_estimate_time(&costs->decode[r->problem.q.dtype == RAPT_FLOAT32], r, v, split) +
           overlay_share(&r->problem, v) * costs->decoded_overlay * split.most * v->keys +
           (splits > 1 ? costs->combine + costs->partial * split.tiles * v->rows * v->v_width : 0);
}

/* No other family of every GPU serves these at speed. */
static bool takes_prefills(const Problem *p) {
    return p->features & (FEATURE_FP8_KV | FEATURE_INDICES) || p->shares_kv;
}

/* Two small tiles, the second served by the L2 cache, beat a large one that is half empty. Ragged
 * calls with no heads to pack would seldom gain, but would all have to reserve for large ones. */
static bool suits_large_tiles(const Problem *p, int64_t queries) {
    if (dtype_bytes(p->q.dtype) != 2 || is_wide(p) || p->indices.dtype || p->block_mask.dtype)
        return false;
    return p->batch_invariant || (queries * p->group > 2L * WARP_ROWS &&
                                  (p->group > 2 || !is_ragged(p) || takes_prefills(p)));
}

static bool may_split(const Problem *p) {
    return most_keys_to_walk(p) > KEY_BLOCK && !p->batch_invariant &&
           !(is_ragged(p) && p->sequences > MOST_RAGGED_SEQUENCES);
}

/* Wide tiles add up a score in another order than a later pass, so huge ones would not cancel. They
 * stay where the caller forces them, and where they must give the bits of a call for inference. */
static bool would_mislead_derivatives(const Request *r) {
    const Problem *p = &r->problem;
    const bool has_derivatives =
        p->features & FEATURE_LSE_REST &&
        !(p->features & (FEATURE_FP8_KV | FEATURE_INDICES | FEATURE_TREE_MASK));
    return is_wide(p) && has_derivatives && (!r->backend || p->first_skipped) &&
           !p->batch_invariant;
}

static int32_t offer(const Request *r, const Variant *v, Candidate *offers) {
    const Problem *p = &r->problem;
    int32_t sequences, splits;
    const Sequence s = rapt_typical_sequence(p, &sequences);
    const int32_t mean = p->q_len / (p->q_offsets.dtype ? max_i32(p->sequences, 1) : 1);
    if (p->batch_invariant && !r->backend && !takes_prefills(p) && !p->tree_size) return 0;
    if (would_mislead_derivatives(r)) return 0;
    /* Every block would read all the lengths, even if there were no long sequence. */
    if (is_long_part(p) && mean <= MOST_SHORT_QUERIES && r->has_workspace && !takes_prefills(p))
        return 0;
    if ((v->rows > WARP_ROWS) !=
        suits_large_tiles(p, is_long_part(p) ? s.q_len : min_i32(s.q_len, mean)))
        return 0;
    Load load = rapt_estimate_load(p, max_i32(v->rows / p->group, 1), v->keys * v->key_warps);
    if (p->indices.dtype)
        load.most = load.mean =
            (double)ceil_div(p->listed_keys + 1L, (int64_t)v->keys * v->key_warps);
    load.tiles = (double)count_typical_tiles(p, v->rows);
    even_split_blocks(r, v, &s, (int64_t)load.tiles, &splits);
    offers[0].time = estimate(r, v, load, 1);
    if (is_long_part(p) && mean <= MOST_SHORT_QUERIES) return 1; /* there may be none to combine */
    if (!may_split(p) || count_tiles(p, v->rows) > most_tiles_to_split(p, &r->device, v->rows) ||
        (splits == 1 && (!is_ragged(p) || most_keys_to_walk(p) <= FEW_KEYS)))
        return 1;
    offers[1].splits = is_ragged(p) ? SPLITS_ON_DEVICE : splits;
    offers[1].time = estimate(r, v, load, splits);
    if (is_ragged(p))
        offers[0].time = 2 * fmax(offers[0].time, offers[1].time); /* it waits for the longest */
    return 2;
}

/* Where one block fills a Hopper multiprocessor, the next call's starts just as it ends. */
static int32_t shared_bytes(const Device *device, int64_t blocks) {
    const bool alone = device->architecture == 90 && blocks <= device->processors;
    return alone ? HOPPER_SHARED_BYTES / 2 + 2048 : DECODE_STAGES * DECODE_STAGE_BYTES;
}

static void lay_out(const Request *r, const Candidate *chosen, Plan *plan) {
    const Problem *p = &r->problem;
    const Variant *v = chosen->variant;
    DecodeParams params = {*p, scaling_of(p, has_score_mods(v)), v->rows, count_processors(r),
                           .out_takes_quads = takes_four_elements(&p->out, p->v_width)};
    const int32_t earlier_launches = plan->launch_count;
    params.gathers_cache = rapt_make_readable_or_gather(plan, r, v, &params.problem);
    params.runs_beside = r->runs_beside && plan->launch_count == earlier_launches;
    const int64_t tiles = count_tiles(p, v->rows);
    int64_t blocks = tiles * chosen->splits;
    if (chosen->splits == SPLITS_ON_DEVICE) {
        blocks = most_splits(r, tiles, most_ragged_splits_per_processor(v->rows));
    } else {
        const Sequence whole = whole_sequence(p, 0);
        params.split_blocks = chosen->splits == 1
                                  ? UNSPLIT_BLOCKS
                                  : even_split_blocks(r, v, &whole, tiles, &(int32_t){0});
    }
    const bool combines = chosen->splits != 1;
    if (combines)
        params.partials = rapt_take_partials(&plan->arena, blocks, v->rows, p->v_width, is_wide(p));
    params.most_tiles = (int32_t)blocks;
    /* A spare block takes microseconds to find that it is, so further tiles go to the same blocks.
     */
    if (p->q_offsets.dtype || chosen->splits == SPLITS_ON_DEVICE)
        blocks = min_i64(blocks, most_splits(r, count_typical_tiles(p, v->rows) + 2L * p->kv_heads,
                                             MOST_SPLITS_PER_PROCESSOR));
    if (is_long_part(p) && !combines)
        blocks = min_i64(
            blocks, max_i64(count_typical_tiles(p, v->rows), count_resident_blocks(&r->device)));
    Launch launch = launch_of(v, rapt_run_decode_tiles, blocks,
                              is_wide(p) ? WARPGROUP : WARP * v->key_warps * v->rows / WARP_ROWS,
                              shared_bytes(&r->device, blocks));
    if (p->first_skipped)
        launch.note = p->first_skipped > MOST_SHORT_QUERIES + 1 ? "sequences with trees"
                                                                : "sequences of up to 16 queries";
    rapt_add_launch(plan, launch, &params, sizeof params);
    if (combines) rapt_add_combine(plan, &params, blocks);
}

static uint64_t workspace_bound(const Request *r, const Variant *v, uint64_t unsplit_bytes) {
    Problem fewer = r->problem, *p = &fewer;
    if (v->rows > WARP_ROWS && !suits_large_tiles(p, p->q_len)) return 0;
    if (p->q_offsets.dtype && v->rows > WARP_ROWS &&
        !takes_prefills(p)) /* more would not fill half of each tile */
        p->sequences = (int32_t)min_i64(p->sequences, (int64_t)p->q_len * p->group / (v->rows / 2));
    if (p->batch_invariant || most_keys_to_walk(p) <= KEY_BLOCK) return unsplit_bytes;
    int64_t splits = most_splits(
        r, min_i64(count_tiles(p, v->rows), most_tiles_to_split(p, &r->device, v->rows)),
        is_ragged(p) ? most_ragged_splits_per_processor(v->rows) : MOST_SPLITS_PER_PROCESSOR);
    if (!is_ragged(p)) splits = min_i64(splits, most_even_splits(r, v));
    Arena arena = {NULL, unsplit_bytes};
    rapt_take_partials(&arena, splits, v->rows, p->v_width, is_wide(p));
    return arena.used;
}

const Family rapt_sm80_decode = {RAPT_BACKEND_DECODE, false, 0, variants, refusal, offer, lay_out,
                                 workspace_bound};
