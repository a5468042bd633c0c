/* Starts a block's copies of tiles into the shared-memory layout of fragments.h. Whatever lies
 * outside the tensor, or is padding, arrives as zeros. The including file defines THREADS, and
 * WIDENS_E4M3 if it may gather an FP8 cache into 16-bit tiles. */
#pragma once

#include "cuda/common/gather.h"
#include "cuda/sm80/fragments.h"

typedef struct TileCopy {
    Vector *tile;
    int32_t rows, pitch; /* constants */
    const View *view;
    int32_t head, first_column, width;
    bool read_once;
} TileCopy;

/* A thread copies one vector of a row, or every eighth of a long one. `rows_further` is a constant
 * multiple of 8. */
DEVICE void copy_row_part(const TileCopy *copy, int32_t row, int32_t rows_further,
                          const Stored *source, bool present) {
    const int32_t own = lane_index() % 8;
    UNROLL
    for (int32_t vector = 0; vector < copy->pitch; vector += 8) {
        Vector *to =
            copy->tile + swizzled(copy->pitch, row, own) + (rows_further * copy->pitch + vector);
        const bool inside =
            present && (vector + own) * VECTOR_ELEMENTS < copy->width - copy->first_column;
        if (copy->read_once)
            stream_async(to, source + vector * VECTOR_ELEMENTS, inside);
        else
            copy_async(to, source + vector * VECTOR_ELEMENTS, inside);
    }
}

/* The thread's part of the first row of the first batch entry. */
DEVICE const Stored *first_part(const TileCopy *copy) {
    return (const Stored *)copy->view->data + copy->head * copy->view->stride[HEAD] +
           (copy->first_column + lane_index() % 8 * VECTOR_ELEMENTS);
}

/* For the `present` rows from `first_row` on. */
DEVICE void copy_even_rows(TileCopy copy, int32_t batch, int64_t first_row, int32_t present) {
    const int32_t own = (int32_t)((uint32_t)thread_index() / 8);
    const Stored *source = first_part(&copy) + view_index(copy.view, batch, 0, first_row + own, 0);
    UNROLL
    for (int32_t row = 0; row < copy.rows; row += THREADS / 8) {
        copy_row_part(&copy, own, row, source, row < present - own);
        source += THREADS / 8 * copy.view->stride[ROW];
    }
}

/* The tile's row whose place a lane gives to copy_placed_rows. */
DEVICE int32_t placed_row(int32_t rows) {
    const int32_t warp_rows = rows / (THREADS / WARP);
    return warp_index() * warp_rows + lane_index() % warp_rows;
}

DEVICE bool holds_e4m3(const View *view) {
    return FP8_KV || (WIDENS_E4M3 && view->dtype == RAPT_FLOAT8_E4M3);
}

/* The `count` that exist of a vector's e4m3 numbers, as they are stored in a tile. */
DEVICE Vector gather_e4m3(const View *view, int64_t first, int32_t count) {
    const int64_t step = opaque(view->stride[COLUMN]);
    Vector vector = {{0}};
    UNROLL
    for (int32_t i = 0; i < VECTOR_ELEMENTS; i++, first += step) {
        const uint8_t byte = i < count ? ((const uint8_t *)view->data)[first] : 0;
        const uint32_t bits = FP8_KV ? byte : (uint32_t)element_from_float(float_from_e4m3(byte));
        vector.word[i * sizeof(Stored) / 4] |= bits << i * sizeof(Stored) % 4 * 8;
    }
    return vector;
}

/* Through registers, for rows that cp.async cannot read. */
DEVICE void gather_placed_rows(const TileCopy *copy, KeyPlace place) {
    const int32_t warp_rows = copy->rows / (THREADS / WARP);
    NO_UNROLL
    for (int32_t i = lane_index(); i < warp_rows * copy->pitch; i += WARP) {
        const int32_t row = i / copy->pitch,
                      column = copy->first_column + i % copy->pitch * VECTOR_ELEMENTS;
        const int32_t batch = (int32_t)shuffle(place.batch, row);
        const int64_t first =
            view_index(copy->view, batch, copy->head, (int32_t)shuffle(place.row, row), column);
        const int32_t count = batch < 0 ? 0 : copy->width - column;
        copy->tile[swizzled(copy->pitch, warp_index() * warp_rows + row, i % copy->pitch)] =
            holds_e4m3(copy->view) ? gather_e4m3(copy->view, first, count)
                                   : gather_vector(copy->view, first, count, ELEMENT_BYTES == 4);
    }
}

DEVICE void copy_placed_rows(TileCopy copy, KeyPlace place, bool gathers) {
    const int32_t warp_rows = copy.rows / (THREADS / WARP);
    if (gathers) {
        gather_placed_rows(&copy, place);
        return;
    }
    const int64_t own =
        place.batch < 0 ? INT64_MIN : view_index(copy.view, place.batch, 0, place.row, 0);
    UNROLL
    for (int32_t first = 0; first < warp_rows; first += WARP / 8) {
        const int32_t lane = first + lane_index() / 8;
        const uint32_t high = shuffle((uint32_t)(own >> 32), lane);
        const int64_t index = (int64_t)((uint64_t)high << 32 | shuffle((uint32_t)own, lane));
        const bool present = high != 1U << 31;
        copy_row_part(&copy, warp_index() * warp_rows + lane, 0,
                      first_part(&copy) + (present ? index : 0), present);
    }
}
