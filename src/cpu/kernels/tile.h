/* Finds a tile's rows, and each row's visible keys. */
#pragma once

#include "cpu/kernels/work.h"

static inline int32_t panel_count(const Work *w) { return (w->rows + PANEL - 1) / PANEL; }

static inline void bound_panel(const Work *w, Panel *panel, int32_t first_row) {
    panel->first_row = first_row;
    panel->rows = min_i32(PANEL, w->rows - first_row);
    panel->vectors = (panel->rows + LANES - 1) / LANES;
    for (int32_t i = 0; i < panel->vectors * LANES; i++) {
        const int32_t position = position_of(w, first_row + min_i32(i, panel->rows - 1));
        const Range keys = visible_keys(w->problem, &w->sequence, position, position);
        panel->begin[i / LANES][i % LANES] = keys.begin;
        panel->end[i / LANES][i % LANES] = keys.end;
        if (w->problem->dropout_threshold)
            panel->streams[i / LANES][i % LANES] =
                dropout_stream(w->problem, w->sequence.q_batch, head_of(w, first_row + i),
                               w->sequence.q_start + position);
    }
    const int32_t first = position_of(w, first_row),
                  last = position_of(w, first_row + panel->rows - 1);
    panel->some = visible_keys(w->problem, &w->sequence, first, last);
    panel->all = visible_keys(w->problem, &w->sequence, last, first);
}

/* For the sequence and K/V head that are set. The counts are limits. */
static inline void open_rows(Work *w, int32_t head_in_group, int32_t heads, int32_t first_position,
                             int32_t positions) {
    w->first_head = w->kv_head * w->problem->group + head_in_group;
    w->heads = min_i32(heads, w->problem->group - head_in_group);
    w->first_position = first_position;
    positions = clamp_to_i32(w->sequence.q_len - first_position, 0, positions);
    w->last_position = first_position + positions - 1;
    w->rows = w->heads * positions;
    for (int32_t i = 0; i < panel_count(w); i++)
        bound_panel(w, &w->panels[i], i * PANEL);
}

/* Later queries come first, as they take longest under a causal mask. Returns false for an unused
 * slot. */
static inline bool open_tile(Work *w, const Tiling *tiling, int64_t number) {
    const Problem *p = w->problem;
    const int64_t strip = number / tiling->slots, pair = strip / tiling->packs;
    const QueryTile tile =
        query_tile_at(p, (int32_t)(pair / p->kv_heads), tiling->slots - 1 - number % tiling->slots,
                      tiling->positions);
    const int32_t head_in_group = (int32_t)(strip % tiling->packs) * tiling->pack;
    w->sequence = sequence_at(p, tile.sequence);
    w->sequence_index = tile.sequence;
    w->kv_head = (int32_t)(pair % p->kv_heads);
    open_rows(w, head_in_group, tiling->pack, tile.first_row, tiling->positions);
    return w->rows;
}

static inline Range keys_of_tile(const Work *w) {
    return visible_keys(w->problem, &w->sequence, w->first_position, w->last_position);
}

/* Key tiles start at multiples of TILE_KEYS, so the first may start before `keys` do. */
static inline void open_key_tile(Work *w, Range keys, int32_t first_key) {
    w->first_key = first_key;
    w->key_count = min_i32(TILE_KEYS, keys.end - first_key);
    w->keys_after = keys.end - first_key - w->key_count;
    w->unreached = max_i32(keys.begin - first_key, 0);
}

/* The part of the key tile that a panel needs, in whole steps. It may be empty. */
static inline Range keys_of_panel(const Work *w, const Panel *panel) {
    const int32_t begin = clamp_to_i32(panel->some.begin - w->first_key, 0, w->key_count);
    const int32_t end = clamp_to_i32(panel->some.end - w->first_key, 0, w->key_count);
    if (begin >= end) return (Range){0, 0};
    return (Range){begin / KEY_STEP * KEY_STEP, (int32_t)round_up(end, KEY_STEP)};
}
