/* Keys that none of a tile's rows sees. Their scores are replaced, but their weights of 0 still
 * multiply rows of V, and of K for dQ, and 0 * NaN is NaN. So such rows are taken as zeros.
 * `key` counts from the start of the key tile. */
#ifndef RAPT_CPU_KERNELS_HIDDEN_KEYS_H
#define RAPT_CPU_KERNELS_HIDDEN_KEYS_H

#include "cpu/kernels/work.h"

static inline bool has_overlay(const Problem *p) { return p->mask.dtype || p->bias.dtype; }

/* Whether the mask and the bias hide a key from all the tile's rows whose bounds admit it. */
static inline bool is_hidden(const Work *w, int32_t key) {
    const Problem *p = w->problem;
    const View *mask = &p->mask, *bias = &p->bias;
    const Sequence *s = &w->sequence;
    const int32_t batch = s->q_batch, column = s->k_start + w->first_key + key;
    const int32_t heads = mask->stride[HEAD] || bias->stride[HEAD] ? w->heads : 1;
    const int64_t facing = (int64_t)w->first_key + key - s->shift; /* the query at this key */
    const int64_t first = max_i64(facing - p->right, w->first_position);
    int64_t last = min_i64(facing + p->left, w->last_position);
    if (!mask->stride[ROW] && !bias->stride[ROW]) last = min_i64(last, first);
    for (int64_t row = s->q_start + first; row <= s->q_start + last; row++)
        for (int32_t head = w->first_head; head < w->first_head + heads; head++)
            if ((!mask->dtype || load_bool(mask, view_index(mask, batch, head, row, column))) &&
                (!bias->dtype ||
                 load_float(bias, view_index(bias, batch, head, row, column)) != -INFINITY))
                return false;
    return true;
}

/* For whole vectors of floats or, with `pairs`, of words that hold two bf16. */
SIMD bool is_finite(const float *row, int32_t words, bool pairs) {
    Floats zeros = splat(0);
    for (int32_t i = 0; i < words; i += LANES) {
        const Floats x = load(row + i);
        zeros = multiply_add(x, splat(0), zeros);
        if (pairs) zeros = multiply_add((Floats)((Words)x << 16), splat(0), zeros);
    }
    return !any_lane(zeros != 0);
}

/* For a staged row. A finite one does no harm, and is told much sooner than a hidden one. */
SIMD void clear_if_hidden(const Work *w, int32_t key, float *row, int32_t words, bool pairs) {
    if (!is_finite(row, words, pairs) && is_hidden(w, key))
        memset(row, 0, round_up(words, LANES) * sizeof *row);
}

#endif
