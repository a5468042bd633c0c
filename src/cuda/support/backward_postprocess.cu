/* Rounds fp32 sums into gradients: the first blocks add up splits, and each of the others scales a
 * tile of DqAccum. */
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

/* A thread has 8 columns of two rows, 8 apart. */
DEVICE void store_dq_tile(const PreprocessParams *params) {
    const Problem *p = &params->problem;
    const DqAccum *sums = &params->dq_accum;
    /* The last tiles are those that the L2 cache still holds. */
    const uint32_t number = block_count() - 1 - block_index(), pair = number / sums->slots;
    const int32_t eighth = thread_index() % 8, quad_row = thread_index() / 8 % 8;
    const int32_t strip = thread_index() / 64;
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
        store_eight(params,
                    view_index(&params->gradients.d_q, s.q_batch, pair % p->heads,
                               s.q_start + tile.first_row + row, column),
                    p->qk_width - column, x);
    }
}

DEVICE void add_splits(const SplitSums *s, const View *gradient, int32_t width, uint32_t quad) {
    if (quad >= (uint32_t)s->quads) return;
    const uint32_t row = quotient(quad, s->row_quads), head = quotient(row, s->rows),
                   batch = quotient(head, s->heads);
    const int32_t column = 4 * (int32_t)(quad - row * s->row_quads.value);
    const uint32_t entry = s->heads.value * s->rows.value * s->row_quads.value;
    const int64_t index = opaque(view_index(gradient, batch, head - batch * s->heads.value,
                                            row - head * s->rows.value, column));
    const FloatQuad *sums = s->sums + (batch * entry * (s->splits - 1) + quad);
    pdl_wait();
    float x[4] = {0};
    UNROLL_BY(4)
    for (int32_t split = 0; split < s->splits; split++, sums += entry) {
        const FloatQuad part = *sums;
        UNROLL
        for (int32_t i = 0; i < 4; i++)
            x[i] += part.value[i];
    }
    store_four(gradient, index, width - column, takes_four_elements(gradient, width), x);
}

KERNEL(KERNEL_NAME, PreprocessParams, POSTPROCESS_THREADS, 3) {
    const Problem *p = &params.problem;
    const Gradients *g = &params.gradients;
    int32_t block = block_index(), gradient = 0;
    for (; gradient < 3 && block >= count_split_blocks(&params.split_sums[gradient]); gradient++)
        block -= count_split_blocks(&params.split_sums[gradient]);
    if (gradient < 3) {
        add_splits(&params.split_sums[gradient],
                   gradient == 0   ? &g->d_q
                   : gradient == 1 ? &g->d_k
                                   : &g->d_v,
                   gradient == 2 ? p->v_width : p->qk_width,
                   block * POSTPROCESS_THREADS + thread_index());
        return;
    }
    pdl_wait();
    store_dq_tile(&params);
}
