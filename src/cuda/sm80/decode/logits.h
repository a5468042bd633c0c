/* Turns the decode kernel's products into logits, and hides keys. */
#pragma once

#include "cuda/common/scores.h"
#include "cuda/sm80/decode/stages.h"

DEVICE void apply_mask(float *scores, int32_t row, const Problem *p, const Sequence *s, Row query,
                       int32_t first_key) {
    const int32_t keys = s->k_len - first_key - quad_column();
    const int64_t stride = opaque(p->mask.stride[COLUMN]);
    const int64_t start = view_index(&p->mask, s->q_batch, query.head, s->q_start + query.position,
                                     (int64_t)s->k_start + first_key + quad_column());
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++)
        if (row_of(i) == row && column_of(i) < keys &&
            !load_bool(&p->mask, start + column_of(i) * stride))
            scores[i] = -INFINITY;
}

/* Clears the visibility of the row's keys that the tree hides. */
DEVICE void restrict_to_tree(uint32_t *words, const Problem *p, const ScoreTile *tile, Row query) {
    uint64_t hidden = 0;
    NO_UNROLL
    for (int32_t i = 0; i < SCORE_COUNT / 2; i++) {
        const int32_t column = i / 2 * 8 + i % 2, keys = tile->sequence->k_len - tile->first_key;
        if (column + quad_column() < keys)
            hidden |= (uint64_t)tree_hides(p, tile->sequence, tile->sequence_index, query.position,
                                           tile->first_key + quad_column() + column)
                      << column;
    }
    UNROLL
    for (int32_t i = 0; i < VISIBILITY_WORDS; i++)
        words[i] &= ~(uint32_t)(hidden >> 32 * i);
}

/* Adding -inf to a NaN does not hide it. */
DEVICE void hide_biased_nans(float *scores, const Problem *p, const ScoreTile *tile) {
    const Sequence *s = tile->sequence;
    float sum = 0;
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++)
        sum += scores[i];
    if (!warp_any(isnan(sum))) return;
    uint32_t hidden = 0;
    NO_UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++) {
        const Row query = row_of(i) ? tile->rows[1] : tile->rows[0];
        const int32_t key =
            min_i32(quad_column() + column_of(i), s->k_len - 1 - tile->first_key) + tile->first_key;
        hidden |= (uint32_t)(load_float(&p->bias, view_index(&p->bias, s->q_batch, query.head,
                                                             s->q_start + query.position,
                                                             s->k_start + key)) == -INFINITY)
                  << i;
    }
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++)
        if (hidden >> i & 1) scores[i] = -INFINITY;
}

/* As add_seen_rows takes them. */
DEVICE void find_seen_keys(uint32_t *seen, const float *logits) {
    UNROLL
    for (int32_t word = 0; word < VISIBILITY_WORDS; word++) {
        uint32_t own = 0;
        UNROLL
        for (int32_t i = 0; i < SCORE_COUNT; i++)
            if (column_of(i) / 32 == word && logits[i] != -INFINITY) own |= 1U << column_of(i) % 32;
        seen[word] = warp_or(own << quad_column()) >> quad_column();
    }
}

DEVICE void shape_scores(float *scores, const DecodeParams *params, const ScoreTile *tile,
                         bool is_cut) {
    const Problem *p = &params->problem;
    const Sequence *s = tile->sequence;
    const Row *rows = tile->rows;
    const int32_t first_key = tile->first_key;
    if (SCORE_MODS) apply_score_mods(scores, NULL, p, &params->scaling, tile);
    if (ZEROES_UNSEEN && tile->biased) hide_biased_nans(scores, p, tile);
    UNROLL
    for (int32_t row = 0; SCORE_MODS && p->mask.dtype && row < 2; row++)
        apply_mask(scores, row, p, s, rows[row], first_key);
    const bool in_tree = reaches_tree(p, s, first_key, TILE_KEYS);
    const Range common = visible_keys(p, s, s->q_len - 1, 0);
    if (first_key >= common.begin && common.end - first_key >= TILE_KEYS && !in_tree && !is_cut)
        return;
    UNROLL
    for (int32_t row = 0; row < 2; row++) {
        uint32_t words[VISIBILITY_WORDS];
        const Range keys = visible_keys(p, s, rows[row].position, rows[row].position);
        set_visibility(words, max_i32(keys.begin - first_key, 0), max_i32(keys.end - first_key, 0));
        if (in_tree) restrict_to_tree(words, p, tile, rows[row]);
        if (is_cut) restrict_to_blocks(words, p, s, rows[row], first_key);
        hide_scores(scores, row, words);
    }
}

