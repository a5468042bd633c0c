/* The forward pass on Hopper: FlashAttention's online softmax, in a persistent block for each
 * multiprocessor.
 *
 * A work tile is TILE_ROWS queries of one head. A step takes it over TILE_KEYS keys, from the last
 * visible ones to the first, unless it turns around:
 *
 *   S = Q K^T     (TILE_ROWS x QK_WIDTH) (QK_WIDTH x TILE_KEYS), from shared memory, in fp32
 *   P = exp(S - maximum), after score mods and masks; rounded to 16 bits, in registers
 *   O += P V      (TILE_ROWS x TILE_KEYS) (TILE_KEYS x V_WIDTH), in fp32
 *
 * The first warpgroup finds steps and loads by TMA (producer.h). Each other warpgroup, a consumer,
 * has 64 rows, and runs one loop over the steps of all its work tiles:
 *
 *   mask S[j]; find its rows' maxima                                  common/softmax.h
 *   await O += P[j - 1] V[j - 1]; release V[j - 1]
 *   at a work tile's first step, store the last one's O               epilogue.h
 *   decay O; weigh P[j]
 *   await K[j + 1] and V[j]; start S[j + 1]; start O += P[j] V[j]     products.h
 *   await S[j + 1]; release K[j + 1]
 *
 * One consumer's products overlap the others' exponentials, as they queue for the tensor cores. A
 * consumer leaves that loop to sit out the steps in which its rows see nothing.
 * shared.h has the table of the mbarriers, and plan.c chooses the tiles. */
#include "cuda/sm90/prefill/epilogue.h"
#include "cuda/sm90/prefill/producer.h"
#include "cuda/sm90/prefill/products.h"

/* Q stays in registers where there are enough, and where shared memory's reads are what limits. */
enum { HOLDS_Q = !SCORE_MODS && (KEY_WARPS > 1 || (CONSUMERS == 2 && QK_WIDTH == 128)) };

/* Two consumers of wide, plain tiles wait for the tensor cores anyway. */
enum { PEEKS = SCORE_MODS || TILE_ROWS != 128 || QK_WIDTH < 128 };

/* A dead step's Q K^T is multiplied in vain where that is cheaper than a branch. */
enum { SKIPS_DEAD_SCORES = QK_WIDTH > 128 };

/* A consumer's live steps in a work tile are consecutive, so one after a dead step is its first. */
enum { STEP_STARTS_SUMS = 1 << 14 };

typedef struct Consumer {
    int32_t index;
    uint32_t work_number, step_number;
    Totals totals;
    Maxima maxima;
    Step step;
    bool was_first;  /* of the step whose P V is under way */
    bool has_logits; /* the step's score mods are applied, and it needs no mask */
    float scores[SCORE_COUNT], values[VALUE_COUNT];
    float step_values[VALUE_COUNT]; /* only if BF16X3 */
    uint32_t q[QK_WIDTH / 4];       /* only if HOLDS_Q */
    uint32_t weights[WEIGHT_PARTS][SCORE_COUNT / 2];
} Consumer;

DEVICE bool sits_out(Step step) {
    return SITS_OUT ? !(step.flags & STEP_LIVE) : step.flags & STEP_STOP;
}

DEVICE const Step *own_step(const Consumer *c, const Shared *shared, uint32_t n) {
    return &shared->steps[n % RING][own_view(c->index)];
}

/* Shared memory answers slowly while products run. A look ahead that does not wait needs no branch,
 * and so hides among the exponentials. */
typedef struct Peek {
    bool has_landed; /* this step's V and the next one's K; else `next` may be anything */
    Step next;
} Peek;

DEVICE Peek peek(const Consumer *c, Shared *shared) {
    const uint32_t n = c->step_number + KEY_WARPS;
    const bool has_v = PEEKS && is_full(&shared->v, c->step_number, STAGES),
               has_k = PEEKS && is_full(&shared->k, n, STAGES);
    const Peek seen = {has_v && has_k, *own_step(c, shared, n)};
    return seen;
}

