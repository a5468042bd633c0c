/* Fills SeenKeys. A warp first tries a word's 32 keys on queries at the diagonal, where most masks
 * show them all. Only a word that may hold padding has its other queries read, by the whole block.
 */
#pragma once

#include "cuda/support/mask_runs.h"
#include "cuda/support/params.h"

typedef struct Word {
    Sequence sequence;
    int32_t first_head, first_key, keys; /* no keys if the word is unused */
    Range queries;                       /* that the bounds let see one of them */
    uint32_t rows, heads;                /* to read: one stands for all that share the mask's */
} Word;

DEVICE Word word_at(const Problem *p, const SeenKeys *seen, uint32_t number) {
    const uint32_t kv_head = seen->head_stride ? number / seen->head_stride : 0,
                   slot = number - kv_head * seen->head_stride;
    const uint32_t index = seen->sequence_stride ? (slot - 1) / seen->sequence_stride : 0;
    QueryTile keys = {(int32_t)index, (int32_t)((slot - 1 - index * seen->sequence_stride) * 32)};
    if (p->k_offsets.dtype) keys = packed_tile_at(&p->k_offsets, p->sequences, p->k_len, slot, 32);
    Word w = {{0}, (int32_t)kv_head * p->group, keys.first_row};
    if (!slot || keys.sequence < 0 || keys.sequence >= p->sequences) return w;
    w.sequence = sequence_at(p, keys.sequence);
    w.keys = clamp_to_i32(w.sequence.k_len - w.first_key, 0, 32);
    const int64_t diagonal = (int64_t)w.first_key - w.sequence.shift;
    w.queries.begin = clamp_to_i32(diagonal - p->right, 0, w.sequence.q_len);
    w.queries.end = clamp_to_i32(diagonal + w.keys + p->left, w.queries.begin, w.sequence.q_len);
    w.rows = min_i32(w.queries.end - w.queries.begin, !w.keys ? 0
                                                      : p->mask.stride[ROW] || p->bias.stride[ROW]
                                                          ? INT32_MAX
                                                          : 1);
    w.heads = seen->head_stride ? p->group : 1;
    return w;
}

/* Keys that do not exist count as seen: they need no zeroing. The first try is one query for all
 * the keys, whose elements are neighbours, and the second is each key's own. */
DEVICE uint32_t keys_seen_at_diagonal(const Problem *p, const Word *w) {
    const int64_t diagonal = (int64_t)w->first_key - w->sequence.shift;
    const Range heads = {w->first_head, w->first_head + 1};
    uint32_t seen = ~low_bits(w->keys);
    NO_UNROLL
    for (int32_t i = 0; i < 2 && w->rows && seen != ~0U; i++) {
        const int32_t query = clamp_to_i32(diagonal + (i ? lane_index() : WARP - 1),
                                           w->queries.begin, w->queries.end - 1);
        const Range queries = {query, query + 1};
        seen |=
            warp_ballot(lane_index() < w->keys && !is_key_hidden(p, &w->sequence, 0, queries, heads,
                                                                 w->first_key + lane_index()));
    }
    return seen;
}

DEVICE uint32_t keys_seen_by(const Problem *p, const Word *w, uint32_t head, uint32_t row) {
    const Sequence *s = &w->sequence;
    if (row >= w->rows) return 0;
    const int32_t position = w->queries.begin + (int32_t)row;
    const Range reach = visible_keys(p, s, position, w->rows > 1 ? position : w->queries.end - 1);
    uint32_t seen = low_bits(max_i32(reach.end - w->first_key, 0)) &
                    ~low_bits(max_i32(reach.begin - w->first_key, 0));
    NO_UNROLL
    for (int32_t i = 0; i < 2; i++) {
        const View *source = i ? &p->bias : &p->mask;
        if (!source->dtype) continue;
        const int64_t index = view_index(source, s->q_batch, w->first_head + head,
                                         s->q_start + position, (int64_t)s->k_start + w->first_key);
        if (row + 2 * BLOCK_MASK_THREADS < w->rows)
            prefetch_line(address_of(source, index + source->stride[ROW] * 2 * BLOCK_MASK_THREADS));
        uint32_t bits = 0;
        NO_UNROLL
        for (int32_t key = 0; key < w->keys; key += RUN)
            bits |= (classify_run(source, index + key * source->stride[COLUMN],
                                  min_i32(w->keys - key, RUN)) &
                     low_bits(RUN))
                    << key;
        seen &= bits;
    }
    return seen;
}

DEVICE void find_seen_keys(const Problem *p, const SeenKeys *seen, uint32_t blocks,
                           uint32_t *scratch) {
    enum { WARPS = BLOCK_MASK_THREADS / WARP };
    for (uint32_t first = block_index(); first < seen->words; first += WARPS * blocks) {
        const uint32_t own = first + warp_index() * blocks;
        bool is_open = false;
        if (own < seen->words) {
            const Word w = word_at(p, seen, own);
            const uint32_t bits = keys_seen_at_diagonal(p, &w);
            if (lane_index() == 0) seen->bits[own] = bits;
            is_open = bits != ~0U && (w.rows > 1 || w.heads > 1);
        }
        for (uint32_t open = block_or((uint32_t)is_open << warp_index(), scratch); open;
             open ^= 1U << highest_bit(open)) {
            const uint32_t number = first + highest_bit(open) * blocks;
            const Word w = word_at(p, seen, number);
            uint32_t bits = ~low_bits(w.keys);
            for (uint32_t head = 0; head < w.heads; head++)
                for (uint32_t row = 0; row < w.rows && bits != ~0U; row += BLOCK_MASK_THREADS)
                    bits |= block_or(keys_seen_by(p, &w, head, row + thread_index()), scratch);
            if (thread_index() == 0) seen->bits[number] = bits;
        }
    }
}
