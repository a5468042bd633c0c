/* Attention for few queries: a block streams its decode tile's keys through a ring of stages. Its
 * warps divide the rows among them, or else each stage's keys, and join their sums at the end.
 *
 * An FP8 cache stays FP8 in the stages. K's scale goes into the scores, and V's into the sums. */
#include "cuda/common/decode_tiles.h"
#include "cuda/common/scores.h"
#include "cuda/common/softmax.h"

enum { THREADS = WARP * KEY_WARPS * TILE_ROWS / 16, WIDENS_E4M3 = false };
#include "cuda/sm80/decode/kept_stages.h"
#include "cuda/sm80/decode/queries.h"
#include "cuda/sm80/tile_copies.h"

enum {
    PITCH = V_WIDTH / VECTOR_ELEMENTS,
    ROW_THREADS = THREADS / TILE_ROWS,
    RESULT_PITCH = V_WIDTH / 4 + 2, /* in quads; spreads a warp's rows over the banks */
};

typedef struct Stage {
    Vector k[STAGE_KEYS * PITCH], v[STAGE_KEYS * PITCH];
} Stage;

typedef union Shared {
    Stage stages[DECODE_STAGES];
    struct {
        FloatQuad values[KEY_WARPS][TILE_ROWS][RESULT_PITCH];
        FloatPair totals[KEY_WARPS][TILE_ROWS];
    } results;
} Shared;

static_assert(sizeof(Shared) <= DECODE_STAGES * DECODE_STAGE_BYTES && KEY_BLOCK % STAGE_KEYS == 0,
              "");

DEVICE int32_t key_warp(void) { return (int32_t)((uint32_t)warp_index() % KEY_WARPS); }
DEVICE int32_t thread_row(void) { return warp_index() / KEY_WARPS * 16 + lane_index() / 4; }

DEVICE Row tile_row(const Problem *p, const DecodeTile *work, int32_t row) {
    const int32_t real = min_i32(row, work->rows - 1);
    const Row query = {position_of(p, work, real), head_of(p, work, real), row == real};
    return query;
}

/* Leaves out the key blocks that none of the tile's own rows can see. */
DEVICE void skip_hidden_blocks(const Problem *p, DecodeTile *work) {
    const Range seen = visible_keys(p, &work->sequence, position_of(p, work, 0),
                                    position_of(p, work, work->rows - 1));
    work->keys.begin = max_i32(work->keys.begin, seen.begin / KEY_BLOCK * KEY_BLOCK);
    work->keys.end = max_i32(min_i32(work->keys.end, seen.end), work->keys.begin);
}

/* A key that no head of the group sees from the tile's positions may hold NaN. */
DEVICE bool is_padding(const Problem *p, const DecodeTile *work, int32_t key) {
    const Range queries = {position_of(p, work, 0), position_of(p, work, work->rows - 1) + 1};
    const Range heads = {work->kv_head * p->group, (work->kv_head + 1) * p->group};
    return is_key_hidden(p, &work->sequence, work->sequence_index, queries, heads, key);
}

/* The page of the lane's row of a stage. It is fetched a step ahead, and only checked on use. */
typedef struct PageEntry {
    uint32_t low, high, row;
} PageEntry;

DEVICE PageEntry fetch_page(const Problem *p, const DecodeTile *work, KeptStage kept) {
    const uint32_t key = work->keys.begin + kept.number * STAGE_KEYS + placed_row(STAGE_KEYS);
    PageEntry entry = {0, 0, 0};
    if (!p->pages.dtype || key >= (uint32_t)work->keys.end) return entry;
    const uint32_t number = key / p->k_rows;
    const bool wide = p->pages.dtype == RAPT_INT64;
    const uint32_t *words =
        (const uint32_t *)p->pages.data +
        (wide ? 2 : 1) * view_index(&p->pages, work->sequence.k_batch, number, 0, 0);
    entry.low = words[0];
    if (wide) entry.high = words[1];
    entry.row = key - number * p->k_rows;
    return entry;
}

