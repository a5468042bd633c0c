/* Starts a block's copies of tiles into the shared-memory layout of fragments.h. Whatever lies
 * outside the tensor, or is padding, arrives as zeros. */
#ifndef RAPT_KERNELS_TILE_COPIES_H
#define RAPT_KERNELS_TILE_COPIES_H

#include "cuda/kernels/fragments.h"

typedef struct TileCopy {
    Vector *tile;
    int32_t rows, pitch; /* constants */
    const View *view;
    int32_t head, first_column, width;
} TileCopy;

/* A thread copies one vector of a row, or every eighth of a long one. */
DEVICE void copy_row_part(const TileCopy *copy, int32_t row, const Element *source, bool present) {
    const int32_t own = lane_index() % 8;
    UNROLL
    for (int32_t vector = 0; vector < copy->pitch; vector += 8)
        copy_async(copy->tile + swizzled(copy->pitch, row, own) + vector,
                   source + vector * VECTOR_ELEMENTS,
                   present && (vector + own) * VECTOR_ELEMENTS < copy->width - copy->first_column);
}

DEVICE const Element *row_part(const TileCopy *copy, int32_t batch, int64_t row) {
    return (const Element *)copy->view->data + view_index(copy->view, batch, copy->head, row, 0) +
           (copy->first_column + lane_index() % 8 * VECTOR_ELEMENTS);
}

/* For the `present` rows from `first_row` on. */
DEVICE void copy_even_rows(TileCopy copy, int32_t batch, int64_t first_row, int32_t present) {
    const int32_t own = thread_index() / 8;
    const Element *source = row_part(&copy, batch, first_row + own);
    UNROLL
    for (int32_t row = 0; row < copy.rows; row += THREADS / 8) {
        copy_row_part(&copy, row + own, source, row < present - own);
        source += THREADS / 8 * copy.view->stride[ROW];
    }
}

/* The tile's row whose place a lane gives to copy_placed_rows. */
DEVICE int32_t placed_row(int32_t rows) {
    const int32_t warp_rows = rows / (THREADS / WARP);
    return warp_index() * warp_rows + lane_index() % warp_rows;
}

DEVICE void copy_placed_rows(TileCopy copy, KeyPlace place) {
    const int32_t warp_rows = copy.rows / (THREADS / WARP);
    UNROLL
    for (int32_t first = 0; first < warp_rows; first += WARP / 8) {
        const int32_t lane = first + lane_index() / 8;
        const int32_t batch = (int32_t)shuffle(place.batch, lane),
                      row = (int32_t)shuffle(place.row, lane);
        copy_row_part(&copy, warp_index() * warp_rows + lane, row_part(&copy, batch, row),
                      batch >= 0);
    }
}

#endif
