/* Copies a tensor whose layout the tensor-core kernels cannot address. */
#include "cuda/kernels/params.h"

KERNEL(KERNEL_NAME, RepackParams, REPACK_THREADS, 1) {
    const int32_t *extent = params.extent;
    const int32_t row_vectors = (extent[COLUMN] + 7) / 8;
    const int64_t vectors = (int64_t)extent[BATCH] * extent[HEAD] * extent[ROW] * row_vectors;
    await_previous_kernel();
    allow_next_kernel();
    for (int64_t number = (int64_t)block_index() * REPACK_THREADS + thread_index();
         number < vectors; number += (int64_t)block_count() * REPACK_THREADS) {
        const int64_t row = number / row_vectors, head = row / extent[ROW];
        const int32_t column = (int32_t)(number % row_vectors) * 8;
        const uint16_t *source = (const uint16_t *)params.source.data +
                                 view_index(&params.source, head / extent[HEAD],
                                            head % extent[HEAD], row % extent[ROW], column);
        Vector vector = {{0}};
        UNROLL
        for (int32_t i = 0; i < 8; i++)
            if (column + i < extent[COLUMN])
                vector.word[i / 2] |= (uint32_t)source[i * params.source.stride[COLUMN]]
                                      << i % 2 * 16;
        params.destination[number] = vector;
    }
}
