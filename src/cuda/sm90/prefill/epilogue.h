/* What a consumer of the Hopper kernel does with a work tile's summed values. `totals` has the
 * maximum and the sum of each of the thread's two rows. */
#pragma once

#include "cuda/common/epilogue.h"
#include "cuda/sm90/output.h"
#include "cuda/sm90/prefill/shared.h"

/* Where two consumers share the keys, each thread of the first hands over to its twin. */
DEVICE void give_half(Shared *shared, uint32_t n, const float *values, const FloatPair *totals) {
    await_empty(&shared->halves, n, 1);
    leave_sums(shared->half + (uint32_t)thread_index() % WARPGROUP, WARPGROUP, values, totals);
    sync_warp();
    if (lane_index() == 0) barrier_arrive(&shared->halves.full[0]);
}

DEVICE void take_half(Shared *shared, uint32_t n, float *values, FloatPair *totals,
                      float log2_unit) {
    await_full(&shared->halves, n, 1);
    merge_sums(values, totals, shared->half + (uint32_t)thread_index() % WARPGROUP, WARPGROUP,
               log2_unit);
    sync_warp();
    release(&shared->halves, n, 1);
}

/* Leaves the warp's rows to combine, which takes each head as a K/V head. */
DEVICE void store_kv_split(const HopperParams *params, const WorkTile *work, int32_t first_column,
                           const float *values, const FloatPair *totals) {
    const Partials *partials = &params->partials;
    const int32_t first_slot = work->kv_split * TILE_ROWS;
    if (lane_index() == 0) {
        DecodeTile part = {work->sequence, work->sequence_index, work->head,
                           work->first_row + warp_row()};
        part.rows = min_i32(work->sequence.q_len - part.first_row, WARP_ROWS);
        part.split = (int32_t)((uint32_t)work->kv_split % params->tiled.schedule.splits);
        part.splits = part.rows > 0 ? params->tiled.schedule.splits : 0;
        part.split_stride = TILE_ROWS / WARP_ROWS;
        partials->tiles[(first_slot + warp_row()) / WARP_ROWS] = part;
    }
    const int32_t pairs = (params->tiled.problem.v_width + 3) / 4 * 2,
                  own = first_column / 2 + lane_index() % 4;
    UNROLL
    for (int32_t row = 0; row < 2; row++) {
        const int32_t slot = first_slot + thread_row() + 8 * row;
        FloatPair *to = (FloatPair *)partials->values + (slot * pairs + own);
        if (quad_column() == 0) partials->totals[slot] = totals[row];
        UNROLL
        for (int32_t i = 0; i < VALUE_COUNT; i += 4) {
            const FloatPair pair = {{values[i + 2 * row], values[i + 2 * row + 1]}};
            if (i < pairs - own) to[i] = pair;
        }
    }
}

DEVICE void store_output(const HopperParams *params, Shared *shared, const WorkTile *work,
                         const float *values, const FloatPair *totals) {
    const Problem *p = &params->tiled.problem;
    const float unit = params->tiled.scaling.unit;
    if (!OUT_SLABS || !params->has_out_map || !box_fits(p, work)) {
        if (!warp_any(result_row(&params->tiled, work, warp_row()).real)) return;
        UNROLL
        for (int32_t row = 0; row < 2; row++)
            store_row(p, &work->sequence, result_row(&params->tiled, work, thread_row() + 8 * row),
                      first_column_of(shared, work), values, row, totals[row], unit);
        return;
    }
    /* Even lanes work out the first row's factor, and odd lanes the second's. */
    const bool odd = lane_index() % 2;
    const FloatPair total = odd ? totals[1] : totals[0];
    const Normaliser own =
        normalise(p, work->head, rounded_product(total.value[0], unit), total.value[1]);
    const float factor = total.value[1] == 0 ? 0 : own.factor, other = shuffle_xor_float(factor, 1);
    const float factors[2] = {odd ? other : factor, odd ? factor : other};
    store_boxes(&params->out_map, shared->staging, OUT_SLABS, work, work->head, values, factors,
                params->streams);
    const Row query = work_row(work, thread_row() + 8 * odd);
    if (query.real && lane_index() % 4 < 2)
        store_lse(p, &work->sequence, work->head, query.position, own);
}

DEVICE void finish_work(const HopperParams *params, Shared *shared, int32_t consumer, uint32_t n,
                        float *values, const Totals *own) {
    const WorkTile *work = &shared->work_tiles[n % RING];
    FloatPair totals[2] = {row_total(own, 0), row_total(own, 1)};
    if (warp_any(totals[0].value[1] == 0 || totals[1].value[1] == 0)) {
        UNROLL
        for (int32_t i = 0; i < VALUE_COUNT; i++)
            if (totals[row_of(i)].value[1] == 0) values[i] = 0; /* it may be NaN */
    }
    if (KEY_WARPS > 1 && consumer == 0) {
        give_half(shared, n, values, totals);
        return;
    }
    if (KEY_WARPS > 1) take_half(shared, n, values, totals, params->tiled.scaling.log2_unit);
    if (work->kv_split >= 0)
        store_kv_split(params, work, first_column_of(shared, work), values, totals);
    else
        store_output(params, shared, work, values, totals);
    sync_warp();
}
