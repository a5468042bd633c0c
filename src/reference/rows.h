/* The output and the gradients as defined, in double. Each task works out one row by itself. */
#pragma once

#include "core/task.h"
#include "reference/definition.h"

SHARED_INLINE QueryRow query_row(const Problem *p, int32_t sequence, int32_t head, int32_t query) {
    QueryRow row = {sequence_at(p, sequence), sequence, head, query};
    row.keys = visible_keys(p, &row.sequence, query, query);
    return row;
}

SHARED_INLINE double of_row(const View *view, const QueryRow *row) {
    return row_value(view, row->sequence.q_batch, row->head, row->sequence.q_start + row->query);
}

SHARED_INLINE double delta_of(const Problem *p, const Gradients *g, const QueryRow *row) {
    double delta = -of_row(&g->d_lse, row);
    for (int32_t i = 0; i < p->v_width; i++)
        delta += load_double(&g->d_out, index_in_row(&g->d_out, row, i)) *
                 load_double(&p->out, index_in_row(&p->out, row, i));
    return delta;
}

SHARED_INLINE double weight_of(const Problem *p, const QueryRow *row, double logit) {
    if (logit == -INFINITY) return 0;
    const double below = logit - of_row(&p->lse, row) - of_row(&p->lse_rest, row);
    return exp(below > 1 ? 1 : below); /* another backend's LSE may have been rounded down */
}

typedef struct PairGradient {
    double kept_weight, d_logit, d_product;
} PairGradient;

SHARED_INLINE PairGradient pair_gradient(const Problem *p, const Gradients *g, const QueryRow *row,
                                         int32_t key) {
    PairGradient pair = {0, 0, 0};
    if (key < row->keys.begin || key >= row->keys.end) return pair;
    const double weight = weight_of(p, row, score_of(p, row, key));
    if (weight == 0) return pair;
    const KeyPlace place = locate_key(p, &row->sequence, key);
    const double kept = dropout_factor(p, row, key);
    double d_weight = 0;
    for (int32_t i = 0; i < p->v_width; i++)
        d_weight += load_double(&g->d_out, index_in_row(&g->d_out, row, i)) *
                    cache_element(p, &p->v, row, place, i);
    const double squashed = p->softcap > 0 ? tanh(product_of(p, row, key) / p->softcap) : 0;
    pair.kept_weight = weight * kept;
    pair.d_logit = weight * (d_weight * kept - delta_of(p, g, row));
    pair.d_product = pair.d_logit * (1 - squashed * squashed) * p->scale;
    return pair;
}

/* A lane's columns of one row. */
typedef struct RowSums {
    double sum[MAX_WIDTH / TASK_LANES];
} RowSums;

SHARED_INLINE void add_row(RowSums *sums, double factor, const View *view, int64_t index,
                           int32_t width, int32_t lane) {
    for (int32_t i = lane; factor != 0 && i < width; i += TASK_LANES)
        sums->sum[i / TASK_LANES] += factor * load_double(view, index + i * view->stride[COLUMN]);
}

SHARED_INLINE void store_sums(const RowSums *sums, const View *view, int64_t index, int32_t width,
                              int32_t lane) {
    for (int32_t i = lane; view->dtype && i < width; i += TASK_LANES)
        store_double(view, index + i * view->stride[COLUMN], sums->sum[i / TASK_LANES]);
}

/* Numbered as in row_numbers. The lanes score a key each, and then sum their own columns. The sink
 * is a key with a score and no value. */
SHARED_INLINE void attend_row(const Problem *p, int64_t number, int32_t lane) {
    QueryRow row;
    if (!find_row(p, number, &row)) return;
    RowSums sums = {{0}};
    double top =
        p->sinks.dtype ? load_double(&p->sinks, row.head * p->sinks.stride[HEAD]) : -INFINITY;
    double sum = top != -INFINITY, own = 0;
    const Range slots = slots_of(p, &row);
    for (int32_t slot = slots.begin; slot < slots.end; slot++) {
        const int32_t turn = (slot - slots.begin) % TASK_LANES, key = key_in_slot(p, &row, slot);
        if (turn == 0 && lane < slots.end - slot) {
            const int32_t own_key = key_in_slot(p, &row, slot + lane);
            own = own_key < 0 ? -INFINITY : score_of(p, &row, own_key);
        }
        const double score = value_in_lane(own, turn), higher = fmax(top, score);
        if (score == -INFINITY) continue;
        const double weight = exp(score - higher), decay = exp(top - higher);
        const double kept = weight * dropout_factor(p, &row, key);
        const KeyPlace place = locate_key(p, &row.sequence, key);
        for (int32_t i = lane; i < p->v_width; i += TASK_LANES)
            sums.sum[i / TASK_LANES] =
                sums.sum[i / TASK_LANES] * decay + kept * cache_element(p, &p->v, &row, place, i);
        sum = sum * decay + weight;
        top = higher;
    }
    for (int32_t i = lane; i < p->v_width; i += TASK_LANES)
        store_double(&p->out, index_in_row(&p->out, &row, i),
                     sum == 0 ? 0 : sums.sum[i / TASK_LANES] / sum);
    const Sequence *s = &row.sequence;
    if (lane == 0) store_row_lse(p, s->q_batch, row.head, s->q_start + row.query, top, log(sum));
}

