/* Copies a tensor whose layout the tensor-core kernels cannot address. */
#include "cuda/kernels/params.h"

KERNEL(KERNEL_NAME, RepackParams, REPACK_THREADS, 1) {
    const int32_t *extent = params.extent;
    const int32_t run = params.to_floats ? 4 : 8, row_vectors = (extent[COLUMN] + run - 1) / run;
    const int64_t vectors = (int64_t)extent[BATCH] * extent[HEAD] * extent[ROW] * row_vectors;
    await_previous_kernel();
    allow_next_kernel();
    for (int64_t number = (int64_t)block_index() * REPACK_THREADS + thread_index();
         number < vectors; number += (int64_t)block_count() * REPACK_THREADS) {
        const int64_t row = number / row_vectors, head = row / extent[ROW];
        const int32_t column = (int32_t)(number % row_vectors) * run;
        const View *source = &params.source;
        const int64_t first =
            view_index(source, head / extent[HEAD], head % extent[HEAD], row % extent[ROW], column);
        Vector vector = {{0}};
        UNROLL
        for (int32_t i = 0; i < 8; i++) {
            const int64_t index = first + i * source->stride[COLUMN];
            if (i >= run || column + i >= extent[COLUMN]) break;
            if (params.to_floats)
                vector.word[i % 4] = bits_of_float(load_float(source, index));
            else
                vector.word[i / 2] |= (uint32_t)((const uint16_t *)source->data)[index]
                                      << i % 2 * 16;
        }
        params.destination[number] = vector;
    }
}
