/* What the backward kernels do between their products; see gradient_params.h. */
#pragma once

#include "cuda/common/epilogue.h"
#include "cuda/common/mask.h"
#include "cuda/common/row_stats.h"

enum { SUM_COUNT = TRANSPOSED ? 2 : 1, EARLY_OFFSETS = 2 };

/* When transposed, a work tile's head is the first of its split's share of the group. */
DEVICE bool find_gradient_work(const GradientParams *params, uint32_t number, WorkTile *work) {
    const uint32_t each = params->tiled.schedule.work_tiles, leg = number / each;
    find_work(&params->tiled, (int32_t)((number - leg * each) / params->splits), work);
    work->kv_split = (int32_t)(number % params->splits);
    if (!TRANSPOSED) return work->first_row < work->sequence.q_len;
    const bool real = work->sequence_index >= 0 && work->sequence_index < params->forward.sequences;
    const Sequence none = {0},
                   s = real ? sequence_at(&params->forward, work->sequence_index) : none;
    const Sequence transposed = {s.k_batch, s.k_start, s.k_len, s.q_batch,
                                 s.q_start, s.q_len,   -s.shift};
    work->sequence = transposed;
    work->head =
        work->head * params->forward.group +
        (int32_t)((uint32_t)work->kv_split / params->step_splits + leg) * params->split_heads;
    return work->first_row < s.k_len;
}

DEVICE int32_t resident_head(const WorkTile *work) {
    return TRANSPOSED ? work->kv_head : work->head;
}
DEVICE int32_t streamed_head(const WorkTile *work) {
    return TRANSPOSED ? work->head : work->kv_head;
}

/* Those of the sequence's first query. */
DEVICE const RowStats *first_stats(const GradientParams *params, const WorkTile *work) {
    const Sequence *s = &work->sequence;
    const int32_t pair =
        (TRANSPOSED ? s->k_batch : s->q_batch) * params->forward.heads + work->head;
    return params->stats + (int64_t)pair * params->forward.q_len +
           (TRANSPOSED ? s->k_start : s->q_start);
}

/* Zeros for a query past the end of the sequence. */
DEVICE RowStats stats_of(const GradientParams *params, const WorkTile *work, int32_t first,
                         int32_t offset) {
    const RowStats none = {0, 0, 0, 0};
    const int32_t queries = TRANSPOSED ? work->sequence.k_len : work->sequence.q_len;
    return offset < queries - first ? first_stats(params, work)[first + offset] : none;
}

/* The stats of a step's columns, laid out so that a thread reads two at once. */
typedef struct ColumnStats {
    FloatPair offset[TILE_KEYS / 2], minus_delta[TILE_KEYS / 2], excess[TILE_KEYS / 2];
    uint32_t stream[ALL_MODS ? TILE_KEYS : 1];
} ColumnStats;

DEVICE void set_column(ColumnStats *columns, int32_t i, RowStats stats) {
    columns->offset[i / 2].value[i % 2] = stats.offset;
    columns->minus_delta[i / 2].value[i % 2] = stats.minus_delta;
    columns->excess[i / 2].value[i % 2] = stats.excess;
    if (ALL_MODS) columns->stream[i] = stats.stream;
}

/* One step of one thread. It has stats for its columns if it is transposed, and else for its rows.
 */
typedef struct GradientStep {
    const GradientParams *params;
    const WorkTile *work;
    Step step;
    int32_t first_row;
    bool has_excess; /* somewhere in the warp */
    const ColumnStats *columns;
    const RowStats *rows;
    bool is_bias_staged;
    const Vector *staged_bias;
    float offsets[EARLY_OFFSETS]; /* of the first columns, read while the products run */
    uint32_t dropped;             /* a bit for each score, drawn then too */
} GradientStep;

DEVICE float column_stat(const FloatPair *pairs, int32_t i) {
    const FloatPair pair = pairs[lane_index() % 4 + column_of(i) / 2];
    return pair.value[i % 2];
}

#define STAT(g, name, i) \
    (TRANSPOSED ? column_stat((g)->columns->name, i) : (g)->rows[row_of(i)].name)

static_assert(!ALL_MODS || SCORE_COUNT <= 32, "a word must hold the dropped scores");

DEVICE bool has_dropout(const GradientStep *g) {
    return ALL_MODS && g->params->forward.dropout_threshold;
}

DEVICE void draw_dropout(GradientStep *g) {
    const Sequence *s = &g->work->sequence;
    const uint32_t first = TRANSPOSED ? (uint32_t)s->q_start + g->work->first_row + g->first_row
                                      : (uint32_t)s->k_start + g->step.first_key + quad_column();
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++) {
        const uint32_t stream = TRANSPOSED ? g->columns->stream[quad_column() + column_of(i)]
                                           : g->rows[row_of(i)].stream;
        const uint32_t key = first + (TRANSPOSED ? 8 * row_of(i) : column_of(i));
        if (is_dropped(&g->params->forward, stream, key)) g->dropped |= 1U << i % 32;
    }
}

