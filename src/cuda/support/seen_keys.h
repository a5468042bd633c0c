/* Fills a word of SeenKeys. A thread takes a query at a time, from the diagonal on, where most
 * masks show all 32 keys at once. Only a word that does hold padding has all its queries read. */
#ifndef RAPT_CUDA_SUPPORT_SEEN_KEYS_H
#define RAPT_CUDA_SUPPORT_SEEN_KEYS_H

#include "cuda/support/mask_runs.h"
#include "cuda/support/params.h"

/* Keys [first, first + count) of a sequence. */
DEVICE uint32_t keys_seen_by(const Problem *p, const Sequence *s, int32_t head, int32_t position,
                             int32_t first, int32_t count) {
    uint32_t seen = ~0U;
    NO_UNROLL
    for (int32_t i = 0; i < 2; i++) {
        const View *source = i ? &p->bias : &p->mask;
        if (!source->dtype) continue;
        const int64_t index = view_index(source, s->q_batch, head, s->q_start + position,
                                         (int64_t)s->k_start + first);
        seen &= (classify_run(source, index, min_i32(count, RUN)) & low_bits(RUN)) |
                classify_run(source, index + RUN * source->stride[COLUMN], count - RUN) << RUN;
    }
    return seen;
}

DEVICE void find_seen_keys(const Problem *p, const SeenKeys *seen, int64_t number,
                           uint32_t *scratch) {
    const int32_t kv_head = seen->head_stride ? (int32_t)(number / seen->head_stride) : 0;
    const int64_t slot = number - kv_head * seen->head_stride;
    const int32_t index = seen->sequence_stride ? (int32_t)((slot - 1) / seen->sequence_stride) : 0;
    QueryTile keys = {index, (int32_t)(slot - 1 - (int64_t)index * seen->sequence_stride) * 32};
    if (p->k_offsets.dtype) keys = packed_tile_at(&p->k_offsets, p->sequences, p->k_len, slot, 32);
    if (!slot || keys.sequence < 0 || keys.sequence >= p->sequences) return;
    const Sequence s = sequence_at(p, keys.sequence);
    const int32_t first = keys.first_row, count = min_i32(s.k_len - first, 32);
    if (count <= 0) return;

    /* One query stands for all if they share the mask's row, and likewise one head. */
    const int64_t diagonal = (int64_t)first - s.shift;
    const int32_t begin = clamp_to_i32(diagonal - p->right, 0, s.q_len),
                  end = clamp_to_i32(diagonal + count + p->left, begin, s.q_len);
    const bool by_row = p->mask.stride[ROW] || p->bias.stride[ROW];
    const uint32_t rows = by_row ? end - begin : end > begin,
                   start = clamp_to_i32(diagonal, begin, end) - begin;
    const int32_t heads = seen->head_stride ? p->group : 1;
    uint32_t bits = ~low_bits(count); /* keys that do not exist need no zeroing */
    for (int32_t head = 0; head < heads; head++) {
        for (uint32_t done = 0, takers = WARP; done < rows && bits != ~0U;
             done += takers, takers = BLOCK_MASK_THREADS) {
            if ((uint32_t)thread_index() < takers && done + thread_index() < rows) {
                const int32_t position = begin + (int32_t)((start + done + thread_index()) % rows);
                const Range reach = visible_keys(p, &s, position, by_row ? position : end - 1);
                bits |= keys_seen_by(p, &s, kv_head * p->group + head, position, first, count) &
                        low_bits(max_i32(reach.end - first, 0)) &
                        ~low_bits(max_i32(reach.begin - first, 0));
            }
            bits = block_or(bits, scratch);
        }
    }
    if (thread_index() == 0) seen->bits[number] = bits;
}

#endif
