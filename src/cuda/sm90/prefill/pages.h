/* How a warp of the Hopper kernel loads a tile of a paged cache. A missing page gives zeros. */
#pragma once

#include "cuda/sm90/prefill/shared.h"

DEVICE KeyPlace place_row(const Problem *p, const WorkTile *work, int32_t first_key, int32_t row) {
    const KeyPlace none = {-1, 0};
    return row < work->sequence.k_len - first_key ? locate_key(p, &work->sequence, first_key + row)
                                                  : none;
}

/* Each lane loads one box at a time. */
DEVICE void load_pages(const HopperParams *params, const WorkTile *work, int32_t first_key,
                       Vector *tile, int32_t slabs, int32_t column, const TensorMap *map,
                       const View *view, Barrier *barrier) {
    const Problem *p = &params->tiled.problem;
    sync_warp();
    NO_UNROLL
    for (int32_t row = lane_index() * params->box_keys; row < TILE_KEYS;
         row += WARP * params->box_keys) {
        const KeyPlace place = place_row(p, work, first_key, row);
        load_slabs(tile + row * ROW_VECTORS, slabs, TILE_KEYS, map, view, barrier, column,
                   place.batch < 0 ? p->k_rows : place.row, work->kv_head, max_i32(place.batch, 0),
                   false);
    }
}

enum { NO_ROW = -1 };

/* Where a key's row starts in the cache, as a count of vectors. */
DEVICE uint32_t find_row(const Problem *p, const View *cache, KeyPlace place) {
    return place.batch < 0 ? (uint32_t)NO_ROW
                           : place.batch * (uint32_t)(cache->stride[BATCH] >> 3) +
                                 place.row * (uint32_t)(cache->stride[ROW] >> 3);
}

/* For pages so small that TMA could not start their boxes in time. Each lane finds a row, and eight
 * lanes copy one. Returns once the tile has landed. The opaque values keep this to six instructions
 * for a row, and out of the other paths' registers. */
DEVICE void copy_pages(const Problem *p, const WorkTile *work, int32_t first_key, Vector *tile,
                       int32_t slabs, int32_t column, const View *cache) {
    const uint32_t lane = (uint32_t)opaque(lane_index()), own = lane % ROW_VECTORS,
                   first = lane / ROW_VECTORS, vector = own + column / 8;
    const int32_t vectors = (cache == &p->k ? p->qk_width : p->v_width) / 8 - (int32_t)vector;
    const Vector *start =
        (const Vector *)opaque((intptr_t)((const Vector *)cache->data +
                                          (work->kv_head * cache->stride[HEAD] >> 3) + vector));
    Vector *rows[2] = {tile + first * ROW_VECTORS + (own ^ first),
                       tile + first * ROW_VECTORS + (own ^ first ^ 4)};
    NO_UNROLL
    for (int32_t done = 0; done < TILE_KEYS; done += WARP) {
        const uint32_t found =
            find_row(p, cache, place_row(p, work, first_key, done + (int32_t)lane));
        UNROLL
        for (int32_t row = 0; row < WARP; row += 4) {
            const uint32_t index = shuffle(found, row + (int32_t)first);
            UNROLL
            for (int32_t slab = 0; slab < slabs; slab++)
                copy_async(rows[row / 4 % 2] + (slab * TILE_KEYS + done + row) * ROW_VECTORS,
                           start + index + slab * ROW_VECTORS,
                           index != (uint32_t)NO_ROW && slab * ROW_VECTORS < vectors);
        }
    }
    copy_async_commit();
    /* Meanwhile the entries of the keys that probably come next go to the L1 cache. */
    if (first_key >= TILE_KEYS)
        opaque(place_row(p, work, first_key - TILE_KEYS, (int32_t)lane * (TILE_KEYS / WARP)).batch);
    copy_async_wait(0);
    fence_async_proxy();
    sync_warp();
}
