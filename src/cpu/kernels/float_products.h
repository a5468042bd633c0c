/* The two products of attention in fp32 vectors. amx_products.h has the same functions. */
#pragma once

#include "cpu/kernels/narrow_products.h"

enum { MAXIMUM_LAG = 8 }; /* so that most tiles rescale nothing */

static inline void open_products(void) {}
static inline void close_products(void) {}

/* Only a whole sequence is narrow, never its last tile. Indices leave every query on its own. */
static inline bool is_narrow(const Work *w) {
    const Problem *p = w->problem;
    const int32_t most = min_i32(MOST_NARROW_ROWS, PANEL);
    if (p->indices.dtype) return p->group <= most;
    return (int64_t)w->sequence.q_len * p->group <= most && !p->batch_invariant;
}

static inline void pack_queries(Work *w, Panel *panel) {
    const int32_t width = w->problem->qk_width, pitch = narrow_pitch(width);
    read_panel(w, panel, &w->problem->q, width);
    if (is_narrow(w))
        for (int32_t i = 0; i < panel->vectors * LANES; i++)
            for (int32_t column = 0; column < pitch; column += LANES)
                *query_vector(panel, pitch, i, column) =
                    load(w->dense_rows + i * w->dense_pitch + column);
    else
        transpose((float *)panel->queries, PANEL, w->dense_rows, w->dense_pitch, panel->rows,
                  width);
}

/* `overlay` is the first panel's, and a narrow tile has no other. */
static inline void stage_keys(Work *w, Overlay overlay) {
    const Problem *p = w->problem;
    if (is_narrow(w)) {
        find_rows(w, &w->k_rows, w->k_tile, w->k_pitch, &p->k, p->qk_width, false);
        find_rows(w, &w->v_rows, w->v_tile, w->v_pitch, &p->v, p->v_width,
                  overlay == OVERLAY_MIXED);
    } else {
        stage_rows(w, w->k_tile, w->k_pitch, &p->k, p->qk_width, p->shares_kv);
        if (!p->shares_kv) stage_rows(w, w->v_tile, w->v_pitch, &p->v, p->v_width, true);
    }
}

static inline void score_panel(Work *w, const Panel *panel, Range keys) {
    if (is_narrow(w))
        score_narrow(w, panel, keys);
    else
        multiply(&(Product){
            w->scores + keys.begin, panel->queries, w->k_tile + keys.begin * w->k_pitch, w->k_pitch,
            1, keys.end - keys.begin, w->problem->qk_width, panel->vectors, NULL, &w->next_k});
}

/* Takes the weights of an even key and the next. */
SIMD void keep_weights(Line *scores, Line *packed, int32_t key, int32_t v, Floats even,
                       Floats odd) {
    scores[key][v] = even;
    scores[key + 1][v] = odd;
}

static inline void add_values(Work *w, Panel *panel, Range keys, const Floats *decay) {
    const Problem *p = w->problem;
    const float *tile = p->shares_kv ? w->k_tile : w->v_tile;
    const int32_t pitch = p->shares_kv ? w->k_pitch : w->v_pitch;
    if (is_narrow(w))
        add_values_narrow(w, panel, keys, decay);
    else
        multiply(&(Product){panel->values, w->scores + keys.begin, tile + keys.begin * pitch, 1,
                            pitch, p->v_width, keys.end - keys.begin, panel->vectors, decay,
                            &w->next_v});
}
