/* The softmax of the Hopper kernel, which does not look for a tile's maximum. It weighs the scores
 * against the maximum that a row has, and starts again only if the weights come out too large. No
 * row's result depends on another row. */
#ifndef RAPT_CUDA_SM90_PREFILL_SOFTMAX_H
#define RAPT_CUDA_SM90_PREFILL_SOFTMAX_H

#include "cuda/common/softmax.h"

/* For one thread's part of one row of a tile. It is well inside the range of fp16. */
#define LARGEST_TILE_SUM 4096.0F

typedef struct Softmax {
    Totals totals;
    float offsets[2];   /* the maxima in powers of two, or 0 if they are not settled */
    float tile_sums[2]; /* not yet in the totals */
    bool unsettled;     /* some row of the warp is */
    bool overflowed;    /* so did some tile sum */
} Softmax;

/* A maximum that is -inf or huge cannot be folded into an offset. It is found anew for each tile.
 */
DEVICE bool is_settled(float maximum, float log2_unit) {
    return fabsf(maximum * log2_unit) <= LARGEST_FOLDED_OFFSET;
}

/* From a work tile's first scores. With nothing to decay, this is much shorter than raise_maxima.
 */
DEVICE Softmax start_softmax(const float *scores, float log2_unit) {
    Softmax s = {no_totals()};
    float peaks[2];
    find_peaks(peaks, scores);
    UNROLL
    for (int32_t row = 0; row < 2; row++) {
        s.totals.maximum[row] = fmaxf(quad_maximum(peaks[row]), -INFINITY); /* never NaN */
        s.offsets[row] = s.totals.maximum[row] * log2_unit;
        s.unsettled |= !is_settled(s.totals.maximum[row], log2_unit);
    }
    s.unsettled = warp_any(s.unsettled);
    return s;
}

/* For the rows that overflowed, or else for those that are not settled. Huge maxima are taken off
 * the scores. The values summed so far must be multiplied by `decay`. */
DEVICE void raise_maxima(Softmax *s, float *scores, float log2_unit, float *decay) {
    float peaks[2], excess[2];
    bool unsettled = false;
    find_peaks(peaks, scores);
    UNROLL
    for (int32_t row = 0; row < 2; row++) {
        const float old = s->totals.maximum[row], peak = quad_maximum(peaks[row]);
        const bool chosen = s->overflowed ? quad_maximum(s->tile_sums[row]) > LARGEST_TILE_SUM
                                          : !is_settled(old, log2_unit);
        const bool grows = chosen && peak > old;
        const float maximum = s->totals.maximum[row] = grows ? peak : old;
        const bool settled = is_settled(maximum, log2_unit);
        decay[row] = grows ? fast_exp2((old - peak) * log2_unit) : 1;
        s->totals.sum[row] *= decay[row];
        s->offsets[row] = settled ? maximum * log2_unit : 0;
        excess[row] = settled || !chosen || maximum == -INFINITY ? 0 : maximum;
        unsettled |= !settled;
    }
    s->unsettled = warp_any(unsettled);
    if (!s->unsettled) return;
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++)
        scores[i] -= excess[row_of(i)];
}

DEVICE void take_weights(Softmax *s, float *weights, const float *scores, float log2_unit) {
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++) {
        float *sum = &s->tile_sums[row_of(i)];
        weights[i] = fast_exp2(fmaf(scores[i], log2_unit, -s->offsets[row_of(i)]));
        *sum = column_of(i) ? *sum + weights[i] : weights[i];
    }
}

/* Returns false if the weights overflowed. */
DEVICE bool accept_weights(Softmax *s) {
    s->overflowed = warp_any(fmaxf(s->tile_sums[0], s->tile_sums[1]) > LARGEST_TILE_SUM);
    if (s->overflowed) return false;
    s->totals.sum[0] += s->tile_sums[0];
    s->totals.sum[1] += s->tile_sums[1];
    return true;
}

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

#endif