DEVICE bool is_masked(const Problem *p) { return SCORE_MODS && (p->mask.dtype || p->bias.dtype); }

DEVICE bool reaches_tree(const Problem *p, const Sequence *s, int32_t first_key, int32_t keys) {
    return SCORE_MODS && p->tree_size && first_key > max_i32(first_tree_key(p, s), 0) - keys;
}

/* From this key on, rows are evenly spaced, and none before the end or the tree is padding. */
DEVICE int32_t first_even_key(const DecodeParams *params, const DecodeTile *work) {
    const Problem *p = &params->problem;
    return p->pages.dtype || is_masked(p) || params->gathers_cache
               ? INT32_MAX
               : visible_keys(p, &work->sequence, 0, 0).begin;
}

DEVICE void copy_stage(const DecodeParams *params, const DecodeTile *work, Shared *shared,
                       uint32_t step, KeptStage kept, PageEntry page, int32_t first_even) {
    const Problem *p = &params->problem;
    if (kept.number * STAGE_KEYS >= (uint32_t)(work->keys.end - work->keys.begin)) return;
    const int32_t first_key = work->keys.begin + (int32_t)kept.number * STAGE_KEYS;
    Stage *stage = &shared->stages[step % DECODE_STAGES];
    const Sequence *s = &work->sequence;
    const TileCopy k = {stage->k, STAGE_KEYS, PITCH, &p->k, work->kv_head, 0, p->qk_width, true};
    const TileCopy v = {stage->v, STAGE_KEYS, PITCH, &p->v, work->kv_head, 0, p->v_width, true};
    const int32_t present = work->keys.end - first_key;
    if (first_key >= first_even && !kept.is_cut && !reaches_tree(p, s, first_key, STAGE_KEYS)) {
        copy_even_rows(k, s->k_batch, s->k_start + first_key, present);
        copy_even_rows(v, s->k_batch, s->k_start + first_key, present);
        return;
    }
    const int32_t row = placed_row(STAGE_KEYS);
    KeyPlace place = {s->k_batch, s->k_start + first_key + row};
    if (p->pages.dtype) {
        place.batch = page.high || page.low >= (uint32_t)p->k_batch ? -1 : (int32_t)page.low;
        place.row = (int32_t)page.row;
    }
    if (row >= present || first_key + row < visible_keys(p, s, 0, 0).begin ||
        ((is_masked(p) || kept.is_cut || reaches_tree(p, s, first_key + row, 1)) &&
         is_padding(p, work, first_key + row)))
        place.batch = -1;
    copy_placed_rows(k, place, params->gathers_cache);
    copy_placed_rows(v, place, params->gathers_cache);
}

DEVICE void score_keys(float *scores, const Queries *queries, const Vector *k) {
    UNROLL
    for (int32_t block = 0; block < V_WIDTH / 16; block++) {
        uint32_t words[2 * ELEMENT_BYTES]; /* floats are split anew each time, to spare registers */
        UNROLL
        for (int32_t i = 0; i < 2 * ELEMENT_BYTES; i++)
            words[i] = ELEMENT_BYTES == 2 ? queries->words[block][i]
                                          : (uint32_t)opaque(queries->words[block][i]);
        const Fragment a = left_from_words(words);
        UNROLL
        for (int32_t key = 0; key < TILE_KEYS; key += 16) {
            const Fragment b = load_right_rows(k, PITCH, key, block);
            multiply(scores + key / 2, &a, &b);
        }
    }
}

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

