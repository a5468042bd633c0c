/* Finds a block's unit, and stores a finished part of one of its rows. */
#ifndef RAPT_KERNELS_DECODE_UNITS_H
#define RAPT_KERNELS_DECODE_UNITS_H

#include "cuda/kernels/decode_params.h"
#include "cuda/kernels/lanes.h"
#include "cuda/kernels/row_total.h"

DEVICE Unit unit_of_sequence(const DecodeParams *params, int32_t index, uint32_t number,
                             int32_t split_grains) {
    const Problem *p = &params->problem;
    Unit unit;
    unit.sequence = sequence_at(p, index);
    unit.sequence_index = index;
    const Demand demand = demand_of(params, &unit.sequence);
    unit.splits = count_splits(demand, split_grains);
    unit.split_stride = demand.tiles * p->kv_heads;
    unit.split = (int32_t)(number / unit.split_stride);
    unit.kv_head = (int32_t)(number % unit.split_stride / demand.tiles);
    unit.first_row = (int32_t)(number % demand.tiles) * params->tile_rows;
    unit.rows = min_i32(params->tile_rows, unit.sequence.q_len * p->group - unit.first_row);
    const uint32_t grains = p->batch_invariant
                                ? (uint32_t)split_grains
                                : (uint32_t)(demand.grains + unit.splits - 1) / unit.splits;
    const uint32_t begin = (demand.first_grain + unit.split * grains) * KEY_GRAIN;
    unit.keys.begin = (int32_t)min_i64(begin, demand.end);
    unit.keys.end = (int32_t)min_i64((int64_t)begin + grains * KEY_GRAIN, demand.end);
    return unit;
}

/* Every sequence has as many units as one of full length. Reads no memory if there are no lengths.
 */
DEVICE Unit find_even_unit(const DecodeParams *params) {
    const uint32_t each = (uint32_t)block_count() / params->problem.sequences;
    Unit unit = unit_of_sequence(params, (int32_t)(block_index() / each), block_index() % each,
                                 params->split_grains);
    if (unit.split >= unit.splits) unit.splits = 0;
    return unit;
}

DEVICE Demand lane_demand(const DecodeParams *params, int32_t first, int32_t end) {
    const Demand none = {0, 0, 0, 0};
    if (first + lane_index() >= end) return none;
    const Sequence s = sequence_at(&params->problem, first + lane_index());
    return demand_of(params, &s);
}

/* Offsets that do not rise can ask for more units than there are blocks. Those are dropped. */
DEVICE Unit within_grid(Unit unit) {
    const int64_t first = block_index() - (int64_t)unit.split * unit.split_stride;
    if (first < 0 || first + (unit.splits - 1L) * unit.split_stride >= block_count())
        unit.splits = 0;
    return unit;
}

/* Each warp adds up the lengths, and then counts units up to its block's. */
DEVICE Unit find_ragged_unit(const DecodeParams *params) {
    const Problem *p = &params->problem;
    const int32_t begin = p->q_offsets.dtype ? -1 : 0, end = p->sequences - begin;
    float total = 0;
    for (int32_t first = begin; first < end; first += WARP) {
        const Demand demand = lane_demand(params, first, end);
        total += (float)demand.tiles * (float)demand.grains;
    }
    UNROLL
    for (int32_t mask = 1; mask < WARP; mask *= 2)
        total += shuffle_xor_float(total, mask);
    const int32_t split_grains = p->batch_invariant
                                     ? INVARIANT_GRAINS
                                     : choose_split_grains(total * (float)p->kv_heads,
                                                           params->processors, SHORT_UNIT_GRAINS);

    uint32_t number = block_index();
    for (int32_t first = begin; first < end; first += WARP) {
        const Demand demand = lane_demand(params, first, end);
        const uint32_t own = demand.tiles * p->kv_heads * count_splits(demand, split_grains);
        uint32_t through = own;
        UNROLL
        for (int32_t distance = 1; distance < WARP; distance *= 2) {
            const uint32_t earlier = shuffle(through, lane_index() - distance);
            if (lane_index() >= distance) through += earlier;
        }
        const uint32_t holder = warp_ballot(number - (through - own) < own);
        if (holder) {
            const int32_t lane = highest_bit(holder);
            return within_grid(unit_of_sequence(
                params, first + lane, number - shuffle(through - own, lane), split_grains));
        }
        number -= shuffle(through, WARP - 1);
    }
    const Unit spare = {{0}};
    return spare;
}

DEVICE int32_t position_of(const Problem *p, const Unit *unit, int32_t row) {
    return (int32_t)((uint32_t)(unit->first_row + row) / p->group);
}

DEVICE int32_t head_of(const Problem *p, const Unit *unit, int32_t row) {
    return unit->kv_head * p->group + (int32_t)((uint32_t)(unit->first_row + row) % p->group);
}

DEVICE int32_t quads_in_row(const Problem *p) { return (p->v_width + 3) / 4; }

DEVICE void add_share(FloatQuad *whole, FloatQuad part, float share) {
    UNROLL
    for (int32_t i = 0; i < 4; i++)
        whole->value[i] = fmaf(part.value[i], share, whole->value[i]);
}

/* A row of the output. Finding it reads no memory. */
typedef struct OutputRow {
    int64_t index;
    int32_t head, position;
} OutputRow;

DEVICE OutputRow output_row(const Problem *p, const Unit *unit, int32_t row) {
    const int32_t head = head_of(p, unit, row), position = position_of(p, unit, row);
    const OutputRow out = {
        view_index(&p->out, unit->sequence.q_batch, head, unit->sequence.q_start + position, 0),
        head, position};
    return out;
}

/* Returns what the row's values are to be multiplied by. */
DEVICE float finish_row(const DecodeParams *params, const Unit *unit, OutputRow out, float maximum,
                        float sum, bool stores_lse) {
    const Normaliser total =
        normalise(&params->problem, out.head, rounded_product(maximum, params->scaling.unit), sum);
    if (stores_lse) store_lse(&params->problem, &unit->sequence, out.head, out.position, total);
    return sum == 0 ? 0 : total.factor;
}

DEVICE void store_quad(const DecodeParams *params, OutputRow row, int32_t quad, FloatQuad values,
                       float factor) {
    const View *out = &params->problem.out;
    const float *x = values.value;
    if (params->out_takes_quads) {
        FourElements four = {{0}};
        UNROLL
        for (int32_t i = 0; i < 4; i++)
            four.pair[i / 2] |= (uint32_t)round_to(out->dtype, x[i] * factor) << i % 2 * 16;
        ((FourElements *)((uint16_t *)out->data + row.index))[quad] = four;
        return;
    }
    UNROLL
    for (int32_t i = 0; i < 4; i++)
        if (4 * quad + i < params->problem.v_width)
            store_rounded(out, row.index + (4 * quad + i) * out->stride[COLUMN], x[i] * factor);
}

#endif
