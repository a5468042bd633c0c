/* The shared memory of the Hopper kernel, and the protocol that guards it.
 *
 * Warp 0 numbers the block's items and steps, describes each in a ring, and loads Q, K and the
 * bias. Warp 1 follows `step_ready` and loads V. Consumers follow `k.full`. The rings need no
 * barriers of their own: warp 0 is never more than STAGES + 3 steps ahead of their slowest reader.
 */
#ifndef RAPT_KERNELS_HOPPER_SHARED_H
#define RAPT_KERNELS_HOPPER_SHARED_H

#include "cuda/kernels/hopper_tiles.h"

enum {
    QK_SLABS = (QK_WIDTH + SLAB_COLUMNS - 1) / SLAB_COLUMNS,
    V_SLABS = (V_WIDTH + SLAB_COLUMNS - 1) / SLAB_COLUMNS,
    BIAS_SLABS = GENERAL ? (TILE_KEYS + SLAB_COLUMNS - 1) / SLAB_COLUMNS : 0,
    Q_BYTES = QK_SLABS * TILE_ROWS * ROW_BYTES,
    K_BYTES = QK_SLABS * TILE_KEYS * ROW_BYTES,
    V_BYTES = V_SLABS * TILE_KEYS * ROW_BYTES,
    BIAS_BYTES = BIAS_SLABS * TILE_ROWS * ROW_BYTES,
    STEP_BYTES = K_BYTES + BIAS_BYTES + V_BYTES,
    TILE_BYTES = HOPPER_SHARED_BYTES - 3072,
    SLAB_BYTES = TILE_ROWS * ROW_BYTES,
    Q_STAGES = QS                                                  ? QS
               : 2 * (Q_BYTES + STEP_BYTES) <= TILE_BYTES && !QREG ? 2
                                                                   : 1,
    FITTING_OUT_SLABS = (TILE_BYTES - Q_STAGES * Q_BYTES - 2 * STEP_BYTES) / SLAB_BYTES,
    OUT_SLABS = !BOXES_ON                     ? 0
                : FITTING_OUT_SLABS < V_SLABS ? FITTING_OUT_SLABS
                                              : V_SLABS,
    FITTING_STAGES = (TILE_BYTES - Q_STAGES * Q_BYTES - OUT_SLABS * SLAB_BYTES) / STEP_BYTES,
    STAGES = FITTING_STAGES < 4 ? FITTING_STAGES : 4,
};

typedef struct Shared {
    Vector q_tiles[Q_STAGES][Q_BYTES / sizeof(Vector)];
    Vector k_tiles[STAGES][(K_BYTES + BIAS_BYTES) / sizeof(Vector)]; /* K, then the bias */
    Vector v_tiles[STAGES][V_BYTES / sizeof(Vector)];
    Vector staging[OUT_SLABS ? OUT_SLABS * SLAB_BYTES / sizeof(Vector) : 1];
    Pipe q, k, v;
    Barrier step_ready[RING];
    Barrier padded_v_landed; /* stands in for v.full until the padding has been zeroed */
    Step steps[RING];
    Item items[RING];
    FloatPair totals[MODE == 0 ? TILE_ROWS : 1];
} Shared;

static_assert(sizeof(Shared) <= HOPPER_SHARED_BYTES, "the tiles do not fit");

DEVICE void init_barriers(Shared *shared) {
    init_pipe(&shared->q, Q_STAGES, 1);
    init_pipe(&shared->k, STAGES, 1);
    init_pipe(&shared->v, STAGES, 1);
    for (int32_t i = 0; i < RING; i++)
        barrier_init(&shared->step_ready[i], 1);
    barrier_init(&shared->padded_v_landed, 1);
    fence_async_proxy();
}

#endif
