/* Q K^T from a staged key tile, for the passes that follow the forward one. */
#pragma once

#include "cpu/kernels/narrow_products.h"

/* `lines` are a panel's transposed rows. `decay` is NULL, or ones to add to the scores. */
static inline void score_tile(const Work *w, const Panel *panel, Range keys, Line *scores,
                              const Line *lines, const float *k_tile, const Floats *decay) {
    multiply(&(Product){scores + keys.begin, lines, k_tile + keys.begin * w->k_pitch, w->k_pitch, 1,
                        keys.end - keys.begin, w->problem->qk_width, panel->vectors, decay});
}

/* Huge scores cancel against the LSE only if they are added up in the forward pass's order. */
static inline void score_again(Work *w, const Panel *panel, Range keys) {
    if (is_narrow(w)) {
        list_staged_rows(w, &w->k_rows, w->k_tile, w->k_pitch);
        WITH_ROWS(panel->rows, AS_FLOATS, score_blocks, w, panel, keys);
    } else {
        score_tile(w, panel, keys, w->scores, panel->queries, w->k_tile, NULL);
    }
}
