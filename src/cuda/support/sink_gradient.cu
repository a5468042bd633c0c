/* Sums d_sinks from the RowStats, with a block for each of its elements. */
#include "cuda/common/gradient_params.h"
#include "cuda/common/lanes.h"

KERNEL(KERNEL_NAME, PreprocessParams, PREPROCESS_THREADS, 1) {
    const Problem *p = &params.problem;
    const View *d_sinks = &params.gradients.d_sinks;
    double *sums = (double *)shared_memory(), sum = 0;
    pdl_wait();
    for (int32_t head = block_index(); head < p->heads; head += block_count()) {
        const float sink = load_float(&p->sinks, head * p->sinks.stride[HEAD]);
        for (int64_t i = thread_index(); i < (int64_t)p->batch * p->q_len;
             i += PREPROCESS_THREADS) {
            const RowStats stats =
                params.stats[(i / p->q_len * p->heads + head) * p->q_len + i % p->q_len];
            sum += fast_exp2(fmaf(sink - stats.excess, LOG2_E, -stats.offset)) * stats.minus_delta;
        }
    }
    sums[thread_index()] = sum;
    sync_block();
    if (thread_index()) return;
    for (int32_t i = 1; i < PREPROCESS_THREADS; i++)
        sum += sums[i];
    store_double(d_sinks, block_index() * d_sinks->stride[HEAD], sum);
}
