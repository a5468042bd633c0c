/* The arguments of the kernels that give each block tiles of one head's queries. */
#ifndef RAPT_CUDA_COMMON_TILED_PARAMS_H
#define RAPT_CUDA_COMMON_TILED_PARAMS_H

#include "cuda/common/decode_params.h"

/* Divides numbers below 2^31 by a product and a shift, in a tenth of the time. */
typedef struct Divisor {
    uint32_t value, multiplier, shift;
} Divisor;

SHARED_INLINE uint32_t quotient(uint32_t n, Divisor divisor) {
    return (uint32_t)((uint64_t)n * divisor.multiplier >> divisor.shift);
}

/* A work tile is one query slot of one (batch, head) pair. Pairs come in L2 groups, whose keys fit
 * the L2 cache together. Within an L2 group the last slots, the longest under a causal mask, go
 * first. */
typedef struct Schedule {
    int32_t work_tiles, slots;
    Divisor l2_group_tiles, l2_group_pairs;
    Divisor first_pairs;    /* the first L2 group may have fewer, so that the last one is full */
    Divisor minors, group;  /* the batch or the heads, whichever varies faster; the problem's */
    bool batch_minor;       /* neighbouring pairs share a head, and so a broadcast bias */
    bool first_slots_first; /* as they are the longest in a transposed problem */
    /* Work tiles from `first_split` on are KV splits, `splits` to a tile, each with a share of its
     * keys. */
    int32_t first_split, splits;
    int32_t *counter; /* hands out work tiles if not NULL; else blocks take them in turns */
} Schedule;

typedef struct TiledParams {
    Problem problem;
    Scaling scaling;
    Schedule schedule;
    BlockMask mask, bias;
} TiledParams;

/* Three tiles and a work tile. */
#define MMA_SHARED_BYTES(element_bytes, qk_width, v_width, rows, keys) \
    ((element_bytes) * (((rows) + (keys)) * (qk_width) + (keys) * (v_width)) + 48)
enum { MMA_THREADS = 128, MMA_WIDEST_ROW_BYTES = 1024 };

enum { HOPPER_SHARED_BYTES = 227 * 1024, WARP_ROWS = 16 };

/* A map has extent 1 where its view has stride 0. A box is 64 columns wide. */
typedef struct HopperParams {
    TensorMap q_map, k_map, v_map, bias_map, out_map;
    TiledParams tiled;
    int32_t box_keys; /* divides both the tile's keys and the page size */
    bool has_bias_map, has_out_map;
    bool streams;       /* the time goes to reading Q and writing the output, past the L2 cache */
    bool scales_scores; /* else a precise kernel leaves that to the softmax, as plain ones do */
    Partials partials;  /* a decode tile for each consumer warp of each KV split */
} HopperParams;

#endif
