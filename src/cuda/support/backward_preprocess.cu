/* Works out each query's RowStats, with PREPROCESS_ROW_LANES lanes to a row, and zeroes any
 * DqAccum.
 */
#include "cuda/common/lanes.h"
#include "cuda/common/row_stats.h"

DEVICE float half_of(int32_t dtype, uint32_t pair, int32_t half) {
    const uint16_t bits = (uint16_t)(pair >> 16 * half);
    return dtype == RAPT_FLOAT16 ? widen_f16(bits) : float_from_bf16(bits);
}

/* Both paths add in the same order, so the layout does not change the bits. */
DEVICE float lane_product(const PreprocessParams *params, int64_t out_row, int64_t d_out_row) {
    const View *out = &params->problem.out, *d_out = &params->gradients.d_out;
    float sum = 0;
    for (int32_t first = lane_index() % PREPROCESS_ROW_LANES * 8; first < params->problem.v_width;
         first += PREPROCESS_ROW_LANES * 8) {
        if (params->in_vectors) {
            const Vector a = *(const Vector *)((const uint16_t *)out->data + out_row + first);
            const Vector b = *(const Vector *)((const uint16_t *)d_out->data + d_out_row + first);
            UNROLL
            for (int32_t i = 0; i < 8; i++)
                sum = fmaf(half_of(out->dtype, a.word[i / 2], i % 2),
                           half_of(out->dtype, b.word[i / 2], i % 2), sum);
        } else {
            for (int32_t i = first; i < min_i32(first + 8, params->problem.v_width); i++)
                sum = fmaf(load_float(out, out_row + i * out->stride[COLUMN]),
                           load_float(d_out, d_out_row + i * d_out->stride[COLUMN]), sum);
        }
    }
    return sum;
}

DEVICE void zero_dq_accum(const PreprocessParams *params) {
    const FloatQuad zeros = {{0}};
    const int64_t count = (int64_t)params->problem.batch * params->problem.heads *
                          params->dq_accum.slots * (DQ_TILE_SUMS / 4);
    for (int64_t i = (int64_t)block_index() * PREPROCESS_THREADS + thread_index(); i < count;
         i += (int64_t)block_count() * PREPROCESS_THREADS)
        params->dq_accum.quads[i] = zeros;
}

KERNEL(KERNEL_NAME, PreprocessParams, PREPROCESS_THREADS, 6) {
    const Problem *p = &params.problem;
    const uint32_t blocks_per_head =
        (uint32_t)ceil_div(p->q_len, PREPROCESS_THREADS / PREPROCESS_ROW_LANES);
    const uint32_t pair = block_index() / blocks_per_head;
    const uint32_t own =
        block_index() % blocks_per_head * (PREPROCESS_THREADS / PREPROCESS_ROW_LANES) +
        thread_index() / PREPROCESS_ROW_LANES;
    const int32_t batch = (int32_t)(pair / p->heads), head = (int32_t)(pair % p->heads);
    const int32_t row = (int32_t)min_i64(own, p->q_len - 1);
    begin_launch(false);
    zero_dq_accum(&params);
    for (int64_t i = (int64_t)block_index() * PREPROCESS_THREADS + thread_index();
         i < params.counter_count; i += (int64_t)block_count() * PREPROCESS_THREADS)
        params.counters[i] = 0;
    RowStats stats = row_stats(p, batch, head, row);
    float delta = lane_product(&params, view_index(&p->out, batch, head, row, 0),
                               view_index(&params.gradients.d_out, batch, head, row, 0));
    UNROLL
    for (int32_t mask = 1; mask < PREPROCESS_ROW_LANES; mask *= 2)
        delta += shuffle_xor_float(delta, mask);
    if (own >= (uint32_t)p->q_len || lane_index() % PREPROCESS_ROW_LANES) return;
    stats.minus_delta = row_value(&params.gradients.d_lse, batch, head, row) - delta;
    params.stats[(int64_t)pair * p->q_len + row] = stats;
}
