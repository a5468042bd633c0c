/* The stages of keys that a decode tile streams: all of its range, but for those that a block mask
 * hides from every head of the group at the tile's positions. */
#pragma once

#include "cuda/common/block_words.h"
#include "cuda/common/decode_tiles.h"
#include "cuda/common/scores.h"

enum { STAGE_KEYS = KEY_WARPS * TILE_KEYS };

typedef struct KeptStage {
    uint32_t number; /* in the tile's range */
    bool is_cut;     /* the block mask hides part of it */
} KeptStage;

/* The latest steps' stages. It lies across a warp's lanes, as these kernels have no registers to
 * spare. */
typedef struct StageQueue {
    uint32_t entry; /* 2 * number + is_cut, in lane step % 32 */
    uint32_t flags; /* of the 32 aligned stages around the latest, from the last */
} StageQueue;

enum { STAGE_KEPT = 1, STAGE_CUT = 2 };

DEVICE uint32_t classify_stage(const Problem *p, const DecodeTile *work, uint32_t number) {
    const Sequence *s = &work->sequence;
    const int64_t first = work->keys.begin + (int64_t)number * STAGE_KEYS;
    if (first >= work->keys.end) return STAGE_KEPT; /* which ends the search */
    const uint32_t rows = (uint32_t)opaque(p->block_rows), keys = (uint32_t)opaque(p->block_keys);
    const uint32_t first_strip = (s->q_start + position_of(p, work, 0)) / rows,
                   last_strip = (s->q_start + position_of(p, work, work->rows - 1)) / rows;
    const uint32_t first_column = (uint32_t)(s->k_start + first) / keys,
                   last_column =
                       (uint32_t)(s->k_start + min_i64(first + STAGE_KEYS, work->keys.end) - 1) /
                       keys;
    const int32_t heads =
        p->block_mask.stride[HEAD] || p->partial_blocks.stride[HEAD] ? p->group : 1;
    uint32_t flags = 0;
    NO_UNROLL
    for (uint32_t strip = first_strip; strip <= last_strip; strip++) {
        NO_UNROLL
        for (uint32_t column = first_column; column <= last_column; column++) {
            NO_UNROLL
            for (int32_t head = work->kv_head * p->group, i = 0; i < heads; i++) {
                const bool is_kept = keeps_block(p, s->q_batch, head + i, strip, column);
                if (is_kept) flags |= STAGE_KEPT;
                if (!is_kept || pattern_number(p, s->q_batch, head + i, strip, column) >= 0)
                    flags |= STAGE_CUT;
            }
        }
    }
    return flags;
}

DEVICE KeptStage stage_at(const StageQueue *queue, const Problem *p, uint32_t step) {
    const uint32_t entry = BLOCKS ? shuffle(queue->entry, (int32_t)step) : 0;
    const KeptStage stage = {BLOCKS ? entry / 2 : step, entry % 2 != 0};
    return stage;
}

/* Finds a step's stage, after that of the step before. */
DEVICE void enqueue(StageQueue *queue, const Problem *p, const DecodeTile *work, uint32_t step) {
    if (!BLOCKS) return;
    for (uint32_t from = step ? stage_at(queue, p, step - 1).number + 1 : 0;;
         from = from / WARP * WARP + WARP) {
        const uint32_t last = from | (WARP - 1);
        if (from % WARP == 0) queue->flags = classify_stage(p, work, last - lane_index());
        const uint32_t kept = warp_ballot(queue->flags & STAGE_KEPT) & low_bits(last + 1 - from);
        if (!kept) continue;
        const int32_t lane = highest_bit(kept);
        const uint32_t entry = 2 * (last - lane) + shuffle(queue->flags, lane) / STAGE_CUT;
        if (step % WARP == (uint32_t)lane_index()) queue->entry = entry;
        return;
    }
}

/* Clears the visibility of the row's keys that the block mask hides. */
DEVICE void restrict_to_blocks(uint32_t *words, const Problem *p, const Sequence *s, Row query,
                               int32_t first_key) {
    const uint32_t own = visible_in_blocks(
        p, s->q_batch, query.head, s->q_start + query.position,
        (uint32_t)s->k_start + first_key + lane_index() % VISIBILITY_WORDS * 32, false);
    UNROLL
    for (int32_t i = 0; i < VISIBILITY_WORDS; i++)
        words[i] &= shuffle(own, lane_index() / 4 * 4 + i) >> quad_column();
}
