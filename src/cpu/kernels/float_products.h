/* The two products of attention in fp32 vectors. amx_products.h has the same functions. */
#pragma once

#include "cpu/kernels/narrow_products.h"

enum { MAXIMUM_LAG = 8 }; /* so that most tiles rescale nothing */

static inline void open_products(void) {}
static inline void close_products(void) {}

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
