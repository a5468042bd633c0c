/* What the two direct kernels share; see direct_params.h. They read a mask or a bias in place, so
 * no launch prepares it. Rows of K and V that a strip does not see are zeroed in registers. */
#pragma once

#include "cuda/common/epilogue.h"
#include "cuda/common/scores.h"
#include "cuda/sm80/direct_params.h"
#include "cuda/sm80/fragments.h"

enum {
    MOST_THREADS = TILE_ROWS / WARP_ROWS * WARP,
    PANEL_WIDTH = ROW_VECTORS * VECTOR_ELEMENTS,
    PANEL_BLOCKS = PANEL_WIDTH / 16,
    SLICE_VECTORS = V_WIDTH / PANEL_WIDTH * PANEL_VECTORS,
};

/* The shuffle tells the compiler that the whole warp has the same. */
DEVICE int32_t uniform_warp(void) { return (int32_t)shuffle(warp_index(), 0); }

DEVICE Vector *shared_at(int32_t vector) { return (Vector *)shared_memory() + vector; }

typedef struct Pair {
    int32_t batch, kv_head, rows, block; /* the last counts among its own */
} Pair;

DEVICE Pair find_pair(const DirectParams *params) {
    const Problem *p = &params->problem;
    const uint32_t number = quotient(block_index(), params->pair_blocks),
                   batch = quotient(number, params->kv_heads);
    const Pair pair = {(int32_t)batch, (int32_t)(number - batch * p->kv_heads), p->q_len * p->group,
                       (int32_t)(block_index() - number * params->pair_blocks.value)};
    return pair;
}

DEVICE Row row_at(const DirectParams *params, const Pair *pair, int32_t row) {
    const int32_t real = min_i32(row, pair->rows - 1),
                  position = (int32_t)quotient(real, params->group);
    const Row query = {position, (pair->kv_head - position) * params->problem.group + real,
                       row == real};
    return query;
}

/* The range may end before it begins. */
DEVICE Range keys_of_rows(const DirectParams *params, Row first, Row last) {
    const Range keys = {max_i32(first.position + params->reach.begin, 0),
                        min_i32(last.position + params->reach.end, params->problem.k_len)};
    return keys;
}

DEVICE Range keys_of_tile(const DirectParams *params, const Pair *pair, int32_t first_row,
                          int32_t strips) {
    return keys_of_rows(params, row_at(params, pair, first_row),
                        row_at(params, pair, first_row + strips * WARP_ROWS - 1));
}

/* Those that the bounds let every row of a strip see. */
DEVICE Range common_keys(const DirectParams *params, const Pair *pair, int32_t first_row) {
    return keys_of_rows(params, row_at(params, pair, first_row + WARP_ROWS - 1),
                        row_at(params, pair, first_row));
}

DEVICE bool covers_step(Range keys, int32_t first_key) {
    return first_key >= keys.begin && first_key + TILE_KEYS <= keys.end;
}

/* ---- Copies. A warp takes one column slice of a band, four rows at a time. ---- */

enum { COPIED_ROWS = WARP / ROW_VECTORS };

DEVICE int32_t copied_column(void) { return lane_index() % ROW_VECTORS * VECTOR_ELEMENTS; }

/* `source` is the lane's first vector. Zeros fill up the last panel, and a row that is not real. */
DEVICE void copy_row(Vector *slice, int32_t row, const Element *source, int32_t columns,
                     bool real) {
    Vector *to =
        slice +
        swizzled(ROW_VECTORS, row % 8 + lane_index() / ROW_VECTORS, lane_index() % ROW_VECTORS) +
        row / 8 * 8 * ROW_VECTORS;
    UNROLL
    for (int32_t first = 0; first < V_WIDTH; first += PANEL_WIDTH)
        if (first < columns)
            copy_async(to + first / PANEL_WIDTH * PANEL_VECTORS, source + first,
                       real && first < columns - copied_column());
}

/* Each lane names this row of a strip. */
DEVICE int32_t named_row(void) { return lane_index() % WARP_ROWS; }

DEVICE void copy_strip_slice(Vector *band, int32_t slice, const View *view, int32_t batch,
                             Row named, int32_t width) {
    const int64_t own = named.position * view->stride[ROW] + named.head * view->stride[HEAD];
    const Element *first = (const Element *)view->data + batch * view->stride[BATCH] +
                           (slice * V_WIDTH + copied_column());
    const uint32_t real = warp_ballot(named.real) >> lane_index() / ROW_VECTORS;
    UNROLL
    for (int32_t row = 0; row < WARP_ROWS; row += COPIED_ROWS) {
        const int32_t lane = row + lane_index() / ROW_VECTORS;
        const uint64_t high = shuffle((uint32_t)(own >> 32), lane);
        copy_row(band + slice * SLICE_VECTORS, row,
                 first + (int64_t)(high << 32 | shuffle((uint32_t)own, lane)),
                 width - slice * V_WIDTH, real >> row & 1);
    }
}

