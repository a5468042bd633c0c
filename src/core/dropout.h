/* The counter-based generator that decides which weights dropout keeps. */
#pragma once

#include "core/problem.h"

SHARED_INLINE uint64_t scramble(uint64_t x) {
    x = (x ^ x >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    x = (x ^ x >> 27) * UINT64_C(0x94d049bb133111eb);
    return x ^ x >> 31;
}

/* It distributes over ^, so a row and a column are each folded once rather than for each pair. */
#define FOLDED(x) ((x) ^ (x) >> 16)

/* `row`, like the column below, counts in the whole tensor, not in a packed sequence. */
SHARED_INLINE uint32_t dropout_stream(const Problem *p, int32_t batch, int32_t head, int32_t row) {
    const uint64_t seed = p->seed + (p->seed_offset.dtype ? load_integer(&p->seed_offset, 0) : 0);
    const uint64_t matrix = scramble(scramble(seed + 1) + ((uint64_t)batch << 32 | head));
    const uint32_t stream = (uint32_t)scramble(matrix + row);
    return FOLDED(stream);
}

/* Leaves random bits in `x`, which is a uint32_t or a vector of them. The top 31 count. */
#define DRAW_WORD(x, stream, column)                                \
    ((x) = ((stream) ^ FOLDED((column)*0x9e3779b9U)) * 0x21f0aaadU, \
     (x) = ((x) ^ (x) >> 15) * 0x735a2d97U)
#define DRAW(x, stream, column) (DRAW_WORD(x, stream, column), (x) >>= 1)

/* For a problem with dropout. */
SHARED_INLINE bool is_dropped(const Problem *p, uint32_t stream, uint32_t column) {
    uint32_t x;
    return DRAW_WORD(x, stream, column) <= 2 * p->dropout_threshold - 1;
}
