/* Copies a tensor whose layout or dtype the tensor-core kernels cannot read. */
#include "cuda/common/gather.h"
#include "cuda/support/params.h"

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

DEVICE void copy_vector(const RepackParams *params, int32_t batch, int32_t head, int32_t row,
                        int32_t vector) {
    const View *source = &params->source;
    const int32_t *extent = params->extent, column = vector * (params->format == AS_FLOATS ? 4 : 8);
    const int64_t first = view_index(source, batch, head, row, column);
    const int64_t rows_before = ((int64_t)batch * extent[HEAD] + head) * extent[ROW] + row;
    Vector *to = params->destination + vector;
    if (params->format != AS_PARTS) {
        to[rows_before * params->row_vectors] =
            params->format == AS_FLOATS
                ? gather_vector(source, first, extent[COLUMN] - column, true)
                : gather_vector(source, first, extent[COLUMN] - column, false);
        return;
    }
    float x[8];
    UNROLL
    for (int32_t i = 0; i < 8; i += 4) {
        const Vector floats = gather_vector(source, first + i * source->stride[COLUMN],
                                            extent[COLUMN] - column - i, true);
        memcpy(x + i, &floats, sizeof floats);
    }
    store_parts(to + rows_before * FLOAT_PARTS * params->row_vectors, params->row_vectors, x);
}

/* A cache goes sequence by sequence, so that the time follows the keys in use. */
KERNEL(KERNEL_NAME, RepackParams, REPACK_THREADS, 6) {
    const Problem *p = &params.problem;
    const int32_t *extent = params.extent;
    pdl_wait();
    pdl_launch_dependents();
    for (int32_t i = 0; i < (params.is_cache ? p->sequences : 1); i++) {
        const Sequence s = params.is_cache ? sequence_at(p, i) : whole_sequence(p, 0);
        const int32_t rows = params.is_cache ? s.k_len : extent[ROW];
        const int64_t vectors =
            (params.is_cache ? 1L : extent[BATCH]) * extent[HEAD] * rows * params.row_vectors;
        for (int64_t number = (int64_t)block_index() * REPACK_THREADS + thread_index();
             number < vectors; number += (int64_t)block_count() * REPACK_THREADS) {
            // NOLINTNEXTLINE(clang-analyzer-core.DivideZero): no rows means no vectors
            const int64_t row = opaque(number / params.row_vectors), head = opaque(row / rows),
                          batch = opaque(head / extent[HEAD]);
            KeyPlace place = {(int32_t)batch, (int32_t)(row - head * rows)};
            if (params.is_cache) place = locate_key(p, &s, place.row);
            if (place.batch >= 0)
                copy_vector(&params, min_i32(place.batch, extent[BATCH] - 1),
                            (int32_t)(head - batch * extent[HEAD]), place.row,
                            (int32_t)(number - row * params.row_vectors));
        }
    }
}
