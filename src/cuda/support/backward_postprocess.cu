/* Scales and rounds a tile of DqAccum into d_q. A thread has 8 columns of two rows, 8 apart. */
#include "cuda/common/gradient_params.h"
#include "cuda/common/row_total.h"

DEVICE void store_eight(const PreprocessParams *params, int64_t index, int32_t columns,
                        const float *x) {
    const View *d_q = &params->gradients.d_q;
    if (!params->d_q_in_vectors) {
        UNROLL
        for (int32_t i = 0; i < 8; i++)
            if (i < columns) store_rounded(d_q, index + i * d_q->stride[COLUMN], x[i]);
        return;
    }
    Vector packed;
    UNROLL
    for (int32_t i = 0; i < 4; i++)
        packed.word[i] =
            round_to(d_q->dtype, x[2 * i]) | (uint32_t)round_to(d_q->dtype, x[2 * i + 1]) << 16;
    *(Vector *)((uint16_t *)d_q->data + index) = packed;
}

KERNEL(KERNEL_NAME, PreprocessParams, POSTPROCESS_THREADS, 3) {
    const Problem *p = &params.problem;
    const DqAccum *sums = &params.dq_accum;
    /* The last tiles are those that the L2 cache still holds. */
    const uint32_t number = block_count() - 1 - block_index(), pair = number / sums->slots;
    const int32_t eighth = thread_index() % 8, quad_row = thread_index() / 8 % 8;
    const int32_t strip = thread_index() / 64;
    pdl_wait();
    const FloatQuad *own = sums->quads + (int64_t)number * (DQ_TILE_SUMS / 4) +
                           ((strip * 8 + eighth) * WARP + quad_row * 4);
    const FloatQuad quads[4] = {own[0], own[1], own[2], own[3]};
    const QueryTile tile =
        query_tile_at(p, (int32_t)(pair / p->heads), number % sums->slots, sums->rows);
    const Sequence s = sequence_at(p, tile.sequence);
    const int32_t column = strip * 16 / sums->rows * 64 + eighth * 8;
    UNROLL
    for (int32_t half = 0; half < 2; half++) {
        const int32_t row = strip * 16 % sums->rows + quad_row + 8 * half;
        if (row >= s.q_len - tile.first_row || column >= p->qk_width) return;
        float x[8];
        UNROLL
        for (int32_t i = 0; i < 8; i++)
            x[i] = quads[i / 2].value[2 * half + i % 2] * (float)p->scale;
        store_eight(&params,
                    view_index(&params.gradients.d_q, s.q_batch, pair % p->heads,
                               s.q_start + tile.first_row + row, column),
                    p->qk_width - column, x);
    }
}