/* Of K's band if `n` is even, and else of V's, for the keys from first_key + 16 (n / 2) on. */
DEVICE void copy_key_slice(Vector *tile, int32_t n, int32_t slice, const DirectParams *params,
                           const Pair *pair, int32_t first_key) {
    const Problem *p = &params->problem;
    const View *view = n & 1 ? &p->v : &p->k;
    const int32_t key = first_key + (n >> 1) * 16 + lane_index() / ROW_VECTORS,
                  columns = (n & 1 ? p->v_width : p->qk_width) - slice * V_WIDTH;
    const Element *source = (const Element *)view->data +
                            view_index(view, pair->batch, pair->kv_head, key, 0) +
                            (slice * V_WIDTH + copied_column());
    const int64_t leap = opaque(COPIED_ROWS * view->stride[ROW]);
    UNROLL
    for (int32_t row = 0; row < WARP_ROWS; row += COPIED_ROWS, source += leap)
        copy_row(tile + n * params->geometry.band + slice * SLICE_VECTORS, row, source, columns,
                 row < p->k_len - key);
}

/* ---- Logits ---- */

DEVICE const char *overlay_at(const DirectParams *params, const Pair *pair, Row query,
                              int32_t key) {
    return (const char *)params->overlay.data +
           view_index(&params->overlay, pair->batch, query.head, query.position, key);
}

/* For a tile of keys, if a row's are neighbours. */
DEVICE void prefetch_overlay(const DirectParams *params, const Pair *pair, Row named,
                             int32_t first_key) {
    const int64_t stride = params->overlay.stride[COLUMN];
    if (stride <= 0 || stride > (int64_t)sizeof(float)) return;
    const int32_t last =
        (min_i32(params->geometry.keys, params->problem.k_len - first_key) - 1) * (int32_t)stride;
    const char *row = overlay_at(params, pair, named, first_key);
    NO_UNROLL
    for (int32_t i = lane_index() / WARP_ROWS * ROW_BYTES; last >= 0 && i < last + ROW_BYTES;
         i += 2 * ROW_BYTES)
        prefetch_line(row + min_i32(i, last));
}

/* `next` has each row's first element. A load takes `bytes`, which are those of `count` keys. */
DEVICE void read_elements(uint32_t *bits, const char **next, int32_t keys, int64_t stride,
                          int32_t bytes, int32_t count) {
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++) {
        const char *own = next[row_of(i)];
        if (i % count == 0 && column_of(i) < keys)
            bits[i] = bytes == 1   ? *(const uint8_t *)own
                      : bytes == 2 ? *(const uint16_t *)own
                                   : *(const uint32_t *)own;
        next[row_of(i)] += i % 2 ? 7 * stride : stride;
    }
}

/* A constant stride spares all additions. */
DEVICE void read_singly(uint32_t *bits, const char **next, int32_t keys, int64_t stride,
                        int32_t bytes) {
    if (stride == bytes)
        read_elements(bits, next, keys, bytes, bytes, 1);
    else
        read_elements(bits, next, keys, opaque(stride), bytes, 1);
}

/* Where the thread's first elements lie, in each of its rows. */
DEVICE void locate_overlay(const char **starts, const DirectParams *params, const Pair *pair,
                           const Row *rows) {
    UNROLL
    for (int32_t row = 0; row < 2; row++)
        starts[row] = overlay_at(params, pair, rows[row], quad_column());
}

/* Only starts the loads, as make_logits is the first to use their bits. The word of an even key may
 * also get its neighbour's 16 bits. */
DEVICE void read_overlay(uint32_t *bits, const DirectParams *params, const char *const *starts,
                         int32_t first_key) {
    const View *overlay = &params->overlay;
    if (!overlay->dtype) return;
    const int32_t keys = params->problem.k_len - first_key - quad_column();
    const int64_t stride = overlay->stride[COLUMN];
    const char *next[2] = {starts[0] + first_key * stride, starts[1] + first_key * stride};
    if (overlay->dtype == RAPT_BOOL)
        read_singly(bits, next, keys, stride, 1);
    else if (ELEMENT_BYTES == 4 || overlay->dtype == RAPT_FLOAT32)
        read_singly(bits, next, keys, stride, 4);
    else if (stride != 2 || warp_any(keys % 2 || ((uintptr_t)next[0] | (uintptr_t)next[1]) % 4))
        read_singly(bits, next, keys, stride, 2);
    else
        read_elements(bits, next, keys, 2, 4, 2);
}

