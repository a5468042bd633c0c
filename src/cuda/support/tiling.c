#include "cuda/support/tiling.h"

#include "cuda/common/costs.h"
#include "cuda/support/params.h"

/* A bound on those of KeptBlocks, in either pass. */
static double most_kept_words(const Problem *p) {
    const int64_t *stride = p->block_mask.stride;
    const double strips = (double)ceil_div(p->q_len, p->block_rows),
                 columns = (double)ceil_div(p->k_len, p->block_keys);
    return (strips * columns / 32 + strips + columns) * (stride[BATCH] ? p->batch : 1) *
           (stride[HEAD] ? p->heads : 1);
}

const char *rapt_size_refusal(const Request *r) {
    const Problem *p = &r->problem;
    const double words =
        (double)p->kv_heads * (p->k_offsets.dtype ? 1 : p->sequences) * (p->k_len / 32.0 + 1);
    if (p->features & (FEATURE_MASK | FEATURE_BLOCK_MASK | FEATURE_BIAS) && words > 0x1p30)
        return "a mask covers more than 2^35 keys";
    if (p->block_mask.dtype && most_kept_words(p) > 0x1p31)
        return "block_mask would take more than 2^31 words";
    return count_work_tiles(&r->problem, 16) > INT32_MAX / 16
               ? "there are more than 2^27 query tiles"
               : NULL;
}

bool rapt_is_uniform(const Problem *p) {
    return !(p->features & (FEATURE_BOUNDS | FEATURE_BIAS | FEATURE_BLOCK_MASK)) && !is_ragged(p) &&
           !p->mask.stride[BATCH] && !p->mask.stride[HEAD] && !p->mask.stride[ROW];
}

/* Half of the L2 is what one of its two partitions keeps close. */
static int32_t l2_group_pairs(const Problem *p, const Device *device, bool batch_minor) {
    const int64_t pairs = (int64_t)p->batch * p->heads;
    const int64_t head_bytes = max_i64(2L * p->k_len * (p->qk_width + p->v_width), 1);
    const int64_t fitting = max_i64(device->cache_bytes / 2 / head_bytes, 1);
    if (batch_minor) return (int32_t)min_i64(max_i64(fitting / p->batch, 1) * p->batch, pairs);
    return rapt_is_uniform(p) ? p->group : (int32_t)min_i64(fitting * p->group, pairs);
}

static void cut_into_l2_groups(TiledParams *params, int32_t pairs, int32_t last_pairs) {
    Schedule *schedule = &params->schedule;
    const int32_t earlier = params->problem.batch * params->problem.heads - last_pairs;
    schedule->l2_group_tiles = divisor_of(pairs * schedule->slots);
    schedule->l2_group_pairs = divisor_of(pairs);
    schedule->first_pairs = divisor_of((earlier + pairs - 1) % pairs + 1);
    schedule->last_pairs = divisor_of(last_pairs);
    schedule->last_l2_group = (uint32_t)ceil_div(earlier, pairs);
}

void rapt_cut_into_l2_groups(TiledParams *params, int32_t pairs) {
    cut_into_l2_groups(params, pairs, pairs);
}

void rapt_shrink_l2_groups(TiledParams *params, int32_t processors) {
    enum { LAST_ROUNDS = 3 };
    const Schedule *schedule = &params->schedule;
    const int32_t pairs = schedule->batch_minor ? params->problem.batch : params->problem.group;
    const int64_t last =
        round_up(ceil_div((int64_t)LAST_ROUNDS * processors, schedule->slots), pairs);
    cut_into_l2_groups(params, pairs, (int32_t)min_i64(last, schedule->l2_group_pairs.value));
}

void rapt_schedule(TiledParams *params, const Request *r, const Variant *variant) {
    const Problem *p = &params->problem;
    Schedule *schedule = &params->schedule;
    *schedule = (Schedule){.work_tiles = (int32_t)count_work_tiles(p, variant->rows),
                           .slots = (int32_t)query_slots(p, variant->rows)};
    schedule->batch_minor =
        p->batch > 1 && !p->bias.stride[BATCH] && p->bias.stride[HEAD] && p->bias.stride[ROW];

    schedule->minors = divisor_of(schedule->batch_minor ? p->batch : p->heads);
    schedule->group = divisor_of(p->group);
    rapt_cut_into_l2_groups(params, l2_group_pairs(p, &r->device, schedule->batch_minor));
}

