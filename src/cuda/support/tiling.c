#include "cuda/support/tiling.h"

#include "cuda/runtime/launch.h"

Scaling rapt_scaling(const Problem *p, bool score_mods) {
    if (!score_mods) return (Scaling){(float)p->scale, (float)(p->scale * M_LOG2E)};
    return (Scaling){1, LOG2_E, (float)(p->softcap != 0 ? p->scale / p->softcap : p->scale),
                     (float)p->softcap};
}

const char *rapt_size_refusal(const Problem *p) {
    return rapt_count_work_tiles(p, 16) > INT32_MAX / 16 ? "there are more than 2^27 query tiles"
                                                         : NULL;
}

int64_t rapt_count_work_tiles(const Problem *p, int32_t tile_rows) {
    return (int64_t)p->batch * p->heads * query_slots(p, tile_rows);
}

/* Samples a few tiles of a sequence of the mean length. */
Load rapt_estimate_load(const Problem *p, int32_t tile_rows, int32_t tile_keys) {
    const int32_t sequences = max_i32(p->sequences, 1);
    Sequence s = {.q_len = max_i32(p->q_len / (p->q_offsets.dtype ? sequences : 1), 1),
                  .k_len = p->k_len / (p->k_offsets.dtype ? sequences : 1)};
    if (p->bottom_right) s.shift = s.k_len - s.q_len;
    const int32_t tiles = (int32_t)ceil_div(s.q_len, tile_rows);
    const int32_t samples = p->left == UNBOUNDED && p->right == UNBOUNDED ? 1 : min_i32(tiles, 5);
    Load load = {0, 0};
    for (int32_t i = 0; i < samples; i++) {
        const int32_t first = (int32_t)((tiles - 1L) * i / max_i32(samples - 1, 1)) * tile_rows;
        const Range keys =
            visible_keys(p, &s, first, first + min_i32(tile_rows, s.q_len - first) - 1);
        const int64_t steps = max_i64(ceil_div(keys.end, tile_keys) - keys.begin / tile_keys, 1);
        if ((double)steps > load.most) load.most = (double)steps;
        load.mean += (double)steps / samples;
    }
    return load;
}

static bool is_uniform(const Problem *p) {
    return p->left == UNBOUNDED && p->right == UNBOUNDED && !p->q_offsets.dtype &&
           !p->k_offsets.dtype && !p->k_lengths.dtype && !p->mask.stride[BATCH] &&
           !p->mask.stride[HEAD] && !p->mask.stride[ROW] && !p->bias.dtype;
}

/* Half of the L2 is what one of its two partitions keeps close. */
static int32_t l2_group_pairs(const Problem *p, const Device *device, bool batch_minor) {
    const int64_t pairs = (int64_t)p->batch * p->heads;
    const int64_t head_bytes = 2L * max_i32(p->k_len, 1) * (p->qk_width + p->v_width);
    const int64_t fitting = max_i64(device->cache_bytes / 2 / head_bytes, 1);
    if (batch_minor) return (int32_t)min_i64(max_i64(fitting / p->batch, 1) * p->batch, pairs);
    if (is_uniform(p)) return p->group;
    return (int32_t)min_i64(fitting * p->group, pairs);
}

static BlockMask lay_out_block_mask(const Problem *p, Overlays overlays, const View *source,
                                    const Plan *plan, Arena *arena) {
    if (!source->dtype || !p->k_len) return (BlockMask){0};
    const int64_t *stride = source->stride;
    BlockMask s = {.extent = {stride[BATCH] ? overlays.batch : 1, stride[HEAD] ? overlays.heads : 1,
                              stride[ROW] ? p->q_len : 1, stride[COLUMN] ? p->k_len : 32}};
    const int64_t matrices = (int64_t)s.extent[BATCH] * s.extent[HEAD];
    s.row_cells = (int32_t)ceil_div(s.extent[ROW], plan->tile_rows);
    s.key_cells = (int32_t)ceil_div(s.extent[COLUMN], plan->tile_keys);
    s.words = (int32_t)ceil_div(s.extent[COLUMN], 32);
    s.cells = arena_take(arena, matrices * s.row_cells * s.key_cells);
    s.bits = arena_take(arena, matrices * s.extent[ROW] * s.words * (int64_t)sizeof *s.bits);
    return s;
}

