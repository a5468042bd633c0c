/* The shared memory of the Hopper kernel, and the protocol that guards it.
 *
 * Warp 0 numbers the block's items and steps, describes each in a ring, and loads Q, K and the
 * bias. Warp 1 follows `step_ready` and loads V. The other warpgroups, the consumers, each take 64
 * query rows and follow `k.full`. A stage is `full` once its bytes have landed, and `empty` once
 * every consumer warp is done with it. The rings need no barriers of their own: warp 0 is never
 * more than STAGES + 3 steps ahead of their slowest reader. */
#ifndef RAPT_KERNELS_HOPPER_SHARED_H
#define RAPT_KERNELS_HOPPER_SHARED_H

#include "cuda/kernels/tiles.h"

/* A tile is stored as slabs of 64 columns. In each 128-byte row of a slab, vector c lies at
 * c ^ (row % 8). */
enum { SLAB_COLUMNS = 64, ROW_VECTORS = 8, ROW_BYTES = 128 };

enum {
    CONSUMERS = TILE_ROWS / 64,
    QK_SLABS = (QK_WIDTH + SLAB_COLUMNS - 1) / SLAB_COLUMNS,
    V_SLABS = (V_WIDTH + SLAB_COLUMNS - 1) / SLAB_COLUMNS,
    BIAS_SLABS = GENERAL ? (TILE_KEYS + SLAB_COLUMNS - 1) / SLAB_COLUMNS : 0,
    Q_BYTES = QK_SLABS * TILE_ROWS * ROW_BYTES,
    K_BYTES = QK_SLABS * TILE_KEYS * ROW_BYTES,
    V_BYTES = V_SLABS * TILE_KEYS * ROW_BYTES,
    BIAS_BYTES = BIAS_SLABS * TILE_ROWS * ROW_BYTES,
    STEP_BYTES = K_BYTES + BIAS_BYTES + V_BYTES,
    TILE_BYTES = HOPPER_SHARED_BYTES - 3072,
    Q_STAGES = 2 * (Q_BYTES + STEP_BYTES) <= TILE_BYTES ? 2 : 1,
    STAGES = Q_STAGES * Q_BYTES + 4 * STEP_BYTES <= TILE_BYTES ? 4 : 2,
    RING = 8,
};

typedef struct Pipe {
    Barrier full[4], empty[4];
} Pipe;

typedef struct Shared {
    Vector q_tiles[Q_STAGES][Q_BYTES / sizeof(Vector)];
    Vector k_tiles[STAGES][(K_BYTES + BIAS_BYTES) / sizeof(Vector)]; /* K, then the bias */
    Vector v_tiles[STAGES][V_BYTES / sizeof(Vector)];
    Pipe q, k, v;
    Barrier step_ready[RING];
    Barrier padded_v_landed; /* stands in for v.full until the padding has been zeroed */
    Step steps[RING];
    Item items[RING];
    FloatPair totals[TILE_ROWS];
} Shared;

static_assert(sizeof(Shared) <= HOPPER_SHARED_BYTES, "the tiles do not fit");

/* The nth use of a pipe is of stage n % stages. */
DEVICE void await_empty(Pipe *pipe, uint32_t n, uint32_t stages) {
    barrier_wait(&pipe->empty[n % stages], (n / stages + 1) % 2);
}

DEVICE void await_full(Pipe *pipe, uint32_t n, uint32_t stages) {
    barrier_wait(&pipe->full[n % stages], n / stages % 2);
}

DEVICE void release(Pipe *pipe, uint32_t n, uint32_t stages) {
    if (thread_index() % WARP == 0) barrier_arrive(&pipe->empty[n % stages]);
}

DEVICE void init_pipe(Pipe *pipe, int32_t stages) {
    for (int32_t i = 0; i < stages; i++) {
        barrier_init(&pipe->full[i], 1);
        barrier_init(&pipe->empty[i], CONSUMERS * WARPGROUP / WARP);
    }
}

DEVICE void init_barriers(Shared *shared) {
    init_pipe(&shared->q, Q_STAGES);
    init_pipe(&shared->k, STAGES);
    init_pipe(&shared->v, STAGES);
    for (int32_t i = 0; i < RING; i++)
        barrier_init(&shared->step_ready[i], 1);
    barrier_init(&shared->padded_v_landed, 1);
    fence_async_proxy();
}

#endif
