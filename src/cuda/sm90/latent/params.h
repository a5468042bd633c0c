/* The argument of the latent kernel. schedule.h explains teams and shares. */
#pragma once

#include "cuda/common/decode_params.h"

enum {
    LATENT_THREADS = 3 * WARPGROUP,
    LATENT_WARPS = LATENT_THREADS / WARP,
    TILE_COST = 2,   /* of starting and ending a tile, in steps */
    LEAST_SHARE = 2, /* of a team, in steps */
};

typedef struct LatentParams {
    DecodeParams decode;        /* keys may be split if it has partials */
    Divisor team, teams, group; /* a team's blocks; their number; the problem's */
    int32_t run_sequences;      /* that each warp surveys; a multiple of 32 */
    int32_t box_keys;           /* a power of two; 0 if TMA is not used */
    bool streams;               /* no key is read again after its team has had it */
    TensorMap k_map;
} LatentParams;
