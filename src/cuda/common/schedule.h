/* Which query tile a work tile is, which key tiles it needs, and what each of those needs done. */
#ifndef RAPT_CUDA_COMMON_SCHEDULE_H
#define RAPT_CUDA_COMMON_SCHEDULE_H

#include "cuda/common/scores.h"
#include "cuda/common/tiled_params.h"

typedef struct WorkTile {
    Sequence sequence;
    int32_t sequence_index, head, kv_head, first_row;
    int32_t kv_split; /* on Hopper: its number among the KV splits, or negative if it is whole */
} WorkTile;

/* A step is one key tile of one work tile. */
enum {
    STEP_LIVE = 1,      /* some query may see some key */
    STEP_EDGE = 2,      /* a length, the diagonal or the window crosses the tile */
    STEP_MASK_BITS = 4, /* the mask hides part of it */
    STEP_BIAS_BITS = 8, /* so does the bias */
    STEP_BIASED = 16,   /* the bias must be added */
    STEP_PADDING = 32,  /* V has rows that no query sees, and that may hold NaN */
    STEP_FIRST = 64,
    STEP_LAST = 128,
    STEP_STOP = 256, /* not a tile: the block has no more work */
};

/* Returns false for an unused slot. */
DEVICE bool find_work(const TiledParams *params, int32_t number, WorkTile *work) {
    const Problem *p = &params->problem;
    const Schedule *schedule = &params->schedule;
    const uint32_t missing = schedule->l2_group_pairs.value - schedule->first_pairs.value;
    const uint32_t l2_group =
        quotient(number + missing * schedule->slots, schedule->l2_group_tiles);
    const uint32_t first_pair = l2_group ? l2_group * schedule->l2_group_pairs.value - missing : 0;
    const Divisor pairs = l2_group ? schedule->l2_group_pairs : schedule->first_pairs;
    const uint32_t rank = number - first_pair * schedule->slots, turn = quotient(rank, pairs);
    const uint32_t pair = first_pair + rank - turn * pairs.value;
    const int32_t major = (int32_t)quotient(pair, schedule->minors),
                  minor = (int32_t)(pair - major * schedule->minors.value);
    const int32_t batch = schedule->batch_minor ? minor : major;
    const uint32_t slot = schedule->first_slots_first ? turn : schedule->slots - 1 - turn;
    work->head = schedule->batch_minor ? major : minor;
    work->kv_head = (int32_t)quotient(work->head, schedule->group);
    if (!is_ragged(p)) { /* the same as below, without the jumps that delay a block's start */
        work->sequence_index = batch;
        work->first_row = (int32_t)slot * TILE_ROWS;
        work->sequence = whole_sequence(p, batch);
        return true;
    }
    const QueryTile tile = query_tile_at(p, batch, slot, TILE_ROWS);
    work->sequence_index = tile.sequence;
    work->first_row = tile.first_row;
    work->sequence = sequence_at(p, tile.sequence);
    return tile.first_row < work->sequence.q_len;
}

DEVICE int32_t last_row_of(const WorkTile *work) {
    return work->first_row + min_i32(TILE_ROWS, work->sequence.q_len - work->first_row) - 1;
}

DEVICE Row work_row(const WorkTile *work, int32_t row_in_tile) {
    const bool real = row_in_tile < work->sequence.q_len - work->first_row;
    const Row row = {real ? work->first_row + row_in_tile : work->sequence.q_len - 1, work->head,
                     real};
    return row;
}

DEVICE int64_t block_mask_matrix(const BlockMask *s, const WorkTile *work) {
    return (int64_t)min_i32(overlay_batch(&work->sequence), s->extent[BATCH] - 1) *
               s->extent[HEAD] +
           min_i32(work->head, s->extent[HEAD] - 1);
}

DEVICE const uint32_t *block_mask_bits(const BlockMask *s, const WorkTile *work, int32_t position) {
    const int32_t row = min_i32(work->sequence.q_start + position, s->extent[ROW] - 1);
    return s->bits + (block_mask_matrix(s, work) * s->extent[ROW] + row) * s->words;
}

