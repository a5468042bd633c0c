/* What a block mask leaves of a work tile's steps. A tile may overlap several blocks: they may be
 * smaller, and packed sequences start anywhere. */
#pragma once

#include "cuda/common/block_words.h"
#include "cuda/common/schedule.h"

static_assert(!TAKES_BLOCKS || (TILE_ROWS <= 128 && TILE_KEYS <= 128), "");

DEVICE bool is_set(const uint32_t *words, int32_t bit) { return words[bit / 32] >> bit % 32 & 1; }

DEVICE bool has_block_mask(const TiledParams *params) {
    return BLOCKS || (ALL_MODS && params->kept.bits);
}

DEVICE const uint32_t *kept_strip(const KeptBlocks *kept, const WorkTile *work, uint32_t strip) {
    return kept->bits + (overlay_batch(&work->sequence) * kept->stride[BATCH] +
                         work->head * kept->stride[HEAD] + strip * kept->stride[ROW]);
}

/* The blocks that `count` rows or keys overlap. */
DEVICE Range blocks_under(uint32_t first, int32_t count, Divisor size) {
    const Range blocks = {(int32_t)quotient(first, size),
                          (int32_t)quotient(first + count - 1, size) + 1};
    return blocks;
}

DEVICE Range strips_of(const KeptBlocks *kept, const WorkTile *work) {
    return blocks_under(work->sequence.q_start + work->first_row,
                        min_i32(TILE_ROWS, work->sequence.q_len - work->first_row), kept->rows);
}

DEVICE Range columns_of(const KeptBlocks *kept, const WorkTile *work, int32_t first_key) {
    return blocks_under(work->sequence.k_start + first_key,
                        min_i32(TILE_KEYS, work->sequence.k_len - first_key), kept->keys);
}

/* Of the set bits in the warp's words, the one with `rank` above it, or -1. Lane 0's word is the
 * highest, and has bits 992 to 1,023. */
DEVICE int32_t find_ranked_bit(uint32_t word, uint32_t rank) {
    const uint32_t through = warp_prefix_sum(count_bits(word));
    int32_t holder = 0, bit = 0;
    UNROLL
    for (int32_t half = WARP / 2; half; half /= 2)
        if (shuffle(through, holder + half - 1) <= rank) holder += half;
    const int32_t below = (int32_t)(shuffle(through, holder) - rank) - 1;
    word = shuffle(word, holder);
    UNROLL
    for (int32_t half = 16; half; half /= 2)
        if (count_bits(word & low_bits(bit + half)) <= below) bit += half;
    return below < 0 ? -1 : 32 * (WARP - 1 - holder) + bit;
}

/* Gives lanes the last key tiles before `*end` that overlap a kept block, in rising order, and the
 * other lanes -1. Lowers `*end` past those and the hidden ones among them, by up to 1,024 blocks.
 */
DEVICE int32_t gather_kept_tiles(const KeptBlocks *kept, const WorkTile *work, int32_t *end) {
    const Range strips = strips_of(kept, work);
    const int32_t columns = columns_of(kept, work, (*end - 1) * TILE_KEYS).end,
                  top = (int32_t)((uint32_t)(columns - 1) / 32), own = top - lane_index();
    uint32_t word = 0;
    NO_UNROLL
    for (int32_t strip = strips.begin; strip < strips.end; strip++)
        word |= own >= 0 ? kept_strip(kept, work, strip)[own] : 0;
    const uint32_t place = WARP - 1 - lane_index(), rank = quotient(place, kept->tiles);
    const int32_t bit = find_ranked_bit(word & low_bits(columns - 32 * own), rank);
    /* A lane without a block stands just below the warp's words, where the next search starts. */
    const int32_t column = 32 * (top - (WARP - 1)) + bit;
    const uint32_t first = max_i32(column, 0) * kept->keys.value, start = work->sequence.k_start,
                   past = max_i32(column + 1, 0) * kept->keys.value;
    const int32_t lowest = first > start ? (int32_t)((first - start) / TILE_KEYS) : 0,
                  highest = past > start
                                ? min_i32((int32_t)((past - start - 1) / TILE_KEYS), *end - 1)
                                : -1;
    const bool is_kept = bit >= 0 && highest >= 0;
    const int32_t tile =
        is_kept ? max_i32(highest - (int32_t)(place - rank * kept->tiles.value), lowest)
                : highest + 1;
    const int32_t next = (int32_t)shuffle(tile, min_i32(lane_index() + 1, WARP - 1));
    const int32_t last = min_i32(count_bits(warp_ballot(!is_kept)), WARP - 1);
    *end = min_i32((int32_t)shuffle(tile, 0), (int32_t)shuffle(tile, last));
    return is_kept && (!place || tile != next) ? tile : -1;
}

/* A corner of the blocks cuts a tile into quarters. Under STEP_BY_QUARTERS, a step's detail has a
 * bit for each that is hidden, row by row, and then a byte each for the corner's row and key. */
enum { CORNER_ROW_SHIFT = 8, CORNER_KEY_SHIFT = 16 };

/* Of the quarters before and after the corner, those in this one of the tile's blocks. */
DEVICE uint32_t quarters_in(Range blocks, int32_t block, uint32_t first, uint32_t second) {
    return (block == blocks.begin ? first : 0) | (block == blocks.end - 1 ? second : 0);
}

