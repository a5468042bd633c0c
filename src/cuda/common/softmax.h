/* The online softmax of a thread's two rows. */
#pragma once

#include "cuda/common/rows.h"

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

/* A maximum that is -inf or huge cannot be folded into an offset in powers of two. */
DEVICE bool folds(float maximum, float log2_unit) {
    return fabsf(maximum * log2_unit) <= LARGEST_FOLDED_OFFSET;
}

typedef struct Raise {
    float decay[2];  /* of the values summed so far */
    float offset[2]; /* the maximum in powers of two; 0 if it was taken off the scores instead */
    bool grew, is_unfolded; /* in some row of this thread; in some row of the warp */
} Raise;

/* Raises the maximum of each row whose peak beats it by more than `slack` powers of two. No row
 * depends on another. */
DEVICE Raise raise_maxima(Totals *totals, float *scores, const float *peaks, float log2_unit,
                          float slack) {
    Raise raise = {{0}};
    float excess[2];
    UNROLL
    for (int32_t row = 0; row < 2; row++) {
        const float old = totals->maximum[row], peak = quad_maximum(peaks[row]);
        const bool grows = (peak - old) * log2_unit > slack;
        const float maximum = totals->maximum[row] = grows ? peak : old;
        const bool folded = folds(maximum, log2_unit);
        raise.decay[row] = grows ? fast_exp2((old - peak) * log2_unit) : 1;
        raise.offset[row] = folded ? maximum * log2_unit : 0;
        raise.grew |= grows;
        raise.is_unfolded |= !folded;
        totals->sum[row] *= raise.decay[row];
        excess[row] = folded || maximum == -INFINITY ? 0 : maximum;
    }
    raise.is_unfolded = warp_any(raise.is_unfolded);
    if (!warp_any(excess[0] != 0 || excess[1] != 0)) return raise;
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++)
        scores[i] -= excess[row_of(i)];
    return raise;
}

DEVICE void decay_values(float *values, const float *decay) {
    UNROLL
    for (int32_t i = 0; i < VALUE_COUNT; i++)
        values[i] *= decay[row_of(i)];
}

/* Turns scores into weights. A row's largest is exactly 1, so rounding spares the one that matters
 * most. */
DEVICE void weigh_scores(float *scores, float *values, Totals *totals, float log2_unit) {
    float peaks[2];
    find_peaks(peaks, scores);
    const Raise raise = raise_maxima(totals, scores, peaks, log2_unit, 0);
    decay_values(values, raise.decay);
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++) {
        scores[i] = fast_exp2(fmaf(scores[i], log2_unit, -raise.offset[row_of(i)]));
        totals->sum[row_of(i)] += scores[i];
    }
}