void rapt_schedule_forward(TiledParams *params, const Request *r, const Variant *variant) {
    Problem *p = &params->problem;
    if (!may_pack_heads(p) || (p->q_len > 1 && !p->first_skipped)) {
        rapt_schedule(params, r, variant);
        return;
    }
    int32_t pack = min_i32(p->group, variant->rows);
    while (p->group % pack)
        pack--;
    const View q = p->q;
    p->q.stride[HEAD] = q.stride[ROW], p->q.stride[ROW] = q.stride[HEAD];
    p->heads /= pack, p->group /= pack;
    params->packed_heads = pack;
    rapt_schedule(params, r, variant);
    rapt_cut_into_l2_groups(params, p->heads); /* a token's heads tend to be neighbours in memory */
}

/* `p` may be transposed, but the batch and heads of a mask are always the request's. */
static KeptBlocks take_kept_blocks(Arena *arena, const Request *r, const Problem *p,
                                   int32_t tile_keys) {
    if (!p->block_mask.dtype || !p->k_len) return (KeptBlocks){0};
    /* A block starts a multiple of this into a tile. */
    const int32_t grain =
        p->k_offsets.dtype ? 1 : greatest_common_divisor(tile_keys, p->block_keys);
    KeptBlocks kept = {
        .rows = divisor_of(p->block_rows),
        divisor_of(p->block_keys),
        divisor_of((int32_t)ceil_div((int64_t)p->block_keys + tile_keys - grain, tile_keys))};
    const int64_t extents[] = {r->problem.batch, r->problem.heads,
                               ceil_div(p->q_len, p->block_rows)};
    kept.words = (uint32_t)ceil_div(p->k_len, 32L * p->block_keys);
    for (int32_t i = ROW; i >= BATCH; i--)
        if (p->block_mask.stride[i]) kept.stride[i] = kept.words, kept.words *= extents[i];
    kept.bits = arena_take(arena, kept.words * (int64_t)sizeof *kept.bits);
    return kept;
}

static CellMask take_cell_mask(Arena *arena, const Request *r, const Problem *p, const View *source,
                               const Variant *variant) {
    if (!source->dtype || !p->k_len) return (CellMask){0};
    const int64_t *stride = source->stride;
    CellMask s = {.extent = {stride[BATCH] ? r->problem.batch : 1,
                             stride[HEAD] ? r->problem.heads : 1, stride[ROW] ? p->q_len : 1,
                             stride[COLUMN] ? p->k_len : 32}};
    const int64_t matrices = (int64_t)s.extent[BATCH] * s.extent[HEAD];
    s.row_cells = (int32_t)ceil_div(s.extent[ROW], variant->rows);
    s.key_cells = (int32_t)ceil_div(s.extent[COLUMN], variant->keys);
    s.words = (int32_t)ceil_div(s.extent[COLUMN], 32);
    /* A single key counts as broadcast, and must not need more room than a few. */
    const int64_t room = max_i64(s.key_cells, ceil_div(32, variant->keys));
    s.cells = arena_take(arena, matrices * s.row_cells * room);
    s.bits = arena_take(arena, matrices * s.extent[ROW] * s.words * (int64_t)sizeof *s.bits);
    return s;
}

/* A tile may read so many words past its sequence's. */
enum { SPARE_SEEN_WORDS = 8 };

static bool do_masks_vary(const Problem *p, int32_t dimension) {
    return p->mask.stride[dimension] || p->bias.stride[dimension] ||
           p->block_mask.stride[dimension] || p->partial_blocks.stride[dimension];
}

static SeenKeys take_seen_keys(Arena *arena, const Problem *p) {
    const bool by_head = do_masks_vary(p, HEAD);
    const bool by_sequence = do_masks_vary(p, BATCH) || is_ragged(p);
    const int32_t own = (int32_t)ceil_div(p->k_len, 32);
    SeenKeys seen = {.sequence_stride = p->k_offsets.dtype ? 1 : by_sequence ? own : 0};
    const uint32_t head_words =
        1 + own + (p->sequences - (p->k_offsets.dtype ? 0L : 1L)) * seen.sequence_stride;
    seen.head_stride = by_head ? head_words : 0;
    seen.words = head_words * (by_head ? p->kv_heads : 1);
    seen.bits = arena_take(arena, (seen.words + SPARE_SEEN_WORDS) * (int64_t)sizeof *seen.bits);
    return seen;
}