/* Leaves a bias's floats in `bits`. Returns whether that may hide any score. */
DEVICE bool add_overlay_bias(float *scores, uint32_t *bits, const DirectParams *params) {
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i += 2) {
        if (ELEMENT_BYTES == 4 || params->overlay.dtype == RAPT_FLOAT32) break;
        const uint32_t pair = bits[i] + (bits[i + 1] << 16);
        bits[i] = bits_of_float(float_from_element((Element)pair));
        bits[i + 1] = bits_of_float(float_from_element((Element)(pair >> 16)));
    }
    uint32_t lowest = 0; /* only NaN's bits exceed those of -inf */
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++) {
        scores[i] = fmaf(scores[i], params->scale, float_from_bits(bits[i]));
        lowest = bits[i] > lowest ? bits[i] : lowest;
    }
    return lowest >= bits_of_float(-INFINITY);
}

DEVICE bool has_zero(const uint32_t *bits) {
    uint32_t least = 1;
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++)
        least = bits[i] < least ? bits[i] : least;
    return !least;
}

/* Turns products into logits. Returns a bit for each key that some row of the strip sees. The
 * bounds let all its rows see the `common` keys. */
DEVICE uint32_t make_logits(float *scores, uint32_t *bits, const DirectParams *params,
                            const Row *rows, Range common, int32_t first_key) {
    const int32_t dtype = params->overlay.dtype;
    const bool is_bias = dtype && dtype != RAPT_BOOL;
    bool may_hide = !covers_step(common, first_key);
    if (is_bias)
        may_hide |= add_overlay_bias(scores, bits, params);
    else
        scale_scores(scores, params->scale);
    if (dtype == RAPT_BOOL) may_hide |= has_zero(bits);
    if (!warp_any(may_hide)) return ~0U;

    const uint32_t hidden = is_bias ? bits_of_float(-INFINITY) : 0;
    uint32_t visible[2] = {0, 0};
    UNROLL
    for (int32_t i = 0; dtype && i < SCORE_COUNT; i++)
        if (bits[i] != hidden) visible[row_of(i)] |= 1U << column_of(i);
    const uint32_t own_keys = 0x03030303 & low_bits(TILE_KEYS);
    UNROLL
    for (int32_t row = 0; row < 2; row++) {
        const Range keys = keys_of_rows(params, rows[row], rows[row]);
        uint32_t in_reach;
        set_visibility(&in_reach, keys.begin - first_key, keys.end - first_key);
        visible[row] = rows[row].real ? in_reach & (dtype ? visible[row] : own_keys) : 0;
    }
    hide_scores(scores, 0, &visible[0]);
    hide_scores(scores, 1, &visible[1]);
    return warp_or((visible[0] | visible[1]) << quad_column());
}

/* ---- Products. A band may be given from any of its panels on. ---- */

/* scores += left right^T, over so many columns. The bands of `right` are `leap` vectors apart. */
DEVICE void add_scores(float *scores, const Vector *left, const Vector *right, int32_t leap,
                       int32_t columns) {
    NO_UNROLL
    for (; columns > 0; columns -= PANEL_WIDTH, left += PANEL_VECTORS, right += PANEL_VECTORS) {
        UNROLL
        for (int32_t block = 0; block < PANEL_BLOCKS; block++) {
            if (16 * block == COLUMN_GRAIN && columns <= COLUMN_GRAIN) break;
            const Fragment a = load_left(left, ROW_VECTORS, 0, block);
            UNROLL
            for (int32_t i = 0; i < TILE_KEYS / 16; i++) {
                const Fragment b = load_right_rows(right + i * leap, ROW_VECTORS, 0, block);
                multiply(scores + 8 * i, &a, &b);
            }
        }
    }
}

/* sums += A band, over so many columns and `count` sums at most. `seen` is load_seen_columns's. */
DEVICE void add_sums(float *sums, int32_t count, Fragment a, const Vector *band, int32_t columns,
                     uint32_t seen) {
    UNROLL
    for (int32_t block = 0; block < count / 8; block++) {
        if (16 * block % COLUMN_GRAIN == 0 && 16 * block >= columns) break;
        const Fragment b = load_seen_columns(band + block / PANEL_BLOCKS * PANEL_VECTORS,
                                             ROW_VECTORS, 0, block % PANEL_BLOCKS, seen);
        multiply(sums + 8 * block, &a, &b);
    }
}
