/* The two products of attention on AMX, for bf16. A 32-bit word holds a pair of elements that are
 * neighbours along the summed dimension: the width in Q and K, and the keys in P and V. */
#pragma once

#include "cpu/kernels/overlay.h"

enum { SIDE = 16, V_TILE_PITCH = TILE_KEYS / 2 | 16 };

enum { MAXIMUM_LAG = 0 }; /* so that a row's largest weight is 1, and is not rounded */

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

/* bf16 holds every FP8 number, here in units of E4M3_UNIT. A normal one only moves its bits. The
 * table has NaN and the 15 least magnitudes, by their code plus 1. */
SIMD TwiceHalves bf16_from_e4m3(const uint8_t *from) {
    const TwiceHalves table = {0x7fc0, 0,      0x3700, 0x3780, 0x37c0, 0x3800, 0x3820, 0x3840,
                               0x3860, 0x3880, 0x3890, 0x38a0, 0x38b0, 0x38c0, 0x38d0, 0x38e0};
    const TwiceHalves codes = widen_signed_bytes(from), normal = (codes << 4 & 0x07f0) | 0x3800;
    const __m512i entries = (__m512i)(codes + 1);
    const __m512i magnitudes = _mm512_mask_permutexvar_epi16(
        (__m512i)normal, _mm512_testn_epi16_mask(entries, _mm512_set1_epi16(0x70)), entries,
        (__m512i)table);
    return (TwiceHalves)magnitudes | (codes & 0x8000);
}

/* Copies a row as bf16, and zeros up to a multiple of 32. */
static inline void copy_row(void *to, const View *view, const void *row, int32_t count) {
    const int64_t stride = view->stride[COLUMN], whole = stride == 1 ? count / 32 * 32 : 0;
    const bool is_fp8 = view->dtype == RAPT_FLOAT8_E4M3;
    const uint8_t *bytes = row;
    const uint16_t *from = row;
    uint16_t *halves = to;
    for (int64_t i = 0; is_fp8 && i < whole; i += 32)
        store((float *)(halves + i), (Floats)bf16_from_e4m3(bytes + i));
    for (int64_t i = 0; !is_fp8 && i < whole; i += 32)
        store((float *)(halves + i), in_register(load(from + i)));
    for (int64_t i = whole; i < count || i % 32; i++)
        halves[i] = i >= count ? 0
                    : is_fp8   ? bf16_from_float(float_from_e4m3(bytes[i * stride]) / E4M3_UNIT)
                               : from[i * stride];
}

static inline int32_t pairs_in(int32_t width) { return (int32_t)round_up(width, 32) / 2; }

static inline void pack_queries(Work *w, Panel *panel) {
    const Problem *p = w->problem;
    for (int32_t i = 0; i < panel->rows; i++)
        copy_row(w->dense_rows + i * w->dense_pitch, &p->q,
                 (const uint16_t *)p->q.data + row_index(w, &p->q, panel->first_row + i, 0),
                 p->qk_width);
    transpose((float *)panel->queries, PANEL, w->dense_rows, w->dense_pitch, panel->rows,
              pairs_in(p->qk_width));
}

/* A tile of one panel, as in decoding, uses each key once. So it reads K in place if it can, and
 * transposes V a strip at a time, which stays in the L1 cache. */
static inline bool is_lone(const Work *w) { return w->rows <= PANEL; }

/* The cache lines to fetch for each 32 x 32 elements that a panel multiplies. A lone one must get
 * through the whole of the next key tile. */
static inline int32_t fetch_pace(const Work *w) {
    const Problem *p = w->problem;
    return is_lone(w) ? (p->shares_kv ? 8 : 16) * dtype_bytes(p->k.dtype) : 8;
}

static inline bool is_whole_vectors(const View *view, int32_t width) {
    return view->dtype == RAPT_BFLOAT16 && view->stride[COLUMN] == 1 && width % 32 == 0;
}

