/* Attention on Hopper's tensor cores: a persistent block for each multiprocessor.
 *
 * A consumer runs one loop over all the block's steps, across items, so that one item's output is
 * stored while the next one's products run. Consumers take turns, on named barriers 1 and up, so
 * that one's exponentials overlap another's products. */
#include "cuda/kernels/hopper_producer.h"
#include "cuda/kernels/output.h"

/* Where registers allow, the next step's Q K^T starts before this step's exponentials. */
enum { SCORES_AHEAD = CONSUMERS < 3 };
/* Whether a turn covers that Q K^T too. It does where exponentials, not products, are the limit. */
enum { TURN_COVERS_SCORES = !SCORES_AHEAD || V_WIDTH == 64 };

typedef struct Consumer {
    float scores[SCORE_COUNT], values[VALUE_COUNT];
    uint32_t weights[SCORE_COUNT / 2], remainders[SCORE_COUNT / 2];
    Totals totals;
    int32_t index;
    uint32_t item_number, step_number;
} Consumer;

DEVICE void start_scores(Consumer *c, const Shared *shared) {
    start_row_products(c->scores,
                       shared->q_tiles[c->item_number % Q_STAGES] + c->index * 64 * ROW_VECTORS,
                       shared->k_tiles[c->step_number % STAGES], false);
}

/* For the step before the current one. */
DEVICE void start_values(Consumer *c, Shared *shared, bool accumulate) {
    const Vector *v = shared->v_tiles[(c->step_number - 1) % STAGES];
    await_full(&shared->v, c->step_number - 1, STAGES);
    pin_registers(c->values, VALUE_COUNT);
    pin_words(c->weights, SCORE_COUNT / 2);
    if (PRECISE) pin_words(c->remainders, SCORE_COUNT / 2);
    wgmma_fence();
    start_weighted_rows(c->values, c->weights, v, accumulate);
    if (PRECISE) start_weighted_rows(c->values, c->remainders, v, true);
    wgmma_commit();
}

/* The last consumer gives the first turn. */
DEVICE void take_turn(int32_t consumer) {
    if (CONSUMERS > 1) named_barrier_sync(1 + consumer, 2 * WARPGROUP);
}

DEVICE void give_turn(int32_t consumer) {
    if (CONSUMERS > 1)
        named_barrier_arrive(consumer == CONSUMERS - 1 ? 1 : 2 + consumer, 2 * WARPGROUP);
}

DEVICE void add_staged_bias(float *scores, float factor, const Vector *tile) {
    const int32_t row = (warp_index() - WARPGROUP / WARP) * 16 + lane_index() % 16;
    UNROLL
    for (int32_t block = 0; block < TILE_KEYS / 16; block++) {
        const int32_t vector = (block % 4 * 2 + lane_index() / 16) ^ row % 8;
        uint32_t pairs[4];
        load_matrices(pairs, tile + (block / 4 * TILE_ROWS + row) * ROW_VECTORS + vector);
        UNROLL
        for (int32_t i = 0; i < 8; i++)
            scores[8 * block + i] =
                fmaf(scores[8 * block + i], factor, unpack_element(pairs[i / 2], i % 2));
    }
    sync_warp();
}

/* Turns finished products into logits, and releases the operands. */
DEVICE void shape_scores(Consumer *c, const HopperParams *params, Shared *shared, Step step) {
    const TiledParams *tiled = &params->tiled;
    const Item *item = &shared->items[c->item_number % RING];
    const bool staged = GENERAL && step.flags & STEP_BIASED && params->has_bias_map;
    pin_registers(c->scores, SCORE_COUNT);
    if (!staged) release(&shared->k, c->step_number, STAGES);
    if (step.flags & STEP_LAST) release(&shared->q, c->item_number, Q_STAGES);
    if (GENERAL) {
        const float factor = cap_scores(c->scores, &tiled->scaling);
        if (staged) {
            add_staged_bias(c->scores, factor,
                            shared->k_tiles[c->step_number % STAGES] + K_BYTES / sizeof(Vector));
            release(&shared->k, c->step_number, STAGES);
        } else {
            scale_and_bias(c->scores, factor, &tiled->problem, item, step, thread_row());
        }
    }
    finish_scores(c->scores, tiled, item, step.flags, thread_row(), step.first_key);
}

DEVICE Step await_step(Shared *shared, uint32_t number) {
    await_full(&shared->k, number, STAGES);
    Step step = shared->steps[number % RING];
    step.flags = shuffle(step.flags, 0); /* tells the compiler that the warp stays together */
    return step;
}

/* An item's totals wait in shared memory until its last P V is done, to spare registers. */
DEVICE void set_totals_aside(Consumer *c, Shared *shared) {
    sync_warp();
    UNROLL
    for (int32_t row = 0; row < 2; row++) {
        const FloatPair total = row_total(&c->totals, row);
        if (quad_column() == 0) shared->totals[thread_row() + 8 * row] = total;
    }
    c->totals = no_totals();
    sync_warp();
}

