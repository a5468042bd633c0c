/* The tangents as defined, in double; see core/tangents.h. */
#pragma once

#include "reference/rows.h"

/* For a key that the row sees. */
SHARED_INLINE double logit_tangent(const Problem *p, const Gradients *t, const QueryRow *row,
                                   int32_t key) {
    const KeyPlace place = locate_key(p, &row->sequence, key);
    double product = 0;
    for (int32_t i = 0; i < p->qk_width; i++) {
        if (t->d_q.dtype)
            product += load_double(&t->d_q, index_in_row(&t->d_q, row, i)) *
                       cache_element(p, &p->k, row, place, i);
        if (t->d_k.dtype)
            product += load_double(&p->q, index_in_row(&p->q, row, i)) *
                       cache_element(p, &t->d_k, row, place, i);
    }
    const double squashed = p->softcap > 0 ? tanh(product_of(p, row, key) / p->softcap) : 0;
    const View *t_bias = &t->d_bias;
    return product * p->scale * (1 - squashed * squashed) +
           (t_bias->dtype ? load_double(t_bias, index_in_row(t_bias, row, place.row)) : 0);
}

SHARED_INLINE double sink_share(const Problem *p, const Gradients *t, const QueryRow *row) {
    if (!t->d_sinks.dtype) return 0;
    const double weight =
        weight_of(p, row, load_double(&p->sinks, row->head * p->sinks.stride[HEAD]));
    return weight == 0 ? 0 : weight * load_double(&t->d_sinks, row->head * t->d_sinks.stride[HEAD]);
}

/* Numbered as in row_numbers. */
SHARED_INLINE void row_tangent(const Problem *p, const Gradients *t, int64_t number, int32_t lane) {
    QueryRow row;
    if (!find_row(p, number, &row)) return;
    RowSums sums = {{0}};
    const Sequence *s = &row.sequence;
    double t_lse = sink_share(p, t, &row);
    for (int32_t key = row.keys.begin; key < row.keys.end; key++) {
        const double weight = weight_of(p, &row, score_of(p, &row, key));
        if (weight == 0) continue;
        const double weighted = weight * logit_tangent(p, t, &row, key),
                     kept = dropout_factor(p, &row, key);
        t_lse += weighted;
        for (int32_t side = 0; side < (t->d_v.dtype ? 2 : 1); side++) {
            const View *v = side ? &t->d_v : &p->v;
            add_row(&sums, (side ? weight : weighted) * kept, v,
                    view_index(v, s->k_batch, row.head / p->group, s->k_start + key, 0), p->v_width,
                    lane);
        }
    }
    add_row(&sums, -t_lse, &p->out, index_in_row(&p->out, &row, 0), p->v_width, lane);
    store_sums(&sums, &t->d_out, index_in_row(&t->d_out, &row, 0), p->v_width, lane);
    if (lane == 0 && t->d_lse.dtype)
        store_double(&t->d_lse, index_in_row(&t->d_lse, &row, 0), t_lse);
}