/* Moves on to the next step, once this one's V has landed. */
DEVICE void advance(Consumer *c, Shared *shared, Peek seen) {
    const uint32_t n = c->step_number + KEY_WARPS;
    c->step = seen.next;
    if (!seen.has_landed) {
        await_full(&shared->v, c->step_number, STAGES);
        await_full(&shared->k, n, STAGES);
        c->step = *own_step(c, shared, n);
    }
    c->step.flags = shuffle(c->step.flags, 0); /* as in await_step */
    c->step_number = n;
}

DEVICE void await_queries(Consumer *c, Shared *shared) {
    if (!(c->step.flags & STEP_FIRST)) return;
    await_full(&shared->q, ++c->work_number, Q_STAGES);
    if (!HOLDS_Q) return;
    const uint32_t first_row = (uint32_t)opaque(warp_row());
    UNROLL
    for (int32_t i = 0; i < QK_WIDTH / 16; i++)
        load_matrices(c->q + 4 * i, shared->q_tiles[c->work_number % Q_STAGES] +
                                        matrix_index(TILE_ROWS, first_row, i));
}

DEVICE void start_scores(Consumer *c, Shared *shared) {
    const Vector *q = shared->q_tiles[c->work_number % Q_STAGES];
    const Vector *k = shared->k_tiles[c->step_number % STAGES];
    /* A zero that the compiler cannot know, or it would hold all 32 descriptors of so wide a Q. */
    if (IS_SLICED) q += c->step.flags >> 31;
    if (HOLDS_Q)
        start_held_query_keys(c->scores, c->q, k);
    else
        start_query_keys(c->scores, q + (KEY_WARPS > 1 ? 0 : c->index * 64 * ROW_VECTORS), k);
}

DEVICE bool has_staged_bias(const HopperParams *params, Step step) {
    return BIAS_SLABS > 0 && step.flags & STEP_BIASED && params->has_bias_map;
}

/* Follows the wait for Q K^T, if that was started. */
DEVICE void release_keys(const Consumer *c, const HopperParams *params, Shared *shared) {
    if (!has_staged_bias(params, c->step)) release(&shared->k, c->step_number, STAGES);
    if (c->step.flags & (HOLDS_Q ? STEP_FIRST : STEP_LAST))
        release(&shared->q, c->work_number, Q_STAGES);
}

/* Those of the previous step, if there is one. */
DEVICE void await_values(Consumer *c, Shared *shared) {
    wgmma_wait(0);
    if (c->step_number >= KEY_WARPS) release(&shared->v, c->step_number - KEY_WARPS, STAGES);
    pin_registers(BF16X3 ? c->step_values : c->values, VALUE_COUNT);
    UNROLL
    for (int32_t i = 0; BF16X3 && i < VALUE_COUNT; i++)
        c->values[i] = (c->was_first ? 0 : c->values[i]) + c->step_values[i];
}

DEVICE void start_values(Consumer *c, const Shared *shared) {
    start_weighted_values(BF16X3 ? c->step_values : c->values, c->weights,
                          shared->v_tiles[(c->step_number - KEY_WARPS) % STAGES],
                          !BF16X3 && !c->was_first);
}

/* The next step's Q K^T goes before this step's P V, which is left running. */
DEVICE void multiply(Consumer *c, const HopperParams *params, Shared *shared) {
    start_scores(c, shared);
    start_values(c, shared);
    wgmma_wait(1);
    pin_registers(c->scores, SCORE_COUNT);
    release_keys(c, params, shared);
}

DEVICE const Vector *staged_bias(const Consumer *c, const Shared *shared) {
    return shared->k_tiles[c->step_number % STAGES] + K_BYTES / sizeof(Vector) +
           warp_row() * ROW_VECTORS;
}

