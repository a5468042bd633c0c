/* The one form in which every backend, on the host or the device, sees a valid call. */
#pragma once

#include "core/view.h"

enum { MAX_WIDTH = 1024, UNBOUNDED = INT32_MAX };

/* All that a call can ask for beyond plain attention. A kernel is given only those that it
 * declares. */
#define FEATURES(X)                                             \
    X(BOUNDS, "a causal mask or a window")                      \
    X(MASK, "a mask")                                           \
    X(SINKS, "sinks")                                           \
    X(OFFSETS, "packed sequences")                              \
    X(CACHE, "lengths or pages")                                \
    X(NARROW_KV, "16-bit keys under float32 queries")           \
    X(FP8_KV, "an FP8 cache")                                   \
    X(TREE_MASK, "tree_mask")                                   \
    X(INDICES, "indices")                                       \
    X(BLOCK_MASK, "block_mask")                                 \
    X(BIAS, "a bias")                                           \
    X(ALIBI, "ALiBi")                                           \
    X(SOFTCAP, "a softcap")                                     \
    X(OWN_SCORES, "a score function")                           \
    X(DROPOUT, "dropout")                                       \
    X(ANY_SCALE, "a scale that is not positive, or is extreme") \
    X(BATCH_INVARIANT, "batch_invariant")                       \
    X(PRECISE, "precise")                                       \
    X(LSE_REST, "a call that a backward pass will follow")      \
    X(NO_KEYS, "a call without keys")                           \
    X(EMPTY_QK, "queries of width 0")                           \
    X(EMPTY_V, "values of width 0")                             \
    X(D_BIAS, "d_bias")                                         \
    X(DETERMINISTIC, "deterministic")

#define FEATURE_NUMBER(name, words) FEATURE_NUMBER_##name,
#define FEATURE_BIT(name, words) FEATURE_##name = 1 << FEATURE_NUMBER_##name,
enum { FEATURES(FEATURE_NUMBER) };
enum {
    FEATURES(FEATURE_BIT)
    /* Scores that need more than a positive scale, bounds and a mask. A batch-invariant call always
     * counts, so that padding by a bias changes no bits. */
    SCORE_MOD_FEATURES = FEATURE_BIAS | FEATURE_ALIBI | FEATURE_SOFTCAP | FEATURE_DROPOUT |
                         FEATURE_ANY_SCALE | FEATURE_BATCH_INVARIANT | FEATURE_OWN_SCORES
};

/* What an FP8 cache's stored numbers are multiplied by. */
typedef struct CacheScale {
    View each; /* (sequences, kv_heads), or absent */
    float all;
} CacheScale;

/* A view's dimensions are, in the order BATCH, HEAD, ROW, COLUMN:
 *
 *   q, out        (batch, heads, q_len, width)
 *   k, v          (k_batch, kv_heads, k_rows, width)
 *   lse, lse_rest (batch, heads, q_len)
 *   mask, bias    (batch, heads, q_len, k_len)
 *   alibi, sinks  (sequences, heads)
 *   tree_mask     (sequences, tree_size, tree_size)
 *   indices       (batch, kv_heads, q_len, listed_keys)
 *   block_mask    (batch, heads, blocks of block_rows queries, blocks of block_keys keys)
 *   offsets       (sequences + 1)
 *   k_lengths     (sequences)
 *   pages         (sequences, k_len / k_rows) */
