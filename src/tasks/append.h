/* rapt_cache_append. Its rows are one for each sequence's new length, and then each token's K
 * heads, V heads and query heads. */
#pragma once

#include "core/task.h"

SHARED_INLINE int64_t held_keys(const Problem *p, int32_t sequence) {
    return load_integer(&p->k_lengths, sequence * p->k_lengths.stride[0]);
}

SHARED_INLINE void store_new_length(const Append *a, int32_t sequence) {
    const Sequence s = sequence_at(&a->cache, sequence);
    const int32_t length = clamp_to_i32((int64_t)s.k_len + s.q_len, 0, a->cache.k_len);
    const int64_t index = sequence * a->new_lengths.stride[0];
    if (a->new_lengths.dtype == RAPT_INT32) ((int32_t *)a->new_lengths.data)[index] = length;
    if (a->new_lengths.dtype == RAPT_INT64) ((int64_t *)a->new_lengths.data)[index] = length;
}

SHARED_INLINE double rotated(const Append *a, const View *from, int64_t row, int32_t column,
                             int64_t position) {
    const double own = load_double(from, row + column * from->stride[COLUMN]);
    if (from == &a->v || column >= 2 * a->pairs) return own;
    const bool second = a->interleaved ? column % 2 : column >= a->pairs;
    const int32_t pair = a->interleaved ? column / 2 : column % a->pairs;
    const int32_t partner = a->interleaved ? column ^ 1 : second ? pair : pair + a->pairs;
    const double other = load_double(from, row + partner * from->stride[COLUMN]);
    return own * load_double(&a->cos, view_index(&a->cos, position, pair, 0, 0)) +
           (second ? other : -other) *
               load_double(&a->sin, view_index(&a->sin, position, pair, 0, 0));
}

SHARED_INLINE void append_row(const Append *a, int64_t number, int32_t lane) {
    const Problem *p = &a->cache;
    if (number < p->sequences) {
        if (lane == 0) store_new_length(a, (int32_t)number);
        return;
    }
    const int64_t token = (number - p->sequences) / heads_to_append(p), slots = query_slots(p, 1);
    const int32_t slot_head = (int32_t)((number - p->sequences) % heads_to_append(p));
    const QueryTile tile = query_tile_at(p, (int32_t)(token / slots), token % slots, 1);
    const Sequence s = sequence_at(p, tile.sequence);
    if (tile.first_row >= s.q_len) return;
    const bool in_sequence = tile.sequence >= 0 && tile.sequence < p->sequences;
    const int64_t held = in_sequence ? held_keys(p, tile.sequence) : -1;
    const int64_t position = held < 0 || held > p->k_len ? -1 : held + tile.first_row;
    const bool known = position >= 0 && (!a->pairs || position < a->positions);

    const int32_t kind = min_i32(slot_head / p->kv_heads, 2), head = slot_head - kind * p->kv_heads;
    const View *from = kind == 0 ? &a->k : kind == 1 ? &a->v : &p->q;
    const View *to = kind == 0 ? &p->k : kind == 1 ? &p->v : &p->out;
    KeyPlace place = {s.q_batch, s.q_start + tile.first_row};
    const int64_t source = view_index(from, place.batch, head, place.row, 0);
    if (kind < 2) {
        if (!known || position >= p->k_len) return;
        place = locate_key(p, &s, (int32_t)position);
        if (place.batch < 0) return;
    }
    for (int32_t i = lane; i < (kind == 1 ? p->v_width : p->qk_width); i += TASK_LANES)
        store_double(to, view_index(to, place.batch, head, place.row, i),
                     known ? rotated(a, from, source, i, position) : 0);
}
