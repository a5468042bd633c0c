/* The masks and the bias of a panel, as one overlay: what to add to each score, or -inf. */
#pragma once

#include "cpu/kernels/hidden_keys.h"

typedef enum Overlay { OVERLAY_NONE, OVERLAY_HIDES_ALL, OVERLAY_MIXED } Overlay;

SIMD void hide_masked(float *to, const View *mask, int64_t index, int64_t stride, int32_t count) {
    const uint8_t *bytes = (const uint8_t *)mask->data + index;
    int32_t i = 0;
    for (; stride == 1 && i + LANES <= count; i += LANES)
        store(to + i, choose(widen_bytes(bytes + i) == 0, splat(-INFINITY), load(to + i)));
    for (; i < count; i++)
        if (!bytes[i * stride]) to[i] = -INFINITY;
}

static inline void read_overlay_row(const Work *w, int32_t row, float *to) {
    const View *mask = &w->problem->mask, *bias = &w->problem->bias;
    const int32_t count = w->key_count, column = w->sequence.k_start + w->first_key;
    if (bias->dtype)
        read_row(to, bias, row_index(w, bias, row, column), count);
    else
        memset(to, 0, count * sizeof *to);
    if (mask->dtype)
        hide_masked(to, mask, row_index(w, mask, row, column), mask->stride[COLUMN], count);
    if (reaches_tree(w)) {
        const View *tree = &w->problem->tree_mask;
        const int32_t root = first_tree_key(w->problem, &w->sequence) - w->first_key;
        const int32_t first = max_i32(root, 0);
        hide_masked(to + first, tree,
                    view_index(tree, w->sequence_index, position_of(w, row), first - root, 0),
                    tree->stride[2], count - first);
    }
    for (int32_t i = count; i % LANES; i++) /* so that whole vectors classify alike */
        to[i] = to[0];
}

static inline bool is_same_for_all_rows(const Work *w, const View *view) {
    return !view->stride[ROW] && (!view->stride[HEAD] || w->heads == 1);
}

/* Fills w->overlay if the result is OVERLAY_MIXED. */
static inline Overlay read_overlay(Work *w, const Panel *panel) {
    const Problem *p = w->problem;
    if (!has_overlay(w)) return OVERLAY_NONE;
    const bool shared =
        is_same_for_all_rows(w, &p->mask) && is_same_for_all_rows(w, &p->bias) && !reaches_tree(w);
    const int32_t rows = shared ? 1 : panel->rows;
    Ints visible = {0}, nonzero = {0};
    for (int32_t i = 0; i < rows; i++) {
        float *row = w->dense_rows + i * w->dense_pitch;
        read_overlay_row(w, panel->first_row + i, row);
        for (int32_t key = 0; key < w->key_count; key += LANES) {
            visible |= load(row + key) != -INFINITY;
            nonzero |= load(row + key) != 0;
        }
    }
    if (!any_lane(visible)) return OVERLAY_HIDES_ALL;
    if (!any_lane(nonzero)) return OVERLAY_NONE;
    transpose((float *)w->overlay, PANEL, w->dense_rows, shared ? 0 : w->dense_pitch, panel->rows,
              w->key_count);
    return OVERLAY_MIXED;
}

/* Reads the key tile's rows of k or v, and zeros on either side up to whole steps. */
static inline void stage_rows(const Work *w, float *tile, int32_t pitch, const View *view,
                              int32_t width, bool clear_hidden) {
    const View own = *view; /* which the stores cannot change */
    const int32_t first = w->unreached, count = w->key_count;
    int64_t index = 0;
    for (int32_t key = first; key < count; key++) {
        index = key > first ? next_key_index(w, &own, w->first_key + key, index)
                            : key_index(w, &own, w->first_key + key);
        read_row(tile + key * pitch, &own, index, width);
    }
    for (int32_t key = first / KEY_STEP * KEY_STEP; key < first; key++)
        memset(tile + key * pitch, 0, pitch * sizeof *tile);
    for (int32_t key = count; key % KEY_STEP; key++)
        memset(tile + key * pitch, 0, pitch * sizeof *tile);
    if (!clear_hidden || !has_overlay(w)) return;
    for (int32_t key = first; key < count; key++)
        clear_if_hidden(w, key, tile + key * pitch, width, false);
}
