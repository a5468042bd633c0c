#include "cuda/common/costs.h"

#include "cuda/common/params.h"

const Costs rapt_hopper_costs = {
#include "cuda/common/hopper_costs.inc"
};

/* Lengths that divide evenly are taken to be even. Otherwise short sequences are taken to be single
 * tokens, and long ones to be chunks of the size whose tiles suit any other tolerably. */
enum { TYPICAL_CHUNK = 128 };

Sequence rapt_typical_sequence(const Problem *p, int32_t *count) {
    const int32_t sequences = *count = max_i32(p->sequences, 1);
    Sequence s = {.q_len = max_i32(p->q_len / (p->q_offsets.dtype ? sequences : 1), 1),
                  .k_len = p->k_len / (p->k_offsets.dtype ? sequences : 1)};
    const bool is_short = s.q_len <= most_short_queries(p), is_even = p->q_len % sequences == 0;
    if (p->first_skipped && !(is_short && is_even)) s.q_len = 1;
    if (is_long_part(p) && !(is_even && s.q_len >= TYPICAL_CHUNK)) {
        const int32_t rows = max_i32(p->q_len - sequences + 1, p->last_skipped + 1);
        *count = (int32_t)ceil_div(rows, TYPICAL_CHUNK);
        s.q_len = min_i32(rows, TYPICAL_CHUNK);
    }
    if (p->bottom_right) s.shift = s.k_len - s.q_len;
    return s;
}

/* The host cannot read a block mask, so each block is taken to be kept by this chance. */
#define TYPICAL_DENSITY 0.125

static double mean_overlapped_blocks(int32_t tile, int32_t block) {
    return 1 + (double)(tile - greatest_common_divisor(tile, block)) / block;
}

/* The share of tiles that overlap a kept block. */
static double live_share(const Problem *p, int32_t tile_rows, int32_t tile_keys) {
    if (!p->block_mask.dtype) return 1;
    return 1 - pow(1 - TYPICAL_DENSITY, mean_overlapped_blocks(tile_rows, p->block_rows) *
                                            mean_overlapped_blocks(tile_keys, p->block_keys));
}

enum { MOST_SAMPLES = 16 };

/* Samples a typical sequence's tiles. */
Load rapt_estimate_load(const Problem *p, int32_t tile_rows, int32_t tile_keys) {
    int32_t sequences;
    const Sequence s = rapt_typical_sequence(p, &sequences);
    const int32_t tiles = (int32_t)ceil_div(s.q_len, tile_rows);
    const int32_t samples = p->features & FEATURE_BOUNDS ? min_i32(tiles, MOST_SAMPLES) : 1,
                  lift = count_lifted_rows(p, s.q_len, tile_rows);
    const double share = live_share(p, min_i32(tile_rows, s.q_len), tile_keys);
    Load load = {(double)sequences * p->heads * tiles, 0, 0};
    for (int32_t i = 0; i < samples; i++) {
        const int64_t first = (tiles - 1L) * i / max_i32(samples - 1, 1) * tile_rows - lift;
        const Range keys = visible_keys(p, &s, (int32_t)max_i64(first, 0),
                                        (int32_t)min_i64(first + tile_rows, s.q_len) - 1);
        const int64_t in_reach = ceil_div(keys.end, tile_keys) - keys.begin / tile_keys;
        const double steps = fmax((double)in_reach * share, 1);
        load.most = fmax(load.most, steps);
        load.mean += steps;
    }
    /* A guess at the chunks says nothing of whole rounds. */
    load.mean /= is_long_part(p) && s.q_len <= TYPICAL_CHUNK ? 1.25 * samples : samples;
    return load;
}

double rapt_estimate_bytes(const Problem *p) {
    int32_t sequences;
    const Sequence s = rapt_typical_sequence(p, &sequences);
    const Range keys = visible_keys(p, &s, 0, s.q_len - 1);
    const double read = p->indices.dtype ? (double)s.q_len * p->listed_keys : keys.end - keys.begin;
    const double rows = (double)p->heads * s.q_len + p->kv_heads * read;
    return rows * sequences * (p->qk_width + p->v_width) * dtype_bytes(p->q.dtype);
}

double rapt_estimate_time(const BlockCosts *c, const Request *r, const Variant *v, Load load) {
    const double keys = v->keys * v->key_warps, scores = v->rows * keys,
                 widths = v->qk_width + v->v_width;
    const double step = c->step +
                        scores * (c->product * widths + c->score +
                                  (v->features & FEATURE_SOFTCAP ? c->score_mod : 0) +
                                  (r->problem.bias.dtype ? c->bias : 0)) +
                        c->load * keys * fmin(widths, r->problem.qk_width + r->problem.v_width);
    const double tile = c->tile + c->value * v->rows * v->v_width +
                        (hides_keys(&r->problem) ? c->masking * scores : 0);
    const double busy = makespan(load, step, tile, c->tail, r->device.processors);
    const double lone = load.most * (c->latency + c->lone * step);
    return c->start + overlapped(overlapped(busy, lone, c->overlap),
                                 c->byte * rapt_estimate_bytes(&r->problem), c->overlap);
}
