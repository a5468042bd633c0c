/* The decode kernel's shared memory, and the copies that fill its ring of stages.
 *
 * A stage has a step's K and V. A wide one has room for only one of them: K, which is enough if V
 * is a view of it, and else K and V in turn. */
#pragma once

#include "cuda/common/key_places.h"
#include "cuda/sm80/decode/kept_stages.h"
#include "cuda/sm80/fragments.h"

enum { THREADS = WARP * KEY_WARPS * COLUMN_WARPS * TILE_ROWS / 16, WIDENS_E4M3 = false };
#include "cuda/sm80/tile_copies.h"

enum {
    PITCH = (QK_WIDTH / VECTOR_ELEMENTS + 7) / 8 * 8,
    STAGE_TILES = IS_WIDE ? 1 : 2,
    STAGES = !IS_WIDE ? DECODE_STAGES
             : FP8_KV ? 4
                      : 5,
    RESULT_PITCH = V_WIDTH / 4 + 2, /* in quads; spreads a warp's rows over the banks */
};

typedef union Shared {
    struct {
        Vector stages[STAGES][STAGE_TILES][STAGE_KEYS * PITCH];
#if IS_WIDE
        FloatQuad partial_scores[COLUMN_WARPS][SCORE_COUNT / 4][WARP];
#endif
    } ring;
    struct {
        FloatQuad values[KEY_WARPS][TILE_ROWS][RESULT_PITCH];
        FloatPair totals[KEY_WARPS][TILE_ROWS];
    } results;
} Shared;

static_assert(sizeof(Shared) <= DECODE_STAGES * DECODE_STAGE_BYTES && KEY_BLOCK % STAGE_KEYS == 0,
              "");

/* What the nth stage holds. The offset of its keys counts from the tile's first. */
typedef struct Contents {
    uint32_t offset;
    bool has_k, has_v, is_cut;
} Contents;

DEVICE bool takes_k_and_v_in_turn(const Problem *p) { return IS_WIDE && !p->shares_kv; }

DEVICE Contents contents_of(const StageQueue *queue, const Problem *p, uint32_t n) {
    const bool in_turn = takes_k_and_v_in_turn(p);
    const KeptStage kept = stage_at(queue, p, n >> in_turn);
    const Contents contents = {kept.number * STAGE_KEYS, !in_turn || n % 2 == 0,
                               !in_turn || n % 2 == 1, kept.is_cut};
    return contents;
}

/* Comes first for each stage, in their order. */
DEVICE void choose_contents(StageQueue *queue, const Problem *p, const DecodeTile *work,
                            uint32_t n) {
    const bool in_turn = takes_k_and_v_in_turn(p);
    if (!in_turn || n % 2 == 0) enqueue(queue, p, work, n >> in_turn);
}

/* Looking up a mask or a bias delays a stage's copies. So keys that they hide are copied too, and
 * zeroed in registers, except where that would add to the many products of a step. */
enum { ZEROES_UNSEEN = SCORE_MODS && !LISTED && !FP8_KV && TILE_ROWS == WARP_ROWS };

DEVICE bool masks_copies(const Problem *p) {
    return SCORE_MODS && !ZEROES_UNSEEN &&
           (p->mask.dtype || p->bias.dtype || (LISTED && p->block_mask.dtype));
}

DEVICE bool reaches_tree(const Problem *p, const Sequence *s, int32_t first_key, int32_t keys) {
    return (SCORE_MODS || TREES) && p->tree_size &&
           first_key > max_i32(first_tree_key(p, s), 0) - keys;
}

/* A key that no head of the group sees from the tile's positions may hold NaN. */
DEVICE bool is_padding(const Problem *p, const DecodeTile *work, int32_t key) {
    const Range queries = {position_of(p, work, 0), position_of(p, work, work->rows - 1) + 1};
    const Range heads = {work->kv_head * p->group, (work->kv_head + 1) * p->group};
    return is_key_hidden(p, &work->sequence, work->sequence_index, queries, heads, key);
}

/* From this key on, rows are evenly spaced, and all before the end or the tree are copied.
 */
