/* The forward pass on Hopper: FlashAttention's online softmax, in a persistent block for each
 * multiprocessor.
 *
 * A work tile is TILE_ROWS queries of one head. A step takes it over TILE_KEYS keys, from the last
 * visible ones to the first:
 *
 *   S = Q K^T     (TILE_ROWS x QK_WIDTH) (QK_WIDTH x TILE_KEYS), from shared memory, in fp32
 *   P = exp(S - maximum), after score mods and masks; rounded to 16 bits, in registers
 *   O += P V      (TILE_ROWS x TILE_KEYS) (TILE_KEYS x V_WIDTH), in fp32
 *
 * Three warps of the first warpgroup load by TMA (producer.h). Each other warpgroup, a consumer,
 * has 64 rows, and runs one loop over the steps of all its work tiles:
 *
 *   mask S[j]; weigh P[j]                         softmax.h
 *   await V[j]; take the turn
 *   start O += P[j] V[j]                          products.h
 *   await K[j + 1]; start S[j + 1]
 *   give the turn; release V[j] and K[j + 1] as their products end
 *   after a work tile's last step, store O        epilogue.h
 *
 * Turns, on BARRIER_TURN, make one consumer's products overlap the others' exponentials. shared.h
 * has the table of the mbarriers, and plan.c chooses the tiles. */
#include "cuda/sm90/prefill/epilogue.h"
#include "cuda/sm90/prefill/producer.h"
#include "cuda/sm90/prefill/products.h"

/* With stages to spare, a consumer waits for its next tiles while its products run. */
enum { WAITS_EARLY = STAGES / KEY_WARPS > 2 };

typedef struct Consumer {
    float scores[SCORE_COUNT], values[VALUE_COUNT];
    float step_values[VALUE_COUNT]; /* only if BF16X3 */
    uint32_t weights[WEIGHT_PARTS][SCORE_COUNT / 2];
    Softmax softmax;
    Step step, next; /* `next` only if WAITS_EARLY */
    int32_t index;
    uint32_t work_number, step_number;
} Consumer;

DEVICE Step await_keys(Shared *shared, uint32_t n) {
    return await_step(&shared->k, STAGES, &shared->steps[n % RING], n);
}

DEVICE void wait_early(Consumer *c, Shared *shared) {
    if (!WAITS_EARLY || c->step.flags & STEP_STOP) return;
    c->next = await_keys(shared, c->step_number + KEY_WARPS);
    await_full(&shared->v, c->step_number, STAGES);
}

/* After its last step a consumer multiplies stale tiles, which is cheaper than a branch. */
DEVICE void start_scores(Consumer *c, Shared *shared) {
    if (c->step.flags & STEP_FIRST) await_full(&shared->q, ++c->work_number, Q_STAGES);
    const Vector *q = shared->q_tiles[c->work_number % Q_STAGES];
    start_query_keys(c->scores, q + (KEY_WARPS > 1 ? 0 : c->index * 64 * ROW_VECTORS),
                     shared->k_tiles[c->step_number % STAGES]);
}

DEVICE bool has_staged_bias(const HopperParams *params, Step step) {
    return BIAS_SLABS > 0 && step.flags & STEP_BIASED && params->has_bias_map;
}

DEVICE void await_scores(Consumer *c, const HopperParams *params, Shared *shared) {
    wait_early(c, shared);
    wgmma_wait(0);
    pin_registers(c->scores, SCORE_COUNT);
    if (!has_staged_bias(params, c->step)) release(&shared->k, c->step_number, STAGES);
    if (c->step.flags & STEP_LAST) release(&shared->q, c->work_number, Q_STAGES);
}

DEVICE void add_step_values(Consumer *c, bool first) {
    pin_registers(c->step_values, VALUE_COUNT);
    UNROLL
    for (int32_t i = 0; i < VALUE_COUNT; i++)
        c->values[i] = (first ? 0 : c->values[i]) + c->step_values[i];
}

