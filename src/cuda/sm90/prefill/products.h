/* The two products of the Hopper kernel, each as one batch.
 *
 * In a bf16x3 kernel each is a sum of six, of the pairs of parts that matter in fp32. Tensor cores
 * round sums towards zero, so the small ones come first, and a step's P V is summed by itself. */
#pragma once

#include "cuda/sm90/prefill/shared.h"
#include "cuda/sm90/prefill/softmax.h"

DEVICE void start_query_keys(float *scores, const Vector *q, const Vector *k) {
    enum { Q_PART = Q_BYTES / PARTS / sizeof(Vector), K_PART = K_BYTES / PARTS / sizeof(Vector) };
    wgmma_fence();
    UNROLL
    for (int32_t order = PARTS - 1; order >= 0; order--) {
        UNROLL
        for (int32_t part = 0; part <= order; part++)
            start_row_products(scores, q + part * Q_PART, k + (order - part) * K_PART,
                               order < PARTS - 1 || part > 0);
    }
    wgmma_commit();
}

DEVICE void start_weighted_values(float *sums, uint32_t (*weights)[SCORE_COUNT / 2],
                                  const Vector *v, bool accumulate) {
    enum { V_PART = V_BYTES / PARTS / sizeof(Vector) };
    pin_registers(sums, VALUE_COUNT);
    wgmma_fence();
    UNROLL
    for (int32_t order = WEIGHT_PARTS - 1; order >= 0; order--) {
        UNROLL
        for (int32_t part = 0; part <= order && part < PARTS; part++)
            start_weighted_rows(sums, weights[order - part], v + part * V_PART,
                                accumulate || order < WEIGHT_PARTS - 1 || part > 0);
    }
    wgmma_commit();
}
