/* The two products of the Hopper kernel, each as one batch.
 *
 * In a bf16x3 kernel each is a sum of six, of the pairs of parts that matter in fp32. Tensor cores
 * round sums towards zero, so the small ones come first, and a step's P V is summed by itself. */
#pragma once

#include "cuda/sm90/prefill/shared.h"

enum { WEIGHT_PARTS = BF16X3 ? FLOAT_PARTS : PRECISE ? 2 : 1 };

/* Each part but the last has the leading bits of what is left, as many as an element holds. */
DEVICE void pack_weights(uint32_t (*packed)[SCORE_COUNT / 2], float *weights) {
    UNROLL
    for (int32_t part = 0; part < WEIGHT_PARTS; part++) {
        const uint32_t kept = part == WEIGHT_PARTS - 1        ? ~0U
                              : ELEMENT_DTYPE == RAPT_FLOAT16 ? ~0x1fffU
                                                              : ~0xffffU;
        UNROLL
        for (int32_t i = 0; i < SCORE_COUNT; i += 2) {
            const float even = float_from_bits(bits_of_float(weights[i]) & kept);
            const float odd = float_from_bits(bits_of_float(weights[i + 1]) & kept);
            packed[part][i / 2] = pack_elements(even, odd);
            weights[i] -= even;
            weights[i + 1] -= odd;
        }
    }
    UNROLL
    for (int32_t part = 0; part < WEIGHT_PARTS; part++)
        pin_words(packed[part], SCORE_COUNT / 2);
}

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

/* The same from registers, which spares shared memory a third of that product's reads. */
DEVICE void start_held_query_keys(float *scores, uint32_t *q, const Vector *k) {
    pin_words(q, QK_WIDTH / 4);
    wgmma_fence();
    UNROLL
    for (int32_t i = 0; i < QK_WIDTH / 16; i++)
        wgmma_held(TILE_KEYS, scores, q + 4 * i,
                   descriptor(operand_at(k) + i / 4 * TILE_KEYS * ROW_VECTORS + i % 4 * 2), i > 0);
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
