/* What a block mask leaves of a key tile. Key tiles keep their places, so that a row's sums do not
 * depend on the other rows of its tile, and are trimmed to the blocks that are kept. */
#pragma once

#include "cpu/kernels/work.h"

/* Blocks and key tiles both hold whole stretches, though packed keys may start inside one. */
enum { STRETCH_KEYS = 32 };

/* A bit for each stretch of a key tile: whether some of the rows may see a part of it, and whether
 * all of them see all of it. */
typedef struct Stretches {
    uint32_t some, all;
} Stretches;

static inline uint32_t stretches_in(Range keys) {
    return (1U << ceil_div(keys.end, STRETCH_KEYS)) - (1U << keys.begin / STRETCH_KEYS);
}

/* From the first stretch to the last, among `count` keys. It may be empty. */
static inline Range keys_in(uint32_t stretches, int32_t count) {
    if (!stretches) return (Range){0, 0};
    return (Range){__builtin_ctz(stretches) * STRETCH_KEYS,
                   min_i32((32 - __builtin_clz(stretches)) * STRETCH_KEYS, count)};
}

/* A block's number among partial_bits, or one of these. */
enum { WHOLE_BLOCK = -1, HIDDEN_BLOCK = -2 };

static inline int64_t pattern_of(const Work *w, int32_t head, int32_t strip, int32_t block) {
    const View *mask = &w->problem->block_mask, *numbers = &w->problem->partial_blocks;
    const int32_t batch = w->sequence.q_batch;
    if (!load_bool(mask, view_index(mask, batch, head, strip, block))) return HIDDEN_BLOCK;
    if (!numbers->dtype) return WHOLE_BLOCK;
    return max_i64(load_integer(numbers, view_index(numbers, batch, head, strip, block)),
                   WHOLE_BLOCK);
}

/* The part of `count` keys from `column` on that lies in a block. */
static inline Range keys_of_block(const Problem *p, int64_t block, int32_t column, int32_t count) {
    const int64_t begin = block * p->block_keys - column;
    return (Range){(int32_t)max_i64(begin, 0), (int32_t)min_i64(begin + p->block_keys, count)};
}

static inline bool blocks_differ_by_head(const Work *w) {
    return w->heads > 1 &&
           (w->problem->block_mask.stride[HEAD] || w->problem->partial_blocks.stride[HEAD]);
}

/* For some of the tile's rows, and the key tile that has `count` keys from `first_key` on. */
static inline Stretches find_stretches(const Work *w, Range rows, int32_t first_key,
                                       int32_t count) {
    const Problem *p = w->problem;
    const uint32_t every = stretches_in((Range){0, count});
    if (!p->block_mask.dtype || !count) return (Stretches){every, every};
    if (p->indices.dtype) return (Stretches){every, 0};
    const int32_t start = w->sequence.q_start, column = w->sequence.k_start + first_key;
    const int32_t first_strip = (start + position_of(w, rows.begin)) / p->block_rows,
                  last_strip = (start + position_of(w, rows.end - 1)) / p->block_rows;
    const int32_t end_head = w->first_head + (blocks_differ_by_head(w) ? w->heads : 1);
    Stretches found = {0, every};
    for (int32_t block = column / p->block_keys; (int64_t)block * p->block_keys < column + count;
         block++) {
        const uint32_t own = stretches_in(keys_of_block(p, block, column, count));
        for (int32_t head = w->first_head; head < end_head; head++)
            for (int32_t strip = first_strip; strip <= last_strip; strip++) {
                const int64_t pattern = pattern_of(w, head, strip, block);
                if (pattern != HIDDEN_BLOCK) found.some |= own;
                if (pattern != WHOLE_BLOCK) found.all &= ~own;
            }
    }
    return found;
}

static inline Stretches stretches_of_panel(const Work *w, const Panel *panel) {
    return find_stretches(w, (Range){panel->first_row, panel->first_row + panel->rows},
                          w->first_key, w->key_count);
}

/* Sets to[key] to -inf unless bit `first_bit + key` is set. */
static inline void hide_by_bits(float *to, Range keys, const uint32_t *words, int64_t first_bit) {
    const Words lane_bits = 1 << (Words)lane_numbers();
    for (int32_t key = keys.begin; key < keys.end;) {
        const uint64_t bit = first_bit + key;
        const uint32_t bits = words[bit / 32] >> bit % 32;
        if (bit % LANES == 0 && key + LANES <= keys.end) {
            store(to + key, choose((lane_bits & bits) == 0, splat(-INFINITY), load(to + key)));
            key += LANES;
        } else {
            if (!(bits & 1)) to[key] = -INFINITY;
            key++;
        }
    }
}

/* Sets to -inf those of the key tile's elements that the block mask hides from one row. */
static inline void hide_blocks(const Work *w, int32_t row, float *to) {
    const Problem *p = w->problem;
    const int32_t query = w->sequence.q_start + position_of(w, row), strip = query / p->block_rows;
    const int32_t column = w->sequence.k_start + w->first_key, count = w->key_count;
    for (int32_t block = column / p->block_keys; (int64_t)block * p->block_keys < column + count;
         block++) {
        const Range keys = keys_of_block(p, block, column, count);
        const int64_t pattern = pattern_of(w, head_of(w, row), strip, block);
        if (pattern == HIDDEN_BLOCK)
            for (int32_t key = keys.begin; key < keys.end; key++)
                to[key] = -INFINITY;
        else if (pattern != WHOLE_BLOCK)
            hide_by_bits(to, keys,
                         (const uint32_t *)p->partial_bits.data +
                             pattern * p->partial_bits.stride[0],
                         (int64_t)(query % p->block_rows - block) * p->block_keys + column);
    }
}