/* Turns finished products into logits. */
DEVICE void shape_scores(Consumer *c, const HopperParams *params, Shared *shared) {
    const TiledParams *tiled = &params->tiled;
    const WorkTile *work = &shared->work_tiles[c->work_number % RING];
    const bool is_staged = has_staged_bias(params, c->step);
    if (SCORE_FUNCTION || (SCORE_MODS && params->scales_scores)) {
        ScoreTile tile = {&work->sequence};
        if (SCORE_FUNCTION || (ALL_MODS && tiled->problem.alibi.dtype) ||
            (c->step.flags & STEP_BIASED && !is_staged))
            tile = score_tile_of(work, c->step, thread_row());
        tile.is_bias_staged = is_staged;
        tile.staged_bias = staged_bias(c, shared);
        apply_score_mods(c->scores, NULL, &tiled->problem, &tiled->scaling, &tile);
    }
    if (is_staged) {
        sync_warp();
        release(&shared->k, c->step_number, STAGES);
    }
    mask_scores(c->scores, tiled, work, c->step, thread_row());
}

/* Awaits the previous step's P V, and stores its work tile if this step is `past` that. */
DEVICE void end_previous(Consumer *c, const HopperParams *params, Shared *shared, bool past) {
    await_values(c, shared);
    if (!past) return;
    if (c->step_number >= KEY_WARPS)
        finish_work(params, shared, c->index, c->work_number - !(c->step.flags & STEP_STOP),
                    c->values, &c->totals);
    c->totals = no_totals();
}

/* Takes any live step as far as its exponentials. */
DEVICE void prepare_step(Consumer *c, const HopperParams *params, Shared *shared) {
    const bool first = c->step.flags & STEP_FIRST;
    const Totals totals = first ? no_totals() : c->totals;
    if (!SCORE_MODS || !warp_any(c->has_logits)) shape_scores(c, params, shared);
    c->maxima = settle_maxima(&totals, c->scores, params->tiled.scaling.log2_unit);
    end_previous(c, params, shared, first);
}

/* Most steps need no mask, and no score mod but a softcap or a staged bias. */
DEVICE bool is_simple(const Consumer *c, const HopperParams *params) {
    enum { MASKED = STEP_EDGE | STEP_MASK_BITS | (SCORE_MODS ? STEP_BIAS_BITS | STEP_UNSEEN : 0) };
    if (!c->maxima.are_usual || c->step.flags & (STEP_FIRST | STEP_STOP | MASKED)) return false;
    if (!BUILT_IN_MODS) return true;
    if (ONLY_BIAS) return !(c->step.flags & STEP_BIASED) || params->has_bias_map;
    const uint32_t mods =
        params->tiled.problem.features & (FEATURE_SOFTCAP | FEATURE_ALIBI | FEATURE_BIAS);
    return warp_any(!mods || mods == FEATURE_SOFTCAP ||
                    (mods == FEATURE_BIAS && has_staged_bias(params, c->step)));
}

DEVICE void shape_simply(Consumer *c, const HopperParams *params, Shared *shared) {
    const Scaling *scaling = &params->tiled.scaling;
    if (SCORE_FUNCTION) {
        const ScoreTile tile =
            score_tile_of(&shared->work_tiles[c->work_number % RING], c->step, thread_row());
        apply_score_mods(c->scores, NULL, &params->tiled.problem, scaling, &tile);
    } else if (has_staged_bias(params, c->step)) {
        add_staged_bias(c->scores, scaling->scale, staged_bias(c, shared));
        sync_warp();
        release(&shared->k, c->step_number, STAGES);
    } else if (ONLY_BIAS) {
        scale_scores(c->scores, scaling->scale);
    } else if (params->scales_scores) {
        if (scaling->softcap != 0) squash_scores(c->scores, scaling->scale);
        scale_scores(c->scores, scaling->softcap != 0 ? scaling->softcap : scaling->scale);
    }
}

DEVICE void drop_weights(Consumer *c, const HopperParams *params, const Shared *shared) {
    const uint32_t *streams = shared->dropout_streams[c->work_number % STREAM_STAGES];
    const uint32_t k_start = shared->work_tiles[c->work_number % RING].sequence.k_start;
    UNROLL
    for (int32_t row = 0; row < 2; row++)
        drop_row(c->scores, row, &params->tiled.problem, streams[thread_row() + 8 * row],
                 k_start + c->step.first_key);
}