/* Completes a step whose stats are in place. */
DEVICE void read_stats(GradientStep *g) {
    bool has_excess = !TRANSPOSED && (g->rows[0].excess != 0 || g->rows[1].excess != 0);
    UNROLL
    for (int32_t first = 0; TRANSPOSED && first < TILE_KEYS / 2; first += WARP) {
        const FloatPair pair = g->columns->excess[min_i32(first + lane_index(), TILE_KEYS / 2 - 1)];
        has_excess |= pair.value[0] != 0 || pair.value[1] != 0;
    }
    UNROLL
    for (int32_t i = 0; TRANSPOSED && i < EARLY_OFFSETS; i++)
        g->offsets[i] = column_stat(g->columns->offset, i / 2 * 4 + i % 2);
    g->has_excess = warp_any(has_excess);
    if (has_dropout(g)) draw_dropout(g);
}

DEVICE void drop_elements(float *x, const GradientStep *g) {
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++)
        if (g->dropped >> i % 32 & 1) x[i] = 0;
}

/* Y becomes the weights' gradient, less delta. */
DEVICE void centre(float *y, const GradientStep *g) {
    if (has_dropout(g)) drop_elements(y, g);
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++)
        y[i] = fmaf(y[i], ALL_MODS ? g->params->forward.kept_scale : 1, STAT(g, minus_delta, i));
}

DEVICE void remove_excess(float *x, const GradientStep *g) {
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++)
        x[i] = without_excess(x[i], STAT(g, excess, i), g->params->tiled.scaling.unit);
}

/* X becomes the weights. A score_mods kernel has centred Y by now, and a softcap's slope goes into
 * it.
 */
DEVICE void weigh(float *x, float *y, const GradientStep *g) {
    const TiledParams *tiled = &g->params->tiled;
#if TRACKED_LOADS
    float products[SCORE_COUNT], centred[SCORE_COUNT];
    copy_scores(products, x);
    copy_scores(centred, y);
#endif
    if (SCORE_MODS || SCORE_FUNCTION) {
        ScoreTile tile = score_tile_of(g->work, g->step, g->first_row);
        tile.is_bias_staged = g->is_bias_staged;
        tile.staged_bias = g->staged_bias;
        apply_score_mods(x, HAS_SLOPES ? y : NULL, &tiled->problem, &tiled->scaling, &tile);
    }
    mask_scores(x, tiled, g->work, g->step, g->first_row);
    if (g->has_excess) remove_excess(x, g);
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++)
        x[i] = fast_exp2(fmaf(x[i], tiled->scaling.log2_unit,
                              TRANSPOSED && i < 2 * EARLY_OFFSETS ? -g->offsets[i / 4 * 2 + i % 2]
                                                                  : -STAT(g, offset, i)));
#if TRACKED_LOADS
    const ScoreTile own = score_tile_of(g->work, g->step, g->first_row);
    add_load_gradients(products, centred, x, fast_reciprocal((float)g->params->column_slices),
                       &tiled->scaling, &own);
#endif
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
    if (has_dropout(g)) drop_elements(weights, g);
}

/* In a transposed problem. One thread adds to each element, in order, unless it is shared with
 * other work tiles. */
DEVICE void add_bias_gradient(const GradientStep *g, const float *d_logits) {
    const View *d_bias = &g->params->d_bias;
    const Sequence *s = &g->work->sequence;
    const int64_t stride = opaque(d_bias->stride[COLUMN]);
    UNROLL
    for (int32_t row = 0; row < 2; row++) {
        const Row own = work_row(g->work, g->first_row + 8 * row);
        float *first = (float *)d_bias->data +
                       view_index(d_bias, s->k_batch, own.head, s->q_start + own.position,
                                  (int64_t)s->k_start + g->step.first_key + quad_column());
        float sum = 0;
        UNROLL
        for (int32_t i = 2 * row; i < SCORE_COUNT; i += i % 2 * 2 + 1) {
            sum += d_logits[i];
            if (stride && own.real && d_logits[i] != 0 &&
                column_of(i) < s->k_len - g->step.first_key - quad_column())
                atomic_add_float(first + column_of(i) * stride, d_logits[i]);
        }
        sum = quad_sum(sum);
        if (!stride && own.real && quad_column() == 0) atomic_add_float(first, sum);
    }
}

DEVICE void store_sums(const GradientParams *params, const WorkTile *work, int32_t first_row,
                       int32_t column_slice, const float *sums, int32_t which) {
    const Problem *p = &params->tiled.problem;
    const View *view = &params->sums[which];
    const int32_t width = which ? p->v_width : p->qk_width;
    if (!view->dtype) return;
    UNROLL
    for (int32_t row = 0; row < 2; row++) {
        const Row own = work_row(work, first_row + 8 * row);
        const Destination to = {
            view,
            view_index(view, work->sequence.q_batch * params->splits + work->kv_split,
                       resident_head(work), work->sequence.q_start + own.position,
                       column_slice * V_WIDTH),
            own.real ? width - column_slice * V_WIDTH : 0, which ? p->kept_scale : (float)p->scale,
            false};
        if (FUSED) /* has no registers for a third way to store */
            store_values(to, width, sums, VALUE_COUNT, row);
        else
            store_gradient(to, width, sums, VALUE_COUNT, row);
    }
}
