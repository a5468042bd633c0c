/* The arguments of the kernels that give each block tiles of one head's queries. */
#ifndef RAPT_KERNELS_TILED_PARAMS_H
#define RAPT_KERNELS_TILED_PARAMS_H

#include "cuda/kernels/decode_params.h"

/* Divides numbers below 2^31 by a product and a shift, in a tenth of the time. */
typedef struct Divisor {
    uint32_t value, multiplier, shift;
} Divisor;

SHARED_INLINE uint32_t quotient(uint32_t n, Divisor divisor) {
    return (uint32_t)((uint64_t)n * divisor.multiplier >> divisor.shift);
}

/* An item is one query slot of one (batch, head) pair. Pairs come in sections, whose keys fit the
 * L2 cache together. Within a section the last slots, the longest under a causal mask, go first. */
typedef struct Schedule {
    int32_t items, slots;
    Divisor section_items, section_pairs;
    Divisor first_pairs;    /* the first section may have fewer, so that the last one is full */
    Divisor minors, group;  /* the batch or the heads, whichever varies faster; the problem's */
    bool batch_minor;       /* neighbouring pairs share a head, and so a broadcast bias */
    bool first_slots_first; /* as they are the longest in a transposed problem */
    /* Items from `first_split` on are pieces, `splits` to a tile, each with a share of its keys. */
    int32_t first_split, splits;
    int32_t *counter; /* hands out items if not NULL; else blocks take them in turns */
} Schedule;

typedef struct TiledParams {
    Problem problem;
    Scaling scaling;
    Schedule schedule;
    Summary mask, bias;
} TiledParams;

/* Three tiles and an item. */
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
    bool scales_scores; /* else a precise kernel leaves that to the softmax, as lean ones do */
    Partials partials;  /* a unit for each consumer warp of each piece */
} HopperParams;

#endif
