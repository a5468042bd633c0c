/* A worker's scratch, and the tile that it is working on. */
#pragma once

#include "core/arena.h"
#include "core/dropout.h"
#include "cpu/job.h"
#include "cpu/kernels/multiply.h"
#include "cpu/kernels/rows.h"

/* A panel's keys are taken in whole steps. */
#ifdef WITH_AMX
enum { TILE_KEYS = 192, KEY_STEP = 32 };
#else
enum { TILE_KEYS = 96, KEY_STEP = 2 };
#endif

typedef struct Panel {
    Line maximum, sum;
    Ints begin[PANEL_VECTORS], end[PANEL_VECTORS]; /* each row's visible keys */
    Words streams[PANEL_VECTORS];                  /* for dropout */
    Range some, all;                               /* the keys that some and that all rows see */
    int32_t first_row, rows, vectors;
    Line *queries, *values;
} Panel;

/* Where the key tile's rows of K or V lie, and the next KEYS_AHEAD. */
enum { KEYS_AHEAD = 24 };
typedef struct KeyRows {
    const void *at[TILE_KEYS + KEYS_AHEAD];
    int32_t dtype;
} KeyRows;

static inline int32_t narrow_pitch(int32_t width) { return (width + LANES - 1) / LANES * LANES; }

typedef struct Work {
    const Problem *problem;
    Sequence sequence;
    int32_t sequence_index, kv_head, first_head, heads, first_position, last_position, rows;
    bool general; /* else scores stay unscaled, and log2_unit holds the scale */
    float log2_unit;
    /* With indices a tile has one query. These are the keys that it lists within its bounds, and
     * a `key` is then a place in this list. */
    int32_t *listed, listed_count;
    int32_t first_key, key_count; /* of the key tile */
    /* The key tile's first keys, before every row's window or blocks. Their pages may not exist. */
    int32_t unreached;
    Range next_keys; /* what is read of the next key tile */

    Panel *panels;
    Line *scores, *overlay, *packed_weights;
    float *k_tile, *v_tile;
    float *dense_rows; /* a panel, not transposed */
    int32_t k_pitch, v_pitch, dense_pitch;
    const char **next_lines;
    Lookahead next_k, next_v;
    KeyRows k_rows, v_rows;
} Work;

static inline int32_t head_of(const Work *w, int32_t row) { return w->first_head + row % w->heads; }

static inline int32_t position_of(const Work *w, int32_t row) {
    return w->first_position + row / w->heads;
}

/* For q, out, lse, the mask and the bias. */
static inline int64_t row_index(const Work *w, const View *view, int32_t row, int64_t column) {
    return view_index(view, w->sequence.q_batch, head_of(w, row),
                      w->sequence.q_start + position_of(w, row), column);
}

static inline int32_t key_in_sequence(const Work *w, int32_t key) {
    return w->problem->indices.dtype ? w->listed[key] : key;
}

/* For k and v. */
static inline int64_t key_index(const Work *w, const View *view, int32_t key) {
    const KeyPlace place = locate_key(w->problem, &w->sequence, key_in_sequence(w, key));
    return view_index(view, place.batch, w->kv_head, place.row, 0);
}

/* The same for the key after one whose index is known. */
static inline int64_t next_key_index(const Work *w, const View *view, int32_t key, int64_t index) {
    const Problem *p = w->problem;
    return p->pages.dtype || p->indices.dtype ? key_index(w, view, key) : index + view->stride[ROW];
}

/* Lists where the keys' rows of k or v start, and returns the list's end. */
static inline const void **list_rows(const Work *w, const View *view, Range keys, const void **at) {
    const Problem *p = w->problem;
    const int64_t bytes = dtype_bytes(view->dtype), step = bytes * view->stride[ROW];
    for (int32_t key = keys.begin, run; key < keys.end; key += run) {
        const KeyPlace place = locate_key(p, &w->sequence, key_in_sequence(w, key));
        const char *first = (const char *)view->data +
                            bytes * view_index(view, place.batch, w->kv_head, place.row, 0);
        run = p->indices.dtype ? 1 : min_i32(p->k_rows - place.row, keys.end - key);
        for (int32_t i = 0; i < run; i++)
            *at++ = first + i * step;
    }
    return at;
}

static inline Range reached_keys(const Work *w) {
    return (Range){w->first_key + w->unreached, w->first_key + w->key_count};
}

static inline Line *take_lines(Arena *arena, int32_t count) {
    return arena_take(arena, (round_up(count + MAX_GROUP, 32)) * (int64_t)sizeof(Line));
}

static inline float *take_rows(Arena *arena, int32_t count, int32_t pitch) {
    return arena_take(arena, (count + MAX_GROUP) * (int64_t)sizeof(float) * pitch);
}

static inline void lay_out_work(Work *w, const Problem *p, int32_t tile_rows, Arena *arena) {
    const int32_t panels = (int32_t)ceil_div(tile_rows, PANEL);
    w->problem = p;
    w->general = needs_score_mods(p);
    w->log2_unit = (float)(w->general ? M_LOG2E : p->scale * M_LOG2E);
    w->k_pitch = pitch_for(p->qk_width);
    w->v_pitch = pitch_for(p->v_width);
    w->dense_pitch = max_i32(pitch_for(TILE_KEYS), max_i32(w->k_pitch, w->v_pitch) + 32);
    w->panels = arena_take(arena, panels * (int64_t)sizeof(Panel));
    for (int32_t i = 0; i < panels; i++) {
        Line *queries = take_lines(arena, p->qk_width), *values = take_lines(arena, p->v_width);
        if (w->panels) w->panels[i] = (Panel){.queries = queries, .values = values};
    }
    w->scores = take_lines(arena, TILE_KEYS);
    w->overlay = take_lines(arena, TILE_KEYS);
    w->packed_weights = take_lines(arena, TILE_KEYS / 2);
    w->k_tile = take_rows(arena, TILE_KEYS, w->k_pitch);
    w->v_tile = take_rows(arena, TILE_KEYS, w->v_pitch + 16);
    w->next_lines =
        arena_take(arena, TILE_KEYS * (int64_t)sizeof(char *) * (w->k_pitch + w->v_pitch) / 16);
    w->dense_rows = take_rows(arena, PANEL, w->dense_pitch);
    w->listed = arena_take(arena, round_up(p->listed_keys, KEY_STEP) * (int64_t)sizeof(int32_t));
}

/* Reads a panel's rows of a tensor into dense_rows, with zeros for the rest of its vectors. */
static inline void read_panel(Work *w, const Panel *panel, const View *view, int32_t width) {
    for (int32_t i = 0; i < panel->vectors * LANES; i++) {
        float *row = w->dense_rows + i * w->dense_pitch;
        if (i < panel->rows)
            read_row(row, view, row_index(w, view, panel->first_row + i, 0), width);
        else
            memset(row, 0, round_up(width, LANES) * sizeof *row);
    }
}

/* The rows also stay in dense_rows. */
static inline void transpose_panel(Work *w, const Panel *panel, const View *view, int32_t width,
                                   Line *to) {
    read_panel(w, panel, view, width);
    transpose((float *)to, PANEL, w->dense_rows, w->dense_pitch, panel->rows, width);
}