/* Adds the step's P V, and moves on to the next step and its Q K^T. */
DEVICE void multiply(Consumer *c, const HopperParams *params, Shared *shared) {
    const uint32_t number = c->step_number;
    const bool first = c->step.flags & STEP_FIRST;
    const Vector *v = shared->v_tiles[number % STAGES];
    if (!WAITS_EARLY) await_full(&shared->v, number, STAGES);
    take_turn(c->index);
    start_weighted_values(BF16X3 ? c->step_values : c->values, c->weights, v, !BF16X3 && !first);
    c->step_number += KEY_WARPS;
    c->step = WAITS_EARLY ? c->next : await_keys(shared, c->step_number);
    start_scores(c, shared);
    give_turn(c->index);
    wgmma_wait(1);
    release(&shared->v, number, STAGES);
    if (BF16X3) add_step_values(c, first);
    await_scores(c, params, shared);
    pin_registers(c->values, VALUE_COUNT);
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
    if (SCORE_MODS && params->scales_scores) {
        ScoreTile tile = {&work->sequence};
        if (tiled->problem.alibi.dtype || (c->step.flags & STEP_BIASED && !is_staged))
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

/* All that only some steps need before their exponentials. */
DEVICE void prepare_step(Consumer *c, const HopperParams *params, Shared *shared) {
    const bool first = c->step.flags & STEP_FIRST;
    if (!c->softmax.missed) {
        if (first && c->work_number)
            finish_work(params, shared, c->index, c->work_number - 1, c->values,
                        &c->softmax.totals);
        shape_scores(c, params, shared);
        if (first) c->softmax = start_softmax(c->scores, params->tiled.scaling.log2_unit);
    }
    look_at_peaks(&c->softmax, c->scores, c->values, params->tiled.scaling.log2_unit);
}

/* Most steps need nothing, only a softcap or only a staged bias. Returns false for any other. */
DEVICE bool prepare_quickly(Consumer *c, const HopperParams *params, Shared *shared) {
    enum { MASKED = STEP_EDGE | STEP_MASK_BITS | (SCORE_MODS ? STEP_BIAS_BITS | STEP_UNSEEN : 0) };
    if (c->softmax.is_sure || c->step.flags & (STEP_FIRST | STEP_STOP | MASKED)) return false;
    if (!SCORE_MODS || !params->scales_scores) return true;
    const uint32_t mods =
        params->tiled.problem.features & (FEATURE_SOFTCAP | FEATURE_ALIBI | FEATURE_BIAS);
    if (mods == FEATURE_SOFTCAP) {
        squash_scores(c->scores, params->tiled.scaling.scale);
        scale_scores(c->scores, params->tiled.scaling.softcap);
        return true;
    }
    if (mods != FEATURE_BIAS || !has_staged_bias(params, c->step)) return false;
    add_staged_bias(c->scores, params->tiled.scaling.scale, staged_bias(c, shared));
    sync_warp();
    release(&shared->k, c->step_number, STAGES);
    return true;
}

DEVICE void weigh(Consumer *c, const TiledParams *tiled, const Shared *shared, bool drops) {
    float weights[SCORE_COUNT];
    take_weights(&c->softmax, weights, c->scores, tiled->scaling.log2_unit);
    if (drops) {
        const ScoreTile tile =
            score_tile_of(&shared->work_tiles[c->work_number % RING], c->step, thread_row());
        apply_dropout(weights, &tiled->problem, &tile);
    }
    pack_weights(c->weights, weights);
}

/* This loop jumps over no code, which would miss the instruction cache. */
DEVICE void take_steps(Consumer *c, const HopperParams *params, Shared *shared, bool drops) {
    do {
        weigh(c, &params->tiled, shared, drops);
        if (!accept_weights(&c->softmax)) return;
        multiply(c, params, shared);
    } while (!drops && prepare_quickly(c, params, shared));
}

DEVICE void consume(const HopperParams *params, Shared *shared, int32_t index) {
    Consumer c = {{0}, {0}, {0}, {{0}}, {no_totals()}, {0, 0}, {0, 0}, index, UINT32_MAX, 0};
    c.step_number = KEY_WARPS > 1 ? index : 0;
    c.step = await_keys(shared, c.step_number);
    if (c.step.flags & STEP_STOP) return;
    if (index == CONSUMERS - 1) give_turn(index);
    start_scores(&c, shared);
    await_scores(&c, params, shared);
    do {
        prepare_step(&c, params, shared);
        if (SCORE_MODS && params->tiled.problem.dropout_threshold)
            take_steps(&c, params, shared, true);
        else
            take_steps(&c, params, shared, false);
    } while (!(c.step.flags & STEP_STOP));
    if (index == 0) take_turn(index); /* takes the turn that was passed last */
    finish_work(params, shared, index, c.work_number, c.values, &c.softmax.totals);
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
    if (warp == 3) await_barriers();
}
