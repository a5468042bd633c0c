/* A warp holds 16 query rows of scores or outputs in the accumulator layout of mma and wgmma. A
 * thread has two rows, 8 apart, and shares each with the other three lanes of its quad. */
#pragma once

#include "core/dropout.h"
#include "cuda/common/lanes.h"

/* Of values wider than 256, a warp that finds scores has a quarter. */
enum { SCORE_COUNT = TILE_KEYS / 2, VALUE_COUNT = V_WIDTH / (V_WIDTH > 256 ? 8 : 2) };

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

/* TMA stores a tile as slabs of 64 columns. In each 128-byte row of a slab, vector c lies at
 * c ^ (row % 8). */
enum { SLAB_COLUMNS = 64, ROW_VECTORS = 8, ROW_BYTES = 128 };

/* The lane's vector, for load_matrices and store_matrices, of a 16 x 16 block of a tile. */
DEVICE uint32_t matrix_index(uint32_t slab_rows, uint32_t first_row, uint32_t block) {
    const uint32_t lane = lane_index();
    return (block / 4 * slab_rows + first_row + lane % 16) * ROW_VECTORS +
           ((block % 4 * 2 + lane / 16) ^ lane % 8);
}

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
