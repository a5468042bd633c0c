/* The two products for a sequence with few rows, as in decoding. Vectors run along the width, so
 * that none of their lanes is idle, and K and V are read where they lie. The panel's values are
 * rows, `narrow_pitch` apart. */
#pragma once

#include "cpu/kernels/overlay.h"

enum { MOST_BLOCK_ROWS = LANES < 8 ? 4 : LANES / 2, VALUE_RUN = KEYS_AHEAD };

/* Only a whole sequence is narrow, never its last tile. Indices leave every query on its own. */
static inline bool is_narrow(const Work *w) {
    const Problem *p = w->problem;
    const int32_t most = min_i32(MOST_NARROW_ROWS, PANEL);
    if (p->indices.dtype) return p->group <= most;
    /* Only the forward pass takes expanded heads for shared ones, but all passes must agree. */
    const bool is_expanded =
        !p->k.stride[HEAD] && !p->v.stride[HEAD] && !(p->features & FEATURE_FP8_KV);
    return (int64_t)w->sequence.q_len * (is_expanded ? p->heads : p->group) <= most &&
           !p->batch_invariant;
}

/* The overlay must be the tile's, and mixed. */
static inline bool some_row_sees(const Work *w, int32_t key) {
    const Panel *panel = w->panels;
    const int32_t own = w->first_key + key;
    Ints seen = {0};
    for (int32_t v = 0; v < panel->vectors; v++)
        seen |= (w->overlay[key][v] != -INFINITY) & (panel->begin[v] <= own) &
                (panel->end[v] > own) & (lane_numbers() < panel->rows - v * LANES);
    return any_lane(seen);
}

static inline void list_staged_rows(const Work *w, KeyRows *rows, const float *tile,
                                    int32_t pitch) {
    rows->dtype = RAPT_FLOAT32;
    for (int32_t key = 0; key < TILE_KEYS + KEYS_AHEAD; key++)
        rows->at[key] = tile + min_i32(key, w->key_count - 1) * pitch;
}

/* Whole vectors can be read in place; any other rows are staged as floats. */
static inline void find_rows(Work *w, KeyRows *rows, float *tile, int32_t pitch, const View *view,
                             int32_t width, bool clear_hidden) {
    if (view->stride[COLUMN] != 1 || width % (vectors_per_load(view->dtype) * LANES)) {
        list_staged_rows(w, rows, tile, pitch);
        stage_rows(w, tile, pitch, view, width, clear_hidden);
        return;
    }
    Range next = w->next_keys;
    next.end = next.begin + min_i32(next.end - next.begin, KEYS_AHEAD);
    const void **at = list_rows(w, view, reached_keys(w), rows->at + w->unreached);
    at = list_rows(w, view, next, at);
    for (const void *last = at[-1]; at < rows->at + TILE_KEYS + KEYS_AHEAD; at++)
        *at = last;
    rows->dtype = view->dtype;
    if (clear_hidden || w->unreached) memset(tile, 0, width * sizeof *tile);
    for (int32_t key = 0; key < w->unreached; key++)
        rows->at[key] = tile;
    for (int32_t key = w->unreached; clear_hidden && key < w->key_count; key++)
        if (!some_row_sees(w, key)) rows->at[key] = tile;
}

/* Fetching a line with each load keeps memory busy, and never fills the queue of misses. */
SIMD void fetch_ahead(int32_t dtype, const void *const *row, int64_t column) {
    __builtin_prefetch((const char *)row[KEYS_AHEAD] + column * dtype_bytes(dtype));
}

/* FP8 goes through fp16 in memory, which widens to floats at half the cost of a register. A panel's
 * first block of rows converts what the next round of blocks will read, in the order of its reads,
 * so that no load waits for a store. */
typedef struct Relay {
    TwiceHalves *ready, *next;
} Relay;

SIMD Relay open_relay(const Work *w, int64_t pieces) {
    return (Relay){(TwiceHalves *)w->dense_rows, (TwiceHalves *)w->dense_rows + pieces};
}

SIMD Relay handed_on(Relay relay) { return (Relay){relay.next, relay.ready}; }

/* Takes one vector, or two of FP8. `next` is what a block that `leads` converts meanwhile. */
SIMD void load_key(int32_t dtype, bool leads, Floats *to, Relay *relay, const void *const *row,
                   int64_t column, const void *const *next, int64_t next_column) {
    if (leads) fetch_ahead(dtype, row, column);
    if (dtype != RAPT_FLOAT8_E4M3) {
        load_as(dtype, to, *row, column);
        return;
    }
    const uint16_t *halves = (const uint16_t *)relay->ready++;
    to[0] = load_f16(halves), to[1] = load_f16(halves + LANES);
    if (leads) *relay->next++ = f16_from_e4m3((const uint8_t *)*next + next_column);
}

