/* The fifth product, by which the pass for d_k and d_v also gives d_q.
 *
 * Each consumer puts its keys' rows of d_logits^T into one of two tiles, in its turn. In its
 * next turn it multiplies half of d_logits K over all the keys, and adds that to the
 * DqAccum. So the turns alone guard the tiles. */
#pragma once

#include "cuda/common/gradients.h"
#include "cuda/sm90/pipeline.h"

/* Of a consumer's block, which has 64 queries. */
#if TILE_KEYS * QK_WIDTH == 64 * 64
#define BLOCK_COLUMNS 32
#else
#define BLOCK_COLUMNS 64
#endif

enum {
    STEP_SUMS = TILE_KEYS * QK_WIDTH, /* a DqAccum's tile, or half of one */
    BLOCK_SUMS = BLOCK_COLUMNS / 2,
    DQ_TILE_ROWS = DQ_TILE_SUMS / QK_WIDTH,
    SLAB_VECTORS = TILE_ROWS * ROW_VECTORS,
    LOGIT_STAGES = 2,
    LOGIT_VECTORS = FUSED ? TILE_KEYS / SLAB_COLUMNS * SLAB_VECTORS : 32, /* two make 1,024 bytes */
};

static_assert(!FUSED || (TILE_KEYS % 64 == 0 && STEP_SUMS <= (int)DQ_TILE_SUMS && CONSUMERS == 2),
              "each consumer must get one block");

/* NULL for a step that is not live. */
DEVICE FloatQuad *find_dq_accum(const GradientParams *params, const WorkTile *work, Step step) {
    const Problem *p = &params->forward;
    const uint32_t pair = work->sequence.k_batch * p->heads + work->head;
    const uint32_t first = p->q_offsets.dtype ? (uint32_t)work->sequence.k_start / DQ_TILE_ROWS +
                                                    work->sequence_index + 1
                                              : 0;
    const uint64_t tile =
        pair * params->dq_accum.slots + first + (uint32_t)step.first_key / DQ_TILE_ROWS;
    FloatQuad *quads = params->dq_accum.quads + tile * (DQ_TILE_SUMS / 4);
    return step.flags & STEP_LIVE
               ? quads + (TILE_KEYS < DQ_TILE_ROWS
                              ? (uint32_t)step.first_key % DQ_TILE_ROWS * QK_WIDTH / 4
                              : 0)
               : NULL;
}

DEVICE void share_logits(Vector *tile, const uint32_t *packed) {
    UNROLL
    for (int32_t block = 0; block < TILE_KEYS / 16; block++)
        store_matrices(tile + matrix_index(TILE_ROWS, warp_row(), block), packed + 4 * block);
}

/* One batch. The consumers split the queries if those have two slabs, and else the columns. */
DEVICE void start_query_products(float *block, int32_t consumer, const Vector *logits,
                                 const Vector *keys) {
    const uint32_t a = operand_at(logits + (TILE_KEYS > SLAB_COLUMNS) * consumer * SLAB_VECTORS);
    const uint32_t b = operand_at(keys + consumer * (QK_WIDTH > SLAB_COLUMNS ? SLAB_VECTORS
                                                     : BLOCK_COLUMNS < 64    ? ROW_VECTORS / 2
                                                                             : 0));
    wgmma_fence();
    UNROLL
    for (int32_t i = 0; i < TILE_ROWS / 16; i++)
        wgmma_transposed(BLOCK_COLUMNS, block, descriptor(a + i * 16 * ROW_VECTORS),
                         descriptor(b + i * 16 * ROW_VECTORS), i > 0);
    wgmma_commit();
}

/* Two narrow blocks interleave their warps, so as to lie like a wide one. */
DEVICE int32_t first_quad_of_warp(void) {
    const int32_t warp = warp_row() / WARP_ROWS;
    return (BLOCK_COLUMNS < 64 ? warp % 4 * 2 + warp / 4 : warp) * WARP * BLOCK_SUMS / 4;
}

/* The warp's last addition must have read `staging`. */
DEVICE void stage_dq_accum(FloatQuad *staging, const float *block) {
    sync_warp();
    UNROLL
    for (int32_t i = 0; i < BLOCK_SUMS / 4; i++) {
        const FloatQuad quad = {
            {block[4 * i], block[4 * i + 1], block[4 * i + 2], block[4 * i + 3]}};
        staging[first_quad_of_warp() + i * WARP + lane_index()] = quad;
    }
}

/* Follows a fence. */
DEVICE void add_dq_accum(FloatQuad *tile, const FloatQuad *staging) {
    const int32_t own = first_quad_of_warp();
    sync_warp();
    if (is_elected() && tile) start_bulk_add(tile + own, staging + own, WARP * BLOCK_SUMS * 4);
}
