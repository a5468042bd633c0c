/* The backward pass on a GPU is two passes of one kernel, each of which sums its own rows, so that
 * no block adds to another's. The second sees the problem transposed:
 *
 *                     tiled.problem's   q    out      k    v        sums
 *   the pass for d_q                    Q    d_out    K    V        d_q
 *   for d_k and d_v                     K    V        Q    d_out    d_k, d_v
 *
 * With X = q k^T and Y = out v^T, both turn X into the weights P, and Y into d_logits. The first
 * sum is d_logits k, and the second P v. */
#ifndef RAPT_KERNELS_GRADIENT_PARAMS_H
#define RAPT_KERNELS_GRADIENT_PARAMS_H

#include "core/gradients.h"
#include "cuda/kernels/tiled_params.h"

/* A query's weights are 2^((logit - excess) * log2 e - offset). The excess is 0 unless the LSE is
 * too large to fold into the offset. */
typedef struct QueryFacts {
    alignas(16) float offset;
    float minus_delta, excess;
    uint32_t stream; /* for dropout */
} QueryFacts;

typedef struct FactsParams {
    Problem problem;
    Gradients gradients;
    QueryFacts *facts; /* (batch, heads, q_len) */
    bool in_vectors;   /* out and d_out have one 16-bit dtype, and rows of aligned vectors */
} FactsParams;

enum { FACTS_THREADS = 256, FACTS_ROW_LANES = 8 };

typedef struct GradientParams {
    TensorMap maps[4]; /* of q, out, k and v; only on Hopper */
    TiledParams tiled;
    Problem forward;
    const QueryFacts *facts;
    View sums[2], d_bias;
    int32_t pieces;     /* an item's columns are cut into pieces of V_WIDTH */
    int32_t first_item; /* of this launch */
} GradientParams;

#define MMA_GRADIENT_SHARED_BYTES(element_bytes, width, rows, keys) \
    (2 * (element_bytes) * (width) * ((rows) + (keys)) + 16 * (keys) + 48)

#endif
