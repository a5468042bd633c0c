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

/* Floats order as their bits do unless all are negative, and one instruction takes the largest of
 * three integers. */
DEVICE float larger(float a, float b, bool as_integers) {
    if (!as_integers) return fmaxf(a, b);
    return float_from_bits(max_i32((int32_t)bits_of_float(a), (int32_t)bits_of_float(b)));
}

/* The rows' maxima, with a step's scores. */
typedef struct Maxima {
    float value[2];
    float offset[2]; /* in powers of two; 0 if the maximum was taken off the scores instead */
    bool are_usual;  /* none in the warp is negative or huge */
} Maxima;

/* With `as_integers`, the result holds only if it is usual. */
DEVICE Maxima find_maxima(const Totals *totals, const float *scores, float log2_unit,
                          bool as_integers) {
    Maxima m;
    bool is_usual = true;
    UNROLL
    for (int32_t row = 0; row < 2; row++) {
        const float *own = scores + 2 * row;
        float peaks[2] = {totals->maximum[row], larger(own[0], own[1], as_integers)};
        UNROLL
        for (int32_t i = 1; i < SCORE_COUNT / 4; i++)
            peaks[(i + 1) % 2] = larger(larger(peaks[(i + 1) % 2], own[4 * i], as_integers),
                                        own[4 * i + 1], as_integers);
        m.value[row] = quad_maximum(larger(peaks[0], peaks[1], as_integers));
        m.offset[row] = m.value[row] * log2_unit;
        is_usual &= m.offset[row] >= 0 && m.offset[row] <= LARGEST_FOLDED_OFFSET;
    }
    m.are_usual = !warp_any(!is_usual);
    return m;
}

/* For any scores. A maximum that is too large to fold into an offset is taken off them. */
DEVICE Maxima settle_maxima(const Totals *totals, float *scores, float log2_unit) {
    Maxima m = find_maxima(totals, scores, log2_unit, false);
    float excess[2];
    UNROLL
    for (int32_t row = 0; row < 2; row++) {
        const bool folds = fabsf(m.offset[row]) <= LARGEST_FOLDED_OFFSET;
        excess[row] = folds || m.value[row] == -INFINITY ? 0 : m.value[row];
        if (!folds) m.offset[row] = 0;
    }
    if (!warp_any(excess[0] != 0 || excess[1] != 0)) return m;
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++)
        scores[i] -= excess[row_of(i)];
    return m;
}

/* Turns scores into weights, and decays what was summed so far. A row's largest weight is exactly
 * 1, so rounding spares the one that matters most. */
DEVICE void weigh_scores(float *scores, float *values, Totals *totals, Maxima m, float log2_unit) {
    float decay[2];
    const bool grew = m.value[0] > totals->maximum[0] || m.value[1] > totals->maximum[1];
    UNROLL
    for (int32_t row = 0; row < 2; row++) {
        /* fminf turns the NaN of a row that has seen no key into 0. */
        decay[row] = fast_exp2(fminf((totals->maximum[row] - m.value[row]) * log2_unit, 0));
        totals->maximum[row] = m.value[row];
        totals->sum[row] *= decay[row];
    }
    /* A branch keeps these products from hiding among the exponentials, so it pays only for many.
     */
    if (VALUE_COUNT <= SCORE_COUNT || warp_any(grew)) {
        UNROLL
        for (int32_t i = 0; i < VALUE_COUNT; i++)
            values[i] *= decay[row_of(i)];
    }
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++) {
        scores[i] = fast_exp2(fmaf(scores[i], log2_unit, -m.offset[row_of(i)]));
        totals->sum[row_of(i)] += scores[i];
    }
}