typedef struct Problem {
    View q, k, v, out, lse, mask, bias, alibi, sinks, q_offsets, k_offsets, k_lengths, pages;
    View lse_rest, seed_offset;
    int32_t batch, heads, kv_heads, q_len, k_len, qk_width, v_width;
    int32_t group;     /* heads / kv_heads */
    int32_t sequences; /* batch, unless queries are packed */
    int32_t k_batch;   /* sequences; 1 if keys are packed; the page count if they are paged */
    int32_t k_rows;    /* k_len; the page size if keys are paged */
    /* Query i stands at key i + shift (see Sequence), and sees `left` keys before that one and
     * `right` after it. Either may be UNBOUNDED. */
    int32_t left, right;
    /* Packed sequences with so many queries belong to the call's other part, and count as empty. */
    int32_t first_skipped, last_skipped;
    uint32_t features;
    bool bottom_right, precise, batch_invariant;
    double scale, softcap;
    uint64_t seed;
    uint32_t dropout_threshold; /* the probability, out of 2^31 */
    float kept_scale;           /* 1 / (1 - the probability), or 0 if nothing is kept */
    int32_t tree_size;          /* 0 without a tree_mask */
    View tree_mask;
    CacheScale k_scale, v_scale;
    View indices, block_mask;
    /* For each block, the number of its pattern in partial_bits, or -1 if it is whole. A pattern
     * has a bit for each (row, key), set if visible, and then the same for each (key, row). */
    View partial_blocks, partial_bits;
    int32_t listed_keys, block_rows, block_keys;
    bool shares_kv; /* keys are wider than 256, and V is a view of their first columns */
} Problem;

SHARED_INLINE bool needs_score_mods(const Problem *p) { return p->features & SCORE_MOD_FEATURES; }

SHARED_INLINE bool is_ragged(const Problem *p) {
    return p->q_offsets.dtype || p->k_offsets.dtype || p->k_lengths.dtype;
}

/* Rows [q_start, q_start + q_len) of q_batch attend to keys [k_start, k_start + k_len) of k_batch.
 * With pages, k_batch is the row of the page table. */
typedef struct Sequence {
    int32_t q_batch, q_start, q_len;
    int32_t k_batch, k_start, k_len;
    int32_t shift;
} Sequence;

typedef struct Range {
    int32_t begin, end;
} Range;

/* Offsets outside the table stand for the tensor's two ends. */
SHARED_INLINE int32_t packed_offset(const View *offsets, int32_t sequences, int32_t length,
                                    int32_t index) {
    if (index < 0) return 0;
    if (index > sequences) return length;
    return clamp_to_i32(load_integer(offsets, index * offsets->stride[0]), 0, length);
}

SHARED_INLINE int32_t packed_queries(const Problem *p, int32_t index) {
    const int32_t count = packed_offset(&p->q_offsets, p->sequences, p->q_len, index + 1) -
                          packed_offset(&p->q_offsets, p->sequences, p->q_len, index);
    return count < 0 || (count >= p->first_skipped && count <= p->last_skipped) ? 0 : count;
}

/* For a problem without offsets or lengths. */
SHARED_INLINE Sequence whole_sequence(const Problem *p, int32_t index) {
    const Sequence s = {
        index, 0, p->q_len, index, 0, p->k_len, p->bottom_right ? p->k_len - p->q_len : 0};
    return s;
}

/* The result lies inside the tensors, whatever the offsets and lengths hold. Packed queries have
 * two more sequences, numbered -1 and `sequences`: the rows before the first offset and after the
 * last. Those have no keys. */
SHARED_INLINE Sequence sequence_at(const Problem *p, int32_t index) {
    Sequence s = {index, 0, p->q_len, index, 0, p->k_len, 0};
    if (p->q_offsets.dtype) {

        s.q_batch = 0;
        s.q_start = packed_offset(&p->q_offsets, p->sequences, p->q_len, index);
        s.q_len = packed_queries(p, index);
        if (index < 0 || index >= p->sequences) {
            s.k_batch = s.k_len = 0;
            return s;
        }
    }
    if (p->k_offsets.dtype) {
        int32_t end = packed_offset(&p->k_offsets, p->sequences, p->k_len, index + 1);
        s.k_batch = 0;
        s.k_start = packed_offset(&p->k_offsets, p->sequences, p->k_len, index);
        s.k_len = max_i32(end - s.k_start, 0);
    }
    if (p->k_lengths.dtype) {
        int64_t used = load_integer(&p->k_lengths, index * p->k_lengths.stride[0]);
        s.k_len = clamp_to_i32(used, 0, s.k_len);
    }
    if (p->bottom_right) s.shift = s.k_len - s.q_len;
    return s;
}

