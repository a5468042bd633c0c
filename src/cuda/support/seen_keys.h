/* Fills SeenKeys. A warp first tries a word's 32 keys on queries at the diagonal, where most masks
 * show them all. Next it goes down a block mask's column. Only a word that may still hold padding
 * has its other queries read, by the whole thread block. */
#pragma once

#include "cuda/common/block_words.h"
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

DEVICE bool do_overlays_show(const Problem *p, const Sequence *s, int32_t head, int32_t query,
                             int32_t key) {
    const View *mask = &p->mask, *bias = &p->bias;
    const int64_t row = s->q_start + query, column = s->k_start + key;
    return (!mask->dtype || load_bool(mask, view_index(mask, s->q_batch, head, row, column))) &&
           (!bias->dtype ||
            classify_element(bias, view_index(bias, s->q_batch, head, row, column), 0));
}

DEVICE bool is_seen(const Problem *p, const Sequence *s, int32_t head, int32_t query, int32_t key) {
    const Range reach = visible_keys(p, s, query, query);
    return key >= reach.begin && key < reach.end && do_overlays_show(p, s, head, query, key) &&
           !(BLOCKS && block_hides(p, s->q_batch, head, s->q_start + query, s->k_start + key));
}

/* Keys that do not exist count as seen: they need no zeroing. The first try is one query for all
 * the keys, whose elements are neighbours, and the second is each key's own. */
DEVICE uint32_t keys_seen_at_diagonal(const Problem *p, const Word *w) {
    const int64_t diagonal = (int64_t)w->first_key - w->sequence.shift;
    uint32_t seen = ~low_bits(w->keys);
    NO_UNROLL
    for (int32_t i = 0; i < 2 && w->rows && seen != ~0U; i++) {
        const int32_t query = clamp_to_i32(diagonal + (i ? lane_index() : WARP - 1),
                                           w->queries.begin, w->queries.end - 1);
        seen |= warp_ballot(lane_index() < w->keys && is_seen(p, &w->sequence, w->first_head, query,
                                                              w->first_key + lane_index()));
    }
    return seen;
}

/* Whether, by the bounds and the block mask, a query in this strip sees the sequence's key. */
DEVICE bool is_seen_in_strip(const Problem *p, const Sequence *s, int32_t head, int32_t strip,
                             int32_t key) {
    const uint32_t column = (uint32_t)(s->k_start + key) / p->block_keys;
    const int64_t facing = (int64_t)key - s->shift, first = (int64_t)strip * p->block_rows;
    const int32_t begin = clamp_to_i32(s->q_start + max_i64(facing - p->right, 0) - first, 0,
                                       p->block_rows),
                  end = clamp_to_i32(s->q_start + min_i64(facing + p->left + 1, s->q_len) - first,
                                     0, p->block_rows);
    if (begin >= end || !keeps_block(p, s->q_batch, head, strip, column)) return false;
    const int32_t number = pattern_number(p, s->q_batch, head, strip, column);
    if (number < 0) return true;
    const uint32_t *rows =
        pattern_words(p) + pattern_start(p, number, true) +
        (uint64_t)(s->k_start + key - column * p->block_keys) * (p->block_rows / 32);
    uint32_t bits = 0;
    UNROLL_BY(4)
    for (int32_t i = begin / 32; i <= (end - 1) / 32; i++)
        bits |= rows[i] & low_bits(end - 32 * i) & ~low_bits(max_i32(begin - 32 * i, 0));
    return bits;
}

/* Adds to `seen` until it is full, reading only the blocks that are kept. One row of the mask and
 * the bias must stand for all. */
DEVICE uint32_t keys_seen_in_blocks(const Problem *p, const Word *w, uint32_t seen) {
    const Sequence *s = &w->sequence;
    const uint32_t first_key = s->k_start + w->first_key;
    const int32_t key = w->first_key + lane_index(),
                  last_strip = (s->q_start + w->queries.end - 1) / p->block_rows;
    for (int32_t head = w->first_head; head < w->first_head + (int32_t)w->heads; head++) {
        uint32_t sought = warp_ballot(!(seen >> lane_index() & 1) &&
                                      do_overlays_show(p, s, head, w->queries.begin, key));
        for (int32_t base = (s->q_start + w->queries.begin) / p->block_rows;
             sought && base <= last_strip; base += WARP) {
            const int32_t own = base + lane_index();
            uint32_t strips = warp_ballot(
                own <= last_strip &&
                (keeps_block(p, s->q_batch, head, own, first_key / p->block_keys) ||
                 keeps_block(p, s->q_batch, head, own, (first_key + w->keys - 1) / p->block_keys)));
            for (; strips && sought; strips ^= 1U << highest_bit(strips)) {
                seen |= warp_ballot(sought >> lane_index() & 1 &&
                                    is_seen_in_strip(p, s, head, base + highest_bit(strips), key));
                sought &= ~seen;
            }
        }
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
    if (BLOCKS)
        seen &= visible_in_blocks(p, s->q_batch, w->first_head + (int32_t)head,
                                  s->q_start + position, s->k_start + w->first_key, false);
    NO_UNROLL
    for (int32_t i = 0; i < 2 && seen; i++) {
        const View *source = i ? &p->bias : &p->mask;
        if (!source->dtype) continue;
        const int64_t index = view_index(source, s->q_batch, w->first_head + head,
                                         s->q_start + position, (int64_t)s->k_start + w->first_key);
        if (row + 2 * MASK_THREADS < w->rows)
            prefetch_line(address_of(source, index + source->stride[ROW] * 2 * MASK_THREADS));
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
    enum { WARPS = MASK_THREADS / WARP };
    for (uint32_t first = block_index(); first < seen->words; first += WARPS * blocks) {
        const uint32_t own = first + warp_index() * blocks;
        bool is_open = false;
        if (own < seen->words) {
            const Word w = word_at(p, seen, own);
            const bool by_blocks = BLOCKS && w.rows == 1;
            uint32_t bits = keys_seen_at_diagonal(p, &w);
            if (by_blocks && bits != ~0U) bits = keys_seen_in_blocks(p, &w, bits);
            if (lane_index() == 0) seen->bits[own] = bits;
            is_open = bits != ~0U && !by_blocks && (w.rows > 1 || w.heads > 1);
        }
        for (uint32_t open = block_or((uint32_t)is_open << warp_index(), scratch); open;
             open ^= 1U << highest_bit(open)) {
            const uint32_t number = first + highest_bit(open) * blocks;
            const Word w = word_at(p, seen, number);
            uint32_t bits = ~low_bits(w.keys);
            for (uint32_t head = 0; head < w.heads; head++)
                for (uint32_t row = 0; row < w.rows && bits != ~0U; row += MASK_THREADS)
                    bits |= block_or(keys_seen_by(p, &w, head, row + thread_index()), scratch);
            if (thread_index() == 0) seen->bits[number] = bits;
        }
    }
}