DEVICE void shape_scores(float *scores, const DecodeParams *params, const ScoreTile *tile,
                         bool is_cut) {
    const Problem *p = &params->problem;
    const Sequence *s = tile->sequence;
    const Row *rows = tile->rows;
    const int32_t first_key = tile->first_key;
    if (SCORE_MODS) apply_score_mods(scores, NULL, p, &params->scaling, tile);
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

DEVICE void share_results(Shared *shared, const float *values, const Totals *totals, float scale) {
    UNROLL
    for (int32_t row = 0; row < 2; row++) {
        const FloatPair total = row_total(totals, row);
        if (quad_column() == 0) shared->results.totals[key_warp()][thread_row() + 8 * row] = total;
        FloatPair *pairs = (FloatPair *)shared->results.values[key_warp()][thread_row() + 8 * row];
        UNROLL
        for (int32_t i = 2 * row; i < VALUE_COUNT; i += 4) {
            const bool empty = total.value[1] == 0;
            /* Under FP8_KV, a block's even columns come before its odd ones. */
            const int32_t first = FP8_KV ? i / 8 * 8 + i / 4 % 2 + 2 * row : i;
            const FloatPair pair = {{empty ? 0 : values[first] * scale,
                                     empty ? 0 : values[first + (FP8_KV ? 4 : 1)] * scale}};
            pairs[FP8_KV ? i / 8 * 8 + quad_column() + i / 4 % 2
                         : (column_of(i) + quad_column()) / 2] = pair;
        }
    }
    sync_block();
}

/* ROW_THREADS threads join the warps' parts of each row. */
DEVICE void store_results(const DecodeParams *params, const DecodeTile *work, const Shared *shared,
                          OutputRow out, int32_t number) {
    const int32_t row = thread_index() / ROW_THREADS, first_quad = thread_index() % ROW_THREADS;
    const int32_t quads = quads_in_row(&params->problem);
    if (row >= work->rows) return;
    float maximum = -INFINITY, sum = 0, shares[KEY_WARPS];
    UNROLL
    for (int32_t warp = 0; warp < KEY_WARPS; warp++)
        maximum = fmaxf(maximum, shared->results.totals[warp][row].value[0]);
    UNROLL
    for (int32_t warp = 0; warp < KEY_WARPS; warp++) {
        const FloatPair total = shared->results.totals[warp][row];
        shares[warp] = share_of(total.value[0], maximum, params->scaling.log2_unit);
        sum = fmaf(total.value[1], shares[warp], sum);
    }
    const int64_t slot = (int64_t)number * TILE_ROWS + row;
    const FloatPair total = {{maximum, sum}};
    const float factor =
        work->splits == 1 ? finish_row(params, work, out, maximum, sum, first_quad == 0) : 0;
    if (work->splits > 1 && first_quad == 0) params->partials.totals[slot] = total;
    for (int32_t quad = first_quad; quad < quads; quad += ROW_THREADS) {
        FloatQuad whole = {{0}};
        UNROLL
        for (int32_t warp = 0; warp < KEY_WARPS; warp++)
            add_share(&whole, shared->results.values[warp][row][quad], shares[warp]);
        if (work->splits == 1)
            store_quad(params, out, quad, whole, factor);
        else
            params->partials.values[slot * quads + quad] = whole;
    }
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

/* Without lengths, all that precedes the first load is done before the wait for the last kernel. */
DEVICE void attend(const DecodeParams *params, DecodeTile work, int32_t number) {
    const Problem *p = &params->problem;
    Shared *shared = (Shared *)shared_memory();
    if (p->features & FEATURE_BOUNDS) skip_hidden_blocks(p, &work);
    const Row rows[2] = {tile_row(p, &work, thread_row()), tile_row(p, &work, thread_row() + 8)};
    const uint32_t *const query_rows[2] = {query_words(p, &work, rows[0]),
                                           query_words(p, &work, rows[1])};
    const int32_t keys = work.keys.end - work.keys.begin;
    const int32_t first_even = (int32_t)opaque(first_even_key(params, &work));

    if (!is_ragged(p) && !p->pages.dtype && !(FP8_KV && params->gathers_cache) &&
        thread_index() % WARP == 0 && warp_index() < 2)
        prefetch_keys(p, &work, warp_index() ? &p->v : &p->k,
                      warp_index() ? p->v_width : p->qk_width);
    pdl_wait();
    pdl_launch_dependents();

    static_assert(DECODE_STAGES == 3, "two stages are filled before the loop");
    StageQueue queue = {0, 0};
    NO_UNROLL
    for (uint32_t step = 0; has_block_mask(p) && step < DECODE_STAGES; step++)
        enqueue(&queue, p, &work, step);
    PageEntry early_page = fetch_page(p, &work, stage_at(&queue, p, 0));
    const PageEntry second_page = fetch_page(p, &work, stage_at(&queue, p, 1));
    PageEntry page = fetch_page(p, &work, stage_at(&queue, p, 2));
    Queries queries;
    load_queries(&queries, query_rows, p->qk_width);
    NO_UNROLL
    for (uint32_t step = 0; step < DECODE_STAGES - 1; step++, early_page = second_page) {
        copy_stage(params, &work, shared, step, stage_at(&queue, p, step), early_page, first_even);
        copy_async_commit();
    }
    const Fp8Factors factors = prepare_for_fp8(&queries, p, &work);
    OutputRow out = output_row(p, &work, thread_index() / ROW_THREADS);
    out.index = opaque(out.index);
    float values[VALUE_COUNT] = {0};
    Totals totals = no_totals();
    NO_UNROLL
    for (uint32_t step = 0; stage_at(&queue, p, step).number * STAGE_KEYS < (uint32_t)keys;
         step++) {
        const uint32_t ahead = step + DECODE_STAGES - 1;
        copy_async_wait(DECODE_STAGES - 2);
        sync_block();
        copy_stage(params, &work, shared, ahead, stage_at(&queue, p, ahead), page, first_even);
        copy_async_commit();
        enqueue(&queue, p, &work, ahead + 1);
        page = fetch_page(p, &work, stage_at(&queue, p, ahead + 1));
        const KeptStage kept = stage_at(&queue, p, step);
        const uint32_t offset = kept.number * STAGE_KEYS + key_warp() * TILE_KEYS;
        if (offset >= (uint32_t)keys) continue;

        const Stage *stage = &shared->stages[step % DECODE_STAGES];
        const ScoreTile tile = {&work.sequence,
                                work.sequence_index,
                                work.keys.begin + (int32_t)offset,
                                {rows[0], rows[1]},
                                p->bias.dtype != 0};
        float scores[SCORE_COUNT] = {0};
        score_keys(scores, &queries, stage->k + key_warp() * TILE_KEYS * PITCH);
        UNROLL
        for (int32_t i = 0; FP8_KV && i < SCORE_COUNT; i++)
            scores[i] *= factors.scores[row_of(i)];
        shape_scores(scores, params, &tile, kept.is_cut);
        weigh_scores(scores, values, &totals,
                     settle_maxima(&totals, scores, params->scaling.log2_unit),
                     params->scaling.log2_unit);
        if (SCORE_MODS && p->dropout_threshold) apply_dropout(scores, p, &tile);
        if (FP8_KV) scale_scores(scores, FP8_WEIGHT_LIFT);
        add_weighted_rows(values, VALUE_COUNT, scores, 1, stage->v + key_warp() * TILE_KEYS * PITCH,
                          PITCH, p->precise);
    }
    sync_block();
    share_results(shared, values, &totals, factors.values);
    store_results(params, &work, shared, out, number);
}

KERNEL(KERNEL_NAME, DecodeParams, THREADS, 2) {
    if (is_ragged(&params.problem)) pdl_wait();
    NO_UNROLL
    for (int32_t number = block_index();; number += block_count()) {
        const DecodeTile work = params.split_blocks && !params.problem.q_offsets.dtype
                                    ? find_even_tile(&params)
                                    : find_ragged_tile(&params, number);
        if (params.partials.tiles && thread_index() == 0) params.partials.tiles[number] = work;
        if (work.splits) attend(&params, work, number);
        if (!work.has_successor) return;
        sync_block();
    }
}
