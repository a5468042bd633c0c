/* Copies a tensor whose layout or dtype the tensor-core kernels cannot read. */
#include "cuda/common/params.h"

/* The parts add up to the float. The first is cut off, as rounding it could overflow. */
DEVICE void store_parts(Vector *to, int32_t row_vectors, float *x) {
    UNROLL
    for (int32_t part = 0; part < FLOAT_PARTS; part++) {
        Vector vector = {{0}};
        UNROLL
        for (int32_t i = 0; i < 8; i++) {
            const uint32_t bits = part ? round_to_bf16(x[i]) : bits_of_float(x[i]) >> 16;
            vector.word[i / 2] |= bits << i % 2 * 16;
            x[i] -= float_from_bits(bits << 16);
        }
        to[part * row_vectors] = vector;
    }
}

DEVICE void copy_vector(const RepackParams *params, int64_t row, int32_t vector) {
    const View *source = &params->source;
    const int32_t *extent = params->extent, run = params->format == AS_FLOATS ? 4 : 8;
    const int32_t count = min_i32(extent[COLUMN] - vector * run, run);
    const int64_t head = row / extent[ROW], step = source->stride[COLUMN];
    const int64_t first = view_index(source, head / extent[HEAD], head % extent[HEAD],
                                     row % extent[ROW], (int64_t)vector * run);
    Vector copy = {{0}};
    float x[8];
    UNROLL
    for (int32_t i = 0; i < 8; i++) {
        if (source->dtype == RAPT_FLOAT32)
            x[i] = i < count ? ((const float *)source->data)[first + i * step] : 0;
        else if (params->format != AS_HALVES)
            x[i] = i < count ? load_float(source, first + i * step) : 0;
        else if (i < count)
            copy.word[i / 2] |= (uint32_t)((const uint16_t *)source->data)[first + i * step]
                                << i % 2 * 16;
    }
    Vector *to = params->destination + vector;
    if (params->format == AS_PARTS) {
        store_parts(to + row * FLOAT_PARTS * params->row_vectors, params->row_vectors, x);
        return;
    }
    UNROLL
    for (int32_t i = 0; params->format == AS_FLOATS && i < 4; i++)
        copy.word[i] = bits_of_float(x[i]);
    to[row * params->row_vectors] = copy;
}

KERNEL(KERNEL_NAME, RepackParams, REPACK_THREADS, 4) {
    const int32_t *extent = params.extent;
    const int64_t vectors =
        (int64_t)extent[BATCH] * extent[HEAD] * extent[ROW] * params.row_vectors;
    pdl_wait();
    pdl_launch_dependents();
    for (int64_t number = (int64_t)block_index() * REPACK_THREADS + thread_index();
         number < vectors; number += (int64_t)block_count() * REPACK_THREADS)
        copy_vector(&params, number / params.row_vectors, (int32_t)(number % params.row_vectors));
}