/* A counter balances uneven work tiles better than turns do, but clearing it takes a launch. */
static bool wants_counter(const Problem *p, int32_t work_tiles, int32_t workers) {
    const bool launches_anyway = p->mask.dtype || p->bias.dtype;
    return !is_uniform(p) && work_tiles > (launches_anyway ? 1 : 3) * workers;
}

static Divisor divisor_of(int32_t value) {
    const uint32_t shift = value > 1 ? 63 - __builtin_clz(value - 1) : 31;
    return (Divisor){value, (uint32_t)ceil_div(INT64_C(1) << shift, max_i32(value, 1)), shift};
}

void rapt_cut_into_l2_groups(TiledParams *params, int32_t pairs) {
    Schedule *schedule = &params->schedule;
    schedule->l2_group_tiles = divisor_of(pairs * schedule->slots);
    schedule->l2_group_pairs = divisor_of(pairs);
    schedule->first_pairs =
        divisor_of((params->problem.batch * params->problem.heads - 1) % pairs + 1);
}

void rapt_lay_out_tiles(TiledParams *params, Overlays overlays, const Device *device,
                        const Plan *plan, bool persistent, Arena *arena) {
    const Problem *p = &params->problem;
    Schedule *schedule = &params->schedule;
    *schedule = (Schedule){.work_tiles = (int32_t)rapt_count_work_tiles(p, plan->tile_rows),
                           .slots = (int32_t)query_slots(p, plan->tile_rows)};
    schedule->batch_minor =
        p->batch > 1 && !p->bias.stride[BATCH] && p->bias.stride[HEAD] && p->bias.stride[ROW];
    schedule->minors = divisor_of(schedule->batch_minor ? p->batch : p->heads);
    schedule->group = divisor_of(p->group);
    rapt_cut_into_l2_groups(params, l2_group_pairs(p, device, schedule->batch_minor));
    if (persistent && !plan->forgoes_counter &&
        wants_counter(p, schedule->work_tiles, plan->workers))
        schedule->counter = arena_take(arena, sizeof *schedule->counter);
    params->mask = lay_out_block_mask(p, overlays, &p->mask, plan, arena);
    params->bias = lay_out_block_mask(p, overlays, &p->bias, plan, arena);
}

rapt_status rapt_prepare_tiles(const TiledParams *params, const Device *device, const Plan *plan,
                               void *stream) {
    const Problem *p = &params->problem;
    const View *sources[] = {&p->mask, &p->bias};
    const BlockMask *block_masks[] = {&params->mask, &params->bias};
    int32_t *counter = params->schedule.counter;
    for (int32_t i = 0; i < 2; i++) {
        const BlockMask *s = block_masks[i];
        if (!s->cells && !(counter && i == 1)) continue;
        const BlockMaskParams block_mask = {*sources[i],
                                            *s,
                                            plan->tile_rows,
                                            plan->tile_keys,
                                            p->q_offsets.dtype || p->k_offsets.dtype,
                                            counter};
        const int64_t cells =
            (int64_t)s->extent[BATCH] * s->extent[HEAD] * s->row_cells * s->key_cells;
        const Launch launch = {KERNEL_block_mask, clamp_to_i32(cells, 1, 8 * device->processors),
                               BLOCK_MASK_THREADS, sizeof(uint32_t), &block_mask};
        TRY(rapt_launch(device, stream, &launch));
        counter = NULL;
    }
    return RAPT_OK;
}

void rapt_take_partials(Partials *partials, int64_t rows, int32_t width, Arena *arena) {
    partials->totals = arena_take(arena, rows * (int64_t)sizeof(FloatPair));
    partials->values = arena_take(arena, rows * ceil_div(width, 4) * (int64_t)sizeof(FloatQuad));
}

void rapt_describe_tiles(const Problem *p, const Plan *plan, Text *text) {
    rapt_append(text, "tiles: %d queries by %d keys, on %d blocks\n", plan->tile_rows,
                plan->tile_keys, plan->workers);
    if (p->mask.dtype || p->bias.dtype)
        rapt_append(text, "mask: summarised on the device; hidden tiles are skipped\n");
}
