/* A warp holds 16 query rows of scores or outputs in the accumulator layout of mma and wgmma. A
 * thread has two rows, 8 apart, and shares each with the other three lanes of its quad. */
#ifndef RAPT_CUDA_COMMON_ROWS_H
#define RAPT_CUDA_COMMON_ROWS_H

#include "core/dropout.h"
#include "cuda/common/lanes.h"

#define SCORE_MODS (JOIN(SCORES_, SCORES) >= SCORES_score_mods)
#define PRECISE (JOIN(SCORES_, SCORES) == SCORES_precise)
#define BF16X3 (JOIN(SCORES_, SCORES) == SCORES_bf16x3)

enum { SCORE_COUNT = TILE_KEYS / 2, VALUE_COUNT = V_WIDTH / 2 };

/* Accumulator i belongs to this one of the thread's rows, and to this column past quad_column. */
DEVICE int32_t row_of(int32_t i) { return i / 2 % 2; }
DEVICE int32_t column_of(int32_t i) { return i / 4 * 8 + i % 2; }
DEVICE int32_t quad_column(void) { return lane_index() % 4 * 2; }

#if ELEMENT_BYTES == 2
typedef uint16_t Element;
DEVICE float float_from_element(Element x) { return unpack_element(x, 0); }
DEVICE Element element_from_float(float x) { return (Element)pack_elements(x, 0); }

/* Four packed words are the A operand of 16 columns. */
DEVICE void pack_floats(uint32_t *packed, const float *x, int32_t count) {
    UNROLL
    for (int32_t i = 0; i < count; i += 2)
        packed[i / 2] = pack_elements(x[i], x[i + 1]);
}

/* Packs what that rounding left out. */
DEVICE void pack_remainders(uint32_t *remainders, const uint32_t *packed, const float *x,
                            int32_t count) {
    UNROLL
    for (int32_t i = 0; i < count; i += 2)
        remainders[i / 2] = pack_elements(x[i] - unpack_element(packed[i / 2], 0),
                                          x[i + 1] - unpack_element(packed[i / 2], 1));
}
#else
typedef float Element;
DEVICE float float_from_element(Element x) { return x; }
DEVICE Element element_from_float(float x) { return x; }
#endif

/* A row that is not `real` lies past the sequence's end, and repeats its last position. */
typedef struct Row {
    int32_t position, head;
    bool real;
} Row;

DEVICE float quad_maximum(float x) {
    x = fmaxf(x, shuffle_xor_float(x, 1));
    return fmaxf(x, shuffle_xor_float(x, 2));
}

DEVICE float quad_sum(float x) {
    x += shuffle_xor_float(x, 1);
    return x + shuffle_xor_float(x, 2);
}

#endif