/* Whether each half of a step's rows can be loaded as tiles, at the same stride. */
static inline bool lie_evenly(const void *const *rows) {
    const uintptr_t stride = (uintptr_t)rows[1] - (uintptr_t)rows[0];
    bool even = true;
    for (int32_t i = 2; i < KEY_STEP; i++)
        even &= i == SIDE || (uintptr_t)rows[i] - (uintptr_t)rows[i - 1] == stride;
    return even;
}

/* A row of the copy that is left as it was only gives scores that are replaced. */
static inline void stage_step_of_k(Work *w, int32_t first) {
    const Problem *p = w->problem;
    const void **rows = w->k_rows.at;
    if (is_lone(w) && is_whole_vectors(&p->k, p->qk_width) && first >= w->unreached &&
        first + KEY_STEP <= w->key_count && lie_evenly(rows + first))
        return;
    for (int32_t key = first; key < first + KEY_STEP; key++) {
        float *copy = w->k_tile + key * pitch_for(pairs_in(p->qk_width));
        if (key >= w->unreached && key < w->key_count)
            copy_row(copy, &p->k, rows[key], p->qk_width);
        rows[key] = copy;
    }
}

/* A key's values as whole vectors of bf16, in place if they can be and else in `spare`. */
static inline const void *value_row(const Work *w, int32_t key, void *spare) {
    static const uint16_t zeros[MAX_WIDTH];
    const Problem *p = w->problem;
    if (key < w->unreached || key >= w->key_count) return zeros;
    const void *row = p->shares_kv ? w->k_rows.at[key] : w->v_rows.at[key];
    if (!p->shares_kv && !is_whole_vectors(&p->v, p->v_width)) {
        copy_row(spare, &p->v, row, p->v_width);
        row = spare;
    }
    return has_overlay(w) && must_clear(w, key, row, pairs_in(p->v_width), true) ? zeros : row;
}

/* Takes 32 columns of a step's rows. */
static inline void transpose_values(float *to, const void *const *rows, int64_t column) {
    UNROLL
    for (int32_t odd = 0; odd < 2; odd++) {
        Floats square[SIDE];
        UNROLL
        for (int32_t i = 0; i < SIDE; i++) {
            const Words a = (Words)load((const uint16_t *)rows[2 * i] + column);
            const Words b = (Words)load((const uint16_t *)rows[2 * i + 1] + column);
            square[i] = (Floats)(odd ? a >> 16 | (b & 0xffff0000) : (a & 0xffff) | b << 16);
        }
        transpose_square(square);
        UNROLL
        for (int32_t i = 0; i < SIDE; i++)
            store(to + (2 * i + odd) * V_TILE_PITCH, square[i]);
    }
}

/* Leaves the rows in k_rows and v_rows and, unless the panel is lone, V transposed in v_tile. */
static inline void stage_keys(Work *w, Overlay overlay) {
    const Problem *p = w->problem;
    const int32_t pitch = pitch_for(pairs_in(p->v_width));
    list_rows(w, &p->k, reached_keys(w), w->k_rows.at + w->unreached);
    list_rows(w, &p->v, reached_keys(w), w->v_rows.at + w->unreached);
    for (int32_t first = w->unreached / KEY_STEP * KEY_STEP; first < w->key_count;
         first += KEY_STEP) {
        float *spare = is_lone(w) ? w->v_tile + first * pitch : w->dense_rows;
        stage_step_of_k(w, first);
        for (int32_t i = 0; i < KEY_STEP; i++)
            w->v_rows.at[first + i] = value_row(w, first + i, spare + i * pitch);
        for (int32_t column = 0; !is_lone(w) && column < p->v_width; column += 32)
            transpose_values(w->v_tile + column * V_TILE_PITCH + first / 2, w->v_rows.at + first,
                             column);
    }
}

/* Two runs of 16 rows, each `stride` bytes after the last. */
typedef struct TileRows {
    const char *upper, *lower;
    int64_t stride;
} TileRows;

