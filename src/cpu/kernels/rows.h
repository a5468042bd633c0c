/* Moves rows between tensors of any dtype and stride and dense floats. */
#ifndef RAPT_CPU_KERNELS_ROWS_H
#define RAPT_CPU_KERNELS_ROWS_H

#include "cpu/simd/vectors.h"

/* Fills the last vector up with zeros. */
static inline void read_row(float *to, const View *view, int64_t index, int32_t count) {
    const int32_t whole = view->stride[COLUMN] == 1 ? count / LANES * LANES : 0;
    int32_t i = 0;
    for (; view->dtype == RAPT_FLOAT32 && i < whole; i += LANES)
        store(to + i, load((const float *)view->data + index + i));
    for (; view->dtype == RAPT_FLOAT16 && i < whole; i += LANES)
        store(to + i, load_f16((const uint16_t *)view->data + index + i));
    for (; view->dtype == RAPT_BFLOAT16 && i < whole; i += LANES)
        store(to + i, load_bf16((const uint16_t *)view->data + index + i));
    if (count % LANES) store(to + count / LANES * LANES, splat(0));
    for (; i < count; i++)
        to[i] = load_float(view, index + i * view->stride[COLUMN]);
}

static inline void write_row(const View *view, int64_t index, const float *from, int32_t count) {
    const int32_t whole = view->stride[COLUMN] == 1 ? count / LANES * LANES : 0;
    int32_t i = 0;
    for (; view->dtype == RAPT_FLOAT32 && i < whole; i += LANES)
        store((float *)view->data + index + i, load(from + i));
    for (; view->dtype == RAPT_FLOAT16 && i < whole; i += LANES)
        store_f16((uint16_t *)view->data + index + i, load(from + i));
    for (; view->dtype == RAPT_BFLOAT16 && i < whole; i += LANES)
        store_bf16((uint16_t *)view->data + index + i, load(from + i));
    for (; i < count; i++)
        store_float(view, index + i * view->stride[COLUMN], from[i]);
}

/* The floats between dense rows: whole cache lines, and an odd number of them, so that a column
 * spreads over all the cache's sets. */
static inline int32_t pitch_for(int32_t count) { return (count + 15) / 16 * 16 | 16; }

/* Both counts are rounded up to whole vectors. */
static inline void transpose(float *to, int64_t to_pitch, const float *from, int64_t from_pitch,
                             int32_t rows, int32_t columns) {
    for (int32_t row = 0; row < rows; row += LANES)
        for (int32_t column = 0; column < columns; column += LANES) {
            Floats square[LANES];
            UNROLL
            for (int32_t i = 0; i < LANES; i++)
                square[i] = load(from + (row + i) * from_pitch + column);
            transpose_square(square);
            UNROLL
            for (int32_t i = 0; i < LANES; i++)
                store(to + (column + i) * to_pitch + row, square[i]);
        }
}

#endif