/* Calls a function for each block of a panel's rows, with its first row and whether it leads. */
#define EACH_BLOCK(function, w, panel, rows, dtype, ...)                                       \
    for (int64_t row = 0; row < ((rows) < MOST_BLOCK_ROWS ? 1 : (panel)->rows); row += (rows)) \
        if (row == 0 || (dtype) != RAPT_FLOAT8_E4M3)                                           \
            function(w, panel, rows, dtype, __VA_ARGS__, row, true);                           \
        else                                                                                   \
            function(w, panel, rows, dtype, __VA_ARGS__, row, false)

/* Queries lie as (blocks of rows, vectors along the width, MOST_BLOCK_ROWS). */
static inline Floats *query_vector(const Panel *panel, int64_t pitch, int64_t row, int64_t column) {
    const int64_t block = row / MOST_BLOCK_ROWS;
    return (Floats *)panel->queries + (block * pitch + column) / LANES * MOST_BLOCK_ROWS +
           row % MOST_BLOCK_ROWS;
}

/* In that form if the sequence is narrow, and else transposed. They also stay in dense_rows. */
static inline void pack_queries(Work *w, const Panel *panel) {
    const int32_t width = w->problem->qk_width, pitch = narrow_pitch(width);
    if (!is_narrow(w)) {
        transpose_panel(w, panel, &w->problem->q, width, panel->queries);
        return;
    }
    read_panel(w, panel, &w->problem->q, width);
    for (int32_t i = 0; i < panel->vectors * LANES; i++)
        for (int32_t column = 0; column < pitch; column += LANES)
            *query_vector(panel, pitch, i, column) =
                load(w->dense_rows + i * w->dense_pitch + column);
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
SIMD void score_block(Work *w, const Panel *panel, int32_t rows, int32_t dtype, int64_t key,
                      int64_t pitch, Relay relay, int64_t row, bool leads) {
    const int32_t block_keys = LANES / rows, vectors = vectors_per_load(dtype);
    const int32_t held_keys = rows == 1 ? 1 : block_keys; /* as many as the registers take */
    const void *const *k = w->k_rows.at + key;
    const Floats *q = (const Floats *)((const float *)panel->queries + row * pitch);
    Floats sums[LANES];
    Line *out = w->scores + key;
    UNROLL
    for (int32_t i = 0; i < LANES; i++)
        sums[i] = splat(0);
    for (int64_t column = 0; column < pitch;
         column += vectors * LANES, q += vectors * MOST_BLOCK_ROWS) {
        UNROLL
        for (int32_t first = 0; first < block_keys; first += held_keys) {
            Floats held[LANES][2];
            UNROLL
            for (int32_t j = 0; j < held_keys; j++)
                load_key(dtype, leads, held[j], &relay, k + first + j, column,
                         k + block_keys + first + j, column);
            add_products(sums + first * rows, q, rows, held, held_keys, vectors);
        }
    }
    const Floats scores = sums_of_lanes(sums);
    UNROLL
    for (int32_t j = 0; j < block_keys; j++) {
        UNROLL
        for (int32_t i = 0; i < rows; i++)
            ((float *)out[j])[row + i] = scores[j * rows + i];
    }
}

SIMD void score_blocks(Work *w, const Panel *panel, Range keys, int32_t rows, int32_t dtype) {
    const int64_t block_keys = LANES / rows, pitch = narrow_pitch(w->problem->qk_width);
    const int64_t first = keys.begin / block_keys * block_keys;
    Relay relay = open_relay(w, block_keys * pitch / (2 * LANES));
    TwiceHalves *to = relay.ready;
    for (int64_t column = 0; dtype == RAPT_FLOAT8_E4M3 && column < pitch; column += 2 * LANES)
        for (int64_t key = first; key < first + block_keys; key++)
            *to++ = f16_from_e4m3((const uint8_t *)w->k_rows.at[key] + column);
    for (int64_t key = first; key < keys.end; key += block_keys, relay = handed_on(relay))
        EACH_BLOCK(score_block, w, panel, rows, dtype, key, pitch, relay);
}

/* A block is `rows` by two vectors. After an odd number of vectors, the last is taken twice. */
SIMD void add_value_block(Work *w, Panel *panel, int32_t rows, int32_t dtype, Range keys,
                          const float *decay, int64_t column, int64_t pitch, Relay relay,
                          int64_t row, bool leads) {
    const int64_t second = min_i64(column + LANES, pitch - LANES);
    const int64_t next_column = column + 2 * LANES < pitch ? column + 2 * LANES : 0;
    const void *const *at = w->v_rows.at, *const *next = next_column ? at : at + VALUE_RUN;
    const Line *weights = w->scores;
    Floats sums[MOST_BLOCK_ROWS][2];
    UNROLL
    for (int32_t i = 0; i < rows; i++)
        sums[i][0] = sums[i][1] = splat(0);
    for (int64_t key = keys.begin; key < keys.end; key++) {
        if (2 * LANES * dtype_bytes(dtype) > CACHE_LINE) fetch_ahead(dtype, at + key, second);
        Floats v[2];
        load_key(dtype, leads, v, &relay, at + key, column, next + key, next_column);
        if (vectors_per_load(dtype) == 1) load_as(dtype, v + 1, at[key], second);
        UNROLL
        for (int32_t i = 0; i < rows; i++) {
            const Floats weight = splat(((const float *)weights[key])[row + i]);
            sums[i][0] = multiply_add(weight, v[0], sums[i][0]);
            sums[i][1] = multiply_add(weight, v[1], sums[i][1]);
        }
    }
    float *values = (float *)panel->values + row * pitch;
    UNROLL
    for (int32_t i = 0; i < rows; i++, values += pitch) {
        const Floats old[] = {load(values + column), load(values + second)};
        store(values + column, multiply_add(old[0], splat(decay[row + i]), sums[i][0]));
        store(values + second, multiply_add(old[1], splat(decay[row + i]), sums[i][1]));
    }
}

/* Keys come in runs whose rows stay in the L1 cache. Only the first run decays the old values. */
SIMD void add_value_blocks(Work *w, Panel *panel, Range keys, const Floats *decay, int32_t rows,
                           int32_t dtype) {
    const int64_t pitch = narrow_pitch(w->problem->v_width);
    Line ones;
    for (int32_t v = 0; v < PANEL_VECTORS; v++)
        ones[v] = splat(1);
    Relay relay = open_relay(w, VALUE_RUN);
    for (int32_t i = 0; dtype == RAPT_FLOAT8_E4M3 && pitch && i < VALUE_RUN; i++)
        relay.ready[i] = f16_from_e4m3(w->v_rows.at[keys.begin + i]);
    for (int32_t first = keys.begin; first < keys.end; first += VALUE_RUN, decay = ones) {
        const Range run = {first, min_i32(first + VALUE_RUN, keys.end)};
        for (int64_t column = 0; column < pitch; column += 2 * LANES, relay = handed_on(relay))
            EACH_BLOCK(add_value_block, w, panel, rows, dtype, run, (const float *)decay, column,
                       pitch, relay);
    }
}

/* Calls a function with a block's rows and the dtype as two more arguments, both constant. */
#define WITH_DTYPE(dtype, function, ...)                               \
    ((dtype) == RAPT_FLOAT32    ? function(__VA_ARGS__, RAPT_FLOAT32)  \
     : (dtype) == RAPT_FLOAT16  ? function(__VA_ARGS__, RAPT_FLOAT16)  \
     : (dtype) == RAPT_BFLOAT16 ? function(__VA_ARGS__, RAPT_BFLOAT16) \
                                : function(__VA_ARGS__, RAPT_FLOAT8_E4M3))
#define AS_FLOATS(function, ...) function(__VA_ARGS__, RAPT_FLOAT32)
#define WITH_ROWS(rows, typed, ...)        \
    ((rows) == 1   ? typed(__VA_ARGS__, 1) \
     : (rows) <= 4 ? typed(__VA_ARGS__, 4) \
                   : typed(__VA_ARGS__, MOST_BLOCK_ROWS))

static __attribute__((noinline, unused)) void score_narrow(Work *w, const Panel *panel,
                                                           Range keys) {
    WITH_ROWS(panel->rows, WITH_DTYPE, w->k_rows.dtype, score_blocks, w, panel, keys);
}

static __attribute__((noinline, unused)) void add_values_narrow(Work *w, Panel *panel, Range keys,
                                                                const Floats *decay) {
    keys.end = min_i32(keys.end, w->key_count);
    WITH_ROWS(panel->rows, WITH_DTYPE, w->v_rows.dtype, add_value_blocks, w, panel, keys, decay);
}
