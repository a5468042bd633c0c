/* Attention for few queries: a block streams its decode tile's keys through a ring of stages. Its
 * warps divide the rows among them, or else each stage's keys, and join their sums at the end.
 * Heads wider than 256 are divided by columns, and the warps then add up their scores at every
 * step.
 *
 * A LISTED kernel walks the slots of its query's indices in place of the keys.
 *
 * An FP8 cache stays FP8 in the stages. K's scale goes into the scores, and V's into the sums. */
#define TAKES_INDICES LISTED
#include "cuda/common/softmax.h"
#include "cuda/sm80/decode/logits.h"
#include "cuda/sm80/decode/queries.h"

enum { ROW_THREADS = THREADS / TILE_ROWS };

DEVICE int32_t key_warp(void) { return (int32_t)((uint32_t)warp_index() % KEY_WARPS); }
DEVICE int32_t thread_row(void) {
    return warp_index() / (KEY_WARPS * COLUMN_WARPS) * 16 + lane_index() / 4;
}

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

DEVICE void score_keys(float *scores, const Queries *queries, const Vector *k,
                       const float *factors) {
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++)
        scores[i] = 0;
    UNROLL
    for (int32_t block = 0; block < QUERY_BLOCKS; block++) {
        uint32_t words[2 * ELEMENT_BYTES]; /* floats are split anew each time, to spare registers */
        UNROLL
        for (int32_t i = 0; i < 2 * ELEMENT_BYTES; i++)
            words[i] = ELEMENT_BYTES == 2 ? queries->words[block][i]
                                          : (uint32_t)opaque(queries->words[block][i]);
        const Fragment a = left_from_words(words);
        UNROLL
        for (int32_t key = 0; key < TILE_KEYS; key += 16) {
            const Fragment b = load_right_rows(k, PITCH, key, own_block(block));
            multiply(scores + key / 2, &a, &b);
        }
    }
    UNROLL
    for (int32_t i = 0; FP8_KV && i < SCORE_COUNT; i++)
        scores[i] *= factors[row_of(i)];
}

/* Every warp adds them in the same order, and so has the same weights. */
DEVICE void join_scores(float *scores, Shared *shared) {
#if IS_WIDE
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i += 4) {
        const FloatQuad own = {{scores[i], scores[i + 1], scores[i + 2], scores[i + 3]}};
        shared->ring.partial_scores[column_warp()][i / 4][lane_index()] = own;
    }
    sync_block();
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i += 4) {
        FloatQuad whole = shared->ring.partial_scores[0][i / 4][lane_index()];
        UNROLL
        for (int32_t warp = 1; warp < COLUMN_WARPS; warp++)
            add_share(&whole, shared->ring.partial_scores[warp][i / 4][lane_index()], 1);
        UNROLL
        for (int32_t j = 0; j < 4; j++)
            scores[i + j] = whole.value[j];
    }
#endif
}

DEVICE void weigh(float *scores, uint32_t *seen, float *values, Totals *totals,
                  const DecodeParams *params, const DecodeTile *work, const ScoreTile *tile,
                  bool is_cut) {
    const Problem *p = &params->problem;
    const float log2_unit = params->scaling.log2_unit;
    uint32_t dropped = 0;
    if (LISTED)
        dropped = shape_listed(scores, params, work, tile);
    else
        shape_scores(scores, params, tile, is_cut);
    if (ZEROES_UNSEEN) find_seen_keys(seen, scores);
    weigh_scores(scores, values, totals, settle_maxima(totals, scores, log2_unit), log2_unit);
    if (LISTED && p->dropout_threshold)
        drop_listed(scores, dropped);
    else if (SCORE_MODS && p->dropout_threshold)
        apply_dropout(scores, p, tile);
    if (FP8_KV) scale_scores(scores, FP8_WEIGHT_LIFT);
}

