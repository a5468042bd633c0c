/* Attention on Hopper's tensor cores: a persistent block for each multiprocessor.
 *
 * A consumer runs one loop over all the block's steps, across items, so that one item's output is
 * stored while the next one's products run. Consumers take turns, on named barriers 1 and up, so
 * that one's exponentials overlap another's products. */
#ifndef MODE
#define MODE 1
#endif
#ifndef TURNS
#define TURNS 1
#endif
#ifndef QS
#define QS 0
#endif
#ifndef BOXES_ON
#define BOXES_ON 1
#endif
#ifndef EARLYWAIT
#define EARLYWAIT 0
#endif
#ifndef QREG
#define QREG 0
#endif
#include "cuda/kernels/hopper_output.h"
#include "cuda/kernels/hopper_producer.h"
#include "cuda/kernels/output.h"

/* Where registers allow, the next step's Q K^T starts before this step's exponentials. */
enum { SCORES_AHEAD = CONSUMERS < 3 };
/* Whether a turn covers that Q K^T too. It does where exponentials, not products, are the limit. */
enum { TURN_COVERS_SCORES = !SCORES_AHEAD || V_WIDTH == 64 };

typedef struct Consumer {
    float scores[SCORE_COUNT], values[VALUE_COUNT];
    uint32_t weights[SCORE_COUNT / 2], remainders[SCORE_COUNT / 2];
    uint32_t queries[QK_WIDTH / 4];
    Totals totals;
    float offsets[2];
    bool unsettled;
    int32_t index;
    uint32_t item_number, step_number;
} Consumer;

DEVICE void await_queries(Consumer *c, Shared *shared) {
    await_full(&shared->q, c->item_number, Q_STAGES);
    if (!QREG) return;
    UNROLL
    for (int32_t block = 0; block < QK_WIDTH / 16; block++)
        load_matrices(c->queries + 4 * block, shared->q_tiles[c->item_number % Q_STAGES] +
                                                  matrix_index(TILE_ROWS, warp_row(), block));
    pin_words(c->queries, QK_WIDTH / 4);
}

DEVICE void start_scores(Consumer *c, const Shared *shared) {
#if QREG
    const uint32_t b = operand_at(shared->k_tiles[c->step_number % STAGES]);
    wgmma_fence();
    UNROLL
    for (int32_t i = 0; i < QK_WIDTH / 16; i++)
        JOIN(wgmma_rk_, TILE_KEYS)
    (c->scores, c->queries + 4 * i, descriptor(b + i / 4 * TILE_KEYS * ROW_VECTORS + i % 4 * 2),
     i > 0);
    wgmma_commit();
    return;
#endif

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
    if (CONSUMERS > 1 && TURNS) named_barrier_sync(1 + consumer, 2 * WARPGROUP);
}

DEVICE void give_turn(int32_t consumer) {
    if (CONSUMERS > 1 && TURNS)
        named_barrier_arrive(consumer == CONSUMERS - 1 ? 1 : 2 + consumer, 2 * WARPGROUP);
}

DEVICE void add_staged_bias(float *scores, float factor, const Vector *tile) {

    UNROLL
    for (int32_t block = 0; block < TILE_KEYS / 16; block++) {

        uint32_t pairs[4];
        load_matrices(pairs, tile + matrix_index(TILE_ROWS, warp_row(), block));
        UNROLL
        for (int32_t i = 0; i < 8; i++)
            scores[8 * block + i] =
                fmaf(scores[8 * block + i], factor, unpack_element(pairs[i / 2], i % 2));
    }
    sync_warp();
}

DEVICE bool has_staged_bias(const HopperParams *params, Step step) {
    return GENERAL && step.flags & STEP_BIASED && params->has_bias_map;
}

DEVICE void release_operands(Consumer *c, const HopperParams *params, Shared *shared, Step step) {
    pin_registers(c->scores, SCORE_COUNT);
    if (!has_staged_bias(params, step)) release(&shared->k, c->step_number, STAGES);
    if (step.flags & (QREG ? STEP_FIRST : STEP_LAST)) release(&shared->q, c->item_number, Q_STAGES);
}

