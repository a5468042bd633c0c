/* Finds a tile's rows, and each row's visible keys. */
#pragma once

#include "cpu/kernels/blocks.h"

static inline int32_t panel_count(const Work *w) { return (w->rows + PANEL - 1) / PANEL; }

static inline Range keys_of_queries(const Work *w, int32_t first, int32_t last) {
    if (w->problem->indices.dtype) return (Range){0, w->listed_count};
    return visible_keys(w->problem, &w->sequence, first, last);
}

static inline void list_keys(Work *w) {
    const Problem *p = w->problem;
    const View *indices = &p->indices;
    const int32_t query = w->first_position, slots = p->listed_keys;
    const Range bounds = visible_keys(p, &w->sequence, query, query);
    const int64_t first =
        view_index(indices, w->sequence.q_batch, w->kv_head, w->sequence.q_start + query, 0);
    int32_t *restrict listed = w->listed, count = 0;
    for (int32_t slot = 0; slot < slots; slot++) {
        const int64_t key = load_integer(indices, first + slot * indices->stride[COLUMN]);
        listed[count] = (int32_t)key;
        count += key >= bounds.begin && key < bounds.end;
    }
    w->listed_count = count;
    while (count % KEY_STEP)
        listed[count++] = 0;
}

static inline void bound_panel(const Work *w, Panel *panel, int32_t first_row) {
    panel->first_row = first_row;
    panel->rows = min_i32(PANEL, w->rows - first_row);
    panel->vectors = (panel->rows + LANES - 1) / LANES;
    for (int32_t i = 0; i < panel->vectors * LANES; i++) {
        const int32_t position = position_of(w, first_row + min_i32(i, panel->rows - 1));
        const Range keys = keys_of_queries(w, position, position);
        panel->begin[i / LANES][i % LANES] = keys.begin;
        panel->end[i / LANES][i % LANES] = keys.end;
        if (w->problem->dropout_threshold)
            panel->streams[i / LANES][i % LANES] =
                dropout_stream(w->problem, w->sequence.q_batch, head_of(w, first_row + i),
                               w->sequence.q_start + position);
    }
    const int32_t first = position_of(w, first_row),
                  last = position_of(w, first_row + panel->rows - 1);
    panel->some = keys_of_queries(w, first, last);
    panel->all = keys_of_queries(w, last, first);
}

static inline void find_rows_of_tile(Work *w, int32_t head_in_group, int32_t heads,
                                     int32_t first_position, int32_t positions) {
    w->first_head = w->kv_head * w->problem->group + head_in_group;
    w->heads = min_i32(heads, w->problem->group - head_in_group);
    w->first_position = first_position;
    positions = clamp_to_i32(w->sequence.q_len - first_position, 0, positions);
    w->last_position = first_position + positions - 1;
    w->rows = w->heads * positions;
}

static inline void bound_panels(Work *w) {
    if (w->problem->indices.dtype && w->rows) list_keys(w);
    for (int32_t i = 0; i < panel_count(w); i++)
        bound_panel(w, &w->panels[i], i * PANEL);
}

/* For the sequence and K/V head that are set. The counts are limits. */
static inline void open_rows(Work *w, int32_t head_in_group, int32_t heads, int32_t first_position,
                             int32_t positions) {
    find_rows_of_tile(w, head_in_group, heads, first_position, positions);
    bound_panels(w);
}

/* Later queries come first, as they take longest under a causal mask. Returns false for an unused
 * slot. */
static inline bool find_tile(Work *w, const Tiling *tiling, int64_t number) {
    const Problem *p = w->problem;
    const int64_t strip = number / tiling->slots, pair = strip / tiling->packs;
    const QueryTile tile =
        query_tile_at(p, (int32_t)(pair / p->kv_heads), tiling->slots - 1 - number % tiling->slots,
                      tiling->positions);
    const int32_t head_in_group = (int32_t)(strip % tiling->packs) * tiling->pack;
    w->sequence = sequence_at(p, tile.sequence);
    w->sequence_index = tile.sequence;
    w->kv_head = (int32_t)(pair % p->kv_heads);
    find_rows_of_tile(w, head_in_group, tiling->pack, tile.first_row, tiling->positions);
    return w->rows;
}

static inline bool open_tile(Work *w, const Tiling *tiling, int64_t number) {
    if (!find_tile(w, tiling, number)) return false;
    bound_panels(w);
    return true;
}

static inline Range keys_of_tile(const Work *w) {
    return keys_of_queries(w, w->first_position, w->last_position);
}

/* What the tile's blocks leave of the key tile at `first_key`, counted from there. */
static inline Range kept_keys(const Work *w, Range keys, int32_t first_key) {
    const int32_t count = min_i32(TILE_KEYS, keys.end - first_key);
    return keys_in(find_stretches(w, (Range){0, w->rows}, first_key, count).some, count);
}

/* Key tiles start at multiples of TILE_KEYS, so the first may start before `keys` do. One whose
 * blocks are all hidden has no keys. */
static inline void open_key_tile(Work *w, Range keys, int32_t first_key) {
    const Range kept = kept_keys(w, keys, first_key);
    w->first_key = first_key;
    w->unreached = max_i32(keys.begin - first_key, kept.begin);
    w->key_count = kept.end;
    if (w->unreached >= kept.end) w->unreached = w->key_count = 0;
}

static inline Range kept_keys_of_panel(const Work *w, const Panel *panel) {
    return keys_in(stretches_of_panel(w, panel).some, w->key_count);
}

/* The part of the key tile that a panel needs, in whole steps. It may be empty. */
static inline Range keys_of_panel(const Work *w, const Panel *panel) {
    const Range kept = kept_keys_of_panel(w, panel);
    const int32_t begin = clamp_to_i32(panel->some.begin - w->first_key, kept.begin, kept.end);
    const int32_t end = clamp_to_i32(panel->some.end - w->first_key, kept.begin, kept.end);
    if (begin >= end) return (Range){0, 0};
    return (Range){begin / KEY_STEP * KEY_STEP, (int32_t)round_up(end, KEY_STEP)};
}