/* The flags of all cells that a tile overlaps: one cell, unless sequences are packed. */
DEVICE uint32_t block_mask_flags(const BlockMask *s, const WorkTile *work, int32_t first_key) {
    const uint32_t row = work->sequence.q_start + work->first_row;
    const uint32_t key = work->sequence.k_start + first_key;
    const int64_t first_strip = block_mask_matrix(s, work) * s->row_cells;
    uint32_t flags = 0;
    NO_UNROLL
    for (uint32_t corner = 0; corner < (row % TILE_ROWS || key % TILE_KEYS ? 4 : 1); corner++) {
        const int32_t strip = (int32_t)((row + corner / 2 * (TILE_ROWS - 1)) / TILE_ROWS);
        const int32_t cell = (int32_t)((key + corner % 2 * (TILE_KEYS - 1)) / TILE_KEYS);
        flags |= s->cells[(first_strip + min_i32(strip, s->row_cells - 1)) * s->key_cells +
                          min_i32(cell, s->key_cells - 1)];
    }
    return flags;
}

/* For a tile that overlaps the work tile's visible keys. Returns 0 if it can be skipped. */
DEVICE uint32_t classify_tile(const TiledParams *params, const WorkTile *work, int32_t first_key) {
    const Problem *p = &params->problem;
    const Range common = visible_keys(p, &work->sequence, last_row_of(work), work->first_row);
    uint32_t flags = STEP_LIVE;
    if (first_key < common.begin || common.end - first_key < TILE_KEYS) flags |= STEP_EDGE;
    if (FUSED && work->sequence.q_len - work->first_row < TILE_ROWS) flags |= STEP_EDGE;
    if (work->sequence.k_len - first_key < TILE_KEYS && work->sequence.k_len < p->k_len)
        flags |= STEP_PADDING;
    if (params->mask.cells) {
        const uint32_t cell = block_mask_flags(&params->mask, work, first_key);
        if (!(cell & CELL_VISIBLE)) return 0;
        if (cell & CELL_HIDDEN) flags |= STEP_MASK_BITS | (p->mask.stride[ROW] ? 0 : STEP_PADDING);
    }
    if (SCORE_MODS && params->bias.cells) {
        const uint32_t cell = block_mask_flags(&params->bias, work, first_key);
        if (!(cell & CELL_VISIBLE)) return 0;
        if (cell & CELL_HIDDEN) flags |= STEP_BIAS_BITS | (p->bias.stride[ROW] ? 0 : STEP_PADDING);
        if (cell & CELL_BIASED) flags |= STEP_BIASED;
    }
    return flags;
}

typedef struct Step {
    alignas(8) int32_t first_key;
    uint32_t flags;
} Step;

/* A warp's walk over a work tile's live key tiles, from the last. It classifies 32 at a time. */
typedef struct Walk {
    int32_t base, lowest; /* lane l has classified tile base + l */
    uint32_t flags, unvisited;
} Walk;

DEVICE Walk start_walk(const Problem *p, const WorkTile *work) {
    const Range keys = visible_keys(p, &work->sequence, work->first_row, last_row_of(work));
    const Walk walk = {keys.begin < keys.end ? (keys.end - 1) / TILE_KEYS + 1 : 0,
                       keys.begin / TILE_KEYS, 0, 0};
    return walk;
}

/* At the end it gives a step that is not live, and that lies past the last key. */
DEVICE Step next_step(Walk *walk, const TiledParams *params, const WorkTile *work) {
    while (!walk->unvisited) {
        const Step dead = {work->sequence.k_len, STEP_EDGE};
        if (walk->base <= walk->lowest) return dead;
        walk->base -= WARP;
        const int32_t own = walk->base + lane_index();
        walk->flags = own >= walk->lowest ? classify_tile(params, work, own * TILE_KEYS) : 0;
        walk->unvisited = warp_ballot(walk->flags);
    }
    const int32_t lane = highest_bit(walk->unvisited);
    walk->unvisited ^= 1U << lane;
    const Step step = {(walk->base + lane) * TILE_KEYS, shuffle(walk->flags, lane)};
    return step;
}

DEVICE bool block_mask_hides(const BlockMask *s, const WorkTile *work, int32_t key) {
    const int32_t column = work->sequence.k_start + key;
    return s->extent[ROW] == 1 &&
           !(block_mask_bits(s, work, 0)[min_i32(column / 32, s->words - 1)] >> column % 32 & 1);
}

