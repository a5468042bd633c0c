/* Reads a block mask and its partial blocks in place, 32 keys at a time. Rows and keys count in the
 * whole of q and k. */
#pragma once

#include "core/problem.h"

/* The number of a kept block's bit pattern, or -1 if the block is whole. */
DEVICE int32_t pattern_number(const Problem *p, int32_t batch, int32_t head, uint32_t strip,
                              uint32_t column) {
    const View *numbers = &p->partial_blocks;
    if (!numbers->dtype) return -1;
    return ((const int32_t *)numbers->data)[view_index(numbers, batch, head, strip, column)];
}

/* Where a bit pattern, or its transpose, starts in partial_bits. */
DEVICE uint64_t pattern_start(const Problem *p, int32_t number, bool transposed) {
    return (2 * (uint64_t)number + transposed) * p->block_rows * ((uint32_t)p->block_keys / 32);
}

DEVICE const uint32_t *pattern_words(const Problem *p) {
    return (const uint32_t *)p->partial_bits.data;
}

DEVICE bool keeps_block(const Problem *p, int32_t batch, int32_t head, uint32_t strip,
                        uint32_t column) {
    return load_bool(&p->block_mask, view_index(&p->block_mask, batch, head, strip, column));
}

/* A bit for each key that the row sees, from `key` up to the next multiple of 32. */
DEVICE uint32_t block_word(const Problem *p, int32_t batch, int32_t head, uint32_t row,
                           uint32_t key, bool transposed) {
    const uint32_t rows = (uint32_t)opaque(p->block_rows), keys = (uint32_t)opaque(p->block_keys);
    const uint32_t strip = row / rows, column = key / keys;
    const int32_t number = pattern_number(p, batch, head, strip, column);
    if (!keeps_block(p, batch, head, strip, column)) return 0;
    if (number < 0) return ~0U >> key % 32;
    return pattern_words(p)[pattern_start(p, number, transposed) +
                            (uint64_t)(row % rows) * (keys / 32) + key % keys / 32] >>
           key % 32;
}

/* The same for all 32 keys from `key` on. Those past the last may have any bit. */
DEVICE uint32_t visible_in_blocks(const Problem *p, int32_t batch, int32_t head, uint32_t row,
                                  uint32_t key, bool transposed) {
    uint32_t bits = 0;
    NO_UNROLL
    for (uint32_t i = 0; i < 32 && key + i < (uint32_t)p->k_len; i += 32 - (key + i) % 32)
        bits |= block_word(p, batch, head, row, key + i, transposed) << i;
    return bits;
}
