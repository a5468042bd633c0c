/* What the backward kernels do between their products; see gradient_params.h. */
#ifndef RAPT_KERNELS_GRADIENTS_H
#define RAPT_KERNELS_GRADIENTS_H

#include "cuda/kernels/gradient_params.h"
#include "cuda/kernels/output.h"
#include "cuda/kernels/tiles.h"

enum { SUM_COUNT = TRANSPOSED ? 2 : 1, EARLY_OFFSETS = 2 };

/* When transposed, an item's head is the first of its group. */
DEVICE bool find_gradient_item(const GradientParams *params, int32_t number, Item *item) {
    find_item(&params->tiled, number, item);
    if (!TRANSPOSED) return item->first_row < item->sequence.q_len;
    const bool real = item->sequence_index >= 0 && item->sequence_index < params->forward.sequences;
    const Sequence none = {0},
                   s = real ? sequence_at(&params->forward, item->sequence_index) : none;
    const Sequence transposed = {s.k_batch, s.k_start, s.k_len, s.q_batch,
                                 s.q_start, s.q_len,   -s.shift};
    item->sequence = transposed;
    item->head *= params->forward.group;
    return item->first_row < s.k_len;
}

DEVICE int32_t resident_head(const Item *item) { return TRANSPOSED ? item->kv_head : item->head; }
DEVICE int32_t streamed_head(const Item *item) { return TRANSPOSED ? item->head : item->kv_head; }

/* Those of the sequence's first query. */
DEVICE const QueryFacts *first_facts(const GradientParams *params, const Item *item) {
    const Sequence *s = &item->sequence;
    const int32_t pair =
        (TRANSPOSED ? s->k_batch : s->q_batch) * params->forward.heads + item->head;
    return params->facts + (int64_t)pair * params->forward.q_len +
           (TRANSPOSED ? s->k_start : s->q_start);
}

/* Zeros for a query past the end of the sequence. */
DEVICE QueryFacts facts_of(const GradientParams *params, const Item *item, int32_t first,
                           int32_t offset) {
    const QueryFacts none = {0, 0, 0, 0};
    const int32_t queries = TRANSPOSED ? item->sequence.k_len : item->sequence.q_len;
    return offset < queries - first ? first_facts(params, item)[first + offset] : none;
}

/* The facts of a step's columns, laid out so that a thread reads two at once. */
typedef struct ColumnFacts {
    FloatPair offset[TILE_KEYS / 2], minus_delta[TILE_KEYS / 2], excess[TILE_KEYS / 2];
    uint32_t stream[GENERAL ? TILE_KEYS : 1];
} ColumnFacts;

DEVICE void set_column(ColumnFacts *columns, int32_t i, QueryFacts facts) {
    columns->offset[i / 2].value[i % 2] = facts.offset;
    columns->minus_delta[i / 2].value[i % 2] = facts.minus_delta;
    columns->excess[i / 2].value[i % 2] = facts.excess;
    if (GENERAL) columns->stream[i] = facts.stream;
}

/* One step of one thread. It has facts for its columns if it is transposed, and else for its rows.
 */
typedef struct GradientStep {
    const GradientParams *params;
    const Item *item;
    Step step;
    int32_t first_row;
    bool has_excess; /* somewhere in the warp */
    const ColumnFacts *columns;
    const QueryFacts *rows;
    float offsets[EARLY_OFFSETS]; /* of the first columns, read while the products run */
} GradientStep;

DEVICE float column_fact(const FloatPair *pairs, int32_t i) {
    const FloatPair pair = pairs[lane_index() % 4 + column_of(i) / 2];
    return pair.value[i % 2];
}

#define FACT(g, name, i) \
    (TRANSPOSED ? column_fact((g)->columns->name, i) : (g)->rows[row_of(i)].name)

/* Completes a step whose facts are in place. */
DEVICE void read_facts(GradientStep *g) {
    bool has_excess = !TRANSPOSED && (g->rows[0].excess != 0 || g->rows[1].excess != 0);
    UNROLL
    for (int32_t first = 0; TRANSPOSED && first < TILE_KEYS / 2; first += WARP) {
        const FloatPair pair = g->columns->excess[min_i32(first + lane_index(), TILE_KEYS / 2 - 1)];
        has_excess |= pair.value[0] != 0 || pair.value[1] != 0;
    }
    UNROLL
    for (int32_t i = 0; TRANSPOSED && i < EARLY_OFFSETS; i++)
        g->offsets[i] = column_fact(g->columns->offset, i / 2 * 4 + i % 2);
    g->has_excess = warp_any(has_excess);
}