/* 32 lines of one vector or of both: out (+)= rows * lines, over `depth` words. */
SIMD void multiply_tiles(Line *out, TileRows rows, const Line *lines, int32_t depth,
                         bool accumulate, bool both, Lookahead *ahead, int32_t pace) {
    __asm__ volatile("" ::: "memory");
    if (accumulate) {
        _tile_loadd(0, &out[0][0], sizeof(Line));
        if (both) _tile_loadd(1, &out[0][1], sizeof(Line));
        _tile_loadd(2, &out[SIDE][0], sizeof(Line));
        if (both) _tile_loadd(3, &out[SIDE][1], sizeof(Line));
    } else {
        _tile_zero(0);
        _tile_zero(1);
        _tile_zero(2);
        _tile_zero(3);
    }
    for (int32_t i = 0; i < depth; i += SIDE) {
        look_ahead(ahead, pace);
        _tile_loadd(4, rows.upper + i * sizeof(float), rows.stride);
        _tile_loadd(6, &lines[i][0], sizeof(Line));
        _tile_dpbf16ps(0, 4, 6);
        if (both) {
            _tile_loadd(7, &lines[i][1], sizeof(Line));
            _tile_dpbf16ps(1, 4, 7);
        }
        _tile_loadd(5, rows.lower + i * sizeof(float), rows.stride);
        _tile_dpbf16ps(2, 5, 6);
        if (both) _tile_dpbf16ps(3, 5, 7);
    }
    _tile_stored(0, &out[0][0], sizeof(Line));
    if (both) _tile_stored(1, &out[0][1], sizeof(Line));
    _tile_stored(2, &out[SIDE][0], sizeof(Line));
    if (both) _tile_stored(3, &out[SIDE][1], sizeof(Line));
    __asm__ volatile("" ::: "memory");
}

static inline void score_panel(Work *w, const Panel *panel, Range keys) {
    for (int32_t key = keys.begin; key < keys.end; key += KEY_STEP) {
        const void *const *at = w->k_rows.at + key;
        const TileRows rows = {at[0], at[SIDE], (const char *)at[1] - (const char *)at[0]};
        multiply_tiles(w->scores + key, rows, panel->queries, pairs_in(w->problem->qk_width), false,
                       panel->vectors > 1, &w->next_k, fetch_pace(w));
    }
}

SIMD void keep_weights(Line *scores, Line *packed, int32_t key, int32_t v, Floats even,
                       Floats odd) {
    const Ints first_pair = lane_numbers();
    const Ints order = first_pair | (first_pair + LANES) << 16;
    packed[key / 2][v] =
        (Floats)_mm512_permutexvar_epi16((__m512i)order, (__m512i)_mm512_cvtne2ps_pbh(odd, even));
}

static inline void add_values(Work *w, Panel *panel, Range keys, const Floats *decay) {
    const int32_t width = w->problem->v_width;
    Line *values = panel->values;
    for (int32_t v = 0; v < panel->vectors; v++) {
        const Floats factor = decay[v];
        if (!any_lane(factor != 1)) continue;
        UNROLL_TWICE
        for (int32_t i = 0; i < width; i++)
            values[i][v] *= factor;
    }
    for (int32_t column = 0; column < width; column += 32) {
        float *strip = is_lone(w) ? w->dense_rows : w->v_tile + column * V_TILE_PITCH;
        for (int32_t key = keys.begin; is_lone(w) && key < keys.end; key += KEY_STEP) {
            look_ahead(&w->next_v, fetch_pace(w));
            transpose_values(strip + key / 2, w->v_rows.at + key, column);
        }
        const float *first = strip + keys.begin / 2;
        const TileRows rows = {(const char *)first, (const char *)(first + SIDE * V_TILE_PITCH),
                               V_TILE_PITCH * sizeof *first};
        multiply_tiles(values + column, rows, w->packed_weights + keys.begin / 2,
                       (keys.end - keys.begin) / 2, true, panel->vectors > 1, &w->next_v,
                       is_lone(w) ? 0 : fetch_pace(w));
    }
}