/* Returns whether the next step is to be prepared. This loop jumps over little code, which would
 * miss the instruction cache. */
DEVICE bool take_steps(Consumer *c, const HopperParams *params, Shared *shared) {
    const TiledParams *tiled = &params->tiled;
    for (;;) {
        const Peek seen = peek(c, shared);
        weigh_scores(c->scores, c->values, &c->totals, c->maxima, tiled->scaling.log2_unit);
        if (DROPS && tiled->problem.dropout_threshold) drop_weights(c, params, shared);
        pack_weights(c->weights, c->scores);
        pin_registers(c->values, VALUE_COUNT);
        c->was_first = c->step.flags & (STEP_FIRST | STEP_STARTS_SUMS);
        advance(c, shared, seen);
        await_queries(c, shared);
        if (SKIPS_DEAD_SCORES && sits_out(c->step)) return false;
        multiply(c, params, shared);
        c->has_logits = is_simple(c, params);
        if (!c->has_logits) return SKIPS_DEAD_SCORES || !sits_out(c->step);
        if (SCORE_MODS) shape_simply(c, params, shared);
        c->maxima = find_maxima(&c->totals, c->scores, tiled->scaling.log2_unit, true);
        if (!c->maxima.are_usual) return true;
        await_values(c, shared);
    }
}

/* Up to the next step that the consumer sits out, with the last P V left running. */
DEVICE void take_live_steps(Consumer *c, const HopperParams *params, Shared *shared) {
    start_scores(c, shared);
    wgmma_wait(0);
    pin_registers(c->scores, SCORE_COUNT);
    release_keys(c, params, shared);
    c->has_logits = false;
    c->step.flags |= STEP_STARTS_SUMS;
    do
        prepare_step(c, params, shared);
    while (take_steps(c, params, shared));
    if (!SKIPS_DEAD_SCORES) return;
    start_values(c, shared);
    release_keys(c, params, shared);
    if (SCORE_MODS) sync_warp(); /* or the compiler takes the steps' numbers to vary by lane */
}

DEVICE void consume(const HopperParams *params, Shared *shared, int32_t index) {
    Consumer c = {index, UINT32_MAX, KEY_WARPS > 1 ? (uint32_t)index : 0, no_totals()};
    c.step = await_step(&shared->k, STAGES, own_step(&c, shared, c.step_number), c.step_number);
    if (c.step.flags & STEP_STOP) return;
    for (;; advance(&c, shared, peek(&c, shared))) {
        await_queries(&c, shared);
        if (SITS_OUT && sits_out(c.step))
            release_keys(&c, params, shared);
        else
            take_live_steps(&c, params, shared);
        end_previous(&c, params, shared, c.step.flags & (STEP_FIRST | STEP_STOP));
        if (!SITS_OUT || c.step.flags & STEP_STOP) break;
    }
    await_bulk_reads();
}

KERNEL(KERNEL_NAME, HopperParams, (CONSUMERS + 1) * WARPGROUP, 1) {
    Shared *shared = (Shared *)shared_memory();
    const int32_t warp = (int32_t)shuffle(warp_index(), 0);
    if (warp >= WARPGROUP / WARP) {
        if (thread_index() == WARPGROUP) init_barriers(shared);
        claim_registers(CONSUMER_REGISTERS);
        await_barriers();
        pdl_wait();
        pdl_launch_dependents();
        consume(&params, shared, warp / (WARPGROUP / WARP) - 1);
        return;
    }
    release_registers(PRODUCER_REGISTERS);
    pdl_launch_dependents(); /* which takes effect once the consumers have too */
    if (warp == 0) produce_steps(&params, shared);
    if (warp == 1) produce_values(&params, shared);
    if (warp == 2) produce_queries(&params, shared);
    if (warp == 3) produce_keys(&params, shared);
}