/* Whether a row of V, in a step with STEP_PADDING, must be taken as zeros. */
DEVICE bool is_padding(const TiledParams *params, const WorkTile *work, uint32_t flags,
                       int32_t first_key, int32_t key_in_tile) {
    if (key_in_tile >= work->sequence.k_len - first_key) return true;
    const int32_t key = first_key + key_in_tile;
    return (flags & STEP_MASK_BITS && block_mask_hides(&params->mask, work, key)) ||
           (SCORE_MODS && flags & STEP_BIAS_BITS && block_mask_hides(&params->bias, work, key));
}

DEVICE void restrict_visibility(uint32_t *words, const BlockMask *s, const WorkTile *work,
                                int32_t position, int32_t first_key) {
    const uint32_t *bits = block_mask_bits(s, work, position);
    const uint32_t column = (uint32_t)work->sequence.k_start + first_key + quad_column();
    const int32_t first = (int32_t)(column / 32);
    uint32_t low = bits[min_i32(first, s->words - 1)];
    UNROLL
    for (int32_t i = 0; i < VISIBILITY_WORDS; i++) {
        const uint32_t high = bits[min_i32(first + i + 1, s->words - 1)];
        words[i] &= funnel_shift_right(low, high, column);
        low = high;
    }
}

DEVICE void scale_and_bias(float *scores, float factor, const Problem *p, const WorkTile *work,
                           Step step, int32_t first_row) {
    if (!(step.flags & STEP_BIASED)) {
        scale_scores(scores, factor);
        return;
    }
    UNROLL
    for (int32_t row = 0; row < 2; row++)
        add_bias(scores, row, factor, p, &work->sequence, work_row(work, first_row + 8 * row),
                 step.first_key);
}

DEVICE void apply_dropout(float *weights, const Problem *p, const WorkTile *work, Step step,
                          int32_t first_row) {
    if (!SCORE_MODS || !p->dropout_threshold) return;
    UNROLL
    for (int32_t row = 0; row < 2; row++)
        drop_weights(weights, row, p, &work->sequence, work_row(work, first_row + 8 * row),
                     step.first_key);
}

/* Applies all that follows the bias: ALiBi, bounds and masks. `first_row` is the thread's. */
DEVICE void finish_scores(float *scores, const TiledParams *params, const WorkTile *work,
                          uint32_t flags, int32_t first_row, int32_t first_key) {
    const Problem *p = &params->problem;
    if (SCORE_MODS && p->alibi.dtype && flags & STEP_LIVE) {
        UNROLL
        for (int32_t row = 0; row < 2; row++)
            add_alibi(scores, row, p, work->sequence_index, &work->sequence,
                      work_row(work, first_row + 8 * row), first_key);
    }
    if (!(flags & (STEP_EDGE | STEP_MASK_BITS | STEP_BIAS_BITS))) return;
    uint32_t words[2][VISIBILITY_WORDS];
    int32_t positions[2];
    const int64_t diagonal = (int64_t)work->first_row + work->sequence.shift - first_key;
    const int32_t begin = clamp_to_i32(diagonal - p->left, -TILE_ROWS, TILE_KEYS);
    const int32_t end = clamp_to_i32(diagonal + p->right + 1, -TILE_ROWS, TILE_KEYS);
    UNROLL
    for (int32_t row = 0; row < 2; row++) {
        const Row own = work_row(work, first_row + 8 * row);
        const int32_t slide = own.position - work->first_row;
        positions[row] = own.position;
        /* A fused kernel sums over its rows, so those that are not real must see nothing. */
        const int32_t keys = FUSED && !own.real ? 0 : work->sequence.k_len - first_key;
        set_visibility(words[row], begin + slide, min_i32(end + slide, keys));
    }
    if (flags & STEP_MASK_BITS) {
        restrict_visibility(words[0], &params->mask, work, positions[0], first_key);
        restrict_visibility(words[1], &params->mask, work, positions[1], first_key);
    }
    if (SCORE_MODS && flags & STEP_BIAS_BITS) {
        restrict_visibility(words[0], &params->bias, work, positions[0], first_key);
        restrict_visibility(words[1], &params->bias, work, positions[1], first_key);
    }
    hide_scores(scores, 0, words[0]);
    hide_scores(scores, 1, words[1]);
}

#endif