/* A step that overlaps a kept block, as the block mask alone makes it. */
DEVICE Step classify_blocks(const TiledParams *params, const WorkTile *work, int32_t first_key) {
    const Problem *p = &params->problem;
    const KeptBlocks *kept = &params->kept;
    const Range strips = strips_of(kept, work), columns = columns_of(kept, work, first_key);
    Step step = {first_key, STEP_LIVE, 0};
    int32_t pattern = -1;
    NO_UNROLL
    for (int32_t strip = strips.begin; strip < strips.end; strip++) {
        NO_UNROLL
        for (int32_t column = columns.begin; column < columns.end; column++) {
            if (is_set(kept_strip(kept, work, strip), column)) {
                pattern = max_i32(pattern, pattern_number(p, overlay_batch(&work->sequence),
                                                          work->head, strip, column));
            } else {
                step.flags |= STEP_MASK_BITS;
                step.detail |=
                    quarters_in(strips, strip, 3, 12) & quarters_in(columns, column, 5, 10);
            }
        }
    }
    if (pattern < 0 && step.flags == STEP_LIVE) return step;
    const uint32_t row = work->sequence.q_start + work->first_row - strips.begin * p->block_rows,
                   key = work->sequence.k_start + first_key - columns.begin * p->block_keys;
    if (pattern < 0) {
        const bool in_quarters = strips.end - strips.begin <= 2 && columns.end - columns.begin <= 2;
        step.flags |= in_quarters ? STEP_BY_QUARTERS : STEP_BY_BLOCKS;
        step.detail |= min_i32(p->block_rows - (int32_t)row, TILE_ROWS) << CORNER_ROW_SHIFT |
                       min_i32(p->block_keys - (int32_t)key, TILE_KEYS) << CORNER_KEY_SHIFT;
        return step;
    }
    const uint64_t start = pattern_start(p, pattern, TRANSPOSED) +
                           (uint64_t)row * ((uint32_t)p->block_keys / 32) + key / 32;
    const bool in_pattern = row + TILE_ROWS <= (uint32_t)p->block_rows &&
                            key + TILE_KEYS <= (uint32_t)p->block_keys && key % 32 == 0 &&
                            start + TILE_ROWS / 32 * (uint64_t)p->block_keys <= UINT32_MAX;
    step.flags |= STEP_MASK_BITS | (in_pattern ? STEP_BY_PATTERN : STEP_BY_BLOCKS);
    step.detail = (uint32_t)start;
    return step;
}

/* Of the two quarters that a row of the tile crosses. */
DEVICE uint32_t hidden_quarters(Step step, int32_t row) {
    return step.detail >> (row < (uint8_t)(step.detail >> CORNER_ROW_SHIFT) ? 0 : 2) & 3;
}

DEVICE const uint32_t *pattern_row(const Problem *p, Step step, uint32_t row) {
    return pattern_words(p) + (step.detail + row * ((uint32_t)p->block_keys / 32));
}

/* Each lane of a quad looks up one word of each row. */
DEVICE void look_up_blocks(uint32_t (*words)[VISIBILITY_WORDS], const Problem *p,
                           const WorkTile *work, Step step, int32_t first_row) {
    const Sequence *s = &work->sequence;
    uint32_t own[2] = {0, 0};
    NO_UNROLL
    for (int32_t row = 0; row < 2; row++) {
        own[0] = own[1];
        own[1] = visible_in_blocks(p, overlay_batch(s), work->head,
                                   s->q_start + work_row(work, first_row + 8 * row).position,
                                   (uint32_t)s->k_start + step.first_key + lane_index() % 4 * 32,
                                   TRANSPOSED);
    }
    UNROLL
    for (int32_t i = 0; i < 2 * VISIBILITY_WORDS; i++)
        words[i % 2][i / 2] = shuffle(own[i % 2], lane_index() / 4 * 4 + i / 2);
}

/* Hides scores by the block mask. `first_row` is the thread's. */
DEVICE void hide_blocks(float *scores, const Problem *p, const WorkTile *work, Step step,
                        int32_t first_row) {
    uint32_t words[2][VISIBILITY_WORDS];
    first_row = (int32_t)opaque(first_row);
    if (step.flags & STEP_BY_PATTERN) {
        UNROLL
        for (int32_t i = 0; i < 2 * VISIBILITY_WORDS; i++)
            words[i % 2][i / 2] = pattern_row(p, step, first_row + i % 2 * 8)[i / 2];
    } else if (step.flags & STEP_BY_QUARTERS) {
        UNROLL
        for (int32_t i = 0; i < 2 * VISIBILITY_WORDS; i++) {
            const uint32_t hidden = hidden_quarters(step, first_row + i % 2 * 8),
                           left = low_bits(
                               max_i32((int32_t)(step.detail >> CORNER_KEY_SHIFT) - i / 2 * 32, 0));
            words[i % 2][i / 2] = (hidden & 1 ? 0 : left) | (hidden & 2 ? 0 : ~left);
        }
    } else {
        look_up_blocks(words, p, work, step, first_row);
    }
    UNROLL
    for (int32_t i = 0; i < 2 * VISIBILITY_WORDS; i++)
        words[i % 2][i / 2] >>= quad_column();
    hide_scores(scores, 0, words[0]);
    hide_scores(scores, 1, words[1]);
}
