/* The shared memory of the Hopper kernel, and the protocol that guards it.
 *
 *   barrier          filled by                           read by
 *   work_ready       warp 0, with a WorkTile             warp 2
 *   step_ready       warp 0, with a Step                 warps 1 and 3
 *   step_issued      warp 3, once it has asked for K     warp 0
 *   q                warp 2, for each work tile          consumers, until they hold or have used it
 *   k                warp 3, with K and the bias         consumers, who then read the Step
 *   v                warp 1                              consumers
 *   padded_v_landed  TMA, for a V with padding to zero   warp 1, which then fills v
 *   halves           the first of two that share keys    the second
 *
 * The rings of steps and work tiles need no other guard: warp 3 is never more than STAGES + 2
 * steps ahead of their slowest reader. */
#pragma once

#include "cuda/sm90/pipeline.h"
#include "cuda/sm90/prefill/params.h"

/* A kernel for the widest heads takes each work tile once for each column slice of V. */
enum { IS_SLICED = QK_WIDTH > WIDEST_SLICE, DROPS = BUILT_IN_MODS && ALL_MODS };

enum {
    PARTS = BF16X3 ? FLOAT_PARTS : 1, /* side by side in each row */
    QK_SLABS = PARTS * ((QK_WIDTH + SLAB_COLUMNS - 1) / SLAB_COLUMNS),
    V_SLABS = PARTS * ((V_WIDTH + SLAB_COLUMNS - 1) / SLAB_COLUMNS),
    BIAS_SLABS =
        BUILT_IN_MODS && !BF16X3 && !IS_SLICED ? (TILE_KEYS + SLAB_COLUMNS - 1) / SLAB_COLUMNS : 0,
    Q_BYTES = QK_SLABS * TILE_ROWS * ROW_BYTES,
    K_BYTES = QK_SLABS * TILE_KEYS * ROW_BYTES,
    V_BYTES = V_SLABS * TILE_KEYS * ROW_BYTES,
    BIAS_BYTES = BIAS_SLABS * TILE_ROWS * ROW_BYTES,
    STEP_BYTES = K_BYTES + BIAS_BYTES + V_BYTES,
    HALF_PAIRS = KEY_WARPS > 1 ? SUM_PAIRS(V_WIDTH) * WARPGROUP : 1,
    SLAB_BYTES = TILE_ROWS * ROW_BYTES,
};

/* Room goes to two stages for each consumer, a second Q, staging the output, and more stages. */
enum {
    ROOM = HOPPER_SHARED_BYTES - 3072 - (HALF_PAIRS - 1) * sizeof(FloatPair),
    SPARE = ROOM - 2 * KEY_WARPS * STEP_BYTES,
    Q_STAGES = 2 * Q_BYTES <= SPARE ? 2 : 1,
    FITTING_OUT_SLABS = BF16X3 ? 0 : (SPARE - Q_STAGES * Q_BYTES) / SLAB_BYTES,
    OUT_SLABS = FITTING_OUT_SLABS < V_SLABS ? FITTING_OUT_SLABS : V_SLABS,
    FITTING_STAGES = (ROOM - Q_STAGES * Q_BYTES - OUT_SLABS * SLAB_BYTES) / STEP_BYTES,
    STAGES = FITTING_STAGES < 4 ? FITTING_STAGES : 4,
    /* They come with Q, but are read until a step after its release. */
    STREAM_STAGES = DROPS ? Q_STAGES + 1 : 1,
};

/* The loaders see a step as it is, and each consumer as it is for its own rows. With bf16x3 the
 * registers are too few for sitting out, so a dead step is masked like any other. */
enum { SITS_OUT = !BF16X3, VIEWS = SITS_OUT && KEY_WARPS == 1 ? 1 + CONSUMERS : 1 };
DEVICE int32_t own_view(int32_t consumer) { return VIEWS > 1 ? 1 + consumer : 0; }

typedef struct Shared {
    Vector q_tiles[Q_STAGES][Q_BYTES / sizeof(Vector)];
    Vector k_tiles[STAGES][(K_BYTES + BIAS_BYTES) / sizeof(Vector)]; /* K, then the bias */
    Vector v_tiles[STAGES][V_BYTES / sizeof(Vector)];
    Vector staging[OUT_SLABS ? OUT_SLABS * SLAB_BYTES / sizeof(Vector) : 1];
    FloatPair half[HALF_PAIRS];
    Pipe q, k, v, halves;
    Barrier work_ready[RING], step_ready[RING], step_issued[RING];
    Barrier padded_v_landed;
    Step steps[RING][VIEWS];
    WorkTile work_tiles[RING];
    uint32_t packed_tiles[WARP]; /* see packed.h; warp 0 has no register to spare */
    uint32_t dropout_streams[STREAM_STAGES][DROPS ? TILE_ROWS : 1];
    int32_t first_columns[RING]; /* of the work tiles' column slices */
} Shared;

static_assert(sizeof(Shared) <= HOPPER_SHARED_BYTES && (CONSUMERS > 2 || TILE_KEYS % WARP == 0) &&
                  STAGES % KEY_WARPS == 0,
              "the tiles do not fit");

DEVICE int32_t first_column_of(const Shared *shared, const WorkTile *work) {
    return IS_SLICED ? shared->first_columns[work - shared->work_tiles] : 0;
}

DEVICE void init_barriers(Shared *shared) {
    init_pipe(&shared->q, Q_STAGES, 1, CONSUMER_WARPS);
    init_pipe(&shared->k, STAGES, 1, CONSUMER_WARPS / KEY_WARPS);
    init_pipe(&shared->v, STAGES, 1, CONSUMER_WARPS / KEY_WARPS);
    if (KEY_WARPS > 1) init_pipe(&shared->halves, 1, WARPGROUP / WARP, WARPGROUP / WARP);
    for (int32_t i = 0; i < RING; i++) {
        barrier_init(&shared->work_ready[i], 1);
        barrier_init(&shared->step_ready[i], 1);
        barrier_init(&shared->step_issued[i], 1);
    }
    barrier_init(&shared->padded_v_landed, 1);
    fence_async_proxy();
}

/* Each warp does this once, before it uses a barrier. */
DEVICE void await_barriers(void) { sync_block_anywhere(); }
