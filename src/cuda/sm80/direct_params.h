/* The arguments of the two direct kernels.
 *
 * A pair is one K/V head of one batch entry. Its rows are the queries of all heads that share it,
 * token by token, and a strip is 16 of them. Widths and tile sizes are arguments, not constants.
 *
 * Shared memory holds panels: 128 bytes of each of 16 rows, swizzled as in fragments.h. A band is
 * the panels of the same rows, one after another. */
#pragma once

#include "cuda/common/gradient_params.h"

enum { PANEL_VECTORS = 16 * 8, COLUMN_GRAIN = 32 /* products run over so many at a time */ };

typedef struct Geometry {
    int32_t warps, strips, keys; /* of a block, and of its tiles */
    int32_t slices;              /* of V_WIDTH columns; a warp holds the sums of one */
    int32_t sharers;   /* of a strip's Q K^T: its slices, or 1; of a piece's two products: 2 or 1 */
    int32_t key_warps; /* of a strip of one slice, which take its steps in turns */
    int32_t band;      /* in vectors */
    int32_t row_splits, key_splits; /* a pair has a block for each of both */
} Geometry;

typedef struct DirectParams {
    Problem problem;
    View overlay; /* the mask or the bias, if there is either, with strides in bytes */
    Geometry geometry;
    Divisor group, kv_heads, pair_blocks;
    Divisor team; /* the warps of a strip or, in the backward pass, of 16 keys */
    Range reach;  /* of the keys that a query sees, from its position */
    float scale;
} DirectParams;

typedef struct DirectBackwardParams {
    DirectParams direct; /* with d_out in place of out */
    Divisor row_splits;
    const RowStats *stats;
    View sums[3], d_bias; /* d_q, d_k and d_v, or their SplitSums */
} DirectBackwardParams;

/* Where the parts of shared memory start, in vectors. The strips' bands come first. */
typedef struct Places {
    int32_t keys, scores, stats, seen, end;
} Places;

/* Of all warps, for a step. */
SHARED_INLINE int32_t count_score_vectors(const Geometry *g, int32_t step_keys) {
    return g->warps * (WARP_ROWS * step_keys / 4);
}

/* Sharers pass their scores through a spent band of K, if they fit it. */
SHARED_INLINE bool has_score_buffers(const Geometry *g, int32_t step_keys) {
    return g->sharers > 1 && count_score_vectors(g, step_keys) > g->band;
}

/* Q; one or two stages, with bands of K and V in turn; and two buffers of partial scores. */
SHARED_INLINE Places forward_places(const Geometry *g, int32_t k_len, int32_t step_keys) {
    Places at = {g->strips * g->band};
    at.scores = at.keys + (k_len > g->keys ? 2 : 1) * (g->keys >> 3) * g->band;
    at.end = at.scores + has_score_buffers(g, step_keys) * 2 * count_score_vectors(g, step_keys);
    return at;
}

/* Q and d_out in turn; K and V in turn; each piece's d_logits and weights; RowStats; and a word of
 * seen keys for each piece. */
SHARED_INLINE Places backward_places(const Geometry *g, int32_t element_bytes) {
    const int32_t pieces = g->strips * (g->keys >> 4);
    Places at = {2 * g->strips * g->band};
    at.scores = at.keys + (g->keys >> 3) * g->band;
    at.stats = at.scores + 2 * pieces * 16 * element_bytes;
    at.seen = at.stats + g->strips * WARP_ROWS;
    at.end = at.seen + pieces / 4 + 1;
    return at;
}
