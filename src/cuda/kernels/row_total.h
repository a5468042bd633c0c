/* From a row's finished softmax totals to its LSE and the factor that normalises its output. */
#ifndef RAPT_KERNELS_ROW_TOTAL_H
#define RAPT_KERNELS_ROW_TOTAL_H

#include "core/problem.h"
#include "cuda/kernels/types.h"

typedef struct Normaliser {
    float factor, lse;
} Normaliser;

/* `maximum` is a logit, and `sum` the sum of exp(logit - maximum); 0 if the row sees no key. */
DEVICE Normaliser normalise(const Problem *p, int32_t head, float maximum, float sum) {
    float share = 1;
    if (p->sinks.dtype) {
        const float sink = load_float(&p->sinks, head * p->sinks.stride[HEAD]);
        if (sink != -INFINITY) {
            const float top = fmaxf(maximum, sink);
            share = fast_exp2((maximum - top) * LOG2_E);
            sum = fmaf(sum, share, sink == top ? 1 : fast_exp2((sink - top) * LOG2_E));
            maximum = top;
        }
    }
    const Normaliser result = {share * fast_reciprocal(sum), fmaf(fast_log2(sum), LN_2, maximum)};
    return result;
}

#endif
