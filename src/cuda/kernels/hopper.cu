/* Attention on Hopper's tensor cores: a persistent block for each multiprocessor.
 *
 * A consumer runs one loop over all the block's steps, across items. In each turn it starts
 * Q K^T for this step and P V for the one before, and takes this step's softmax while P V runs.
 * Consumers take turns to start products, so that one's softmax overlaps another's products. */
#include "cuda/kernels/hopper_producer.h"
#include "cuda/kernels/output.h"

enum {
    PRODUCER_REGISTERS = CONSUMERS == 3 ? 32 : 40,
    CONSUMER_REGISTERS = CONSUMERS == 3 ? 160 : 232,
};

typedef struct Consumer {
    float scores[SCORE_COUNT], values[VALUE_COUNT];
    uint32_t weights[SCORE_COUNT / 2], remainders[SCORE_COUNT / 2];
    Totals totals;
    int32_t index;
    uint32_t item_number, step_number;
} Consumer;

/* The low word of a matrix descriptor: the address and, from bit 16, the distance between the
 * slabs of an N-major operand, both in vectors. */
DEVICE uint32_t operand_at(const Vector *tile) {
    return shuffle(shared_address(tile) / sizeof(Vector) | TILE_KEYS * ROW_VECTORS << 16, 0);
}

/* The high word: groups of 8 rows are 64 vectors apart, under the 128-byte swizzle. */
DEVICE uint64_t descriptor(uint32_t operand) { return operand | (uint64_t)(1U << 30 | 64) << 32; }

DEVICE void start_scores(Consumer *c, const Shared *shared) {
    const uint32_t q =
        operand_at(shared->q_tiles[c->item_number % Q_STAGES]) + c->index * 64 * ROW_VECTORS;
    const uint32_t k = operand_at(shared->k_tiles[c->step_number % STAGES]);
    wgmma_fence();
    UNROLL
    for (int32_t i = 0; i < QK_WIDTH / 16; i++)
        wgmma_shared(TILE_KEYS, c->scores,
                     descriptor(q + i / 4 * TILE_ROWS * ROW_VECTORS + i % 4 * 2),
                     descriptor(k + i / 4 * TILE_KEYS * ROW_VECTORS + i % 4 * 2), i > 0);
    wgmma_commit();
}

/* For the step before the current one. */
DEVICE void start_values(Consumer *c, Shared *shared, bool accumulate) {
    const uint32_t v = operand_at(shared->v_tiles[(c->step_number - 1) % STAGES]);
    await_full(&shared->v, c->step_number - 1, STAGES);
    pin_registers(c->values, VALUE_COUNT);
    wgmma_fence();
    UNROLL
    for (int32_t i = 0; i < TILE_KEYS / 16; i++)
        wgmma_registers(V_WIDTH, c->values, c->weights + 4 * i,
                        descriptor(v + i * 16 * ROW_VECTORS), i > 0 || accumulate);
    UNROLL
    for (int32_t i = 0; PRECISE && i < TILE_KEYS / 16; i++)
        wgmma_registers(V_WIDTH, c->values, c->remainders + 4 * i,
                        descriptor(v + i * 16 * ROW_VECTORS), true);
    wgmma_commit();
}

#ifdef X_FREE
#define await_turn(c)
#define pass_turn(c)
#else
DEVICE void await_turn(const Consumer *c) { named_barrier_sync(1 + c->index, 2 * WARPGROUP); }

DEVICE void pass_turn(const Consumer *c) {
    named_barrier_arrive(c->index == CONSUMERS - 1 ? 1 : 2 + c->index, 2 * WARPGROUP);
}

