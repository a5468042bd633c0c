/* The two products of attention in fp32 vectors. amx_products.h has the same functions. */
#ifndef RAPT_CPU_KERNELS_FLOAT_PRODUCTS_H
#define RAPT_CPU_KERNELS_FLOAT_PRODUCTS_H

#include "cpu/kernels/overlay.h"

static inline void open_products(void) {}
static inline void close_products(void) {}

/* So few rows would leave most lanes idle, so their vectors run along the width instead, and their
 * queries and values are not transposed. Only a whole sequence is narrow, never its last tile. */
static inline bool is_narrow(const Work *w) {
    return (int64_t)w->sequence.q_len * w->problem->group <= LANES / 4 &&
           !w->problem->batch_invariant;
}

static inline void pack_queries(Work *w, Panel *panel) {
    read_panel(w, panel, &w->problem->q, w->problem->qk_width);
    if (is_narrow(w))
        for (int32_t i = 0; i < panel->rows; i++)
            memcpy((float *)panel->queries + i * w->k_pitch, w->dense_rows + i * w->dense_pitch,
                   w->k_pitch * sizeof(float));
    else
        transpose((float *)panel->queries, PANEL, w->dense_rows, w->dense_pitch, panel->rows,
                  w->problem->qk_width);
}

static inline void stage_keys(Work *w) {
    const Problem *p = w->problem;
    stage_rows(w, w->k_tile, w->k_pitch, &p->k, p->qk_width, false);
    stage_rows(w, w->v_tile, w->v_pitch, &p->v, p->v_width, true);
}

static inline void score_narrow(Work *w, const Panel *panel, Range keys) {
    for (int32_t key = keys.begin; key < keys.end; key++) {
        const float *k = w->k_tile + key * w->k_pitch;
        look_ahead(&w->next_k, 8);
        w->scores[key][0] = splat(0);
        for (int32_t row = 0; row < panel->rows; row++) {
            const float *q = (const float *)panel->queries + row * w->k_pitch;
            Floats sum = splat(0);
            for (int32_t i = 0; i < w->problem->qk_width; i += LANES)
                sum = multiply_add(load(q + i), load(k + i), sum);
            w->scores[key][0][row] = sum_of_lanes(sum);
        }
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

static inline void add_values_narrow(Work *w, Panel *panel, Range keys, const Floats *decay) {
    enum { RUN = 4 };
    for (int32_t row = 0; row < panel->rows; row++)
        for (int32_t first = 0; first < w->problem->v_width; first += RUN * LANES) {
            Floats sums[RUN] = {0};
            for (int32_t key = keys.begin; key < keys.end; key++) {
                const float *v = w->v_tile + key * w->v_pitch + first;
                look_ahead(&w->next_v, 2);
                UNROLL
                for (int32_t i = 0; i < RUN; i++)
                    sums[i] =
                        multiply_add(splat(w->scores[key][0][row]), load(v + i * LANES), sums[i]);
            }
            float *values = (float *)panel->values + row * w->v_pitch + first;
            for (int32_t i = 0; i < RUN && first + i * LANES < w->problem->v_width; i++)
                store(values + i * LANES,
                      multiply_add(load(values + i * LANES), splat(decay[0][row]), sums[i]));
        }
}

static inline void add_values(Work *w, Panel *panel, Range keys, const Floats *decay) {
    if (is_narrow(w))
        add_values_narrow(w, panel, keys, decay);
    else
        multiply(&(Product){panel->values, w->scores + keys.begin,
                            w->v_tile + keys.begin * w->v_pitch, 1, w->v_pitch, w->problem->v_width,
                            keys.end - keys.begin, panel->vectors, decay, &w->next_v});
}

#endif
