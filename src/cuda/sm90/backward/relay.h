/* Hands a work tile's d_k and d_v on from one leg of its group's heads to the next; see Relay.
 *
 * Each consumer warp has its own sums and its own count of finished legs. An earlier leg drew an
 * earlier number from the schedule's counter, so its block is running and the wait ends. */
#pragma once

#include "cuda/common/gradients.h"
#include "cuda/sm90/pipeline.h"

enum { RELAYS = FUSED && QK_WIDTH == 128, RELAYED_QUADS = 2 * VALUE_COUNT / 4 * WARP };

DEVICE uint32_t leg_of(const GradientParams *params, const WorkTile *work) {
    return (uint32_t)(work->head - work->kv_head * params->forward.group) / params->split_heads;
}

/* The number of the work tile's first warp among all. */
DEVICE uint32_t first_relayed_warp(const GradientParams *params, const WorkTile *work) {
    const Problem *p = &params->tiled.problem;
    const uint32_t pair = work->sequence.q_batch * p->heads + work->kv_head;
    const uint32_t first =
        p->q_offsets.dtype ? (uint32_t)work->sequence.q_start / TILE_ROWS + work->sequence_index + 1
                           : 0;
    return (pair * params->tiled.schedule.slots + first + (uint32_t)work->first_row / TILE_ROWS) *
           CONSUMER_WARPS;
}

DEVICE void prefetch_relay(const GradientParams *params, const WorkTile *work) {
    if (!RELAYS || params->relay.legs == 1 || !leg_of(params, work)) return;
    if (lane_index() < CONSUMER_WARPS)
        prefetch_stream(params->relay.sums +
                            (int64_t)(first_relayed_warp(params, work) + lane_index()) *
                                RELAYED_QUADS,
                        RELAYED_QUADS * sizeof(FloatQuad));
}

/* Adds the earlier legs' sums to these. Returns true if they were handed on, and are not whole. */
DEVICE bool relay_sums(const GradientParams *params, const WorkTile *work, float *sums) {
    if (!RELAYS || params->relay.legs == 1) return false;
    const Relay *relay = &params->relay;
    const uint32_t leg = shuffle(leg_of(params, work), 0),
                   warp = first_relayed_warp(params, work) + warp_row() / WARP_ROWS;
    FloatQuad *own = relay->sums + (int64_t)warp * RELAYED_QUADS + lane_index();
    if (leg) {
        await_global(&relay->finished[warp], leg);
        UNROLL
        for (int32_t i = 0; i < 2 * VALUE_COUNT; i += 4) {
            const FloatQuad earlier = own[i / 4 * WARP];
            UNROLL
            for (int32_t j = 0; j < 4; j++)
                sums[i + j] += earlier.value[j];
        }
    }
    if (leg + 1 == (uint32_t)relay->legs) return false;
    UNROLL
    for (int32_t i = 0; i < 2 * VALUE_COUNT; i += 4) {
        const FloatQuad quad = {{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]}};
        own[i / 4 * WARP] = quad;
    }
    sync_warp();
    if (lane_index() == 0) publish_global(&relay->finished[warp], leg + 1);
    return true;
}