/* Numbered likewise. */
SHARED_INLINE void query_gradient(const Problem *p, const Gradients *g, int64_t number,
                                  int32_t lane) {
    QueryRow row;
    if (!find_row(p, number, &row)) return;
    RowSums sums = {{0}};
    const Sequence *s = &row.sequence;
    for (int32_t key = row.keys.begin; key < row.keys.end; key++)
        add_row(&sums, pair_gradient(p, g, &row, key).d_product, &p->k,
                view_index(&p->k, s->k_batch, row.head / p->group, s->k_start + key, 0),
                p->qk_width, lane);
    store_sums(&sums, &g->d_q, index_in_row(&g->d_q, &row, 0), p->qk_width, lane);
}

/* The sequence that a row of packed keys or queries is in, or -1. */
SHARED_INLINE int32_t sequence_holding(const Problem *p, const View *offsets, int32_t length,
                                       int32_t row) {
    for (int32_t i = 0; i < p->sequences; i++)
        if (row >= packed_offset(offsets, p->sequences, length, i) &&
            row < packed_offset(offsets, p->sequences, length, i + 1))
            return i;
    return -1;
}

/* Numbered by (k_batch, kv_heads, k_len). */
SHARED_INLINE void key_gradient(const Problem *p, const Gradients *g, int64_t number,
                                int32_t lane) {
    const RowPlace at = place_of_row(number, p->kv_heads, p->k_len);
    const int32_t sequence =
        p->k_offsets.dtype ? sequence_holding(p, &p->k_offsets, p->k_len, at.row) : at.batch;
    if (sequence < 0) return;
    const Sequence s = sequence_at(p, sequence);
    RowSums d_k = {{0}}, d_v = {{0}};
    for (int32_t head = at.head * p->group; head < (at.head + 1) * p->group; head++)
        for (int32_t query = 0; query < s.q_len; query++) {
            const QueryRow row = query_row(p, sequence, head, query);
            const PairGradient pair = pair_gradient(p, g, &row, at.row - s.k_start);
            add_row(&d_k, pair.d_product, &p->q, index_in_row(&p->q, &row, 0), p->qk_width, lane);
            add_row(&d_v, pair.kept_weight, &g->d_out, index_in_row(&g->d_out, &row, 0), p->v_width,
                    lane);
        }
    store_sums(&d_k, &g->d_k, view_index(&g->d_k, at.batch, at.head, at.row, 0), p->qk_width, lane);
    store_sums(&d_v, &g->d_v, view_index(&g->d_v, at.batch, at.head, at.row, 0), p->v_width, lane);
}

/* What one index of a dimension of d_bias stands for: itself, or all if the dimension is summed. */
SHARED_INLINE Range summed_range(const View *view, int32_t dimension, int32_t index,
                                 int32_t extent) {
    const Range range = {index, view->stride[dimension] ? index + 1 : extent};
    return range;
}

SHARED_INLINE int32_t own_extent(const View *view, int32_t dimension, int32_t extent) {
    return view->stride[dimension] ? extent : 1;
}

SHARED_INLINE double sum_over_keys(const Problem *p, const Gradients *g, RowPlace at,
                                   Range columns) {
    const int32_t sequence =
        p->q_offsets.dtype ? sequence_holding(p, &p->q_offsets, p->q_len, at.row) : at.batch;
    if (sequence < 0) return 0;
    const Sequence s = sequence_at(p, sequence);
    const QueryRow row = query_row(p, sequence, at.head, at.row - s.q_start);
    double sum = 0;
    for (int32_t column = columns.begin; column < columns.end; column++)
        sum += pair_gradient(p, g, &row, column - s.k_start).d_logit;
    return sum;
}

/* Numbered by d_bias's own (batch, heads, queries). */
SHARED_INLINE void bias_gradient(const Problem *p, const Gradients *g, int64_t number,
                                 int32_t lane) {
    const View *d = &g->d_bias;
    const RowPlace own =
        place_of_row(number, own_extent(d, HEAD, p->heads), own_extent(d, ROW, p->q_len));
    for (int32_t column = lane; column < own_extent(d, COLUMN, p->k_len); column += TASK_LANES) {
        double sum = 0;
        RowPlace at;
        for (at.batch = own.batch; at.batch < summed_range(d, BATCH, own.batch, p->batch).end;
             at.batch++)
            for (at.head = own.head; at.head < summed_range(d, HEAD, own.head, p->heads).end;
                 at.head++)
                for (at.row = own.row; at.row < summed_range(d, ROW, own.row, p->q_len).end;
                     at.row++)
                    sum += sum_over_keys(p, g, at, summed_range(d, COLUMN, column, p->k_len));
        store_double(d, view_index(d, own.batch, own.head, own.row, column), sum);
    }
}

/* Numbered by d_sinks's own heads. */
SHARED_INLINE void sink_gradient(const Problem *p, const Gradients *g, int32_t number,
                                 int32_t lane) {
    if (lane) return;
    double sum = 0;
    for (int32_t head = number; head < summed_range(&g->d_sinks, HEAD, number, p->heads).end;
         head++)
        for (int64_t i = 0; i < (int64_t)p->batch * p->q_len; i++) {
            const QueryRow row = {{(int32_t)(i / p->q_len)}, 0, head, (int32_t)(i % p->q_len)};
            sum -= weight_of(p, &row, load_double(&p->sinks, head * p->sinks.stride[HEAD])) *
                   delta_of(p, g, &row);
        }
    store_double(&g->d_sinks, number * g->d_sinks.stride[HEAD], sum);
}
