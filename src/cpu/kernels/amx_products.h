/* The two products of attention on AMX, for bf16. A 32-bit word holds a pair of elements that are
 * neighbours along the summed dimension: the width in Q and K, and the keys in P and V. */
#pragma once

#include "cpu/kernels/overlay.h"

enum { SIDE = 16, V_TILE_PITCH = TILE_KEYS / 2 | 16 };

/* Eight tile registers of 16 x 16 words. The intrinsics do not tell the compiler what they read. */
static inline void open_products(void) {
    static const struct {
        uint8_t palette, reserved[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } config = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    __asm__ volatile("" ::"r"(&config) : "memory");
    _tile_loadconfig(&config);
}

static inline void close_products(void) { _tile_release(); }
static inline bool is_narrow(const Work *w) { return false; }

/* Every FP8 number is a bf16 one too. */
static inline void widen_row(uint16_t *to, const View *view, int64_t index, int32_t count) {
    const uint8_t *from = (const uint8_t *)view->data + index;
    int32_t i = 0;
    for (; view->stride[COLUMN] == 1 && i + 32 <= count; i += 32) {
        Floats x[2];
        load_e4m3(x, from + i);
        store((float *)(to + i), (Floats)_mm512_cvtne2ps_pbh(x[1], x[0]));
    }
    for (; i < count || i % 32; i++)
        to[i] = i < count
                    ? bf16_from_float(float_from_e4m3(from[i * view->stride[COLUMN]]) / E4M3_UNIT)
                    : 0;
}

/* Copies a row as bf16, and zeros up to a multiple of 32 elements. */
static inline void copy_row(void *to, const View *view, int64_t index, int32_t count) {
    if (view->dtype == RAPT_FLOAT8_E4M3) {
        widen_row(to, view, index, count);
        return;
    }
    const uint16_t *from = (const uint16_t *)view->data + index;
    uint16_t *halves = to;
    int32_t i = 0;
    for (; view->stride[COLUMN] == 1 && i + 32 <= count; i += 32)
        memcpy(halves + i, from + i, 64);
    for (; i < count || i % 32; i++)
        halves[i] = i < count ? from[i * view->stride[COLUMN]] : 0;
}

static inline int32_t pairs_in(int32_t width) { return (int32_t)round_up(width, 32) / 2; }

static inline void pack_queries(Work *w, Panel *panel) {
    const Problem *p = w->problem;
    for (int32_t i = 0; i < panel->rows; i++)
        copy_row(w->dense_rows + i * w->dense_pitch, &p->q,
                 row_index(w, &p->q, panel->first_row + i, 0), p->qk_width);
    transpose((float *)panel->queries, PANEL, w->dense_rows, w->dense_pitch, panel->rows,
              pairs_in(p->qk_width));
}

static inline void stage_value_row(const Work *w, int32_t key, uint16_t *row) {
    const Problem *p = w->problem;
    if (key < w->unreached || key >= w->key_count) {
        memset(row, 0, pairs_in(p->v_width) * sizeof(float));
        return;
    }
    copy_row(row, &p->v, key_index(w, &p->v, w->first_key + key), p->v_width);
    if (has_overlay(w)) clear_if_hidden(w, key, (float *)row, pairs_in(p->v_width), true);
}

/* V is staged transposed, 32 keys at a time. A row of K that is left as it was only gives scores
 * that are replaced. */
static inline void stage_keys(Work *w, Overlay overlay) {
    const Problem *p = w->problem;
    const int32_t columns = 2 * pairs_in(p->v_width);
    for (int32_t key = w->unreached; key < w->key_count; key++)
        copy_row(w->k_tile + key * pitch_for(pairs_in(p->qk_width)), &p->k,
                 key_index(w, &p->k, w->first_key + key), p->qk_width);
    for (int32_t first = 0; first < w->key_count; first += 2 * SIDE) {
        uint16_t *rows = (uint16_t *)w->dense_rows;
        for (int32_t i = 0; i < 2 * SIDE; i++)
            stage_value_row(w, first + i, rows + i * columns);
        for (int32_t column = 0; column < columns; column += SIDE) {
            Floats square[SIDE];
            UNROLL
            for (int32_t i = 0; i < SIDE; i++)
                square[i] = (Floats)(widen_halves(rows + 2 * i * columns + column) |
                                     widen_halves(rows + (2 * i + 1) * columns + column) << 16);
            transpose_square(square);
            UNROLL
            for (int32_t i = 0; i < SIDE; i++)
                store(w->v_tile + (column + i) * V_TILE_PITCH + first / 2, square[i]);
        }
    }
}

/* 32 lines: out (+)= rows * lines, over `depth` words. */
SIMD void multiply_tiles(Line *out, const float *rows, int64_t pitch, const Line *lines,
                         int32_t depth, bool accumulate, Lookahead *ahead) {
    __asm__ volatile("" ::: "memory");
    if (accumulate) {
        _tile_loadd(0, &out[0][0], sizeof(Line));
        _tile_loadd(1, &out[0][1], sizeof(Line));
        _tile_loadd(2, &out[SIDE][0], sizeof(Line));
        _tile_loadd(3, &out[SIDE][1], sizeof(Line));
    } else {
        _tile_zero(0);
        _tile_zero(1);
        _tile_zero(2);
        _tile_zero(3);
    }
    for (int32_t i = 0; i < depth; i += SIDE) {
        look_ahead(ahead, 8);
        _tile_loadd(4, rows + i, pitch * sizeof *rows);
        _tile_loadd(6, &lines[i][0], sizeof(Line));
        _tile_dpbf16ps(0, 4, 6);
        _tile_loadd(7, &lines[i][1], sizeof(Line));
        _tile_dpbf16ps(1, 4, 7);
        _tile_loadd(5, rows + SIDE * pitch + i, pitch * sizeof *rows);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
    }
    _tile_stored(0, &out[0][0], sizeof(Line));
    _tile_stored(1, &out[0][1], sizeof(Line));
    _tile_stored(2, &out[SIDE][0], sizeof(Line));
    _tile_stored(3, &out[SIDE][1], sizeof(Line));
    __asm__ volatile("" ::: "memory");
}

static inline void score_panel(Work *w, const Panel *panel, Range keys) {
    const int32_t depth = pairs_in(w->problem->qk_width), pitch = pitch_for(depth);
    for (int32_t key = keys.begin; key < keys.end; key += 2 * SIDE)
        multiply_tiles(w->scores + key, w->k_tile + key * pitch, pitch, panel->queries, depth,
                       false, &w->next_k);
}

SIMD void keep_weights(Line *scores, Line *packed, int32_t key, int32_t v, Floats even,
                       Floats odd) {
    const Ints first_pair = (Ints){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const Ints order = first_pair | (first_pair + LANES) << 16;
    packed[key / 2][v] =
        (Floats)_mm512_permutexvar_epi16((__m512i)order, (__m512i)_mm512_cvtne2ps_pbh(odd, even));
}

static inline void add_values(Work *w, Panel *panel, Range keys, const Floats *decay) {
    const int32_t width = w->problem->v_width;
    for (int32_t v = 0; v < panel->vectors; v++)
        for (int32_t i = any_lane(decay[v] != 1) ? 0 : width; i < width; i++)
            panel->values[i][v] *= decay[v];
    for (int32_t i = 0; i < width; i += 2 * SIDE)
        multiply_tiles(panel->values + i, w->v_tile + i * V_TILE_PITCH + keys.begin / 2,
                       V_TILE_PITCH, w->packed_weights + keys.begin / 2,
                       (keys.end - keys.begin) / 2, true, &w->next_v);
}
