/* From a row's finished softmax totals to its LSE and the factor that normalises its output. */
#pragma once

#include "core/problem.h"
#include "cuda/runtime/types.h"

typedef struct Normaliser {
    float factor;
    float top, sum; /* the LSE is top + log(sum) */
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
    const Normaliser result = {share * p->kept_scale * fast_reciprocal(sum), maximum, sum};
    return result;
}

/* What a part of a row's keys counts for in the whole. A part that saw no key has a sum of 0 and
 * values of 0. */
DEVICE float share_of(float part_maximum, float maximum, float log2_unit) {
    return part_maximum == maximum ? 1 : fast_exp2((part_maximum - maximum) * log2_unit);
}

DEVICE uint16_t round_to(int32_t dtype, float x) {
    return dtype == RAPT_FLOAT16 ? round_to_f16(x) : round_to_bf16(x);
}

/* A faster store_float, for any dtype but fp64. */
DEVICE void store_rounded(const View *view, int64_t index, float x) {
    if (view->dtype == RAPT_FLOAT32)
        ((float *)view->data)[index] = x;
    else
        ((uint16_t *)view->data)[index] = round_to(view->dtype, x);
}

/* Of a row that has `columns` left, and `at_once` if the view takes_four_elements. */
DEVICE void store_four(const View *view, int64_t index, int32_t columns, bool at_once,
                       const float *x) {
    if (!at_once) {
        UNROLL
        for (int32_t i = 0; i < 4; i++)
            if (i < columns) store_rounded(view, index + i * view->stride[COLUMN], x[i]);
        return;
    }
    FourElements four = {{0}};
    UNROLL
    for (int32_t i = 0; i < 4; i++)
        four.pair[i / 2] |= (uint32_t)round_to(view->dtype, x[i]) << i % 2 * 16;
    *(FourElements *)((uint16_t *)view->data + index) = four;
}

DEVICE void store_lse(const Problem *p, const Sequence *sequence, int32_t head, int32_t position,
                      Normaliser total) {
    if (p->lse.dtype || p->lse_rest.dtype)
        store_row_lse(p, sequence->q_batch, head, sequence->q_start + position, total.top,
                      fast_log2(total.sum) * LN_2);
}