DEVICE void share_results(Shared *shared, const float *values, const Totals *totals, float scale) {
    UNROLL
    for (int32_t row = 0; row < 2; row++) {
        const FloatPair total = row_total(totals, row);
        if (quad_column() == 0 && column_warp() == 0)
            shared->results.totals[key_warp()][thread_row() + 8 * row] = total;
        FloatPair *pairs = (FloatPair *)shared->results.values[key_warp()][thread_row() + 8 * row];
        UNROLL
        for (int32_t i = 2 * row; i < VALUE_COUNT; i += 4) {
            const bool empty = total.value[1] == 0;
            /* Under FP8_KV, a block's even columns come before its odd ones. */
            const int32_t first = FP8_KV ? i / 8 * 8 + i / 4 % 2 + 2 * row : i;
            const FloatPair pair = {{empty ? 0 : values[first] * scale,
                                     empty ? 0 : values[first + (FP8_KV ? 4 : 1)] * scale}};
            pairs[own_block(i / 8) * 8 +
                  (FP8_KV ? quad_column() + i / 4 % 2 : i / 4 % 2 * 4 + quad_column() / 2)] = pair;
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

/* Without lengths, all that precedes the first load is done before the wait for the last kernel. */
DEVICE void attend(const DecodeParams *params, DecodeTile work, int32_t number) {
    const Problem *p = &params->problem;
    Shared *shared = (Shared *)shared_memory();
    if (p->features & FEATURE_BOUNDS && !LISTED) skip_hidden_blocks(p, &work);
    const Row rows[2] = {tile_row(p, &work, thread_row()), tile_row(p, &work, thread_row() + 8)};
    const uint32_t *const query_rows[2] = {query_words(p, &work, rows[0]),
                                           query_words(p, &work, rows[1])};
    const int32_t keys = work.keys.end - work.keys.begin;
    const int32_t first_even = (int32_t)opaque(first_even_key(params, &work));

    if (!is_ragged(p) && !p->pages.dtype && !LISTED && !(FP8_KV && params->gathers_cache) &&
        thread_index() % WARP == 0 && warp_index() < 2)
        prefetch_keys(p, &work, warp_index() ? &p->v : &p->k,
                      warp_index() ? p->v_width : p->qk_width);
    begin_launch(params->runs_beside);

    StageQueue queue = {0, 0};
    NO_UNROLL
    for (uint32_t n = 0; BLOCKS && n < STAGES; n++)
        choose_contents(&queue, p, &work, n);
    PageEntry entries[STAGES];
    UNROLL
    for (int32_t n = 0; n < STAGES; n++)
        entries[n] = fetch_row(p, &work, contents_of(&queue, p, n));
    PageEntry entry = entries[STAGES - 1];
    Queries queries;
    load_queries(&queries, query_rows, p->qk_width);
    NO_UNROLL
    for (uint32_t n = 0; n < STAGES - 1; n++) {
        copy_stage(params, &work, shared, n, contents_of(&queue, p, n), entries[0], first_even);
        copy_async_commit();
        UNROLL
        for (int32_t i = 0; i < STAGES - 2; i++)
            entries[i] = entries[i + 1];
    }
    if (reaches_tree(p, &work.sequence, work.keys.end - 1, 1))
        prefetch_line((const uint8_t *)p->tree_mask.data +
                      view_index(&p->tree_mask, work.sequence_index, rows[0].position, 0, 0));
    const Fp8Factors factors = prepare_for_fp8(&queries, p, &work);
    OutputRow out = output_row(p, &work, thread_index() / ROW_THREADS);
    out.index = opaque(out.index);
    float values[VALUE_COUNT] = {0};
    Totals totals = no_totals();
    float scores[SCORE_COUNT] = {0};
    uint32_t seen[VISIBILITY_WORDS] = {0};
    NO_UNROLL
    for (uint32_t n = 0; contents_of(&queue, p, n).offset < (uint32_t)keys; n++) {
        const uint32_t ahead = n + STAGES - 1;
        copy_async_wait(STAGES - 2);
        sync_block();
        copy_stage(params, &work, shared, ahead, contents_of(&queue, p, ahead), entry, first_even);
        copy_async_commit();
        choose_contents(&queue, p, &work, ahead + 1);
        entry = fetch_row(p, &work, contents_of(&queue, p, ahead + 1));
        const Contents contents = contents_of(&queue, p, n);
        const uint32_t offset = contents.offset + key_warp() * TILE_KEYS;
        if (offset >= (uint32_t)keys) continue;

        const Vector *k = shared->ring.stages[n % STAGES][0] + key_warp() * TILE_KEYS * PITCH;
        const Vector *v = k + (STAGE_TILES - 1) * STAGE_KEYS * PITCH;
        if (contents.has_k) {
            const ScoreTile tile = {&work.sequence,
                                    work.sequence_index,
                                    work.keys.begin + (int32_t)offset,
                                    {rows[0], rows[1]},
                                    p->bias.dtype != 0};
            score_keys(scores, &queries, k, factors.scores);
            join_scores(scores, shared);
            weigh(scores, seen, values, &totals, params, &work, &tile, contents.is_cut);
        }
        if (contents.has_v)
            add_seen_rows(values, VALUE_COUNT, scores, 1, v, PITCH, p->precise,
                          ZEROES_UNSEEN ? seen : NULL);
    }
    sync_block();
    share_results(shared, values, &totals, factors.values);
    store_results(params, &work, shared, out, number);
}

KERNEL(KERNEL_NAME, DecodeParams, THREADS, 2) {
    if (is_ragged(&params.problem) && !params.runs_beside) pdl_wait();
    NO_UNROLL
    for (int32_t number = block_index();; number += block_count()) {
        const DecodeTile work = find_decode_tile(&params, number, THREADS);
        if (params.partials.tiles && thread_index() == 0) params.partials.tiles[number] = work;
        if (work.splits) attend(&params, work, number);
        if (!work.has_successor) break;
        sync_block();
    }
    end_launch(params.runs_beside);
}
