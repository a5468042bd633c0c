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

DEVICE void add_splits(const SplitSums *s, const View *gradient, uint32_t heads, uint32_t rows,
                       uint32_t width, uint32_t element) {
    if (element >= (uint32_t)s->elements) return;
    const uint32_t entry = heads * rows * width, batch = element / entry, own = element % entry;
    const float *sums = s->sums + (int64_t)batch * s->splits * entry + own;
    float sum = 0;
    UNROLL_BY(4)
    for (int64_t split = 0; split < s->splits; split++)
        sum += sums[split * entry];
    store_rounded(gradient,
                  view_index(gradient, batch, own / width / rows, own / width % rows, own % width),
                  sum);
}

KERNEL(KERNEL_NAME, PreprocessParams, POSTPROCESS_THREADS, 3) {
    const Problem *p = &params.problem;
    const Gradients *g = &params.gradients;
    int32_t block = block_index();
    pdl_wait();
    UNROLL
    for (int32_t i = 0; i < 3; i++) {
        const SplitSums *s = &params.split_sums[i];
        if (block >= 0 && block < count_split_blocks(s))
            add_splits(s,
                       i == 0   ? &g->d_q
                       : i == 1 ? &g->d_k
                                : &g->d_v,
                       i ? p->kv_heads : p->heads, i ? p->k_len : p->q_len,
                       i == 2 ? p->v_width : p->qk_width,
                       block * POSTPROCESS_THREADS + thread_index());
        block -= count_split_blocks(s);
    }
    if (block >= 0) store_dq_tile(&params);
}
