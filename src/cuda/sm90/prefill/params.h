/* The argument of the Hopper forward kernel. */
#pragma once

#include "cuda/common/decode_params.h"

enum { WIDEST_SLICE = 256 }; /* whose sums fit a consumer's registers */

/* A map has extent 1 where its view has stride 0. A box is 64 columns wide. */
typedef struct HopperParams {
    TensorMap q_map, k_map, v_map, bias_map, out_map;
    TiledParams tiled;
    int32_t box_keys;    /* divides both the tile's keys and the page size */
    bool has_two_slices; /* a work tile's numbers are then neighbours */
    bool copies_pages;   /* by cp.async, as their boxes would be tiny */
    bool has_bias_map, has_out_map;
    bool streams;        /* Q and the output leave the L2 cache first, as the call would fill it */
    bool is_query_bound; /* the time goes to reading Q and writing the output */
    bool scales_scores;  /* else the softmax takes the scale, as in plain kernels */
    bool shares_processors; /* with decoding: the counter's next word limits the blocks that work */
    bool turns_around; /* a work tile's steps are all alike, from its last edge to its first key */
    Partials partials; /* a DecodeTile for each consumer warp of each KV split */
} HopperParams;