/* The keys that some query in [first, last] may see, both counted within the sequence. */
SHARED_INLINE Range visible_keys(const Problem *p, const Sequence *s, int32_t first, int32_t last) {
    Range keys;
    keys.begin = clamp_to_i32((int64_t)first + s->shift - p->left, 0, s->k_len);
    keys.end = clamp_to_i32((int64_t)last + s->shift + p->right + 1, keys.begin, s->k_len);
    return keys;
}

/* Keys from this one on are the sequence's tree. It is negative if there are too few keys. */
SHARED_INLINE int32_t first_tree_key(const Problem *p, const Sequence *s) {
    return s->q_len <= p->tree_size && s->k_len ? s->k_len - s->q_len : INT32_MAX;
}

/* `index` is the sequence's. */
SHARED_INLINE bool tree_hides(const Problem *p, const Sequence *s, int32_t index, int32_t query,
                              int32_t key) {
    const int32_t first = first_tree_key(p, s);
    return key >= first &&
           !load_bool(&p->tree_mask, view_index(&p->tree_mask, index, query, key - first, 0));
}

SHARED_INLINE float cache_scale(const Problem *p, const CacheScale *scale, int32_t sequence,
                                int32_t kv_head) {
    const View *each = &scale->each;
    if (!each->dtype || sequence < 0 || sequence >= p->sequences) return scale->all;
    return scale->all * ((const float *)each->data)[view_index(each, sequence, kv_head, 0, 0)];
}

/* Entry `slot` of a query's indices. Both count within the sequence, but it may lie anywhere. */
SHARED_INLINE int64_t listed_key(const Problem *p, const Sequence *s, int32_t kv_head,
                                 int32_t query, int32_t slot) {
    return load_integer(&p->indices,
                        view_index(&p->indices, s->q_batch, kv_head, s->q_start + query, slot));
}

/* The row and the column count in the whole of q and k, as for a mask. */
SHARED_INLINE bool block_hides(const Problem *p, int32_t batch, int32_t head, uint32_t row,
                               uint32_t column) {
    if (!p->block_mask.dtype) return false;
    const uint32_t strip = row / p->block_rows, block = column / p->block_keys;
    if (!load_bool(&p->block_mask, view_index(&p->block_mask, batch, head, strip, block)))
        return true;
    const View *numbers = &p->partial_blocks, *bits = &p->partial_bits;
    const int64_t pattern =
        numbers->dtype ? load_integer(numbers, view_index(numbers, batch, head, strip, block)) : -1;
    const uint32_t bit =
        (row - strip * p->block_rows) * p->block_keys + (column - block * p->block_keys);
    return pattern >= 0 &&
           !(((const uint32_t *)bits->data)[pattern * bits->stride[0] + bit / 32] >> bit % 32 & 1);
}

/* Whether the bounds, the masks and the bias together hide a key from these queries and heads. */
SHARED_INLINE bool is_key_hidden(const Problem *p, const Sequence *s, int32_t index, Range queries,
                                 Range heads, int32_t key) {
    const View *mask = &p->mask, *bias = &p->bias;
    const int64_t facing = (int64_t)key - s->shift; /* the query at this key */
    const int32_t first = clamp_to_i32(facing - p->right, queries.begin, queries.end);
    const bool by_row = mask->stride[ROW] || bias->stride[ROW] || p->block_mask.dtype ||
                        key >= first_tree_key(p, s);
    const int32_t end =
        clamp_to_i32(min_i64(facing + p->left, by_row ? INT32_MAX : first) + 1, first, queries.end);
    if (!mask->stride[HEAD] && !bias->stride[HEAD] && !p->block_mask.stride[HEAD] &&
        !p->partial_blocks.stride[HEAD])
        heads.end = heads.begin + 1;
    const int32_t batch = s->q_batch, column = s->k_start + key;
    for (int32_t row = s->q_start + end - 1; row >= s->q_start + first; row--)
        for (int32_t head = heads.begin; head < heads.end; head++)
            if (!tree_hides(p, s, index, row - s->q_start, key) &&
                !block_hides(p, batch, head, row, column) &&
                (!mask->dtype || load_bool(mask, view_index(mask, batch, head, row, column))) &&
                (!bias->dtype ||
                 load_float(bias, view_index(bias, batch, head, row, column)) != -INFINITY))
                return false;
    return true;
}

