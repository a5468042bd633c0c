/* What the tangent kernels do between their products, and after them; see tangent_params.h. */
#pragma once

#include "cuda/common/epilogue.h"
#include "cuda/common/mask.h"
#include "cuda/common/row_stats.h"
#include "cuda/common/tangent_params.h"

/* A thread's two rows of a work tile. */
typedef struct TangentRows {
    const WorkTile *work;
    int32_t first_row;
    RowStats stats[2];
    bool has_excess; /* somewhere in the warp */
    float t_lse[2];  /* of this thread's columns only, until finish_t_lse */
} TangentRows;

DEVICE Row own_row(const TangentRows *rows, int32_t row) {
    return work_row(rows->work, rows->first_row + 8 * row);
}

DEVICE int64_t index_of_row(const View *view, const TangentRows *rows, Row query, int32_t column) {
    const Sequence *s = &rows->work->sequence;
    return view_index(view, s->q_batch, query.head, s->q_start + query.position, column);
}

/* An excess is rare, and registers are scarce, so it is read again where it is needed. */
DEVICE RowStats read_row_stats(const Problem *p, const TangentRows *rows, int32_t row) {
    const WorkTile *work = rows->work;
    return row_stats(p, work->sequence.q_batch, work->head,
                     work->sequence.q_start + own_row(rows, row).position);
}

DEVICE TangentRows open_rows(const Problem *p, const WorkTile *work, int32_t first_row) {
    TangentRows rows = {work, first_row};
    UNROLL
    for (int32_t row = 0; row < 2; row++)
        rows.stats[row] = read_row_stats(p, &rows, row);
    rows.has_excess = warp_any(rows.stats[0].excess != 0 || rows.stats[1].excess != 0);
    return rows;
}

/* Where TMA has brought a step's bias, or its tangent, to shared memory. */
typedef struct StagedBias {
    bool is_staged;
    const Vector *rows;
} StagedBias;

/* X becomes the weights. Only a score_mods kernel touches Y, which takes a softcap's slope. */
DEVICE void weigh(float *x, float *y, const TiledParams *tiled, const TangentRows *rows, Step step,
                  StagedBias bias) {
    if (SCORE_MODS) {
        ScoreTile tile = score_tile_of(rows->work, step, rows->first_row);
        tile.is_bias_staged = bias.is_staged;
        tile.staged_bias = bias.rows;
        apply_score_mods(x, y, &tiled->problem, &tiled->scaling, &tile);
    }
    mask_scores(x, tiled, rows->work, step, rows->first_row);
    if (rows->has_excess) {
        const float excess[2] = {read_row_stats(&tiled->problem, rows, 0).excess,
                                 read_row_stats(&tiled->problem, rows, 1).excess};
        UNROLL
        for (int32_t i = 0; i < SCORE_COUNT; i++)
            x[i] = without_excess(x[i], excess[row_of(i)], tiled->scaling.unit);
    }
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++)
        x[i] = fast_exp2(fmaf(x[i], tiled->scaling.log2_unit, -rows->stats[row_of(i)].offset));
}

/* Y becomes t_logits. A cell where the bias is all zeros has a tangent like any other. */
DEVICE void shape_tangents(float *y, const TangentParams *params, const TangentRows *rows,
                           Step step, StagedBias t_bias) {
    if (SCORE_MODS && t_bias.is_staged) {
        add_staged_bias(y, params->scale, t_bias.rows);
    } else if (SCORE_MODS && params->tangents.bias.dtype) {
        UNROLL
        for (int32_t row = 0; row < 2; row++)
            add_bias(y, row, params->scale, &params->tangents, &rows->work->sequence,
                     own_row(rows, row), step.first_key);
    } else {
        scale_scores(y, params->scale);
    }
}

/* Y becomes H, and dropout then takes its share of both. A hidden key's Y may be NaN. */
DEVICE void weigh_tangents(float *weights, float *y, const Problem *p, TangentRows *rows,
                           Step step) {
    if (step.flags & ~(STEP_LIVE | STEP_LAST)) {
        UNROLL
        for (int32_t i = 0; i < SCORE_COUNT; i++)
            if (weights[i] == 0) y[i] = 0;
    }
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++) {
        y[i] = rounded_product(y[i], weights[i]);
        rows->t_lse[row_of(i)] += y[i];
    }
    if (!SCORE_MODS || !p->dropout_threshold) return;
    const uint32_t first = (uint32_t)rows->work->sequence.k_start + step.first_key + quad_column();
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++)
        if (is_dropped(p, rows->stats[row_of(i)].stream, first + column_of(i)))
            weights[i] = y[i] = 0;
}

DEVICE void finish_t_lse(const TangentParams *params, TangentRows *rows, bool stores) {
    const View *sinks = &params->tiled.problem.sinks, *t_sinks = &params->tangents.sinks,
               *t_lse = &params->tangents.lse;
    const int32_t head = rows->work->head;
    const float sink = t_sinks->dtype ? load_float(sinks, head * sinks->stride[HEAD]) : -INFINITY;
    const float t_sink = sink == -INFINITY ? 0 : load_float(t_sinks, head * t_sinks->stride[HEAD]);
    UNROLL
    for (int32_t row = 0; row < 2; row++) {
        const float excess =
            rows->has_excess ? read_row_stats(&params->tiled.problem, rows, row).excess : 0;
        const Row query = own_row(rows, row);
        rows->t_lse[row] = fmaf(fast_exp2(fmaf(sink - excess, LOG2_E, -rows->stats[row].offset)),
                                t_sink, quad_sum(rows->t_lse[row]));
        if (stores && t_lse->dtype && query.real && quad_column() == 0)
            ((float *)t_lse->data)[index_of_row(t_lse, rows, query, 0)] = rows->t_lse[row];
    }
}

/* Sum i becomes an element of t_out, given that of the output. */
DEVICE void take_off_output(float *sums, int32_t i, float out, const Problem *p,
                            const TangentRows *rows) {
    sums[i] = fmaf(-rows->t_lse[row_of(i)], out,
                   SCORE_MODS ? rounded_product(sums[i], p->kept_scale) : sums[i]);
}

/* The same for all, from an output in any layout. They are the rows' from `first_column` on. */
DEVICE void take_off_outputs(float *sums, const Problem *p, const TangentRows *rows,
                             int32_t first_column) {
    const int64_t stride = opaque(p->out.stride[COLUMN]);
    const int32_t width = p->v_width - first_column - quad_column();
    UNROLL
    for (int32_t row = 0; row < 2; row++) {
        int64_t index =
            index_of_row(&p->out, rows, own_row(rows, row), first_column + quad_column());
        UNROLL
        for (int32_t i = 2 * row; i < VALUE_COUNT; i += i % 2 * 2 + 1) {
            const float out = column_of(i) >= width ? 0
                              : p->out.dtype == RAPT_FLOAT32
                                  ? ((const float *)p->out.data)[index]
                                  : float_from_element(((const Element *)p->out.data)[index]);
            take_off_output(sums, i, out, p, rows);
            index += (i % 2 ? 7 : 1) * stride;
        }
    }
}

DEVICE void store_t_out(const float *sums, const Problem *tangents, const TangentRows *rows,
                        int32_t first_column) {
    UNROLL
    for (int32_t row = 0; row < 2; row++) {
        const Row query = own_row(rows, row);
        const Destination to = {&tangents->out,
                                index_of_row(&tangents->out, rows, query, first_column),
                                query.real ? tangents->v_width - first_column : 0, 1, false};
        store_values(to, tangents->v_width, sums, VALUE_COUNT, row);
    }
}
