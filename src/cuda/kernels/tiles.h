/* Which query tile an item is, which key tiles it needs, and what each of those needs done. */
#ifndef RAPT_KERNELS_TILES_H
#define RAPT_KERNELS_TILES_H

#include "cuda/kernels/scores.h"
#include "cuda/kernels/tiled_params.h"

typedef struct Item {
    Sequence sequence;
    int32_t sequence_index, head, kv_head, first_row;
    int32_t piece; /* on Hopper: its number among the pieces, or negative if it is whole */
} Item;

/* A step is one key tile of one item. */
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
DEVICE bool find_item(const TiledParams *params, int32_t number, Item *item) {
    const Problem *p = &params->problem;
    const Schedule *schedule = &params->schedule;
    const uint32_t missing = schedule->section_pairs.value - schedule->first_pairs.value;
    const uint32_t section = quotient(number + missing * schedule->slots, schedule->section_items);
    const uint32_t first_pair = section ? section * schedule->section_pairs.value - missing : 0;
    const Divisor pairs = section ? schedule->section_pairs : schedule->first_pairs;
    const uint32_t rank = number - first_pair * schedule->slots, turn = quotient(rank, pairs);
    const uint32_t pair = first_pair + rank - turn * pairs.value;
    const int32_t major = (int32_t)quotient(pair, schedule->minors),
                  minor = (int32_t)(pair - major * schedule->minors.value);
    const int32_t batch = schedule->batch_minor ? minor : major;
    const uint32_t slot = schedule->first_slots_first ? turn : schedule->slots - 1 - turn;
    item->head = schedule->batch_minor ? major : minor;
    item->kv_head = (int32_t)quotient(item->head, schedule->group);
    if (!is_ragged(p)) { /* the same as below, without the jumps that delay a block's start */
        item->sequence_index = batch;
        item->first_row = (int32_t)slot * TILE_ROWS;
        item->sequence = whole_sequence(p, batch);
        return true;
    }
    const QueryTile tile = query_tile_at(p, batch, slot, TILE_ROWS);
    item->sequence_index = tile.sequence;
    item->first_row = tile.first_row;
    item->sequence = sequence_at(p, tile.sequence);
    return tile.first_row < item->sequence.q_len;
}

DEVICE int32_t last_row_of(const Item *item) {
    return item->first_row + min_i32(TILE_ROWS, item->sequence.q_len - item->first_row) - 1;
}

DEVICE Row item_row(const Item *item, int32_t row_in_tile) {
    const bool real = row_in_tile < item->sequence.q_len - item->first_row;
    const Row row = {real ? item->first_row + row_in_tile : item->sequence.q_len - 1, item->head,
                     real};
    return row;
}

DEVICE int64_t summary_matrix(const Summary *s, const Item *item) {
    return (int64_t)min_i32(overlay_batch(&item->sequence), s->extent[BATCH] - 1) *
               s->extent[HEAD] +
           min_i32(item->head, s->extent[HEAD] - 1);
}

DEVICE const uint32_t *summary_bits(const Summary *s, const Item *item, int32_t position) {
    const int32_t row = min_i32(item->sequence.q_start + position, s->extent[ROW] - 1);
    return s->bits + (summary_matrix(s, item) * s->extent[ROW] + row) * s->words;
}