/* What depends on a listed key's position, for one score. */
DEVICE float shape_listed_score(float score, const Problem *p, const DecodeTile *work, Row query,
                                int32_t key) {
    const Sequence *s = &work->sequence;
    const int32_t row = s->q_start + query.position, column = s->k_start + key;
    if (p->bias.dtype)
        score += load_float(&p->bias, view_index(&p->bias, s->q_batch, query.head, row, column));
    if (p->alibi.dtype)
        score -=
            load_float(&p->alibi, view_index(&p->alibi, work->sequence_index, query.head, 0, 0)) *
            fabsf((float)((int64_t)query.position + s->shift - key));
    if (block_hides(p, s->q_batch, query.head, row, column)) return -INFINITY;
    return p->mask.dtype &&
                   !load_bool(&p->mask, view_index(&p->mask, s->q_batch, query.head, row, column))
               ? -INFINITY
               : score;
}

/* The same for all of a thread's, which take turns at the front of the array. Returns a bit for
 * each that dropout takes. */
DEVICE uint32_t shape_listed_scores(float *scores, const Problem *p, const DecodeTile *work,
                                    const ScoreTile *tile) {
    const Sequence *s = &work->sequence;
    uint32_t dropped = 0;
    NO_UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++) {
        const Row query = row_of(i) ? tile->rows[1] : tile->rows[0];
        const uint32_t slot = (uint32_t)tile->first_key + quad_column() + column_of(i);
        const int32_t key = entry_below(fetch_listed_key(p, work, query.position, slot), s->k_len);
        const float score = key < 0 ? 0 : shape_listed_score(scores[0], p, work, query, key);
        dropped |= (uint32_t)is_dropped(p, stream_of(p, s, query), (uint32_t)s->k_start + key) << i;
        UNROLL
        for (int32_t j = 0; j < SCORE_COUNT; j++)
            scores[j] = j + 1 < SCORE_COUNT ? scores[j + 1] : score;
    }
    return dropped;
}

static_assert(!LISTED || TILE_KEYS <= WARP, "a lane looks up each listed key");

/* shape_scores for a tile whose first key is a slot of its list. Returns the bits for dropout. */
DEVICE uint32_t shape_listed(float *scores, const DecodeParams *params, const DecodeTile *work,
                             const ScoreTile *tile) {
    const Problem *p = &params->problem;
    const Scaling *scaling = &params->scaling;
    const int32_t position = tile->rows[0].position;
    const Entry entry =
        fetch_listed_key(p, work, position, (uint32_t)tile->first_key + lane_index());
    const uint32_t seen[VISIBILITY_WORDS] = {
        warp_ballot(seen_listed_key(p, work, position, entry) >= 0) >> quad_column()};
    if (scaling->softcap != 0) squash_scores(scores, scaling->scale);
    scale_scores(scores, scaling->softcap != 0 ? scaling->softcap : scaling->scale);
    const uint32_t dropped = p->features & (FEATURE_MASK | FEATURE_BLOCK_MASK | FEATURE_BIAS |
                                            FEATURE_ALIBI | FEATURE_DROPOUT)
                                 ? shape_listed_scores(scores, p, work, tile)
                                 : 0;
    hide_scores(scores, 0, seen);
    hide_scores(scores, 1, seen);
    return dropped;
}

DEVICE void drop_listed(float *weights, uint32_t dropped) {
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++)
        if (dropped >> i & 1) weights[i] = 0;
}
