#include "cuda/support/tiling.h"

#include "cuda/support/params.h"

const char *rapt_size_refusal(const Request *r) {
    const Problem *p = &r->problem;
    const double words =
        (double)p->kv_heads * (p->k_offsets.dtype ? 1 : p->sequences) * (p->k_len / 32.0 + 1);
    if (p->features & (FEATURE_MASK | FEATURE_BIAS) && words > 0x1p30)
        return "a mask covers more than 2^35 keys";
    return count_work_tiles(&r->problem, 16) > INT32_MAX / 16
               ? "there are more than 2^27 query tiles"
               : NULL;
}

bool rapt_is_uniform(const Problem *p) {
    return !(p->features & (FEATURE_BOUNDS | FEATURE_BIAS)) && !is_ragged(p) &&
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

void rapt_cut_into_l2_groups(TiledParams *params, int32_t pairs) {
    Schedule *schedule = &params->schedule;
    schedule->l2_group_tiles = divisor_of(pairs * schedule->slots);
    schedule->l2_group_pairs = divisor_of(pairs);
    schedule->first_pairs =
        divisor_of((params->problem.batch * params->problem.heads - 1) % pairs + 1);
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
static BlockMask take_block_mask(Arena *arena, const Request *r, const Problem *p,
                                 const View *source, const Variant *variant) {
    if (!source->dtype || !p->k_len) return (BlockMask){0};
    const int64_t *stride = source->stride;
    BlockMask s = {.extent = {stride[BATCH] ? r->problem.batch : 1,
                              stride[HEAD] ? r->problem.heads : 1, stride[ROW] ? p->q_len : 1,
                              stride[COLUMN] ? p->k_len : 32}};
    const int64_t matrices = (int64_t)s.extent[BATCH] * s.extent[HEAD];
    s.row_cells = (int32_t)ceil_div(s.extent[ROW], variant->rows);
    s.key_cells = (int32_t)ceil_div(s.extent[COLUMN], variant->keys);
    s.words = (int32_t)ceil_div(s.extent[COLUMN], 32);
    s.cells = arena_take(arena, matrices * s.row_cells * s.key_cells);
    s.bits = arena_take(arena, matrices * s.extent[ROW] * s.words * (int64_t)sizeof *s.bits);
    return s;
}

/* A tile may read so many words past its sequence's. */
enum { SPARE_SEEN_WORDS = 8 };

static SeenKeys take_seen_keys(Arena *arena, const Problem *p) {
    const bool by_head = p->mask.stride[HEAD] || p->bias.stride[HEAD];
    const bool by_sequence = p->mask.stride[BATCH] || p->bias.stride[BATCH] || is_ragged(p);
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
    BIND(run, params->mask.cells);
    BIND(run, params->mask.bits);
    BIND(run, params->bias.cells);
    BIND(run, params->bias.bits);
    BIND(run, params->seen.bits);
}

static rapt_status fill_block_masks(void *argument, const Launch *launch, const Run *run) {
    BlockMaskParams *params = argument;
    rapt_bind_tiled(run, &params->tiled);
    rapt_bind_problem(run, &params->forward);
    return launch_bound(launch, run, params);
}

void rapt_add_block_masks(Plan *plan, TiledParams *params, const Request *r,
                          const Variant *variant) {
    const Problem *p = &params->problem;
    params->mask = take_block_mask(&plan->arena, r, p, &p->mask, variant);
    params->bias = take_block_mask(&plan->arena, r, p, &p->bias, variant);
    const int64_t cells = count_cells(&params->mask) + count_cells(&params->bias);
    if (!cells && !params->schedule.counter) return;
    const bool finds_seen_keys = cells && !params->seen.bits && r->problem.sequences;
    if (finds_seen_keys) params->seen = take_seen_keys(&plan->arena, &r->problem);
    const int32_t processors = r->device.processors;
    const BlockMaskParams fill = {
        *params,
        r->problem,
        variant->rows,
        variant->keys,
        finds_seen_keys ? clamp_to_i32(params->seen.words, 1, 4 * processors) : 0,
        r->gradients.d_out.dtype != 0};
    rapt_add_launch(plan,
                    LAUNCH(block_mask, fill_block_masks,
                           fill.seen_blocks + clamp_to_i32(cells, 1, 8 * processors),
                           BLOCK_MASK_THREADS, sizeof(uint32_t) + variant->rows * variant->keys / 8,
                           .note = cells ? "hidden tiles will be skipped" : "clears a counter"),
                    &fill, sizeof fill);
}
