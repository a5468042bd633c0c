/* A query row's scores as defined, in double. */
#pragma once

#include "core/dropout.h"

typedef struct QueryRow {
    Sequence sequence;
    int32_t sequence_index, head;
    int32_t query; /* within the sequence */
    Range keys;
} QueryRow;

/* Rows are numbered as slots of one row each, so some numbers are unused. */
SHARED_INLINE int64_t row_numbers(const Problem *p) {
    return (int64_t)p->batch * p->heads * query_slots(p, 1);
}

SHARED_INLINE bool find_row(const Problem *p, int64_t number, QueryRow *row) {
    int64_t slots = query_slots(p, 1), pair = number / slots;
    QueryTile tile = query_tile_at(p, (int32_t)(pair / p->heads), number % slots, 1);
    row->sequence = sequence_at(p, tile.sequence);
    row->sequence_index = tile.sequence;
    row->head = (int32_t)(pair % p->heads);
    row->query = tile.first_row;
    row->keys = visible_keys(p, &row->sequence, row->query, row->query);
    return row->query < row->sequence.q_len;
}

SHARED_INLINE int64_t index_in_row(const View *view, const QueryRow *row, int32_t column) {
    const Sequence *s = &row->sequence;
    return view_index(view, s->q_batch, row->head, s->q_start + row->query, column);
}

SHARED_INLINE double cache_element(const Problem *p, const View *cache, const QueryRow *row,
                                   KeyPlace place, int32_t column) {
    if (place.batch < 0) return 0;
    const int32_t kv_head = row->head / p->group;
    const double stored =
        load_double(cache, view_index(cache, place.batch, kv_head, place.row, column));
    if (cache->dtype != RAPT_FLOAT8_E4M3) return stored;
    return stored *
           cache_scale(p, cache == &p->k ? &p->k_scale : &p->v_scale, row->sequence_index, kv_head);
}

SHARED_INLINE double product_of(const Problem *p, const QueryRow *row, int32_t key) {
    KeyPlace place = locate_key(p, &row->sequence, key);
    double score = 0;
    for (int32_t i = 0; i < p->qk_width; i++)
        score += load_double(&p->q, index_in_row(&p->q, row, i)) *
                 cache_element(p, &p->k, row, place, i);
    return score * p->scale;
}

/* The score of a key in row->keys; -inf, without reading K, if the key is hidden. */
SHARED_INLINE double score_of(const Problem *p, const QueryRow *row, int32_t key) {
    const Sequence *s = &row->sequence;
    const int32_t column = s->k_start + key;
    if (tree_hides(p, s, row->sequence_index, row->query, key) ||
        block_hides(p, s->q_batch, row->head, s->q_start + row->query, column) ||
        (p->mask.dtype && !load_bool(&p->mask, index_in_row(&p->mask, row, column))))
        return -INFINITY;
    double bias = p->bias.dtype ? load_double(&p->bias, index_in_row(&p->bias, row, column)) : 0;
    if (bias == -INFINITY) return -INFINITY;

    double score = product_of(p, row, key);
    if (p->softcap > 0) score = p->softcap * tanh(score / p->softcap);
    if (p->alibi.dtype) {
        int64_t slope = view_index(&p->alibi, row->sequence_index, row->head, 0, 0);
        score -= load_double(&p->alibi, slope) * fabs((double)row->query + s->shift - key);
    }
    /* Users write -1e9 for "hidden" and rely on an fp32 sum, in which it swallows the score. */
    if (fabs(bias) >= 0x1p24 && p->bias.dtype != RAPT_FLOAT64) return (float)(score + bias);
    return score + bias;
}

/* A row goes through the slots of its indices, or else through its keys. */
SHARED_INLINE Range slots_of(const Problem *p, const QueryRow *row) {
    const Range listed = {0, p->listed_keys};
    return p->indices.dtype ? listed : row->keys;
}

/* One of row->keys, or -1. */
SHARED_INLINE int32_t key_in_slot(const Problem *p, const QueryRow *row, int32_t slot) {
    if (!p->indices.dtype) return slot;
    const int64_t key = listed_key(p, &row->sequence, row->head / p->group, row->query, slot);
    return key >= row->keys.begin && key < row->keys.end ? (int32_t)key : -1;
}

/* What dropout multiplies a key's weight by. */
SHARED_INLINE double dropout_factor(const Problem *p, const QueryRow *row, int32_t key) {
    const Sequence *s = &row->sequence;
    if (!p->dropout_threshold) return 1;
    const uint32_t stream = dropout_stream(p, s->q_batch, row->head, s->q_start + row->query);
    return is_dropped(p, stream, s->k_start + key) ? 0 : p->kept_scale;
}
