/* Keys that none of a tile's rows sees. Their scores are replaced, but their weights of 0 still
 * multiply rows of V, and of K for dQ, and 0 * NaN is NaN. So such rows are taken as zeros.
 * `key` counts from the start of the key tile. */
#pragma once

#include "cpu/kernels/work.h"

static inline bool reaches_tree(const Work *w) {
    const int32_t end = w->problem->indices.dtype ? w->sequence.k_len : w->first_key + w->key_count;
    return end > first_tree_key(w->problem, &w->sequence);
}

static inline bool has_dense_overlay(const Work *w) {
    return w->problem->mask.dtype || w->problem->bias.dtype || reaches_tree(w);
}

static inline bool has_overlay(const Work *w) {
    return has_dense_overlay(w) || w->problem->block_mask.dtype;
}

static inline bool is_hidden(const Work *w, int32_t key) {
    return is_key_hidden(w->problem, &w->sequence, w->sequence_index,
                         (Range){w->first_position, w->last_position + 1},
                         (Range){w->first_head, w->first_head + w->heads},
                         key_in_sequence(w, w->first_key + key));
}

/* For whole vectors of floats or, with `pairs`, of words that hold two bf16. */
SIMD bool is_finite(const void *row, int32_t words, bool pairs) {
    Floats zeros = splat(0);
    for (int32_t i = 0; i < words; i += LANES) {
        const Floats x = load((const char *)row + i * sizeof(float));
        zeros = multiply_add(x, splat(0), zeros);
        if (pairs) zeros = multiply_add((Floats)((Words)x << 16), splat(0), zeros);
    }
    return !any_lane(zeros != 0);
}

/* A finite row does no harm, and is told much sooner than a hidden one. */
SIMD bool must_clear(const Work *w, int32_t key, const void *row, int32_t words, bool pairs) {
    return !is_finite(row, words, pairs) && is_hidden(w, key);
}

SIMD void clear_if_hidden(const Work *w, int32_t key, float *row, int32_t words, bool pairs) {
    if (must_clear(w, key, row, words, pairs)) memset(row, 0, round_up(words, LANES) * sizeof *row);
}
