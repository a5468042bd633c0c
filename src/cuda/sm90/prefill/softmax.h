/* The softmax of the Hopper kernel, which lets a row's maximum lag by up to SLACK powers of two.
 * Most steps therefore never look for their peaks: they weigh the scores against the old maximum,
 * and their sums show whether that was safe. A miss is weighed again. After a few, the rest of the
 * work tile looks first. That gives the same bits, so no row's result depends on another row. */
#pragma once

#include "cuda/common/softmax.h"

/* bfloat16 weights have the range of fp32, but the sums need room too, and a large exponent would
 * cost precise weights their last bits. */
enum {
    HAS_RANGE = ELEMENT_DTYPE == RAPT_BFLOAT16 && !PRECISE && !BF16X3,
    SLACK = HAS_RANGE ? 60
            : BF16X3  ? 12
                      : 15,
    MOST_MISSES = HAS_RANGE ? 2 : 1
};

typedef struct Softmax {
    Totals totals;
    float offsets[2];
    float tile_sums[2]; /* not yet in the totals */
    int32_t misses;
    bool is_sure;     /* this step cannot miss, and the next must be prepared */
    bool is_unfolded; /* some row of the warp is; see raise_maxima */
    bool missed;      /* this step's weights were too large */
} Softmax;

/* From a work tile's first scores. With nothing to decay, this is much shorter than look_at_peaks.
 */
DEVICE Softmax start_softmax(const float *scores, float log2_unit) {
    Softmax s = {no_totals()};
    float peaks[2];
    bool is_unfolded = false;
    find_peaks(peaks, scores);
    UNROLL
    for (int32_t row = 0; row < 2; row++) {
        s.totals.maximum[row] = fmaxf(quad_maximum(peaks[row]), -INFINITY); /* never NaN */
        s.offsets[row] = s.totals.maximum[row] * log2_unit;
        is_unfolded |= !folds(s.totals.maximum[row], log2_unit);
    }
    s.is_unfolded = warp_any(is_unfolded);
    return s;
}

/* Raises the maxima that lag too far, unless the step may go on without looking. */
DEVICE void look_at_peaks(Softmax *s, float *scores, float *values, float log2_unit) {
    s->misses += s->missed;
    s->is_sure = s->missed || s->misses >= MOST_MISSES;
    if (!s->is_sure && !s->is_unfolded) return;
    float peaks[2];
    find_peaks(peaks, scores);
    const float excess = fmaxf(peaks[0] - s->totals.maximum[0], peaks[1] - s->totals.maximum[1]);
    if (!s->is_unfolded && !warp_any(excess * log2_unit > SLACK)) return;
    const Raise raise = raise_maxima(&s->totals, scores, peaks, log2_unit, SLACK);
    s->offsets[0] = raise.offset[0];
    s->offsets[1] = raise.offset[1];
    s->is_unfolded = raise.is_unfolded;
    s->is_sure |= raise.is_unfolded;
    if (warp_any(raise.grew)) decay_values(values, raise.decay);
}

DEVICE void take_weights(Softmax *s, float *weights, const float *scores, float log2_unit) {
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++) {
        float *sum = &s->tile_sums[row_of(i)];
        weights[i] = fast_exp2(fmaf(scores[i], log2_unit, -s->offsets[row_of(i)]));
        *sum = column_of(i) ? *sum + weights[i] : weights[i];
    }
}

/* Returns false for a miss. Its limit is a little low, so that it catches any peak above SLACK. */
DEVICE bool accept_weights(Softmax *s) {
    const float sum = fmaxf(s->tile_sums[0], s->tile_sums[1]);
    s->missed = warp_any(sum > 0.99F * (float)(1LL << SLACK)) && !s->is_sure;
    if (s->missed) return false;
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