DEVICE int32_t first_even_key(const DecodeParams *params, const DecodeTile *work) {
    const Problem *p = &params->problem;
    return p->pages.dtype || masks_copies(p) || params->gathers_cache || LISTED
               ? INT32_MAX
               : visible_keys(p, &work->sequence, 0, 0).begin;
}

/* For the lane's row of a stage. With indices, the list's entry stands in for the page. */
DEVICE PageEntry fetch_row(const Problem *p, const DecodeTile *work, Contents contents) {
    const uint32_t key = work->keys.begin + contents.offset + placed_row(STAGE_KEYS);
    PageEntry entry = {{0, 0}, 0};
    if (LISTED)
        entry.page = fetch_listed_key(p, work, position_of(p, work, 0), key);
    else if (p->pages.dtype && key < (uint32_t)work->keys.end)
        entry = fetch_page(p, &work->sequence, key);
    return entry;
}

/* The batch is -1 for padding. */
DEVICE KeyPlace place_row(const Problem *p, const DecodeTile *work, int32_t first_key, bool is_cut,
                          PageEntry entry) {
    const Sequence *s = &work->sequence;
    const int32_t row = placed_row(STAGE_KEYS);
    const int32_t key =
        LISTED ? seen_listed_key(p, work, position_of(p, work, 0), entry.page) : first_key + row;
    KeyPlace place = {s->k_batch, s->k_start + key};
    if (p->pages.dtype) place = place_of(p, LISTED ? fetch_place(p, s, key) : entry);
    if (row >= work->keys.end - first_key || key < visible_keys(p, s, 0, 0).begin ||
        ((masks_copies(p) || is_cut || reaches_tree(p, s, key, 1)) && is_padding(p, work, key)))
        place.batch = -1;
    return place;
}

DEVICE void copy_stage(const DecodeParams *params, const DecodeTile *work, Shared *shared,
                       uint32_t n, Contents contents, PageEntry entry, int32_t first_even) {
    const Problem *p = &params->problem;
    if (contents.offset >= (uint32_t)(work->keys.end - work->keys.begin)) return;
    const int32_t first_key = work->keys.begin + (int32_t)contents.offset;
    const Sequence *s = &work->sequence;
    Vector(*tiles)[STAGE_KEYS * PITCH] = shared->ring.stages[n % STAGES];
    const TileCopy k = {tiles[0],      STAGE_KEYS, PITCH,       &p->k,
                        work->kv_head, 0,          p->qk_width, !IS_WIDE};
    const TileCopy v = {tiles[STAGE_TILES - 1], STAGE_KEYS, PITCH,      &p->v,
                        work->kv_head,          0,          p->v_width, !IS_WIDE};
    const TileCopy first = contents.has_k ? k : v;
    const int32_t present = work->keys.end - first_key;
    if (first_key >= first_even && !contents.is_cut && !reaches_tree(p, s, first_key, STAGE_KEYS)) {
        copy_even_rows(first, s->k_batch, s->k_start + first_key, present);
        if (!IS_WIDE) copy_even_rows(v, s->k_batch, s->k_start + first_key, present);
        return;
    }
    const KeyPlace place = place_row(p, work, first_key, contents.is_cut, entry);
    copy_placed_rows(first, place, params->gathers_cache);
    if (!IS_WIDE) copy_placed_rows(v, place, params->gathers_cache);
}

/* Keeps memory busy while the previous kernel ends. It takes the decode tile's share of its first
 * keys, if the rows of one head or of all lie side by side. */
DEVICE void prefetch_keys(const Problem *p, const DecodeTile *work, const View *view,
                          int32_t width) {
    const int32_t keys = work->keys.end - work->keys.begin;
    const int32_t count = min_i32(keys, keys <= 512 ? 64 : min_i32(keys / 4, 256));
    const bool interleaved =
        view->stride[HEAD] == width && view->stride[ROW] == (int64_t)p->kv_heads * width;
    if (count <= 0 || !width || (!interleaved && view->stride[ROW] != width)) return;
    const int64_t first =
        view_index(view, work->sequence.k_batch, (int64_t)work->kv_head * (interleaved ? count : 1),
                   work->keys.begin, 0);
    prefetch_stream((const Stored *)view->data + first, count * width * (int32_t)sizeof(Stored));
}
