/* The masks and the bias of a panel, as one overlay: what to add to each score, or -inf. */
#pragma once

#include "cpu/kernels/blocks.h"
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
    if (w->problem->block_mask.dtype) hide_blocks(w, row, to);
}

/* The same for listed keys. */
static inline void gather_overlay_row(const Work *w, int32_t row, float *to) {
    const Problem *p = w->problem;
    const Sequence *s = &w->sequence;
    const int32_t query = w->first_position, head = head_of(w, row);
    const int64_t in_mask = row_index(w, &p->mask, row, 0),
                  in_bias = row_index(w, &p->bias, row, 0);
    for (int32_t i = 0; i < w->key_count; i++) {
        const int32_t key = w->listed[w->first_key + i], column = s->k_start + key;
        if (tree_hides(p, s, w->sequence_index, query, key) ||
            block_hides(p, s->q_batch, head, s->q_start + query, column) ||
            (p->mask.dtype && !load_bool(&p->mask, in_mask + column * p->mask.stride[COLUMN])))
            to[i] = -INFINITY;
        else
            to[i] =
                p->bias.dtype ? load_float(&p->bias, in_bias + column * p->bias.stride[COLUMN]) : 0;
    }
}

static inline bool has_one_query(const Work *w) { return w->first_position == w->last_position; }

static inline bool is_same_for_all_rows(const Work *w, const View *view) {
    return (!view->stride[ROW] || has_one_query(w)) && (!view->stride[HEAD] || w->heads == 1);
}

static inline bool rows_share_overlay(const Work *w, Stretches blocks) {
    return is_same_for_all_rows(w, &w->problem->mask) &&
           is_same_for_all_rows(w, &w->problem->bias) && (!reaches_tree(w) || has_one_query(w)) &&
           (blocks.some == blocks.all || (has_one_query(w) && !blocks_differ_by_head(w)));
}

/* For the keys of keys_of_panel. Fills w->overlay if the result is OVERLAY_MIXED. */
static inline Overlay read_overlay(Work *w, const Panel *panel) {
    if (!has_overlay(w)) return OVERLAY_NONE;
    const Stretches blocks = stretches_of_panel(w, panel);
    if (!has_dense_overlay(w) && blocks.all == stretches_in(keys_in(blocks.some, w->key_count)))
        return OVERLAY_NONE;
    const bool shared = rows_share_overlay(w, blocks);
    const int32_t rows = shared ? 1 : panel->rows;
    Ints visible = {0}, nonzero = {0};
    for (int32_t i = 0; i < rows; i++) {
        float *row = w->dense_rows + i * w->dense_pitch;
        if (w->problem->indices.dtype)
            gather_overlay_row(w, panel->first_row + i, row);
        else
            read_overlay_row(w, panel->first_row + i, row);
        for (int32_t key = w->key_count; key % LANES; key++)
            row[key] = row[0]; /* so that whole vectors classify alike */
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
