/* Numbers the query tiles of packed sequences without gaps. The host's slots would leave one unused
 * for each sequence that is short, or that the decode kernel serves, and a persistent block would
 * have to step over each.
 *
 * Each lane of a warp has a run of sequences, and keeps the count of tiles through its run. */
#pragma once

#include "cuda/common/schedule.h"

DEVICE int32_t sequences_in_run(const Problem *p) {
    return (int32_t)((uint32_t)(p->sequences + 1) / WARP + 1);
}

DEVICE uint32_t count_tiles_of(const Problem *p, int32_t sequence) {
    return sequence > p->sequences
               ? 0
               : (uint32_t)(packed_queries(p, sequence) + TILE_ROWS - 1) / TILE_ROWS;
}

DEVICE uint32_t count_packed_tiles(const Problem *p) {
    uint32_t own = 0;
    NO_UNROLL
    for (int32_t i = 0; i < sequences_in_run(p); i++)
        own += count_tiles_of(p, lane_index() * sequences_in_run(p) + i - 1);
    return warp_prefix_sum(own);
}

/* Offsets that do not rise can count more tiles than the rows could fill. */
DEVICE uint32_t all_packed_tiles(const TiledParams *params, uint32_t through) {
    return (uint32_t)min_i64(shuffle(through, WARP - 1), params->schedule.slots);
}

/* Returns the first lane whose count exceeds `tile`, or WARP, and takes the counts before it off.
 */
DEVICE int32_t pass_lanes(uint32_t through, uint32_t *tile) {
    const uint32_t passed = warp_ballot(through <= *tile);
    if (!passed) return 0;
    *tile -= shuffle(through, highest_bit(passed));
    return highest_bit(passed) + 1;
}

/* For a whole warp. */
DEVICE void find_packed_work(const TiledParams *params, uint32_t through, int32_t number,
                             WorkTile *work) {
    const Problem *p = &params->problem;
    uint32_t tile =
        find_slot(&params->schedule, all_packed_tiles(params, through), true, number, work).number;
    int32_t sequence = pass_lanes(through, &tile) * sequences_in_run(p) - 1, passed;
    do {
        passed = pass_lanes(warp_prefix_sum(count_tiles_of(p, sequence + lane_index())), &tile);
        sequence += passed;
    } while (passed == WARP && sequence <= p->sequences);
    const QueryTile found = {min_i32(sequence, p->sequences), (int32_t)tile * TILE_ROWS};
    if (lane_index() == 0) set_query_tile(p, found, work);
}
