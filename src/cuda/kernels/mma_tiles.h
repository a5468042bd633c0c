/* How the mma kernels find their item and load its tiles. */
#ifndef RAPT_KERNELS_MMA_TILES_H
#define RAPT_KERNELS_MMA_TILES_H

#include "cuda/kernels/tiles.h"

enum { THREADS = MMA_THREADS };
#include "cuda/kernels/tile_copies.h"

enum {
    QK_PITCH = QK_WIDTH / VECTOR_ELEMENTS,
    V_PITCH = V_WIDTH / VECTOR_ELEMENTS,
    TAKES_ANY_WIDTH = QK_WIDTH * ELEMENT_BYTES == MMA_WIDEST_ROW_BYTES,
};

/* Returns false, in the whole block, for an unused slot. */
DEVICE bool share_item(const TiledParams *params, int32_t number, Item *item) {
    if (thread_index() == 0) find_item(params, number, item);
    sync_block();
    return item->first_row < item->sequence.q_len;
}

/* Also waits until every warp has finished with the tiles that it was reading. */
DEVICE void await_copies(void) {
    copy_async_commit();
    copy_async_wait(0);
    sync_block();
}

DEVICE void copy_queries(TileCopy copy, const Item *item) {
    const Sequence *s = &item->sequence;
    copy_even_rows(copy, s->q_batch, s->q_start + item->first_row, s->q_len - item->first_row);
}

DEVICE void copy_keys(TileCopy copy, const TiledParams *params, const Item *item, Step step,
                      bool zero_padding) {
    const Sequence *s = &item->sequence;
    if (!params->problem.pages.dtype && !(zero_padding && step.flags & STEP_PADDING)) {
        copy_even_rows(copy, s->k_batch, (int64_t)s->k_start + step.first_key,
                       s->k_len - step.first_key);
        return;
    }
    const int32_t row = placed_row(TILE_KEYS);
    KeyPlace place = {-1, 0};
    if (!is_padding(params, item, step.flags, step.first_key, row))
        place = locate_key(&params->problem, s, step.first_key + row);
    copy_placed_rows(copy, place);
}

#endif
