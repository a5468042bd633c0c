/* Which key tiles a work tile needs, which of their scores are hidden, and which of their keys are
 * padding. */
#pragma once

#include "cuda/common/kept_blocks.h"

DEVICE int64_t cell_matrix(const CellMask *s, const WorkTile *work) {
    return (int64_t)min_i32(overlay_batch(&work->sequence), s->extent[BATCH] - 1) *
               s->extent[HEAD] +
           min_i32(work->head, s->extent[HEAD] - 1);
}

DEVICE const uint32_t *row_bits(const CellMask *s, const WorkTile *work, int32_t position) {
    const int32_t row = min_i32(work->sequence.q_start + position, s->extent[ROW] - 1);
    return s->bits + (cell_matrix(s, work) * s->extent[ROW] + row) * s->words;
}

/* The flags of all cells that a tile overlaps: one cell, unless sequences are packed. */
DEVICE uint32_t cell_flags(const CellMask *s, const WorkTile *work, int32_t first_key) {
    const uint32_t row = work->sequence.q_start + work->first_row;
    const uint32_t key = work->sequence.k_start + first_key;
    const int64_t first_strip = cell_matrix(s, work) * s->row_cells;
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

/* The sequence's words of SeenKeys, in a problem that is not transposed. */
DEVICE const uint32_t *seen_bits(const TiledParams *params, const WorkTile *work) {
    return seen_words(&params->seen, work->kv_head, work->sequence_index, work->sequence.k_start);
}

DEVICE bool has_unseen_keys(const TiledParams *params, const WorkTile *work, int32_t first_key) {
    const uint32_t *words = seen_bits(params, work) + first_key / 32;
    const int32_t last =
        (first_key % 32 + min_i32(TILE_KEYS, work->sequence.k_len - first_key) - 1) / 32;
    uint32_t all = ~0U;
    UNROLL
    for (int32_t i = 0; i < VISIBILITY_WORDS; i++)
        all &= words[min_i32(i, last)];
    return all != ~0U;
}

DEVICE Range keys_in_reach(const Problem *p, const Sequence *s) {
    return visible_keys(p, s, 0, s->q_len - 1);
}

/* Whether the bounds hide any of a tile's keys from any of these rows. */
DEVICE bool has_edge(const Problem *p, const WorkTile *work, int32_t first_row, int32_t last_row,
                     int32_t first_key) {
    const Range common = visible_keys(p, &work->sequence, last_row, first_row);
    return first_key < common.begin || common.end - first_key < TILE_KEYS;
}

/* For a tile that overlaps the work tile's visible keys. Returns 0 if it can be skipped. `flags`
 * are those that the block mask gives it. */
DEVICE uint32_t classify_tile(const TiledParams *params, const WorkTile *work, int32_t first_key,
                              uint32_t flags) {
    const Problem *p = &params->problem;
    if (has_edge(p, work, work->first_row, last_row_of(work), first_key)) flags |= STEP_EDGE;
    if (FUSED && work->sequence.q_len - work->first_row < TILE_ROWS) flags |= STEP_EDGE;
    const Range reach = keys_in_reach(p, &work->sequence);
    if (first_key < reach.begin || (reach.end - first_key < TILE_KEYS && reach.end < p->k_len))
        flags |= STEP_PADDING;
    if (params->mask.cells) {
        const uint32_t cell = cell_flags(&params->mask, work, first_key);
        if (!(cell & CELL_VISIBLE)) return 0;
        if (cell & CELL_HIDDEN) flags |= STEP_MASK_BITS | STEP_BY_CELLS;
    }
    if (SCORE_MODS && params->bias.cells) {
        const uint32_t cell = cell_flags(&params->bias, work, first_key);
        if (!(cell & CELL_VISIBLE)) return 0;
        if (cell & CELL_HIDDEN) flags |= STEP_BIAS_BITS;
        if (cell & CELL_BIASED) flags |= STEP_BIASED;
    }
    if (!TRANSPOSED && params->seen.bits && flags != STEP_LIVE &&
        has_unseen_keys(params, work, first_key))
        flags |= STEP_PADDING | STEP_UNSEEN;
    return flags;
}

/* A warp's walk over a work tile's live key tiles, from the last. It classifies 32 at a time. */
typedef struct Walk {
    int32_t base, lowest; /* the tiles from `lowest` up to `base` are still to be classified */
    uint32_t unvisited;   /* a bit for each lane */
    Step own;             /* the lane's: tile base + lane, unless there is a block mask */
} Walk;

DEVICE Walk start_walk(const Problem *p, const WorkTile *work) {
    const Range keys = visible_keys(p, &work->sequence, work->first_row, last_row_of(work));
    const Walk walk = {keys.begin < keys.end ? (keys.end - 1) / TILE_KEYS + 1 : 0,
                       keys.begin / TILE_KEYS,
                       0,
                       {0, 0, 0}};
    return walk;
}

/* One of `splits` even shares of the same. */
DEVICE Walk start_split_walk(const Problem *p, const WorkTile *work, uint32_t splits) {
    Walk walk = start_walk(p, work);
    if (splits == 1) return walk;
    const uint32_t split = (uint32_t)work->kv_split % splits;
    const uint32_t tiles = max_i32(walk.base - walk.lowest, 0);
    walk.base = walk.lowest + (int32_t)(tiles * (split + 1) / splits);
    walk.lowest += (int32_t)(tiles * split / splits);
    return walk;
}

DEVICE bool has_next_step(Walk *walk, const TiledParams *params, const WorkTile *work) {
    Step *own = &walk->own;
    while (!walk->unvisited) {
        if (walk->base <= walk->lowest) return false;
        const int32_t tile = has_block_mask(params)
                                 ? gather_kept_tiles(&params->kept, work, &walk->base)
                                 : (walk->base -= WARP) + lane_index();
        own->first_key = tile * TILE_KEYS;
        own->flags = tile >= walk->lowest ? STEP_LIVE : 0;
        own->detail = 0;
        if (has_block_mask(params) && own->flags)
            *own = classify_blocks(params, work, own->first_key);
        if (own->flags) own->flags = classify_tile(params, work, own->first_key, own->flags);
        walk->unvisited = warp_ballot(own->flags);
    }
    return true;
}

/* Follows has_next_step. At the end it gives a step that is not live, and that lies past the last
 * key. */
DEVICE Step take_next_step(Walk *walk, const WorkTile *work) {
    if (!walk->unvisited) {
        const Step dead = {work->sequence.k_len, STEP_EDGE, 0};
        return dead;
    }
    const Step *own = &walk->own;
    const int32_t lane = highest_bit(walk->unvisited);
    walk->unvisited ^= 1U << lane;
    const Step step = {TAKES_BLOCKS ? (int32_t)shuffle(own->first_key, lane)
                                    : (walk->base + lane) * TILE_KEYS,
                       shuffle(own->flags, lane), TAKES_BLOCKS ? shuffle(own->detail, lane) : 0};
    return step;
}

DEVICE Step next_step(Walk *walk, const TiledParams *params, const WorkTile *work) {
    has_next_step(walk, params, work);
    return take_next_step(walk, work);
}

/* Whether a row of a step's tiles must be taken as zeros. */
DEVICE bool is_padding(const TiledParams *params, const WorkTile *work, Step step,
                       int32_t key_in_tile) {
    const Range reach = keys_in_reach(&params->problem, &work->sequence);
    if (key_in_tile >= reach.end - step.first_key || step.first_key + key_in_tile < reach.begin)
        return true;
    return !TRANSPOSED && step.flags & STEP_UNSEEN &&
           !is_set(seen_bits(params, work), step.first_key + key_in_tile);
}

/* The same for a row of the work tile in a transposed problem, where it is a key. */
DEVICE bool is_padding_row(const TiledParams *params, const WorkTile *work, int32_t row_in_tile) {
    const Row key = work_row(work, row_in_tile);
    const Range queries =
        visible_keys(&params->problem, &work->sequence, key.position, key.position);
    return !key.real || queries.begin == queries.end ||
           (params->seen.bits && !is_set(seen_words(&params->seen, work->kv_head,
                                                    work->sequence_index, work->sequence.q_start),
                                         key.position));
}

/* Clears the words' bits where those from `column` on, in a row of `count` words, are clear. */
DEVICE void restrict_visibility(uint32_t *words, const uint32_t *bits, int32_t count,
                                uint32_t column) {
    column += quad_column();
    const int32_t first = min_i32((int32_t)(column / 32), count - 1);
    uint32_t low = bits[first];
    UNROLL
    for (int32_t i = 0; i < VISIBILITY_WORDS; i++) {
        const uint32_t high = i + 1 < count - first ? (bits + first)[i + 1] : low;
        words[i] &= funnel_shift_right(low, high, column);
        low = high;
    }
}

DEVICE void restrict_rows(uint32_t (*words)[VISIBILITY_WORDS], const CellMask *s,
                          const WorkTile *work, const int32_t *positions, int32_t first_key) {
    UNROLL
    for (int32_t row = 0; row < 2; row++)
        restrict_visibility(words[row], row_bits(s, work, positions[row]), s->words,
                            (uint32_t)work->sequence.k_start + first_key);
}

/* A bias of -inf hides a key by being added, unless that key holds NaN. */
enum { HIDES_UNSEEN = SCORE_MODS && !TRANSPOSED ? STEP_UNSEEN : 0 };

/* Hides scores by all but the block mask. */
DEVICE void hide_elements(float *scores, const TiledParams *params, const WorkTile *work, Step step,
                          int32_t first_row) {
    const Problem *p = &params->problem;
    uint32_t words[2][VISIBILITY_WORDS];
    int32_t positions[2];
    const int64_t diagonal = (int64_t)work->first_row + work->sequence.shift - step.first_key;
    const int32_t begin = clamp_to_i32(diagonal - p->left, -TILE_ROWS, TILE_KEYS);
    const int32_t end = clamp_to_i32(diagonal + p->right + 1, -TILE_ROWS, TILE_KEYS);
    UNROLL
    for (int32_t row = 0; row < 2; row++) {
        const Row own = work_row(work, first_row + 8 * row);
        const int32_t slide = own.position - work->first_row;
        positions[row] = own.position;
        /* A fused kernel sums over its rows, so those that are not real must see nothing. */
        const int32_t keys = FUSED && !own.real ? 0 : work->sequence.k_len - step.first_key;
        set_visibility(words[row], begin + slide, min_i32(end + slide, keys));
        if (step.flags & HIDES_UNSEEN)
            restrict_visibility(words[row], seen_bits(params, work), INT32_MAX, step.first_key);
    }
    if (step.flags & STEP_BY_CELLS)
        restrict_rows(words, &params->mask, work, positions, step.first_key);
    if (SCORE_MODS && step.flags & STEP_BIAS_BITS)
        restrict_rows(words, &params->bias, work, positions, step.first_key);
    hide_scores(scores, 0, words[0]);
    hide_scores(scores, 1, words[1]);
}

/* Hides scores by the bounds and the masks. `first_row` is the thread's. */
DEVICE void mask_scores(float *scores, const TiledParams *params, const WorkTile *work, Step step,
                        int32_t first_row) {
    enum { BESIDE_MASKS = STEP_EDGE | STEP_BIAS_BITS | HIDES_UNSEEN };
    if (!(step.flags & (BESIDE_MASKS | STEP_MASK_BITS))) return;
    if (TAKES_BLOCKS && step.flags & (STEP_BY_PATTERN | STEP_BY_QUARTERS | STEP_BY_BLOCKS))
        hide_blocks(scores, &params->problem, work, step, first_row);
    if (!TAKES_BLOCKS || step.flags & (BESIDE_MASKS | STEP_BY_CELLS))
        hide_elements(scores, params, work, step, first_row);
}