/* Turns finished products into logits. */
DEVICE void shape_scores(Consumer *c, const HopperParams *params, Shared *shared, Step step) {
    const TiledParams *tiled = &params->tiled;
    const Item *item = &shared->items[c->item_number % RING];
    const bool staged = has_staged_bias(params, step);
    if (MODE == 0) release_operands(c, params, shared, step);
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

/* Describes the warp's rows to join_splits, which takes each head as a K/V head. */
DEVICE void store_piece(const HopperParams *params, const Item *item, const float *values,
                        const FloatPair *totals) {
    const Partials *partials = &params->partials;
    const int32_t splits = params->tiled.schedule.splits, first_row = item->first_row + warp_row();
    const int32_t rows = min_i32(item->sequence.q_len - first_row, WARP_ROWS);
    const int32_t first_slot = item->piece * TILE_ROWS,
                  pairs = (params->tiled.problem.v_width + 3) / 4 * 2;
    if (lane_index() == 0) {
        const Unit unit = {item->sequence,
                           item->sequence_index,
                           item->head,
                           first_row,
                           rows,
                           (int32_t)((uint32_t)item->piece % splits),
                           rows > 0 ? splits : 0,
                           TILE_ROWS / WARP_ROWS,
                           {0, 0}};
        partials->units[(first_slot + warp_row()) / WARP_ROWS] = unit;
    }
    UNROLL
    for (int32_t row = 0; row < 2; row++) {
        const int32_t slot = first_slot + thread_row() + 8 * row;
        FloatPair *to = (FloatPair *)partials->values + slot * pairs + lane_index() % 4;
        if (quad_column() == 0) partials->totals[slot] = totals[row];
        UNROLL
        for (int32_t i = 0; i < VALUE_COUNT / 4; i++) {
            const FloatPair pair = {{values[4 * i + 2 * row], values[4 * i + 2 * row + 1]}};
            if (4 * i < pairs - lane_index() % 4) to[4 * i] = pair;
        }
    }
}

DEVICE void store_totalled(Consumer *c, const HopperParams *params, Shared *shared, uint32_t number,
                           const FloatPair *totals) {
    const Problem *p = &params->tiled.problem;
    const Item *item = &shared->items[number % RING];
    if (warp_any(totals[0].value[1] == 0 || totals[1].value[1] == 0)) {
        UNROLL
        for (int32_t i = 0; i < VALUE_COUNT; i++)
            if (totals[row_of(i)].value[1] == 0) c->values[i] = 0;
    }
    if (item->piece >= 0) {
        store_piece(params, item, c->values, totals);
        sync_warp();
        return;
    }
    Normaliser normalisers[2];
    float factors[2];
    UNROLL
    for (int32_t row = 0; row < 2; row++) {
        normalisers[row] = normalise(
            p, item->head, rounded_product(totals[row].value[0], params->tiled.scaling.unit),
            totals[row].value[1]);
        factors[row] = totals[row].value[1] == 0 ? 0 : normalisers[row].factor;
    }
    if (OUT_SLABS && !(!params->has_out_map || !box_fits(p, item))) {
        const BoxStore to = {&params->out_map,
                             shared->staging + warp_row() * ROW_VECTORS * OUT_SLABS,
                             OUT_SLABS + !OUT_SLABS, 0, item->head};
        store_boxes(to, item, c->values, factors);
    } else {
        UNROLL
        for (int32_t row = 0; row < 2; row++) {
            const Row query = item_row(item, thread_row() + 8 * row);
            const Destination to = {&p->out,
                                    view_index(&p->out, item->sequence.q_batch, item->head,
                                               item->sequence.q_start + query.position, 0),
                                    query.real ? p->v_width : 0, factors[row], false};
            store_values(to, p->v_width, c->values, VALUE_COUNT, row);
        }
    }
    /* Two lanes of each quad take a row each. */
    const bool second = lane_index() % 2;
    const Row query = item_row(item, thread_row() + 8 * second);
    const Normaliser own = {0, second ? normalisers[1].top : normalisers[0].top,
                            second ? normalisers[1].sum : normalisers[0].sum};
    if (query.real && lane_index() % 4 < 2)
        store_lse(p, &item->sequence, item->head, query.position, own);
    sync_warp();
}

DEVICE void store_item(Consumer *c, const HopperParams *params, Shared *shared, uint32_t number) {
    const FloatPair totals[2] = {shared->totals[thread_row()], shared->totals[thread_row() + 8]};
    store_totalled(c, params, shared, number, totals);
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
DEVICE void settle_values(Consumer *c, const HopperParams *params, Shared *shared, Step step,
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

#if MODE == 0
DEVICE void consume(const HopperParams *params, Shared *shared, int32_t index) {
    const TiledParams *tiled = &params->tiled;
    Consumer c = {{0}, {0}, {0}, {0}, {0}, no_totals(), {0, 0}, true, index, 0, 0};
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
        if (SCORES_AHEAD) settle_values(&c, params, shared, step, decays, decay);
        take_exponents(weights, c.scores, tiled->scaling.log2_unit, offset);
        if (SCORES_AHEAD) {
            pin_registers(weights, SCORE_COUNT);
            start_next_scores(&c, shared, next);
            pin_registers(weights, SCORE_COUNT);
        }
        exponentiate(weights, &c.totals);
        apply_dropout(weights, &tiled->problem, item, step, thread_row());
        if (!SCORES_AHEAD) settle_values(&c, params, shared, step, decays, decay);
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
    store_item(&c, params, shared, c.item_number);
}
#else
/* A thread's weights for one row and one tile add up to no more than this, well inside fp16's
 * range. */
#define LARGEST_TILE_SUM 4096.0F

DEVICE bool is_folded(float maximum, float log2_unit) {
    return fabsf(maximum * log2_unit) <= LARGEST_FOLDED_OFFSET;
}

/* Raises the maxima of the `chosen` rows to cover the scores. */
DEVICE void raise_maxima(Consumer *c, float log2_unit, const bool *chosen, float *decay) {
    float peaks[2][2] = {{c->scores[0], c->scores[1]}, {c->scores[2], c->scores[3]}}, excess[2];
    UNROLL
    for (int32_t i = 4; i < SCORE_COUNT; i++)
        peaks[row_of(i)][i % 2] = fmaxf(peaks[row_of(i)][i % 2], c->scores[i]);
    bool unsettled = false;
    UNROLL
    for (int32_t row = 0; row < 2; row++) {
        const float old = c->totals.maximum[row],
                    peak = quad_maximum(fmaxf(peaks[row][0], peaks[row][1]));
        const bool grows = chosen[row] && peak > old;
        const float maximum = c->totals.maximum[row] = grows ? peak : old;
        const bool folds = is_folded(maximum, log2_unit);
        decay[row] = grows ? fast_exp2((old - peak) * log2_unit) : 1;
        c->totals.sum[row] *= decay[row];
        c->offsets[row] = folds ? maximum * log2_unit : 0;
        excess[row] = folds || !chosen[row] || maximum == -INFINITY ? 0 : maximum;
        unsettled |= !folds;
    }
    c->unsettled = warp_any(unsettled);
    if (!c->unsettled) return;
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++)
        c->scores[i] -= excess[row_of(i)];
}

DEVICE void finish_item(Consumer *c, const HopperParams *params, Shared *shared, uint32_t number,
                        const Totals *totals) {
    const FloatPair whole[2] = {row_total(totals, 0), row_total(totals, 1)};
    store_totalled(c, params, shared, number, whole);
}

DEVICE void take_weights(Consumer *c, float log2_unit, float *weights, float *sums) {
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++) {
        weights[i] = fast_exp2(fmaf(c->scores[i], log2_unit, -c->offsets[row_of(i)]));
        sums[row_of(i)] = i == 0 || i == 2 ? weights[i] : sums[row_of(i)] + weights[i];
    }
}

DEVICE void issue_values(Consumer *c, Shared *shared, uint32_t number, bool accumulate) {
    const Vector *v = shared->v_tiles[number % STAGES];
    pin_registers(c->values, VALUE_COUNT);
    pin_words(c->weights, SCORE_COUNT / 2);
    if (PRECISE) pin_words(c->remainders, SCORE_COUNT / 2);
    wgmma_fence();
    start_weighted_rows(c->values, c->weights, v, accumulate);
    if (PRECISE) start_weighted_rows(c->values, c->remainders, v, true);
    wgmma_commit();
}

DEVICE Step advance(Consumer *c, Shared *shared, Step known) {
    ++c->step_number;
    const Step next = EARLYWAIT ? known : await_step(shared, c->step_number);
    if (next.flags & STEP_FIRST) {
        c->item_number++;
        await_queries(c, shared);
    }
    return next;
}

DEVICE void consume(const HopperParams *params, Shared *shared, int32_t index) {
    const float log2_unit = params->tiled.scaling.log2_unit;
    Consumer c = {{0}, {0}, {0}, {0}, {0}, no_totals(), {0, 0}, true, index, 0, 0};
    Step step = await_step(shared, 0);
    if (step.flags & STEP_STOP) return;
    if (index == CONSUMERS - 1) give_turn(index);
    await_queries(&c, shared);
    start_scores(&c, shared);
    Step known = step;
    if (EARLYWAIT) {
        known = await_step(shared, 1);
        await_full(&shared->v, 0, STAGES);
    }
    wgmma_wait(0);
    release_operands(&c, params, shared, step);
    float sums[2] = {0, 0};
    bool again = false;
    do {
        if (!again) {
            if (step.flags & STEP_FIRST) {
                if (c.step_number) finish_item(&c, params, shared, c.item_number - 1, &c.totals);
                c.totals = no_totals();
                c.unsettled = true;
            }
            shape_scores(&c, params, shared, step);
        }
        if (again || c.unsettled) {
            bool chosen[2];
            float decay[2];
            UNROLL
            for (int32_t row = 0; row < 2; row++)
                chosen[row] = again ? quad_maximum(sums[row]) > LARGEST_TILE_SUM
                                    : !is_folded(c.totals.maximum[row], log2_unit);
            raise_maxima(&c, log2_unit, chosen, decay);
            if (!(step.flags & STEP_FIRST)) decay_values(c.values, decay);
        }
        do {
            const uint32_t number = c.step_number;
            const bool accumulate = !(step.flags & STEP_FIRST);
            float weights[SCORE_COUNT];
            if (TURNS == 2 && !again) take_turn(index);
            take_weights(&c, log2_unit, weights, sums);
            if (!GENERAL) {
                pack_weights(&c, weights);
                pin_words(c.weights, SCORE_COUNT / 2);
            }
            again = warp_any(fmaxf(sums[0], sums[1]) > LARGEST_TILE_SUM);
            if (again) break;
            if (TURNS == 2) give_turn(index);
            c.totals.sum[0] += sums[0];
            c.totals.sum[1] += sums[1];
            apply_dropout(weights, &params->tiled.problem, &shared->items[c.item_number % RING],
                          step, thread_row());
            if (GENERAL) pack_weights(&c, weights);
            if (MODE != 2) step = advance(&c, shared, known);
            if (!EARLYWAIT) await_full(&shared->v, number, STAGES);
            if (TURNS != 2) take_turn(index);
            if (MODE != 2) start_scores(&c, shared);
            if (TURNS == 3 && MODE != 2) give_turn(index);
            issue_values(&c, shared, number, accumulate);
            if (TURNS == 3 && MODE == 2) give_turn(index);
            if (MODE == 2) {
                step = advance(&c, shared, known);
                start_scores(&c, shared);
            }
            if (TURNS == 1) give_turn(index);
            wgmma_wait(1);
            if (MODE == 2)
                release(&shared->v, number, STAGES);
            else
                release_operands(&c, params, shared, step);
            if (EARLYWAIT && !(step.flags & STEP_STOP)) {
                known = await_step(shared, number + 2);
                await_full(&shared->v, number + 1, STAGES);
            }
            wgmma_wait(0);
            pin_registers(c.values, VALUE_COUNT);
            if (MODE != 2)
                release(&shared->v, number, STAGES);
            else
                release_operands(&c, params, shared, step);
        } while (!GENERAL && !c.unsettled &&
                 !(step.flags & (STEP_FIRST | STEP_STOP | STEP_EDGE | STEP_MASK_BITS)));
    } while (!(step.flags & STEP_STOP));
    if (index == 0) take_turn(index); /* takes the turn that was passed last */
    finish_item(&c, params, shared, c.item_number, &c.totals);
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
        if (params.has_out_map) prefetch_tensor_map(&params.out_map);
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
        await_bulk_reads();
    }
}
