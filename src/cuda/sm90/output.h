/* Stores a warp's 16 finished rows by TMA, which spares it most of the work of epilogue.h. */
#pragma once

#include "cuda/sm90/pipeline.h"

/* A box is one slab of one warp. */
enum { BOX_VECTORS = WARP_ROWS * ROW_VECTORS };

/* A box is clipped at the tensor's end, but not at that of a sequence. */
DEVICE bool box_fits(const Problem *p, const WorkTile *work) {
    const Sequence *s = &work->sequence;
    return warp_any(s->q_len - work->first_row - warp_row() >= WARP_ROWS ||
                    s->q_start + s->q_len == p->q_len);
}

/* `staging` has `room` boxes, a constant, for each warp. */
DEVICE void store_boxes(const TensorMap *map, Vector *staging, int32_t room, const WorkTile *work,
                        int32_t head, const float *values, const float *factors, bool streams) {
    enum { BOXES = (V_WIDTH + SLAB_COLUMNS - 1) / SLAB_COLUMNS };
    Vector *own = staging + warp_row() * ROW_VECTORS * room;
    const int32_t row = work->sequence.q_start + work->first_row + warp_row();
    UNROLL
    for (int32_t first = 0; room && first < BOXES; first += room) {
        await_bulk_reads();
        sync_warp();
        UNROLL
        for (int32_t block = 0; block < 4 * room && 4 * first + block < V_WIDTH / 16; block++) {
            const float *x = values + 8 * (4 * first + block);
            uint32_t pairs[4];
            UNROLL
            for (int32_t i = 0; i < 4; i++)
                pairs[i] = pack_elements(x[2 * i] * factors[i % 2], x[2 * i + 1] * factors[i % 2]);
            store_matrices(own + matrix_index(WARP_ROWS, 0, block), pairs);
        }
        fence_async_proxy();
        sync_warp();
        if (!is_elected()) continue;
        UNROLL
        for (int32_t box = 0; box < room && first + box < BOXES; box++)
            tma_store(map, own + box * BOX_VECTORS, (first + box) * SLAB_COLUMNS, row, head,
                      work->sequence.q_batch, streams);
    }
}
