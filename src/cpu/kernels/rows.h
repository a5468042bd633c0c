/* Moves rows between tensors of any dtype and stride and dense floats. */
#pragma once

#include "cpu/simd/vectors.h"

/* FP8 takes half the work if it is loaded two vectors at a time. */
SIMD int32_t vectors_per_load(int32_t dtype) { return dtype == RAPT_FLOAT8_E4M3 ? 2 : 1; }

SIMD void load_as(int32_t dtype, Floats *to, const void *row, int64_t column) {
    const uint16_t *halves = (const uint16_t *)row + (dtype_bytes(dtype) == 2 ? column : 0);
    if (dtype == RAPT_FLOAT8_E4M3)
        load_e4m3(to, (const uint8_t *)row + column);
    else if (dtype == RAPT_FLOAT32)
        *to = load((const float *)row + column);
    else
        *to = dtype == RAPT_FLOAT16 ? load_f16(halves) : load_bf16(halves);
}

/* Fills the last vector up with zeros. */
SIMD void read_row_of(int32_t dtype, float *to, const View *view, int64_t index, int32_t count) {
    const int32_t step = vectors_per_load(dtype) * LANES;
    const int32_t whole = view->stride[COLUMN] == 1 ? count / step * step : 0;
    const uint8_t *row = (const uint8_t *)view->data + index * dtype_bytes(dtype);
    UNROLL_TWICE
    for (int64_t i = 0; i < whole; i += step) {
        Floats x[2];
        load_as(dtype, x, row, i);
        store(to + i, x[0]);
        if (step > LANES) store(to + i + LANES, x[1]);
    }
    if (count % LANES) store(to + count / LANES * LANES, splat(0));
    for (int32_t i = whole; i < count; i++)
        to[i] = dtype == RAPT_FLOAT8_E4M3
                    ? float_from_e4m3(row[i * view->stride[COLUMN]]) / E4M3_UNIT
                    : load_float(view, index + i * view->stride[COLUMN]);
}

SIMD void read_row(float *to, const View *view, int64_t index, int32_t count) {
    if (view->dtype == RAPT_FLOAT32)
        read_row_of(RAPT_FLOAT32, to, view, index, count);
    else if (view->dtype == RAPT_FLOAT16)
        read_row_of(RAPT_FLOAT16, to, view, index, count);
    else if (view->dtype == RAPT_BFLOAT16)
        read_row_of(RAPT_BFLOAT16, to, view, index, count);
    else
        read_row_of(RAPT_FLOAT8_E4M3, to, view, index, count);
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
