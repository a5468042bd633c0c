/* The two products for a sequence with few rows, as in decoding. Vectors run along the width, so
 * that none of their lanes is idle, and K and V are read where they lie. The panel's values are
 * rows, `narrow_pitch` apart. */
#pragma once

#include "cpu/kernels/overlay.h"

enum { MOST_BLOCK_ROWS = LANES < 8 ? 4 : LANES / 2, VALUE_RUN = KEYS_AHEAD };

/* A short cut that settles most reached keys. The overlay must be the tile's, and mixed. */
static inline bool first_row_sees(const Work *w, int32_t key) {
    const Panel *panel = w->panels;
    return w->overlay[key][0][0] != -INFINITY && w->first_key + key < panel->end[0][0];
}

/* Whole vectors can be read in place; any other rows are staged as floats. */
static inline void find_rows(Work *w, KeyRows *rows, float *tile, int32_t pitch, const View *view,
                             int32_t width, bool clear_hidden) {
    const bool in_place =
        view->stride[COLUMN] == 1 && width % (vectors_per_load(view->dtype) * LANES) == 0;
    const int64_t bytes = dtype_bytes(view->dtype),
                  step = in_place ? bytes * view->stride[ROW] : pitch * (int64_t)sizeof *tile;
    const int32_t count = w->key_count + (in_place ? min_i32(w->keys_after, KEYS_AHEAD) : 0);
    const char *data = view->data;
    rows->dtype = in_place ? view->dtype : RAPT_FLOAT32;
    if (in_place && w->problem->pages.dtype) {
        for (int32_t key = w->unreached; key < TILE_KEYS + KEYS_AHEAD; key++)
            rows->at[key] =
                data + bytes * key_index(w, view, w->first_key + min_i32(key, count - 1));
    } else {
        const char *first =
            in_place ? data + bytes * key_index(w, view, w->first_key) : (char *)tile;
        for (int32_t key = 0; key < TILE_KEYS + KEYS_AHEAD; key++)
            rows->at[key] = first + min_i32(key, count - 1) * step;
    }
    if (!in_place) {
        stage_rows(w, tile, pitch, view, width, clear_hidden);
        return;
    }
    if (clear_hidden || w->unreached) memset(tile, 0, width * sizeof *tile);
    for (int32_t key = 0; key < w->unreached; key++)
        rows->at[key] = tile;
    for (int32_t key = w->unreached; clear_hidden && key < w->key_count; key++)
        if (!first_row_sees(w, key) && is_hidden(w, key)) rows->at[key] = tile;
}

/* Fetching a line with each load keeps memory busy, and never fills the queue of misses. */
SIMD void fetch_ahead(int32_t dtype, const void *const *row, int64_t column) {
    __builtin_prefetch((const char *)row[KEYS_AHEAD] + column * dtype_bytes(dtype));
}

/* FP8 is converted by a panel's first block of rows, which keeps it for any others. */
typedef enum Conversion { CONVERT, CONVERT_AND_KEEP, TAKE_KEPT } Conversion;

SIMD Conversion conversion_for(int32_t dtype, int64_t row, int32_t rows, int64_t panel_rows) {
    if (dtype != RAPT_FLOAT8_E4M3 || rows < MOST_BLOCK_ROWS || panel_rows <= rows) return CONVERT;
    return row ? TAKE_KEPT : CONVERT_AND_KEEP;
}

SIMD void load_key(int32_t dtype, Conversion conversion, Floats *to, Floats *kept,
                   const void *const *row, int64_t column) {
    if (conversion == TAKE_KEPT) {
        to[0] = kept[0], to[1] = kept[1];
        return;
    }
    fetch_ahead(dtype, row, column);
    load_as(dtype, to, *row, column);
    if (conversion == CONVERT_AND_KEEP) kept[0] = to[0], kept[1] = to[1];
}

/* Queries lie as (blocks of rows, vectors along the width, MOST_BLOCK_ROWS). */
static inline Floats *query_vector(const Panel *panel, int64_t pitch, int64_t row, int64_t column) {
    const int64_t block = row / MOST_BLOCK_ROWS;
    return (Floats *)panel->queries + (block * pitch + column) / LANES * MOST_BLOCK_ROWS +
           row % MOST_BLOCK_ROWS;
}

SIMD void add_products(Floats *sums, const Floats *q, int32_t rows, Floats (*k)[2], int32_t keys,
                       int32_t vectors) {
    UNROLL
    for (int32_t v = 0; v < vectors; v++) {
        UNROLL
        for (int32_t i = 0; i < rows; i++) {
            const Floats query = in_register(q[v * MOST_BLOCK_ROWS + i]);
            UNROLL
            for (int32_t j = 0; j < keys; j++)
                sums[j * rows + i] = multiply_add(query, k[j][v], sums[j * rows + i]);
        }
    }
}