/* Where a sequence's key lies in k and v. A page number out of range gives a batch of -1. */
typedef struct KeyPlace {
    int32_t batch, row;
} KeyPlace;

SHARED_INLINE KeyPlace locate_key(const Problem *p, const Sequence *s, int32_t key) {
    KeyPlace place = {s->k_batch, s->k_start + key};
    if (p->pages.dtype) {
        const uint32_t number = (uint32_t)key / (uint32_t)p->k_rows;
        int64_t entry = view_index(&p->pages, s->k_batch, number, 0, 0);
        int64_t page = load_integer(&p->pages, entry);
        place.batch = page >= 0 && page < p->k_batch ? (int32_t)page : -1;
        place.row = key - (int32_t)number * p->k_rows;
    }
    return place;
}

/* Stores the LSE `top + log_sum`, where it is asked for. */
SHARED_INLINE void store_row_lse(const Problem *p, int32_t batch, int32_t head, int32_t row,
                                 double top, double log_sum) {
    const float lse = (float)(top + log_sum);
    if (p->lse.dtype) ((float *)p->lse.data)[view_index(&p->lse, batch, head, row, 0)] = lse;
    if (p->lse_rest.dtype)
        ((float *)p->lse_rest.data)[view_index(&p->lse_rest, batch, head, row, 0)] =
            isfinite(lse) ? (float)(top - lse + log_sum) : 0;
}

/* Query tiles are numbered by slots, which can be counted without reading any offset. Each batch
 * entry has the same number. Packed sequence s starts at slot q_offsets[s] / tile_rows + s + 1,
 * which leaves room for all its tiles and for at most one unused slot. */
SHARED_INLINE int64_t query_slots(const Problem *p, int32_t tile_rows) {
    if (p->q_offsets.dtype) return (int64_t)p->q_len / tile_rows + p->sequences + 2;
    return ceil_div(p->q_len, tile_rows);
}

/* A slot is unused if its first row is not below its sequence's q_len. */
typedef struct QueryTile {
    int32_t sequence, first_row;
} QueryTile;

SHARED_INLINE QueryTile packed_tile_at(const View *offsets, int32_t sequences, int32_t length,
                                       int64_t slot, int32_t tile_rows) {
    QueryTile tile = {-1, 0};
    int64_t first_slot = 0;
    for (int32_t last = sequences; tile.sequence < last;) {
        const int32_t middle = last - (int32_t)(((uint32_t)last - (uint32_t)tile.sequence) / 2);
        const int64_t own =
            packed_offset(offsets, sequences, length, middle) / tile_rows + (middle + 1L);
        if (own <= slot)
            tile.sequence = middle, first_slot = own;
        else
            last = middle - 1;
    }
    tile.first_row = (int32_t)min_i64((slot - first_slot) * tile_rows, length);
    return tile;
}

SHARED_INLINE QueryTile query_tile_at(const Problem *p, int32_t batch, int64_t slot,
                                      int32_t tile_rows) {
    const QueryTile tile = {batch, (int32_t)min_i64(slot * tile_rows, p->q_len)};
    return p->q_offsets.dtype
               ? packed_tile_at(&p->q_offsets, p->sequences, p->q_len, slot, tile_rows)
               : tile;
}