void rapt_bind_tiled(const Run *run, TiledParams *params) {
    rapt_bind_problem(run, &params->problem);
    BIND(run, params->schedule.counter);
    BIND(run, params->schedule.order);
    BIND(run, params->kept.bits);
    BIND(run, params->mask.cells);
    BIND(run, params->mask.bits);
    BIND(run, params->bias.cells);
    BIND(run, params->bias.bits);
    BIND(run, params->seen.bits);
}

static rapt_status prepare_masks(void *argument, const Launch *launch, const Run *run) {
    MaskParams *params = argument;
    rapt_bind_tiled(run, &params->tiled);
    rapt_bind_problem(run, &params->forward);
    return launch_bound(launch, run, params);
}

/* If a block mask hides keys alone, a tile whose keys lie in one block has all seen or none. */
static bool needs_seen_keys(const Problem *p, int32_t tile_keys) {
    if (!p->k_len || !p->sequences) return false;
    if (has_overlay(p)) return true;
    return p->block_mask.dtype && (p->features & (FEATURE_BOUNDS | FEATURE_OFFSETS) ||
                                   p->partial_blocks.dtype || p->block_keys % tile_keys);
}

/* Only the host's slots can be reordered, and d_bias may rely on their order. */
static void take_order(Arena *arena, MaskParams *params, const Request *r) {
    Schedule *schedule = &params->tiled.schedule;
    const int32_t tiles = (int32_t)count_work_tiles(&params->tiled.problem, params->tile_rows);
    if (!params->tiled.kept.bits || tiles <= r->device.processors ||
        r->problem.features & (FEATURE_OFFSETS | FEATURE_D_BIAS))
        return;
    params->queues = (r->device.processors - 1) | 1; /* so that one slot falls into many */
    params->reordered = min_i32(tiles, WARP * params->queues);
    params->order_blocks = (int32_t)ceil_div(params->queues, MASK_THREADS / WARP);
    schedule->first_reordered = tiles - params->reordered;
    schedule->order = arena_take(arena, params->reordered * (int64_t)sizeof *schedule->order);
}

void rapt_add_block_masks(Plan *plan, TiledParams *params, const Request *r,
                          const Variant *variant) {
    const Problem *p = &params->problem;
    const int32_t processors = r->device.processors;
    MaskParams prepare = {*params,
                          r->problem,
                          variant->rows,
                          variant->keys,
                          .transposed = variant->pass == PASS_DKV || variant->pass == PASS_DQKV,
                          .runs_beside = r->runs_beside};
    TiledParams *tiled = &prepare.tiled;
    tiled->mask = take_cell_mask(&plan->arena, r, p, &p->mask, variant);
    tiled->bias = take_cell_mask(&plan->arena, r, p, &p->bias, variant);
    tiled->kept = take_kept_blocks(&plan->arena, r, p, variant->keys);
    take_order(&plan->arena, &prepare, r);
    if (!tiled->seen.bits &&
        needs_seen_keys(&r->problem, prepare.transposed ? variant->rows : variant->keys)) {
        tiled->seen = take_seen_keys(&plan->arena, &r->problem);
        prepare.seen_blocks = clamp_to_i32(tiled->seen.words, 1, 4 * processors);
    }
    *params = *tiled;
    const int64_t packers = count_cells(&tiled->mask) + count_cells(&tiled->bias) +
                            ceil_div(tiled->kept.words, MASK_THREADS);
    if (!packers && !tiled->schedule.counter) return;
    Launch launch = p->block_mask.dtype
                        ? LAUNCH(prepare_block_masks, prepare_masks, 0, MASK_THREADS)
                        : LAUNCH(prepare_masks, prepare_masks, 0, MASK_THREADS);
    launch.blocks =
        prepare.seen_blocks + prepare.order_blocks + clamp_to_i32(packers, 1, 8 * processors);
    launch.shared_bytes = (int32_t)sizeof(uint32_t) + variant->rows * variant->keys / 8;
    launch.note = packers ? "hidden tiles will be skipped" : "clears a counter";
    rapt_add_launch(plan, launch, &prepare, sizeof prepare);
}
