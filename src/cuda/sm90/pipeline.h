/* What the Hopper kernels share: tiles in shared memory, the pipes that fill them, and their
 * products. The first warpgroup loads. Each of the others, the consumers, has 64 of the rows.
 * With KEY_WARPS of 2, two consumers have the same 64 and take the steps in turns. */
#pragma once

#include "cuda/common/mask.h"

enum { CONSUMERS = TILE_ROWS / 64 * KEY_WARPS, CONSUMER_WARPS = CONSUMERS * 4, RING = 8 };
static_assert(KEY_WARPS == 1 || (KEY_WARPS == 2 && TILE_ROWS == 64), "");
enum {
    LENT_REGISTERS = BLOCKS && TRANSPOSED && !FUSED ? 8 : 0, /* or that producer would spill */
    PRODUCER_REGISTERS = CONSUMERS >= 3 ? 32 : 40 + 2 * LENT_REGISTERS,
    CONSUMER_REGISTERS = CONSUMERS == 4   ? 112
                         : CONSUMERS == 3 ? 160
                                          : 232 - LENT_REGISTERS
};

/* The first of a consumer warp's rows in the tile, and the first of a thread's two. */
DEVICE int32_t warp_row(void) {
    const int32_t warp = warp_index() - WARPGROUP / WARP;
    return (KEY_WARPS > 1 ? warp & 3 : warp) * WARP_ROWS;
}
DEVICE int32_t thread_row(void) { return warp_row() + lane_index() / 4; }

/* A stage is `full` once its bytes have landed, and `empty` once each warp that reads it is done.
 */
typedef struct Pipe {
    Barrier full[4], empty[4];
} Pipe;

/* The nth use of a pipe is of stage n % stages. */
DEVICE void await_empty(Pipe *pipe, uint32_t n, uint32_t stages) {
    barrier_wait(&pipe->empty[n % stages], (n / stages + 1) % 2);
}

DEVICE void await_full(Pipe *pipe, uint32_t n, uint32_t stages) {
    barrier_wait(&pipe->full[n % stages], n / stages % 2);
}

DEVICE bool is_full(Pipe *pipe, uint32_t n, uint32_t stages) {
    return barrier_test(&pipe->full[n % stages], n / stages % 2);
}

/* For a pipe whose nth use comes with a description of its step. */
DEVICE Step await_step(Pipe *pipe, uint32_t stages, const Step *described, uint32_t n) {
    await_full(pipe, n, stages);
    Step step = *described;
    step.flags = shuffle(step.flags, 0); /* tells the compiler that the warp stays together */
    return step;
}

DEVICE void release(Pipe *pipe, uint32_t n, uint32_t stages) {
    if (thread_index() % WARP == 0) barrier_arrive(&pipe->empty[n % stages]);
}

DEVICE void init_pipe(Pipe *pipe, int32_t stages, int32_t fillers, int32_t readers) {
    for (int32_t i = 0; i < stages; i++) {
        barrier_init(&pipe->full[i], fillers);
        barrier_init(&pipe->empty[i], readers);
    }
}

DEVICE void load_slabs(Vector *tile, int32_t slabs, int32_t slab_rows, const TensorMap *map,
                       const View *view, Barrier *barrier, int32_t column, int32_t row,
                       int32_t head, int32_t batch, bool streams) {
    UNROLL
    for (int32_t slab = 0; slab < slabs; slab++)
        tma_load(tile + slab * slab_rows * ROW_VECTORS, map, barrier, column + slab * SLAB_COLUMNS,
                 row, view->stride[HEAD] ? head : 0, view->stride[BATCH] ? batch : 0, streams);
}

/* Brings a tile into the L2 cache, which is allowed before the previous kernel has ended. */
DEVICE void prefetch_slabs(int32_t slabs, const TensorMap *map, const View *view, int32_t row,
                           int32_t head, int32_t batch) {
    NO_UNROLL
    for (int32_t slab = 0; slab < slabs; slab++)
        tma_prefetch(map, slab * SLAB_COLUMNS, row, view->stride[HEAD] ? head : 0,
                     view->stride[BATCH] ? batch : 0);
}

/* Without a counter, odd rounds deal work tiles backwards, which evens out a falling load. With
 * one, a block that had to wait for a multiprocessor finds nothing left. */
DEVICE int32_t next_work(const Schedule *schedule, int32_t round) {
    if (!schedule->counter)
        return round * block_count() +
               (round % 2 ? block_count() - 1 - block_index() : block_index());
    return (int32_t)shuffle(lane_index() == 0 ? atomic_add(schedule->counter, 1) : 0, 0);
}

/* Bit n is for the tile's row 32 n + lane. TMA itself zeroes those past the tensor's end. */
DEVICE uint32_t find_padding(const TiledParams *params, const WorkTile *work, Step step) {
    const Problem *p = &params->problem;
    const int32_t rows =
        p->pages.dtype ? TILE_KEYS
                       : min_i32(p->k_rows - work->sequence.k_start - step.first_key, TILE_KEYS);
    uint32_t padding = 0;
    NO_UNROLL
    for (int32_t row = lane_index(); row < rows; row += WARP)
        padding |= (uint32_t)is_padding(params, work, step, row) << row / WARP;
    return padding;
}

DEVICE void zero_padding(uint32_t padding, Vector *tile, int32_t slabs) {
    const Vector zeros = {{0}};
    NO_UNROLL
    for (int32_t row = lane_index(); padding; row += WARP, padding >>= 1) {
        if (!(padding & 1)) continue;
        UNROLL
        for (int32_t i = 0; i < slabs * ROW_VECTORS; i++)
            tile[(i / ROW_VECTORS * TILE_KEYS + row) * ROW_VECTORS + (i + row) % ROW_VECTORS] =
                zeros;
    }
    fence_async_proxy();
    sync_warp();
}

/* The low word of a matrix descriptor: the address and, from bit 16, the distance between the
 * slabs of an N-major operand, both in vectors. */
DEVICE uint32_t operand_at(const Vector *tile) {
    return shared_address(tile) / sizeof(Vector) | TILE_KEYS * ROW_VECTORS << 16;
}

/* The high word: groups of 8 rows are 64 vectors apart, under the 128-byte swizzle. */
DEVICE uint64_t descriptor(uint32_t operand) { return operand | (uint64_t)(1U << 30 | 64) << 32; }

/* Part of a batch: scores (+)= (64 rows of a tile of TILE_ROWS) (a tile of TILE_KEYS)^T. */
DEVICE void start_row_products(float *scores, const Vector *left, const Vector *right,
                               bool accumulate) {
    const uint32_t a = operand_at(left), b = operand_at(right);
    UNROLL
    for (int32_t i = 0; i < QK_WIDTH / 16; i++)
        wgmma_shared(TILE_KEYS, scores, descriptor(a + i / 4 * TILE_ROWS * ROW_VECTORS + i % 4 * 2),
                     descriptor(b + i / 4 * TILE_KEYS * ROW_VECTORS + i % 4 * 2),
                     i > 0 || accumulate);
}

#if V_WIDTH <= 256
/* Part of a batch: sums (+)= weights (V_WIDTH columns of a tile of TILE_KEYS). */
DEVICE void start_weighted_rows(float *sums, const uint32_t *weights, const Vector *tile,
                                bool accumulate) {
    const uint32_t b = operand_at(tile);
    UNROLL
    for (int32_t i = 0; i < TILE_KEYS / 16; i++)
        wgmma_registers(V_WIDTH, sums, weights + 4 * i, descriptor(b + i * 16 * ROW_VECTORS),
                        i > 0 || accumulate);
}
#endif
