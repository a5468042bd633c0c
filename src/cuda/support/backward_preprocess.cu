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

DEVICE float quad_product(const PreprocessParams *params, int64_t out_row, int64_t d_out_row) {
    const FloatQuad *a = (const FloatQuad *)((const float *)params->problem.out.data + out_row),
                    *b = (const FloatQuad *)((const float *)params->gradients.d_out.data +
                                             d_out_row);
    float sum = 0;
    NO_UNROLL
    for (int32_t quad = lane_index() % PREPROCESS_ROW_LANES * 2; quad < params->problem.v_width / 4;
         quad += LANE_STRIDE / 4) {
        const FloatQuad x[2] = {a[quad], a[quad + 1]}, y[2] = {b[quad], b[quad + 1]};
        UNROLL
        for (int32_t i = 0; i < 8; i++)
            sum = fmaf(x[i / 4].value[i % 4], y[i / 4].value[i % 4], sum);
    }
    return sum;
}

/* All paths add in the same order, so the layout does not change the bits. */
DEVICE float lane_product(const PreprocessParams *params, int64_t out_row, int64_t d_out_row) {
    const View *out = &params->problem.out, *d_out = &params->gradients.d_out;
    if (params->in_vectors)
        return out->dtype == RAPT_FLOAT32 ? quad_product(params, out_row, d_out_row)
                                          : vector_product(params, out_row, d_out_row);
    const int32_t width = params->problem.v_width;
    float sum = 0;
    for (int32_t first = lane_index() % PREPROCESS_ROW_LANES * 8; first < width;
         first += LANE_STRIDE)
        for (int32_t i = first; i < min_i32(first + 8, width); i++)
            sum = fmaf(load_float(out, out_row + i * out->stride[COLUMN]),
                       load_float(d_out, d_out_row + i * d_out->stride[COLUMN]), sum);
    return sum;
}

DEVICE void clear_sums_and_counters(const PreprocessParams *params) {
    const FloatQuad zeros = {{0}};
    const int64_t quads = (int64_t)params->problem.batch * params->problem.heads *
                          params->dq_accum.slots * (DQ_TILE_SUMS / 4);
    const int64_t own = (int64_t)block_index() * PREPROCESS_THREADS + thread_index(),
                  all = (int64_t)block_count() * PREPROCESS_THREADS;
    NO_UNROLL
    for (int64_t i = own; i < quads; i += all)
        params->dq_accum.quads[i] = zeros;
    NO_UNROLL
    for (int64_t i = own; i < params->counter_count; i += all)
        params->counters[i] = 0;
}

KERNEL(KERNEL_NAME, PreprocessParams, PREPROCESS_THREADS, 5) {
    const Problem *p = &params.problem;
    /* Neighbouring warps take a token's heads, which tend to be neighbours in memory. */
    const uint32_t warp = (uint32_t)block_index() * (PREPROCESS_THREADS / WARP) + warp_index(),
                   run = quotient(warp, params.heads), entry = quotient(run, params.head_warps);
    const uint32_t own = (run - entry * params.head_warps.value) * PREPROCESS_WARP_ROWS +
                         lane_index() / PREPROCESS_ROW_LANES;
    const int32_t batch = min_i32((int32_t)entry, p->batch - 1),
                  head = (int32_t)(warp - run * p->heads),
                  row = (int32_t)min_i64(own, p->q_len - 1);
    const int64_t out_row = opaque(view_index(&p->out, batch, head, row, 0)),
                  d_out_row = opaque(view_index(&params.gradients.d_out, batch, head, row, 0));
    begin_launch(params.runs_beside);
    const float lse = row_value(&p->lse, batch, head, row),
                rest = row_value(&p->lse_rest, batch, head, row);
    float delta = lane_product(&params, out_row, d_out_row);
    clear_sums_and_counters(&params);
    UNROLL
    for (int32_t mask = 1; mask < PREPROCESS_ROW_LANES; mask *= 2)
        delta += shuffle_xor_float(delta, mask);
    if ((int32_t)entry == batch && (int32_t)own == row &&
        lane_index() % PREPROCESS_ROW_LANES == 0) {
        RowStats stats = stats_from_lse(p, batch, head, row, lse, rest);
        stats.minus_delta = row_value(&params.gradients.d_lse, batch, head, row) - delta;
        params.stats[((int64_t)batch * p->heads + head) * p->q_len + row] = stats;
    }
    end_launch(params.runs_beside);
}
