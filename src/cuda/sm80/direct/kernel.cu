/* The forward pass for calls that are too small, too short or too wide for fixed tiles, in one
 * launch. A block takes a few strips of one pair, and streams their keys through two stages, or
 * holds them in one. A warp has one column slice of one strip. Where there are several slices,
 * their warps may each take a share of Q K^T, and then add up their scores at each step. Where
 * there is one, several warps may take a strip's steps in turns, and merge their sums at the end.
 */
#include "cuda/sm80/direct.h"

/* What a warp works on, and has summed. */
typedef struct Strip {
    Pair pair;
    Places at;
    int32_t number, slice, turn;
    Row rows[2];
    const char *overlay_starts[2];
    Range common;
    uint32_t steps;
    Totals totals;
    float values[VALUE_COUNT];
} Strip;

/* Every warp of a strip adds them in the same order, and so has the same weights. Steps that take
 * two buffers in turn are spared a barrier. */
DEVICE void join_scores(float *scores, Strip *s, const Geometry *g, Vector *k) {
    enum { QUADS = SCORE_COUNT / 4 };
    if (has_score_buffers(g, TILE_KEYS))
        k = shared_at(s->at.scores + (int32_t)(s->steps++ % 2) * count_score_vectors(g, TILE_KEYS));
    else
        sync_block();
    FloatQuad *partials = (FloatQuad *)k + lane_index() + s->number * g->slices * QUADS * WARP;
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i += 4) {
        const FloatQuad quad = {{scores[i], scores[i + 1], scores[i + 2], scores[i + 3]}};
        partials[(s->slice * QUADS + i / 4) * WARP] = quad;
        scores[i] = scores[i + 1] = scores[i + 2] = scores[i + 3] = 0;
    }
    sync_block();
    NO_UNROLL
    for (int32_t slice = 0; slice < g->slices; slice++) {
        UNROLL
        for (int32_t i = 0; i < QUADS; i++) {
            const FloatQuad quad = partials[(slice * QUADS + i) * WARP];
            UNROLL
            for (int32_t j = 0; j < 4; j++)
                scores[4 * i + j] += quad.value[j];
        }
    }
}

DEVICE void add_values(Strip *s, const DirectParams *params, const float *weights, const Vector *k,
                       uint32_t seen, int32_t shift) {
    UNROLL
    for (int32_t i = 0; i < TILE_KEYS / 16; i++)
        if (seen >> 16 * i & 0xffff)
            add_sums(s->values, VALUE_COUNT, left_from_sums(weights + 8 * i),
                     k + (2 * i + 1) * params->geometry.band + s->slice * SLICE_VECTORS,
                     params->problem.v_width - s->slice * V_WIDTH, seen >> (16 * i + shift));
}

/* `k` is the step's first band. */
DEVICE void take_step(Strip *s, const DirectParams *params, Vector *k, int32_t first_key) {
    const Problem *p = &params->problem;
    const Geometry *g = &params->geometry;
    uint32_t overlay[SCORE_COUNT] = {0};
    read_overlay(overlay, params, s->overlay_starts, first_key);
    float scores[SCORE_COUNT] = {0};
    const int32_t share = g->sharers > 1 ? s->slice : 0;
    add_scores(scores, shared_at(s->number * g->band + share * SLICE_VECTORS),
               k + share * SLICE_VECTORS, 2 * g->band,
               g->sharers > 1 ? min_i32(p->qk_width - share * V_WIDTH, V_WIDTH) : p->qk_width);
    if (g->sharers > 1) join_scores(scores, s, g, k);
    uint32_t seen = ~0U;
    if (!params->overlay.dtype && covers_step(s->common, first_key))
        scale_scores(scores, params->scale);
    else
        seen = make_logits(scores, overlay, params, s->rows, s->common, first_key);
    if (!seen) return;
    weigh_scores(scores, s->values, &s->totals, settle_maxima(&s->totals, scores, LOG2_E), LOG2_E);
    const Sequence sequence = whole_sequence(p, s->pair.batch);
    const ScoreTile tile = {&sequence, 0, first_key, {s->rows[0], s->rows[1]}};
    if (p->dropout_threshold) apply_dropout(scores, p, &tile);
    if (seen == ~0U) /* a constant spares the masks */
        add_values(s, params, scores, k, ~0U, 0);
    else
        add_values(s, params, scores, k, seen, quad_column());
}

