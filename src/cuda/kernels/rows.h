/* A warp holds 16 query rows of scores or outputs in the accumulator layout of mma and wgmma. A
 * thread has two rows, 8 apart, and shares each with the other three lanes of its quad. */
#ifndef RAPT_KERNELS_ROWS_H
#define RAPT_KERNELS_ROWS_H

#include "core/problem.h"
#include "cuda/kernels/types.h"

#define GENERAL IS_GENERAL(SCORES)

enum { SCORE_COUNT = TILE_KEYS / 2, VALUE_COUNT = V_WIDTH / 2 };

/* Accumulator i belongs to this one of the thread's rows, and to this column past quad_column. */
DEVICE int32_t row_of(int32_t i) { return i / 2 % 2; }
DEVICE int32_t column_of(int32_t i) { return i / 4 * 8 + i % 2; }
DEVICE int32_t quad_column(void) { return thread_index() % 4 * 2; }

/* A row that is not `real` lies past the sequence's end, and repeats its last position. */
typedef struct Row {
    int32_t position, head;
    bool real;
} Row;

DEVICE float shuffle_xor_float(float x, int32_t mask) {
    return float_from_bits(shuffle_xor(bits_of_float(x), mask));
}

DEVICE float quad_maximum(float x) {
    x = fmaxf(x, shuffle_xor_float(x, 1));
    return fmaxf(x, shuffle_xor_float(x, 2));
}

DEVICE float quad_sum(float x) {
    x += shuffle_xor_float(x, 1);
    return x + shuffle_xor_float(x, 2);
}

#endif
