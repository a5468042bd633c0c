/* The three warps of the latent kernel that load. Each has three slabs of every row of Q and K.
 * Runs of keys come by TMA. Any other row is copied by itself, as for small pages or listed keys.
 */
#pragma once

#include "cuda/sm90/latent/shared.h"

/* A loader's columns of a tile. */
typedef struct Part {
    Vector *tile;
    const Source *rows;
    int32_t first_column, columns; /* the latter counts those that exist, from the first on */
} Part;

/* It is opaque, or the compiler would keep every address that follows from it in a register. */
DEVICE Vector *vector_at(Vector *tile, uint32_t row, uint32_t vector) {
    return tile + (uint32_t)opaque(row * ROW_VECTORS + (vector ^ row % 8));
}

/* Starts to copy a vector for each slab, from `offset` bytes into the row. `columns` exist from
 * there on. */
DEVICE void copy_vectors(Vector *to, uintptr_t row, uint32_t offset, int32_t columns,
                         int32_t element_bytes, bool streams) {
    const char *from = (const char *)(uintptr_t)opaque((int64_t)(row + offset));
    if (!row) columns = 0;
    UNROLL
    for (int32_t slab = 0; slab < LOADER_SLABS; slab++) {
        const int32_t column = slab * SLAB_COLUMNS;
        if (streams)
            stream_async(to + slab * SLAB_VECTORS, from + column * element_bytes, column < columns);
        else
            copy_async(to + slab * SLAB_VECTORS, from + column * element_bytes, column < columns);
    }
}

/* Eight lanes copy a row. Addresses are read in batches, as loads queue behind the copies. */
DEVICE void copy_rows(Part part, bool streams) {
    enum { TURNS = 8 };
    const uint32_t own_row = lane_index() / ROW_VECTORS, vector = lane_index() % ROW_VECTORS;
    Vector *to[] = {vector_at(part.tile, own_row, vector),
                    vector_at(part.tile, own_row + 4, vector)};
    NO_UNROLL
    for (int32_t first = 0; first < TILE_KEYS; first += 4 * TURNS) {
        uintptr_t rows[TURNS];
        UNROLL
        for (int32_t i = 0; i < TURNS; i++)
            rows[i] = (part.rows + first + own_row)[4 * i].address;
        UNROLL
        for (int32_t i = 0; i < TURNS; i++)
            copy_vectors(to[i % 2] + first * ROW_VECTORS + i / 2 * 8 * ROW_VECTORS, rows[i],
                         2 * part.first_column + 16 * vector, part.columns - 8 * (int32_t)vector, 2,
                         streams);
    }
}

DEVICE Vector widen_eight(const uint32_t *bytes) {
    Vector wide;
    UNROLL
    for (int32_t i = 0; i < 4; i++) {
        const uint32_t pair = convert_e4m3((uint16_t)(bytes[i / 2] >> i % 2 * 16));
        wide.word[i] =
            ELEMENT_DTYPE == RAPT_FLOAT16
                ? pair
                : pack_elements(widen_f16((uint16_t)pair), widen_f16((uint16_t)(pair >> 16)));
    }
    return wide;
}

/* Four lanes copy a row. 16 numbers land in the first of the two vectors that they become, and are
 * widened there by the lane that copied them. */
DEVICE void copy_e4m3_rows(Part part) {
    enum { TURN_ROWS = WARP / 4, TURNS = TILE_KEYS / TURN_ROWS, STRIDE = TURN_ROWS * ROW_VECTORS };
    enum { COUNT = TURNS * LOADER_SLABS, AHEAD = 4 };
    const uint32_t own_row = lane_index() / 4, vector = lane_index() % 4;
    Vector *early = vector_at(part.tile, own_row, 2 * vector),
           *late = vector_at(part.tile, own_row, 2 * vector + 1);
    uintptr_t rows[TURNS];
    UNROLL
    for (int32_t i = 0; i < TURNS; i++)
        rows[i] = (part.rows + own_row)[i * TURN_ROWS].address;
    UNROLL
    for (int32_t i = 0; i < TURNS; i++)
        copy_vectors(early + i * STRIDE, rows[i], part.first_column + 16 * vector,
                     part.columns - 16 * (int32_t)vector, 1, false);
    copy_async_commit();
    copy_async_wait(0);
    Vector bytes[AHEAD];
    UNROLL
    for (int32_t i = 0; i < AHEAD; i++)
        bytes[i] = early[i * STRIDE];
    NO_UNROLL
    for (int32_t first = 0; first < COUNT; first += AHEAD) {
        UNROLL
        for (int32_t i = 0; i < AHEAD; i++) {
            early[i * STRIDE] = widen_eight(bytes[i].word);
            late[i * STRIDE] = widen_eight(bytes[i].word + 2);
            if (first + AHEAD < COUNT) bytes[i] = early[(i + AHEAD) * STRIDE];
        }
        early += AHEAD * STRIDE, late += AHEAD * STRIDE;
    }
}