#endif
/* The first of the thread's two rows in the tile. */
DEVICE int32_t thread_row(void) {
    return (warp_index() - WARPGROUP / WARP) * 16 + lane_index() / 4;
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

#ifdef X_EARLY
DEVICE void consume(const HopperParams *params, Shared *shared, int32_t index) {
    const float log2_unit = params->tiled.scaling.log2_unit;
    Consumer c = {{0}, {0}, {0}, {0}, no_totals(), index, 0, 0};
    Step step = await_step(shared, 0);
    if (step.flags & STEP_STOP) return;
    if (index == CONSUMERS - 1) pass_turn(&c);
    await_full(&shared->q, 0, Q_STAGES);
    start_scores(&c, shared);
    wgmma_wait(0);
    do {
        const uint32_t item_number = c.item_number;
        float offset[2], decay[2] = {1, 1}, weights[SCORE_COUNT];
        shape_scores(&c, params, shared, step);
        if (step.flags & STEP_FIRST) set_totals_aside(&c, shared);
        const bool decays = cover_scores(c.scores, &c.totals, log2_unit, offset, decay);
        const Step next = await_step(shared, c.step_number + 1);

        wgmma_wait(0);
        pin_registers(c.values, VALUE_COUNT);
        if (c.step_number) release(&shared->v, c.step_number - 1, STAGES);
        if (step.flags & STEP_FIRST) {
            if (c.step_number) store_item(&c, &params->tiled, shared, item_number - 1);
        } else if (decays)
            decay_values(c.values, decay);
        c.step_number++;
        if (next.flags & STEP_FIRST) await_full(&shared->q, ++c.item_number, Q_STAGES);
        take_exponents(weights, c.scores, log2_unit, offset);
        pin_registers(weights, SCORE_COUNT);
#if X_EARLY == 2
        await_turn(&c);
#endif
        start_scores(&c, shared);
#if X_EARLY == 1
        await_turn(&c);
#endif
        pin_registers(weights, SCORE_COUNT);
        exponentiate(weights, &c.totals);
        apply_dropout(weights, &params->tiled.problem, &shared->items[item_number % RING], step, thread_row());
        pack_floats(c.weights, weights, SCORE_COUNT);
        if (PRECISE) pack_remainders(c.remainders, c.weights, weights, SCORE_COUNT);
        start_values(&c, shared, !(step.flags & STEP_FIRST));
        pass_turn(&c);
        wgmma_wait(1);
        step = next;
    } while (!(step.flags & STEP_STOP));
    if (index == 0) await_turn(&c);
    set_totals_aside(&c, shared);
    wgmma_wait(0);
    pin_registers(c.values, VALUE_COUNT);
    store_item(&c, &params->tiled, shared, c.item_number);
}
#else
DEVICE void consume(const HopperParams *params, Shared *shared, int32_t index) {
    const float log2_unit = params->tiled.scaling.log2_unit;
    Consumer c = {{0}, {0}, {0}, {0}, no_totals(), index, 0, 0};
    float decay[2] = {1, 1};
    Step step = await_step(shared, 0);
    if (step.flags & STEP_STOP) return;
    if (index == CONSUMERS - 1) pass_turn(&c);
    await_full(&shared->q, 0, Q_STAGES);
    start_scores(&c, shared);
    wgmma_wait(0);
    shape_scores(&c, params, shared, step);
    weigh_scores(c.scores, &c.totals, log2_unit, decay);

    Step next = await_step(shared, 1);
    bool accumulate;
    for (;;) {
        apply_dropout(c.scores, &params->tiled.problem, &shared->items[c.item_number % RING], step,
                      thread_row());
        pack_floats(c.weights, c.scores, SCORE_COUNT);
        if (PRECISE) pack_remainders(c.remainders, c.weights, c.scores, SCORE_COUNT);

        accumulate = !(step.flags & STEP_FIRST);
        c.step_number++;
        step = next;
        if (step.flags & STEP_FIRST) await_full(&shared->q, ++c.item_number, Q_STAGES);
        await_turn(&c);
        if (step.flags & STEP_STOP) break;
        start_scores(&c, shared);
        start_values(&c, shared, accumulate);
        pass_turn(&c);

        if (step.flags & STEP_FIRST) set_totals_aside(&c, shared);
        wgmma_wait(1);
        shape_scores(&c, params, shared, step);
        const bool decays = weigh_scores(c.scores, &c.totals, log2_unit, decay);
        pin_registers(c.scores, SCORE_COUNT);

        wgmma_wait(0);
        pin_registers(c.values, VALUE_COUNT);
        release(&shared->v, c.step_number - 1, STAGES);
        if (step.flags & STEP_FIRST)
            store_item(&c, &params->tiled, shared, c.item_number - 1);
        else if (decays)
            decay_values(c.values, decay);
        next = await_step(shared, c.step_number + 1);
    }
    start_values(&c, shared, accumulate);
    if (index < CONSUMERS - 1) pass_turn(&c);
    set_totals_aside(&c, shared);
    wgmma_wait(0);
    pin_registers(c.values, VALUE_COUNT);
    store_item(&c, &params->tiled, shared, c.item_number);
}

#endif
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
        release_registers(PRODUCER_REGISTERS);
        if (warp == 0) produce_steps(&params, shared);
        if (warp == 1) produce_values(&params, shared);
    } else {
        claim_registers(CONSUMER_REGISTERS);
        consume(&params, shared, warp / (WARPGROUP / WARP) - 1);
    }
}
