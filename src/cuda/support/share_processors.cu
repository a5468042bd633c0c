/* Decides how many multiprocessors prefill in a mixed step, and clears their counter. The others
 * decode meanwhile, so that arithmetic overlaps reading. One block adds up the lengths. */
#include "cuda/common/lanes.h"
#include "cuda/support/params.h"

enum { TILES, PREFILL_TIME, DECODE_TIME, SUMS, WARPS = SHARE_THREADS / WARP };

DEVICE float count_keys(const Problem *p, const Sequence *s, int32_t query) {
    const Range keys = visible_keys(p, s, query, query);
    return (float)(keys.end - keys.begin);
}

DEVICE void add_sequence(float *sums, const ShareParams *params, int32_t index) {
    const Problem *p = &params->whole;
    const Sequence s = sequence_at(p, index);
    if (!s.q_len) return;
    const float keys = 0.5F * (count_keys(p, &s, 0) + count_keys(p, &s, s.q_len - 1));
    const float tiles = (float)ceil_div(s.q_len, params->tile_rows) * (float)p->heads;
    if (s.q_len <= params->most_short_queries) {
        sums[DECODE_TIME] += keys * params->decoded_key_time;
        return;
    }
    sums[TILES] += tiles;
    sums[PREFILL_TIME] += tiles * (params->tile_time + keys * params->prefilled_key_time);
}

KERNEL(KERNEL_NAME, ShareParams, SHARE_THREADS, 1) {
    float(*of_warps)[SUMS] = (float(*)[SUMS])shared_memory(), sums[SUMS] = {0};
    begin_launch(false);
    for (int32_t i = thread_index(); i < params.whole.sequences; i += SHARE_THREADS)
        add_sequence(sums, &params, i);
    UNROLL
    for (int32_t i = 0; i < SUMS; i++) {
        UNROLL
        for (int32_t mask = 1; mask < WARP; mask *= 2)
            sums[i] += shuffle_xor_float(sums[i], mask);
        if (lane_index() == 0) of_warps[warp_index()][i] = sums[i];
    }
    sync_block();
    if (thread_index()) return;
    UNROLL
    for (int32_t i = SUMS; i < WARPS * SUMS; i++)
        sums[i % SUMS] += of_warps[i / SUMS][i % SUMS];
    /* Prefills get whole rounds that end a little before the step can. One that ended later would
     * leave the GPU idle, whereas decoding takes over the multiprocessors that become free. */
    const float step_time =
        fmaxf(sums[DECODE_TIME], sums[PREFILL_TIME] / (float)params.processors +
                                     params.bus_filling_share * sums[DECODE_TIME]);
    const float rounds = floorf(step_time * sums[TILES] / fmaxf(sums[PREFILL_TIME], 1));
    params.counter[0] = 0;
    params.counter[1] =
        (int32_t)fminf(fmaxf(ceilf(sums[TILES] / fmaxf(rounds, 1)), 1), (float)params.processors);
}
