/* The online softmax of a thread's two rows. */
#ifndef RAPT_CUDA_COMMON_SOFTMAX_H
#define RAPT_CUDA_COMMON_SOFTMAX_H

#include "cuda/common/rows.h"

/* A row keeps its old maximum until a score beats it by this many powers of two, so that most
 * tiles need no rescaling. Weights then stay well inside the range of fp16. */
#define MAXIMUM_SLACK 8.0F

typedef struct Totals {
    float maximum[2];
    float sum[2]; /* of this thread's columns only */
} Totals;

DEVICE Totals no_totals(void) {
    const Totals totals = {{-INFINITY, -INFINITY}, {0, 0}};
    return totals;
}

/* The maximum, and the sum over all the row's columns. */
DEVICE FloatPair row_total(const Totals *totals, int32_t row) {
    const FloatPair total = {{totals->maximum[row], quad_sum(totals->sum[row])}};
    return total;
}

/* Of this thread's columns. */
DEVICE void find_peaks(float *peak, const float *scores) {
    float peaks[2][2] = {{scores[0], scores[1]}, {scores[2], scores[3]}};
    UNROLL
    for (int32_t i = 4; i < SCORE_COUNT; i++)
        peaks[row_of(i)][i % 2] = fmaxf(peaks[row_of(i)][i % 2], scores[i]);
    peak[0] = fmaxf(peaks[0][0], peaks[0][1]);
    peak[1] = fmaxf(peaks[1][0], peaks[1][1]);
}

/* Raises the maxima to cover the scores. If it returns true, which it does for a whole warp or not
 * at all, the values summed so far must be multiplied by `decay`. No row depends on another. */
DEVICE bool cover_scores(float *scores, Totals *totals, float log2_unit, float *offset,
                         float *decay) {
    float peak[2];
    find_peaks(peak, scores);
    bool rare = false;
    UNROLL
    for (int32_t row = 0; row < 2; row++) {
        offset[row] = totals->maximum[row] * log2_unit;
        rare |= (peak[row] - totals->maximum[row]) * log2_unit > MAXIMUM_SLACK;
        rare |= fabsf(offset[row]) > LARGEST_FOLDED_OFFSET;
    }
    rare = warp_any(rare);
    if (rare) {
        float excess[2];
        UNROLL
        for (int32_t row = 0; row < 2; row++) {
            const float old = totals->maximum[row], highest = quad_maximum(peak[row]);
            const bool grows = (highest - old) * log2_unit > MAXIMUM_SLACK;
            const float maximum = grows ? highest : old;
            decay[row] = grows ? fast_exp2((old - highest) * log2_unit) : 1;
            totals->maximum[row] = maximum;
            totals->sum[row] *= decay[row];
            offset[row] = maximum * log2_unit;
            const bool folds = fabsf(offset[row]) <= LARGEST_FOLDED_OFFSET;
            excess[row] = folds || maximum == -INFINITY ? 0 : maximum;
            if (!folds) offset[row] = 0;
        }
        if (warp_any(excess[0] != 0 || excess[1] != 0)) {
            UNROLL
            for (int32_t i = 0; i < SCORE_COUNT; i++)
                scores[i] -= excess[row_of(i)];
        }
    }
    return rare;
}

/* Turns scores into weights, and returns what cover_scores does. */
DEVICE bool weigh_scores(float *scores, Totals *totals, float log2_unit, float *decay) {
    float offset[2];
    const bool decays = cover_scores(scores, totals, log2_unit, offset, decay);
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++) {
        scores[i] = fast_exp2(fmaf(scores[i], log2_unit, -offset[row_of(i)]));
        totals->sum[row_of(i)] += scores[i];
    }
    return decays;
}

DEVICE void decay_values(float *values, const float *decay) {
    UNROLL
    for (int32_t i = 0; i < VALUE_COUNT; i++)
        values[i] *= decay[row_of(i)];
}

#endif
