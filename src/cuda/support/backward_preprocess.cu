/* Works out each query's RowStats, with PREPROCESS_ROW_LANES lanes to a row, and zeroes any
 * DqAccum.
 */
#include "cuda/common/lanes.h"
#include "cuda/common/row_stats.h"

DEVICE float half_of(int32_t dtype, uint32_t pair, int32_t half) {
    const uint16_t bits = (uint16_t)(pair >> 16 * half);
    return dtype == RAPT_FLOAT16 ? widen_f16(bits) : float_from_bf16(bits);
}

enum { LANE_STRIDE = PREPROCESS_ROW_LANES * 8, IN_FLIGHT = 2 };

DEVICE float vector_product(const PreprocessParams *params, int64_t out_row, int64_t d_out_row) {
    const View *out = &params->problem.out, *d_out = &params->gradients.d_out;
    const int32_t width = params->problem.v_width;
    float sum = 0;
    NO_UNROLL
    for (int32_t first = lane_index() % PREPROCESS_ROW_LANES * 8; first < width;
         first += IN_FLIGHT * LANE_STRIDE) {
        Vector a[IN_FLIGHT] = {{{0}}}, b[IN_FLIGHT] = {{{0}}};
        UNROLL
        for (int32_t n = 0, column = first; n < IN_FLIGHT; n++, column += LANE_STRIDE) {
            if (column >= width) continue;
            a[n] = *(const Vector *)((const uint16_t *)out->data + out_row + column);
            b[n] = *(const Vector *)((const uint16_t *)d_out->data + d_out_row + column);
        }
        UNROLL
        for (int32_t i = 0; i < 8 * IN_FLIGHT; i++)
            sum = fmaf(half_of(out->dtype, a[i / 8].word[i / 2 % 4], i % 2),
                       half_of(out->dtype, b[i / 8].word[i / 2 % 4], i % 2), sum);
    }
    return sum;
}

/* Both paths add in the same order, so the layout does not change the bits. */
DEVICE float lane_product(const PreprocessParams *params, int64_t out_row, int64_t d_out_row) {
    if (params->in_vectors) return vector_product(params, out_row, d_out_row);
    const View *out = &params->problem.out, *d_out = &params->gradients.d_out;
    const int32_t width = params->problem.v_width;
    float sum = 0;
    for (int32_t first = lane_index() % PREPROCESS_ROW_LANES * 8; first < width;
         first += LANE_STRIDE)
        for (int32_t i = first; i < min_i32(first + 8, width); i++)
            sum = fmaf(load_float(out, out_row + i * out->stride[COLUMN]),
                       load_float(d_out, d_out_row + i * d_out->stride[COLUMN]), sum);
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
    /* Neighbouring blocks take a token's heads, which tend to be neighbours in memory. */
    const uint32_t strip = (uint32_t)block_index() / p->heads;
    const uint32_t own = strip % blocks_per_head * (PREPROCESS_THREADS / PREPROCESS_ROW_LANES) +
                         thread_index() / PREPROCESS_ROW_LANES;
    const int32_t batch = (int32_t)(strip / blocks_per_head),
                  head = (int32_t)(block_index() - strip * p->heads);
    const int32_t row = (int32_t)min_i64(own, p->q_len - 1);
    begin_launch(params.runs_beside);
    prefetch_line((const float *)p->lse.data + view_index(&p->lse, batch, head, row, 0));
    if (p->lse_rest.dtype)
        prefetch_line((const float *)p->lse_rest.data +
                      view_index(&p->lse_rest, batch, head, row, 0));
    zero_dq_accum(&params);
    for (int64_t i = (int64_t)block_index() * PREPROCESS_THREADS + thread_index();
         i < params.counter_count; i += (int64_t)block_count() * PREPROCESS_THREADS)
        params.counters[i] = 0;
    float delta = lane_product(&params, view_index(&p->out, batch, head, row, 0),
                               view_index(&params.gradients.d_out, batch, head, row, 0));
    UNROLL
    for (int32_t mask = 1; mask < PREPROCESS_ROW_LANES; mask *= 2)
        delta += shuffle_xor_float(delta, mask);
    end_launch(params.runs_beside);
    if (own >= (uint32_t)p->q_len || lane_index() % PREPROCESS_ROW_LANES) return;
    RowStats stats = row_stats(p, batch, head, row);
    stats.minus_delta = row_value(&params.gradients.d_lse, batch, head, row) - delta;
    params.stats[((int64_t)batch * p->heads + head) * p->q_len + row] = stats;
}
