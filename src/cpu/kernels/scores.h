/* From a panel's products to its logits. `keys` count from the start of the key tile. */
#pragma once

#include "cpu/kernels/overlay.h"

/* Heads a loop over `key` and the vector `v`. */
#define EACH_SCORE(panel, keys)                               \
    for (int32_t key = (keys).begin; key < (keys).end; key++) \
        for (int32_t v = 0; v < (panel)->vectors; v++)

static inline void cap_scores(Work *w, const Panel *panel, Range keys) {
    const float scale = (float)(w->problem->scale / w->problem->softcap);
    EACH_SCORE (panel, keys) {
        w->scores[key][v] = hyperbolic_tangent(w->scores[key][v] * scale);
    }
}

static inline void add_alibi(Work *w, const Panel *panel, Range keys) {
    const View *alibi = &w->problem->alibi;
    Line slopes = {0}, distances = {0};
    for (int32_t i = 0; i < panel->rows; i++) {
        const int32_t row = panel->first_row + i;
        slopes[i / LANES][i % LANES] =
            -load_float(alibi, view_index(alibi, w->sequence_index, head_of(w, row), 0, 0));
        distances[i / LANES][i % LANES] =
            (float)((int64_t)position_of(w, row) + w->sequence.shift - w->first_key);
    }
    EACH_SCORE (panel, keys) {
        const int32_t offset =
            w->problem->indices.dtype ? w->listed[w->first_key + key] - w->first_key : key;
        w->scores[key][v] =
            multiply_add(slopes[v], magnitude(distances[v] - (float)offset), w->scores[key][v]);
    }
}

/* Hidden scores are replaced rather than added to, because their keys may hold NaN. */
static inline void shape_scores(Work *w, const Panel *panel, Range keys, Overlay overlay) {
    const Problem *p = w->problem;
    Line *scores = w->scores;
    if (p->softcap != 0) cap_scores(w, panel, keys);
    const Floats factor = splat((float)(p->softcap != 0 ? p->softcap : w->general ? p->scale : 1));
    if (overlay == OVERLAY_MIXED) {
        EACH_SCORE (panel, keys) {
            const Floats added = w->overlay[key][v];
            scores[key][v] =
                choose(added == -INFINITY, added, multiply_add(scores[key][v], factor, added));
        }
    } else if (w->general) {
        EACH_SCORE (panel, keys) {
            scores[key][v] *= factor;
        }
    }
    if (p->alibi.dtype) add_alibi(w, panel, keys);
    const int32_t first = w->first_key;
    if (keys.begin >= panel->all.begin - first && keys.end <= panel->all.end - first) return;
    EACH_SCORE (panel, keys) {
        const Ints visible = (panel->begin[v] - first <= key) & (panel->end[v] - first > key);
        scores[key][v] = choose(visible, scores[key][v], splat(-INFINITY));
    }
}

SIMD Floats drop_weights(const Work *w, const Panel *panel, int32_t key, int32_t v,
                         Floats weights) {
    Words x;
    DRAW(x, panel->streams[v],
         (uint32_t)w->sequence.k_start + key_in_sequence(w, w->first_key + key));
    return choose(x < w->problem->dropout_threshold, splat(0), weights);
}