/* The flags of all cells that a tile overlaps: one cell, unless sequences are packed. */
DEVICE uint32_t summary_flags(const Summary *s, const Item *item, int32_t first_key) {
    const uint32_t row = item->sequence.q_start + item->first_row;
    const uint32_t key = item->sequence.k_start + first_key;
    const int64_t first_strip = summary_matrix(s, item) * s->row_cells;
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

/* For a tile that overlaps the item's visible keys. Returns 0 if it can be skipped. */
DEVICE uint32_t classify_tile(const TiledParams *params, const Item *item, int32_t first_key) {
    const Problem *p = &params->problem;
    const Range common = visible_keys(p, &item->sequence, last_row_of(item), item->first_row);
    uint32_t flags = STEP_LIVE;
    if (first_key < common.begin || common.end - first_key < TILE_KEYS) flags |= STEP_EDGE;
    if (FUSED && item->sequence.q_len - item->first_row < TILE_ROWS) flags |= STEP_EDGE;
    if (item->sequence.k_len - first_key < TILE_KEYS && item->sequence.k_len < p->k_len)
        flags |= STEP_PADDING;
    if (params->mask.cells) {
        const uint32_t cell = summary_flags(&params->mask, item, first_key);
        if (!(cell & CELL_VISIBLE)) return 0;
        if (cell & CELL_HIDDEN) flags |= STEP_MASK_BITS | (p->mask.stride[ROW] ? 0 : STEP_PADDING);
    }
    if (GENERAL && params->bias.cells) {
        const uint32_t cell = summary_flags(&params->bias, item, first_key);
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

/* A warp's walk over an item's live key tiles, from the last. It classifies 32 at a time. */
typedef struct Walk {
    int32_t base, lowest; /* lane l has classified tile base + l */
    uint32_t flags, unvisited;
} Walk;

DEVICE Walk start_walk(const Problem *p, const Item *item) {
    const Range keys = visible_keys(p, &item->sequence, item->first_row, last_row_of(item));
    const Walk walk = {keys.begin < keys.end ? (keys.end - 1) / TILE_KEYS + 1 : 0,
                       keys.begin / TILE_KEYS, 0, 0};
    return walk;
}

/* At the end it gives a step that is not live, and that lies past the last key. */
DEVICE Step next_step(Walk *walk, const TiledParams *params, const Item *item) {
    while (!walk->unvisited) {
        const Step dead = {item->sequence.k_len, STEP_EDGE};
        if (walk->base <= walk->lowest) return dead;
        walk->base -= WARP;
        const int32_t own = walk->base + lane_index();
        walk->flags = own >= walk->lowest ? classify_tile(params, item, own * TILE_KEYS) : 0;
        walk->unvisited = warp_ballot(walk->flags);
    }
    const int32_t lane = highest_bit(walk->unvisited);
    walk->unvisited ^= 1U << lane;
    const Step step = {(walk->base + lane) * TILE_KEYS, shuffle(walk->flags, lane)};
    return step;
}

DEVICE bool summary_hides(const Summary *s, const Item *item, int32_t key) {
    const int32_t column = item->sequence.k_start + key;
    return s->extent[ROW] == 1 &&
           !(summary_bits(s, item, 0)[min_i32(column / 32, s->words - 1)] >> column % 32 & 1);
}

/* Whether a row of V, in a step with STEP_PADDING, must be taken as zeros. */
DEVICE bool is_padding(const TiledParams *params, const Item *item, uint32_t flags,
                       int32_t first_key, int32_t key_in_tile) {
    if (key_in_tile >= item->sequence.k_len - first_key) return true;
    const int32_t key = first_key + key_in_tile;
    return (flags & STEP_MASK_BITS && summary_hides(&params->mask, item, key)) ||
           (GENERAL && flags & STEP_BIAS_BITS && summary_hides(&params->bias, item, key));
}

DEVICE void restrict_visibility(uint32_t *words, const Summary *s, const Item *item,
                                int32_t position, int32_t first_key) {
    const uint32_t *bits = summary_bits(s, item, position);
    const uint32_t column = (uint32_t)item->sequence.k_start + first_key + quad_column();
    const int32_t first = (int32_t)(column / 32);
    uint32_t low = bits[min_i32(first, s->words - 1)];
    UNROLL
    for (int32_t i = 0; i < VISIBILITY_WORDS; i++) {
        const uint32_t high = bits[min_i32(first + i + 1, s->words - 1)];
        words[i] &= funnel_shift_right(low, high, column);
        low = high;
    }
}

DEVICE void scale_and_bias(float *scores, float factor, const Problem *p, const Item *item,
                           Step step, int32_t first_row) {
    if (!(step.flags & STEP_BIASED)) {
        scale_scores(scores, factor);
        return;
    }
    UNROLL
    for (int32_t row = 0; row < 2; row++)
        add_bias(scores, row, factor, p, &item->sequence, item_row(item, first_row + 8 * row),
                 step.first_key);
}

DEVICE void apply_dropout(float *weights, const Problem *p, const Item *item, Step step,
                          int32_t first_row) {
    if (!GENERAL || !p->dropout_threshold) return;
    UNROLL
    for (int32_t row = 0; row < 2; row++)
        drop_weights(weights, row, p, &item->sequence, item_row(item, first_row + 8 * row),
                     step.first_key);
}

/* Applies all that follows the bias: ALiBi, bounds and masks. `first_row` is the thread's. */
DEVICE void finish_scores(float *scores, const TiledParams *params, const Item *item,
                          uint32_t flags, int32_t first_row, int32_t first_key) {
    const Problem *p = &params->problem;
    if (GENERAL && p->alibi.dtype && flags & STEP_LIVE) {
        UNROLL
        for (int32_t row = 0; row < 2; row++)
            add_alibi(scores, row, p, item->sequence_index, &item->sequence,
                      item_row(item, first_row + 8 * row), first_key);
    }
    if (!(flags & (STEP_EDGE | STEP_MASK_BITS | STEP_BIAS_BITS))) return;
    uint32_t words[2][VISIBILITY_WORDS];
    int32_t positions[2];
    const int64_t diagonal = (int64_t)item->first_row + item->sequence.shift - first_key;
    const int32_t begin = clamp_to_i32(diagonal - p->left, -TILE_ROWS, TILE_KEYS);
    const int32_t end = clamp_to_i32(diagonal + p->right + 1, -TILE_ROWS, TILE_KEYS);
    UNROLL
    for (int32_t row = 0; row < 2; row++) {
        const Row own = item_row(item, first_row + 8 * row);
        const int32_t slide = own.position - item->first_row;
        positions[row] = own.position;
        /* A fused kernel sums over its rows, so those that are not real must see nothing. */
        const int32_t keys = FUSED && !own.real ? 0 : item->sequence.k_len - first_key;
        set_visibility(words[row], begin + slide, min_i32(end + slide, keys));
    }
    if (flags & STEP_MASK_BITS) {
        restrict_visibility(words[0], &params->mask, item, positions[0], first_key);
        restrict_visibility(words[1], &params->mask, item, positions[1], first_key);
    }
    if (GENERAL && flags & STEP_BIAS_BITS) {
        restrict_visibility(words[0], &params->bias, item, positions[0], first_key);
        restrict_visibility(words[1], &params->bias, item, positions[1], first_key);
    }
    hide_scores(scores, 0, words[0]);
    hide_scores(scores, 1, words[1]);
}

#endif
