/* How the mma kernels find their work tile and load its tiles. */
#pragma once

#include "cuda/common/mask.h"
#include "cuda/sm80/params.h"

enum { THREADS = MMA_THREADS };
#include "cuda/sm80/tile_copies.h"

enum {
    QK_PITCH = QK_WIDTH / VECTOR_ELEMENTS,
    V_PITCH = V_WIDTH / VECTOR_ELEMENTS,
    TAKES_ANY_WIDTH = QK_WIDTH * ELEMENT_BYTES == MMA_WIDEST_ROW_BYTES,
};

/* Returns false, in the whole block, for an unused slot. */
DEVICE bool share_work(const TiledParams *params, int32_t number, WorkTile *work) {
    if (thread_index() == 0) find_work(params, number, work);
    sync_block();
    return work->first_row < work->sequence.q_len;
}

DEVICE void copy_queries(TileCopy copy, const WorkTile *work) {
    const Sequence *s = &work->sequence;
    copy_even_rows(copy, s->q_batch, s->q_start + work->first_row, s->q_len - work->first_row);
}

/* Keys that are not `placed` are evenly spaced rows of vectors. */
DEVICE void copy_keys(TileCopy copy, const TiledParams *params, const WorkTile *work, Step step,
                      bool placed) {
    const Sequence *s = &work->sequence;
    if (!placed) {
        copy_even_rows(copy, s->k_batch, (int64_t)s->k_start + step.first_key,
                       s->k_len - step.first_key);
        return;
    }
    const int32_t row = placed_row(TILE_KEYS);
    KeyPlace place = {-1, 0};
    if (!is_padding(params, work, step, row))
        place = locate_key(&params->problem, s, step.first_key + row);
    copy_placed_rows(copy, place, !TRANSPOSED && params->gathers_cache);
}
