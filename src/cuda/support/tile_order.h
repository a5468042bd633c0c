/* Under a block mask a few work tiles may be far longer than the rest, as a global token's are. The
 * call would wait for one that started among the last.
 *
 * So the last rounds' work tiles are dealt into queues, about one for each multiprocessor, and a
 * warp moves those that would outlast their queue to its front. The others keep their order, and
 * so their L2 groups. */
#pragma once

#include "cuda/common/block_words.h"
#include "cuda/common/lanes.h"
#include "cuda/support/params.h"

/* Of a work tile's kept blocks, times SAMPLES. The order changes no result, so a guess will do. */
DEVICE float guess_length(const MaskParams *params, int32_t number) {
    enum { SAMPLES = 32 };
    const TiledParams *tiled = &params->tiled;
    const Problem *p = &tiled->problem;
    const Slot slot =
        slot_at(&tiled->schedule, tiled->schedule.slots, false, params->transposed, number);
    const Sequence s = whole_sequence(p, slot.batch);
    const int32_t row = slot.number * params->tile_rows;
    const Range keys =
        visible_keys(p, &s, row, row + min_i32(params->tile_rows, s.q_len - row) - 1);
    if (keys.begin == keys.end) return 0;
    const uint32_t first = quotient(keys.begin, tiled->kept.keys),
                   count = quotient(keys.end - 1, tiled->kept.keys) + 1 - first;
    const int32_t head = slot.head * (params->transposed ? params->forward.group : 1);
    int32_t kept = 0;
    UNROLL_BY(16)
    for (uint32_t i = 0; i < SAMPLES; i++)
        kept += keeps_block(p, slot.batch, head, quotient(row, tiled->kept.rows),
                            first + i * count / SAMPLES);
    return (float)(kept * (int32_t)count);
}

DEVICE void order_work_tiles(const MaskParams *params, int32_t block) {
    const Schedule *schedule = &params->tiled.schedule;
    const int32_t queue = block * (MASK_THREADS / WARP) + warp_index();
    if (queue >= params->queues) return;
    const int32_t count = (params->reordered - 1 - queue) / params->queues + 1;
    const int32_t number = schedule->first_reordered + queue + lane_index() * params->queues;
    const float length = lane_index() < count ? guess_length(params, number) : 0;
    float total = length;
    UNROLL
    for (int32_t mask = 1; mask < WARP; mask *= 2)
        total += shuffle_xor_float(total, mask);
    const bool is_late = lane_index() < count &&
                         length * (float)count > total * ((float)(count - lane_index()) + 0.5F);
    const uint32_t through = warp_prefix_sum(is_late), all = shuffle(through, WARP - 1);
    const uint32_t place = is_late ? through - 1 : all + lane_index() - through;
    if (lane_index() < count) schedule->order[queue + place * params->queues] = number;
}