DEVICE void store_item(const Consumer *c, const TiledParams *params, const Shared *shared,
                       uint32_t number) {
    const Item *item = &shared->items[number % RING];
    UNROLL
    for (int32_t row = 0; row < 2; row++)
        store_row(&params->problem, &item->sequence, item_row(item, thread_row() + 8 * row), 0,
                  c->values, row, shared->totals[thread_row() + 8 * row], params->scaling.unit);
}

/* Precise weights are cut into the bits that an element holds, and the rest. */
DEVICE void pack_weights(Consumer *c, const float *weights) {
    const uint32_t kept = !PRECISE ? ~0U : ELEMENT_DTYPE == RAPT_FLOAT16 ? ~0x1fffU : ~0xffffU;
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i += 2) {
        const float even = float_from_bits(bits_of_float(weights[i]) & kept);
        const float odd = float_from_bits(bits_of_float(weights[i + 1]) & kept);
        c->weights[i / 2] = pack_elements(even, odd);
        if (PRECISE) c->remainders[i / 2] = pack_elements(weights[i] - even, weights[i + 1] - odd);
    }
}

/* Waits for the last step's P V, and makes its sums ready for this step's. */
DEVICE void settle_values(Consumer *c, const TiledParams *params, Shared *shared, Step step,
                          bool decays, const float *decay) {
    wgmma_wait(0);
    pin_registers(c->values, VALUE_COUNT);
    if (c->step_number == 0) return;
    release(&shared->v, c->step_number - 1, STAGES);
    if (step.flags & STEP_FIRST)
        store_item(c, params, shared, c->item_number - 1);
    else if (decays)
        decay_values(c->values, decay);
}

/* After the block's last step it multiplies stale tiles, which is cheaper than a branch. */
DEVICE void start_next_scores(Consumer *c, Shared *shared, Step next) {
    c->step_number++;
    if (next.flags & STEP_FIRST) await_full(&shared->q, ++c->item_number, Q_STAGES);
    if (TURN_COVERS_SCORES) take_turn(c->index);
    start_scores(c, shared);
    if (!TURN_COVERS_SCORES) take_turn(c->index);
}

DEVICE void consume(const HopperParams *params, Shared *shared, int32_t index) {
    const TiledParams *tiled = &params->tiled;
    Consumer c = {{0}, {0}, {0}, {0}, no_totals(), index, 0, 0};
    Step step = await_step(shared, 0);
    if (step.flags & STEP_STOP) return;
    if (index == CONSUMERS - 1) give_turn(index);
    await_full(&shared->q, 0, Q_STAGES);
    start_scores(&c, shared);
    wgmma_wait(0);
    do {
        const Item *item = &shared->items[c.item_number % RING];
        float offset[2], decay[2] = {1, 1}, apart[SCORE_COUNT];
        float *weights = SCORES_AHEAD ? apart : c.scores;
        shape_scores(&c, params, shared, step);
        if (step.flags & STEP_FIRST) set_totals_aside(&c, shared);
        const bool decays =
            cover_scores(c.scores, &c.totals, tiled->scaling.log2_unit, offset, decay);
        Step next = SCORES_AHEAD ? await_step(shared, c.step_number + 1) : step;
        if (SCORES_AHEAD) settle_values(&c, tiled, shared, step, decays, decay);
        take_exponents(weights, c.scores, tiled->scaling.log2_unit, offset);
        if (SCORES_AHEAD) {
            pin_registers(weights, SCORE_COUNT);
            start_next_scores(&c, shared, next);
            pin_registers(weights, SCORE_COUNT);
        }
        exponentiate(weights, &c.totals);
        apply_dropout(weights, &tiled->problem, item, step, thread_row());
        if (!SCORES_AHEAD) settle_values(&c, tiled, shared, step, decays, decay);
        pack_weights(&c, weights);
        if (!SCORES_AHEAD)
            start_next_scores(&c, shared, next = await_step(shared, c.step_number + 1));
        start_values(&c, shared, !(step.flags & STEP_FIRST));
        give_turn(index);
        wgmma_wait(1);
        step = next;
    } while (!(step.flags & STEP_STOP));
    if (index == 0) take_turn(index); /* takes the turn that was passed last */
    set_totals_aside(&c, shared);
    wgmma_wait(0);
    pin_registers(c.values, VALUE_COUNT);
    store_item(&c, tiled, shared, c.item_number);
}

KERNEL(KERNEL_NAME, HopperParams, (CONSUMERS + 1) * WARPGROUP, 1) {
    Shared *shared = (Shared *)shared_memory();
    const int32_t warp = (int32_t)shuffle(thread_index() / WARP, 0);
    if (thread_index() == 0) init_barriers(shared);
    if (thread_index() == WARP) {
        prefetch_tensor_map(&params.q_map);
        prefetch_tensor_map(&params.k_map);
        prefetch_tensor_map(&params.v_map);
    }
    sync_block();
    await_previous_kernel();
    allow_next_kernel();
    if (warp < WARPGROUP / WARP) {
        if (CONSUMERS > 1) release_registers(PRODUCER_REGISTERS);
        if (warp == 0) produce_steps(&params, shared);
        if (warp == 1) produce_values(&params, shared);
    } else {
        if (CONSUMERS > 1) claim_registers(CONSUMER_REGISTERS);
        consume(&params, shared, warp / (WARPGROUP / WARP) - 1);
    }
}