/* For rows that cp.async cannot read. */
DEVICE void gather_rows(Part part, const View *view) {
    enum { COLUMNS = LOADER_SLABS * SLAB_COLUMNS };
    NO_UNROLL
    for (int32_t turn = 0; turn < TILE_KEYS * COLUMNS / WARP; turn++) {
        const int32_t row = turn / (COLUMNS / WARP),
                      column = turn % (COLUMNS / WARP) * WARP + lane_index();
        const void *first = (const void *)part.rows[row].address;
        const int64_t at = (part.first_column + column) * view->stride[COLUMN];
        Element x = 0;
        if (first && column < part.columns)
            x = view->dtype == RAPT_FLOAT8_E4M3
                    ? element_from_float(float_from_e4m3(((const uint8_t *)first)[at]))
                    : ((const Element *)first)[at];
        Vector *slab = part.tile + column / SLAB_COLUMNS * SLAB_VECTORS;
        ((Element *)vector_at(slab, row, column / 8 % 8))[column % 8] = x;
    }
}

DEVICE void load_boxes(const LatentParams *params, Part part, int32_t kv_head, Barrier *full) {
    NO_UNROLL
    for (int32_t row = 0; row < TILE_KEYS; row += params->box_keys)
        load_slabs(part.tile + row * ROW_VECTORS, LOADER_SLABS, TILE_KEYS, &params->k_map,
                   &params->decode.problem.k, full, part.first_column, part.rows[row].place.row,
                   kv_head, part.rows[row].place.batch, params->streams);
}

DEVICE void load_part(const LatentParams *params, Part part, int32_t kind, int32_t kv_head,
                      Barrier *full) {
    const View *k = &params->decode.problem.k;
    if (full && is_elected()) {
        barrier_arrive_expecting(full,
                                 kind == KEY_BOXES ? LOADER_SLABS * TILE_KEYS * ROW_BYTES : 0);
        if (kind == KEY_BOXES) load_boxes(params, part, kv_head, full);
    }
    if (kind == KEY_ROWS && (params->decode.gathers_cache || k->dtype == RAPT_FLOAT8_E4M3)) {
        if (params->decode.gathers_cache)
            gather_rows(part, k);
        else
            copy_e4m3_rows(part);
        copy_async_commit();
        copy_async_wait(0);
        fence_async_proxy();
        barrier_arrive(full);
        return;
    }
    if (kind <= KEY_ROWS && params->streams)
        copy_rows(part, true);
    else if (kind <= KEY_ROWS)
        copy_rows(part, false);
    if (full) barrier_arrive_after_copies(full);
}

DEVICE void load(const LatentParams *params, Shared *shared, int32_t loader) {
    const int32_t first_column = loader * LOADER_SLABS * SLAB_COLUMNS;
    NO_UNROLL
    for (uint32_t n = 0, tiles = 0;; n++) {
        await_full(&shared->sources, n, SOURCE_STAGES);
        const int32_t kind = (int32_t)shuffle(shared->kinds[n % SOURCE_STAGES], 0);
        Part part = {shared->right_q, shared->rows[n % SOURCE_STAGES], first_column,
                     params->decode.problem.qk_width - first_column};
        Barrier *full = NULL;
        if (loader < LOADERS - 1) {
            await_empty(&shared->left, n, LEFT_STAGES);
            part.tile = shared->left_tiles[n % LEFT_STAGES] + loader * LOADER_SLABS * SLAB_VECTORS;
            full = &shared->left.full[n % LEFT_STAGES];
        } else if (kind == KEY_ROWS || kind == KEY_BOXES) {
            await_empty(&shared->right, n - tiles, RIGHT_STAGES);
            part.tile = shared->right_tiles[(n - tiles) % RIGHT_STAGES];
            full = &shared->right.full[(n - tiles) % RIGHT_STAGES];
        } else {
            await_empty(&shared->q, tiles, 1);
        }
        tiles += kind == QUERY_ROWS;
        load_part(params, part, kind, shared->work[(tiles - 1) % RING].tile.kv_head, full);
        if (kind == NO_MORE_ROWS) break;
        sync_warp();
        release(&shared->sources, n, SOURCE_STAGES);
    }
    copy_async_commit();
    copy_async_wait(0);
}