/* Through all of shared memory. Returns whether this warp is the one that has the result. */
DEVICE bool merge_turns(Strip *s, const Geometry *g, FloatPair *totals) {
    enum { PAIRS = SUM_PAIRS(V_WIDTH) * WARP };
    FloatPair *left =
        (FloatPair *)shared_at(0) + s->number * (g->key_warps - 1) * PAIRS + lane_index();
    sync_block();
    if (s->turn) leave_sums(left + (s->turn - 1) * PAIRS, WARP, s->values, totals);
    sync_block();
    if (s->turn) return false;
    NO_UNROLL
    for (int32_t turn = 1; turn < g->key_warps; turn++, left += PAIRS)
        merge_sums(s->values, totals, left, WARP, LOG2_E);
    return true;
}

KERNEL(KERNEL_NAME, DirectParams, MOST_THREADS, 1) {
    const Problem *p = &params.problem;
    const Geometry *g = &params.geometry;
    const int32_t warp = uniform_warp(), number = (int32_t)quotient(warp, params.team),
                  member = warp - number * (int32_t)params.team.value,
                  turn = g->slices > 1 ? 0 : member;
    Strip s = {find_pair(&params), forward_places(g, p->k_len, TILE_KEYS), number, member - turn,
               turn};
    s.totals = no_totals();
    const int32_t first_row = (g->row_splits - 1 - s.pair.block) * g->strips * WARP_ROWS,
                  own_row = first_row + s.number * WARP_ROWS; /* the longest tiles go first */
    UNROLL
    for (int32_t i = 0; i < 2; i++)
        s.rows[i] = row_at(&params, &s.pair, own_row + lane_index() / 4 + 8 * i);
    if (params.overlay.dtype) locate_overlay(s.overlay_starts, &params, &s.pair, s.rows);
    s.common = common_keys(&params, &s.pair, own_row);
    const Range keys = keys_of_tile(&params, &s.pair, first_row, g->strips);
    /* Warps that join their scores meet the whole block at every step. */
    const int32_t own_end = g->sharers > 1          ? keys.end
                            : own_row < s.pair.rows ? keys_of_tile(&params, &s.pair, own_row, 1).end
                                                    : 0;
    const Row named = row_at(&params, &s.pair, own_row + named_row());
    begin_launch(false);
    if (!turn)
        copy_strip_slice(shared_at(s.number * g->band), s.slice, &p->q, s.pair.batch, named,
                         p->qk_width);

    /* Each round starts to copy the stage from `next` on, and takes the one before it. */
    const int32_t stage_vectors = (g->keys >> 3) * g->band, step_vectors = TILE_KEYS / 8 * g->band;
    NO_UNROLL
    for (int32_t key = keys.begin + turn * TILE_KEYS, next = keys.begin, stage = 0;;
         next += g->keys, stage ^= 1) {
        NO_UNROLL
        for (int32_t n = g->slices > 1 ? number : warp;
             (n >> 1) * 16 < min_i32(g->keys, keys.end - next); n += g->strips * g->key_warps)
            copy_key_slice(shared_at(s.at.keys + stage * stage_vectors), n, s.slice, &params,
                           &s.pair, next);
        if (!member) prefetch_overlay(&params, &s.pair, named, next);
        Vector *k = shared_at(s.at.keys + (stage ^ 1) * stage_vectors + turn * step_vectors);
        NO_UNROLL
        for (; key < min_i32(next, own_end);
             key += g->key_warps * TILE_KEYS, k += g->key_warps * step_vectors)
            take_step(&s, &params, k, key);
        if (next >= keys.end && next > keys.begin) break;
        await_copies();
    }
    FloatPair totals[2] = {row_total(&s.totals, 0), row_total(&s.totals, 1)};
    if (g->key_warps > 1 && !merge_turns(&s, g, totals)) return;
    const Sequence sequence = whole_sequence(p, s.pair.batch);
    UNROLL
    for (int32_t row = 0; row < 2; row++)
        store_row(p, &sequence, s.rows[row], s.slice * V_WIDTH, s.values, row, totals[row], 1);
}