DEVICE void drop_elements(float *x, const GradientStep *g, float kept_scale) {
    const Sequence *s = &g->item->sequence;
    const uint32_t first = TRANSPOSED ? (uint32_t)s->q_start + g->item->first_row + g->first_row
                                      : (uint32_t)s->k_start + g->step.first_key + quad_column();
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++) {
        const uint32_t stream = TRANSPOSED ? g->columns->stream[quad_column() + column_of(i)]
                                           : g->rows[row_of(i)].stream;
        const uint32_t key = first + (TRANSPOSED ? 8 * row_of(i) : column_of(i));
        x[i] = is_dropped(&g->params->forward, stream, key) ? 0 : x[i] * kept_scale;
    }
}

/* Y becomes the weights' gradient, less delta. */
DEVICE void centre(float *y, const GradientStep *g) {
    if (GENERAL && g->params->forward.dropout_threshold)
        drop_elements(y, g, g->params->forward.kept_scale);
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++)
        y[i] += FACT(g, minus_delta, i);
}

/* Logits are rounded as the forward pass rounded its maximum, so that even huge ones cancel. */
DEVICE void remove_excess(float *x, const GradientStep *g) {
    const float unit = g->params->tiled.scaling.unit, inverse = fast_reciprocal(unit);
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++) {
        const float excess = FACT(g, excess, i), below = rounded_product(x[i], unit) - excess;
        if (excess != 0) x[i] = (below > 1 ? 1 : below) * inverse;
    }
}

/* X becomes the weights. A general kernel has centred Y by now, and a softcap's slope goes into it.
 */
DEVICE void weigh(float *x, float *y, const GradientStep *g) {
    const TiledParams *tiled = &g->params->tiled;
    if (GENERAL) {
        const float factor = cap_scores(x, &tiled->scaling);
        if (tiled->scaling.softcap != 0) {
            UNROLL
            for (int32_t i = 0; i < SCORE_COUNT; i++)
                y[i] *= fmaf(-x[i], x[i], 1);
        }
        scale_and_bias(x, factor, &tiled->problem, g->item, g->step, g->first_row);
    }
    finish_scores(x, tiled, g->item, g->step.flags, g->first_row, g->step.first_key);
    if (g->has_excess) remove_excess(x, g);
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++)
        x[i] = fast_exp2(fmaf(x[i], tiled->scaling.log2_unit,
                              TRANSPOSED && i < 2 * EARLY_OFFSETS ? -g->offsets[i / 4 * 2 + i % 2]
                                                                  : -FACT(g, offset, i)));
}

/* Y becomes d_logits. A hidden key's Y may be NaN. */
DEVICE void apply_weights(float *y, const float *weights, const GradientStep *g) {
    if (g->step.flags & (STEP_EDGE | STEP_MASK_BITS | STEP_BIAS_BITS)) {
        UNROLL
        for (int32_t i = 0; i < SCORE_COUNT; i++)
            if (weights[i] == 0) y[i] = 0;
    }
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++)
        y[i] *= weights[i];
}

DEVICE void keep_weights(float *weights, const GradientStep *g) {
    if (GENERAL && g->params->forward.dropout_threshold) drop_elements(weights, g, 1);
}

DEVICE void store_sums(const GradientParams *params, const Item *item, int32_t first_row,
                       int32_t piece, const float *sums, int32_t which) {
    const Problem *p = &params->tiled.problem;
    const View *view = &params->sums[which];
    const int32_t width = which ? p->v_width : p->qk_width;
    if (!view->dtype) return;
    UNROLL
    for (int32_t row = 0; row < 2; row++) {
        const Row own = item_row(item, first_row + 8 * row);
        const Destination to = {view,
                                view_index(view, item->sequence.q_batch, resident_head(item),
                                           item->sequence.q_start + own.position, piece * V_WIDTH),
                                own.real ? width - piece * V_WIDTH : 0,
                                which ? p->kept_scale : (float)p->scale, false};
        store_values(to, width, sums, VALUE_COUNT, row);
    }
}

#endif
