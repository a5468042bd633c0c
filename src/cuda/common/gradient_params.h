/* The backward pass on a GPU is two passes of one kernel, each of which sums its own rows, so that
 * no block adds to another's. The second sees the problem transposed:
 *
 *                     tiled.problem's   q    out      k    v        sums
 *   the pass for d_q                    Q    d_out    K    V        d_q
 *   for d_k and d_v                     K    V        Q    d_out    d_k, d_v
 *
 * With X = q k^T and Y = out v^T, both turn X into the weights P, and Y into d_logits. The first
 * sum is d_logits k, and the second P v.
 *
 * A fused kernel is the second pass alone, which also adds to d_q's DqAccum. That saves two of
 * the seven products, but the order of those additions varies.
 *
 * A pass with too few work tiles to fill the GPU splits each, over its group's heads and then over
 * its steps. Each split stores its own fp32 sums, which backward_postprocess adds in order. */
#pragma once

#include "core/gradients.h"
#include "cuda/common/params.h"

/* A query's weights are 2^((logit - excess) * log2 e - offset). The excess is 0 unless the LSE is
 * too large to fold into the offset. */
typedef struct RowStats {
    alignas(16) float offset;
    float minus_delta, excess;
    uint32_t stream; /* for dropout */
} RowStats;

/* The unscaled d_q, as a tile for each query slot of each (batch, head) pair. A tile is two 64 x 64
 * blocks, and a block is four warps' wgmma accumulators: quad i of lane l lies at 32 i + l. */
typedef struct DqAccum {
    FloatQuad *quads; /* NULL unless the kernel is fused */
    int32_t rows, slots;
} DqAccum;

enum { DQ_TILE_SUMS = 2 * 64 * 64, POSTPROCESS_THREADS = DQ_TILE_SUMS / 16 };

/* Blocks with uneven work tiles drift apart over the heads of a group, and then need more queries
 * and DqAccum than the L2 cache holds. So the heads are cut into legs, each with work tiles of its
 * own, and a leg adds the previous one's sums to its own. */
typedef struct Relay {
    FloatQuad *sums;    /* for each warp of each work tile, as its accumulators lie */
    uint32_t *finished; /* legs, likewise */
    int32_t legs;
} Relay;

/* The sums of each split of one gradient, in dense rows of whole quads. */
typedef struct SplitSums {
    FloatQuad *sums;       /* NULL if its pass is not split */
    int32_t splits, quads; /* of each split */
    Divisor row_quads, rows, heads;
} SplitSums;

/* A thread adds up one quad. */
SHARED_INLINE int32_t count_split_blocks(const SplitSums *s) {
    return (s->quads + POSTPROCESS_THREADS - 1) / POSTPROCESS_THREADS;
}

/* For the small kernels before and after the passes. */
typedef struct PreprocessParams {
    Problem problem;
    Gradients gradients;
    RowStats *stats; /* (batch, heads, q_len) */
    DqAccum dq_accum;
    SplitSums split_sums[3]; /* of d_q, d_k and d_v */
    int32_t *counters;       /* to clear: one for each pass, and then a Relay's */
    int32_t counter_count;
    Divisor heads, head_warps; /* the second counts the warps that take one head's rows */
    bool in_vectors;           /* out and d_out have one dtype, and aligned rows of 8 n elements */
    bool d_q_in_vectors;
    bool runs_beside; /* the launches that prepare masks */
} PreprocessParams;

enum { PREPROCESS_THREADS = 256, PREPROCESS_ROW_LANES = 8, PREPROCESS_WARP_ROWS = 4 };

typedef struct GradientParams {
    TensorMap maps[4]; /* of q, out, k and v; only on Hopper */
    TensorMap sum_maps[2], bias_map;
    bool has_sum_map[2], has_bias_map;
    bool runs_beside; /* the other pass */
    TiledParams tiled;
    Problem forward;
    const RowStats *stats;
    DqAccum dq_accum;
    Relay relay;
    View sums[2], d_bias;
    int32_t column_slices; /* of a work tile: V_WIDTH columns each or, on Hopper, d_k and d_v */
    int32_t splits, step_splits, split_heads; /* of a work tile, in all and of one head; in each */
    int32_t first_work;                       /* of this launch */
} GradientParams;