/* A block is `rows` by LANES / rows keys. */
SIMD void score_blocks(Work *w, const Panel *panel, Range keys, int32_t rows, int32_t dtype) {
    const int64_t block_keys = LANES / rows, pitch = narrow_pitch(w->problem->qk_width);
    const Floats *queries = query_vector(panel, pitch, 0, 0);
    const int64_t panel_rows = panel->rows;
    const int32_t vectors = vectors_per_load(dtype);
    const int32_t held_keys = rows == 1 ? 1 : LANES / rows; /* as many as the registers take */
    Line *out = w->scores;
    for (int64_t key = keys.begin / block_keys * block_keys; key < keys.end; key += block_keys) {
        const void *const *k = w->k_rows.at + key;
        const Floats *q = queries;
        for (int64_t row = 0; row < panel_rows; row += rows) {
            const Conversion conversion = conversion_for(dtype, row, rows, panel_rows);
            Floats sums[LANES], *kept = (Floats *)w->dense_rows;
            UNROLL
            for (int32_t i = 0; i < LANES; i++)
                sums[i] = splat(0);
            for (int64_t column = 0; column < pitch;
                 column += vectors * LANES, q += vectors * MOST_BLOCK_ROWS) {
                UNROLL
                for (int32_t first = 0; first < block_keys; first += held_keys) {
                    Floats held[LANES][2];
                    UNROLL
                    for (int32_t j = 0; j < held_keys; j++, kept += 2)
                        load_key(dtype, conversion, held[j], kept, k + first + j, column);
                    add_products(sums + first * rows, q, rows, held, held_keys, vectors);
                }
            }
            const Floats scores = sums_of_lanes(sums);
            UNROLL
            for (int32_t j = 0; j < block_keys; j++) {
                UNROLL
                for (int32_t i = 0; i < rows; i++)
                    ((float *)out[key + j])[row + i] = scores[j * rows + i];
            }
        }
    }
}

/* A block is `rows` by two vectors. After an odd number of vectors, the last is taken twice. */
SIMD void add_value_blocks(Work *w, Panel *panel, Range keys, const float *decay, int32_t rows,
                           int32_t dtype) {
    const int64_t pitch = narrow_pitch(w->problem->v_width);
    for (int64_t column = 0; column < pitch; column += 2 * LANES)
        for (int64_t row = 0; row < panel->rows; row += rows) {
            const int64_t second = min_i64(column + LANES, pitch - LANES);
            const Conversion conversion = conversion_for(dtype, row, rows, panel->rows);
            Floats sums[MOST_BLOCK_ROWS][2], *kept = (Floats *)w->dense_rows;
            UNROLL
            for (int32_t i = 0; i < rows; i++)
                sums[i][0] = sums[i][1] = splat(0);
            for (int64_t key = keys.begin; key < keys.end; key++, kept += 2) {
                if (2 * LANES * dtype_bytes(dtype) > CACHE_LINE)
                    fetch_ahead(dtype, w->v_rows.at + key, second);
                Floats v[2];
                load_key(dtype, conversion, v, kept, w->v_rows.at + key, column);
                if (vectors_per_load(dtype) == 1) load_as(dtype, v + 1, w->v_rows.at[key], second);
                UNROLL
                for (int32_t i = 0; i < rows; i++) {
                    const Floats weight = splat(((const float *)w->scores[key])[row + i]);
                    sums[i][0] = multiply_add(weight, v[0], sums[i][0]);
                    sums[i][1] = multiply_add(weight, v[1], sums[i][1]);
                }
            }
            UNROLL
            for (int32_t i = 0; i < rows; i++) {
                float *values = (float *)panel->values + (row + i) * pitch;
                const Floats old[] = {load(values + column), load(values + second)};
                store(values + column, multiply_add(old[0], splat(decay[row + i]), sums[i][0]));
                store(values + second, multiply_add(old[1], splat(decay[row + i]), sums[i][1]));
            }
        }
}

/* Calls a function with a block's rows and the dtype as two more arguments, both constant. */
#define WITH_DTYPE(dtype, function, ...)                               \
    ((dtype) == RAPT_FLOAT32    ? function(__VA_ARGS__, RAPT_FLOAT32)  \
     : (dtype) == RAPT_FLOAT16  ? function(__VA_ARGS__, RAPT_FLOAT16)  \
     : (dtype) == RAPT_BFLOAT16 ? function(__VA_ARGS__, RAPT_BFLOAT16) \
                                : function(__VA_ARGS__, RAPT_FLOAT8_E4M3))
#define WITH_BLOCK(rows, ...)                   \
    ((rows) == 1   ? WITH_DTYPE(__VA_ARGS__, 1) \
     : (rows) <= 4 ? WITH_DTYPE(__VA_ARGS__, 4) \
                   : WITH_DTYPE(__VA_ARGS__, MOST_BLOCK_ROWS))

static __attribute__((noinline)) void score_narrow(Work *w, const Panel *panel, Range keys) {

    WITH_BLOCK(panel->rows, w->k_rows.dtype, score_blocks, w, panel, keys);
}

static __attribute__((noinline)) void add_values_narrow(Work *w, Panel *panel, Range keys,
                                                        const Floats *decay) {
    Line ones;
    for (int32_t v = 0; v < PANEL_VECTORS; v++)
        ones[v] = splat(1);
    const int32_t end = min_i32(keys.end, w->key_count);
    for (int32_t first = keys.begin; first < end; first += VALUE_RUN, decay = ones) {
        const Range run = {first, min_i32(first + VALUE_RUN, end)};
        WITH_BLOCK(panel->rows, w->v_rows.dtype, add_value_blocks, w, panel, run,
                   (const float *)decay);
    }
}
