/* One pass of the backward pass on Hopper; see gradient_params.h. */
#include "cuda/sm90/backward/producer.h"
#include "cuda/sm90/output.h"

/* Y's sums start from -delta, which takes reading it off the path between the products. */
enum { STARTS_CENTRED = TRANSPOSED && !HAS_SLOPES };

/* A block of d_q goes into X, which is free by then, unless it is narrow enough to have registers
 * of its own. ptxas serialises the products if that one shares them. */
enum { BLOCK_IS_X = BLOCK_COLUMNS == 64 };

typedef struct Consumer {
    float x[SCORE_COUNT > (int)BLOCK_SUMS ? SCORE_COUNT : (int)BLOCK_SUMS], y[SCORE_COUNT],
        sums[HELD_SUMS][VALUE_COUNT];
    uint32_t packed[HELD_SUMS][SCORE_COUNT / 2]; /* d_logits, and the weights */
    RowStats rows[2];
    int32_t index;
    uint32_t work_number, step_number;
} Consumer;

/* Each consumer has its own named barrier for its turn at the tensor cores. 0 is sync_block's. */
enum { BARRIER_TURN = 1 };

/* The last consumer gives the first turn. */
DEVICE void take_turn(int32_t consumer) {
    named_barrier_sync(BARRIER_TURN + consumer, 2 * WARPGROUP);
}

DEVICE void give_turn(int32_t consumer) {
    named_barrier_arrive(consumer == CONSUMERS - 1 ? BARRIER_TURN : BARRIER_TURN + 1 + consumer,
                         2 * WARPGROUP);
}

/* Padding may hold NaN, which neither a weight nor a d_logit of 0 would cancel. */
DEVICE void zero_padded_keys(Shared *shared, uint32_t resident) {
    const int32_t own = (int32_t)opaque(thread_index()) - WARPGROUP, row = own / 2;
    const Vector zeros = {{0}};
    Vector *k_and_v = (Vector *)shared->residents[resident];
    if (!is_set(shared->padded_rows[resident], row)) return;
    NO_UNROLL
    for (int32_t i = own % 2; i < 2 * SLABS * ROW_VECTORS; i += 2)
        k_and_v[i / ROW_VECTORS * SLAB_VECTORS + row * ROW_VECTORS + i % ROW_VECTORS] = zeros;
    fence_async_proxy();
}

DEVICE void start_work(Consumer *c, const GradientParams *params, Shared *shared,
                       const WorkTile *work) {
    UNROLL
    for (int32_t row = 0; !TRANSPOSED && row < 2; row++)
        c->rows[row] = stats_of(params, work, work->first_row, thread_row() + 8 * row);
    await_full(&shared->resident, ++c->work_number, RESIDENTS);
    if (!TRANSPOSED) return;
    zero_padded_keys(shared, c->work_number % RESIDENTS);
    sync_warp();
}

DEVICE void pack_terms(Consumer *c, bool only_d_v) {
    UNROLL
    for (int32_t i = 0; i < HELD_SUMS; i++) {
        pack_floats(c->packed[i], i || only_d_v ? c->x : c->y, SCORE_COUNT);
        pin_words(c->packed[i], SCORE_COUNT / 2);
        pin_registers(c->sums[i], VALUE_COUNT);
    }
}

/* One batch. */
DEVICE void start_sum(Consumer *c, Shared *shared, Step step, int32_t which) {
    wgmma_fence();
    start_weighted_rows(c->sums[which % HELD_SUMS], c->packed[which % HELD_SUMS],
                        stage_tile(shared, c->step_number, which), !(step.flags & STEP_FIRST));
    wgmma_commit();
}

DEVICE void start_product(Consumer *c, Shared *shared, int32_t which) {
    wgmma_fence();
    start_row_products(which ? c->y : c->x,
                       shared->residents[c->work_number % RESIDENTS][which] +
                           c->index * 64 * ROW_VECTORS,
                       stage_tile(shared, c->step_number, which), which && STARTS_CENTRED);
    wgmma_commit();
}

DEVICE void pin_sums(Consumer *c) {
    UNROLL
    for (int32_t i = 0; i < HELD_SUMS; i++)
        pin_registers(c->sums[i], VALUE_COUNT);
}

/* What a fused kernel wrote to shared memory in a turn is for TMA and the other consumer. */
DEVICE void end_turn(const Consumer *c) {
    if (FUSED) fence_async_proxy();
    give_turn(c->index);
}

/* The second half of a turn: X's product, behind the previous step's sums, and Y's. */
DEVICE void start_logits(Consumer *c, Shared *shared, const GradientStep *g, bool only_d_v) {
    start_product(c, shared, 0);
    wgmma_wait(1);
    pin_sums(c);
    if (!(g->step.flags & STEP_FIRST)) release(&shared->stage, c->step_number - 1, STAGES);
    if (!only_d_v) {
        UNROLL
        for (int32_t i = 0; STARTS_CENTRED && i < SCORE_COUNT; i++)
            c->y[i] = STAT(g, minus_delta, i);
        if (STARTS_CENTRED) pin_registers(c->y, SCORE_COUNT);
        start_product(c, shared, 1);
    }
    end_turn(c);
}

/* X becomes the weights of d_v. */
DEVICE void take_weights(Consumer *c, Shared *shared, GradientStep *g) {
    read_stats(g);
    wgmma_wait(0);
    pin_registers(c->x, SCORE_COUNT);
    if (g->step.flags & STEP_LAST) release(&shared->resident, c->work_number, RESIDENTS);
    weigh(c->x, NULL, g);
    keep_weights(c->x, g);
}

/* X becomes the weights, and Y d_logits. */
DEVICE void take_logits(Consumer *c, Shared *shared, GradientStep *g) {
    read_stats(g);
    wgmma_wait(HAS_SLOPES ? 0 : 1);
    pin_registers(c->x, SCORE_COUNT);
    if (HAS_SLOPES) {
        pin_registers(c->y, SCORE_COUNT);
        centre(c->y, g);
    }
    weigh(c->x, c->y, g);
    if (!HAS_SLOPES) {
        wgmma_wait(0);
        pin_registers(c->y, SCORE_COUNT);
        if (!STARTS_CENTRED) centre(c->y, g);
    }
    if (!FUSED && g->step.flags & STEP_LAST) release(&shared->resident, c->work_number, RESIDENTS);
    apply_weights(c->y, c->x, g);
    if (TRANSPOSED && SCORE_MODS && g->params->d_bias.dtype) add_bias_gradient(g, c->y);
    if (HELD_SUMS > 1) keep_weights(c->x, g);
}

DEVICE void start_query_block(float *block, const Consumer *c, const Shared *shared, uint32_t n) {
    start_query_products(block, c->index, shared->logits[n % LOGIT_STAGES],
                         shared->residents[c->work_number % RESIDENTS][0]);
}

/* The first half of a turn. A fused kernel's product for d_q is that of the previous step, as only
 * that has both consumers' d_logits. A first step multiplies stale ones, to spare a branch. */
DEVICE void start_sums(Consumer *c, Shared *shared, Step step, bool only_d_v) {
    pack_terms(c, only_d_v);
    // NOLINTNEXTLINE(clang-analyzer-deadcode.DeadStores): only the fused variants read it
    float own[BLOCK_SUMS] = {0}, *block = BLOCK_IS_X ? c->x : own;
    if (FUSED) await_bulk_reads();
    take_turn(c->index);
    if (FUSED) start_query_block(block, c, shared, c->step_number - 1);
    UNROLL
    for (int32_t i = 0; i < HELD_SUMS; i++)
        start_sum(c, shared, step, i + only_d_v);
    if (!FUSED) return;
    share_logits(shared->logits[c->step_number % LOGIT_STAGES], c->packed[0]);
    wgmma_wait(2);
    pin_registers(block, BLOCK_SUMS);
    stage_dq_accum(shared->dq_staging, block);
}

DEVICE void add_staged_block(const Shared *shared, uint32_t n) {
    add_dq_accum(shared->dq_accum[n % RING], shared->dq_staging);
}

/* For a step that hides all of the consumer's rows. */
DEVICE void sit_out(Consumer *c, Shared *shared, Step step) {
    end_turn(c);
    wgmma_wait(0);
    pin_sums(c);
    release(&shared->stage, c->step_number - 1, STAGES);
    if (step.flags & STEP_LAST) release(&shared->resident, c->work_number, RESIDENTS);
    take_turn(c->index);
}

DEVICE const WorkTile *work_of(const Shared *shared, Step step) {
    return &shared->work_tiles[step.flags >> STEP_ENTRY_SHIFT & (RING - 1)];
}

DEVICE void store_sum(const Consumer *c, const GradientParams *params, Shared *shared, Step step,
                      int32_t which) {
    const Problem *p = &params->tiled.problem;
    const WorkTile *work = work_of(shared, step);
    // NOLINTNEXTLINE(clang-analyzer-deadcode.DeadStores): some variants stage nothing
    const float factor = which ? p->kept_scale : (float)p->scale, factors[2] = {factor, factor};
    if (OUT_SLABS > 0 && params->has_sum_map[which] && box_fits(p, work))
        store_boxes(&params->sum_maps[which], shared->staging, OUT_SLABS, work, resident_head(work),
                    c->sums[which % HELD_SUMS], factors, false);
    else
        store_sums(params, work, thread_row(),
                   SPLITS_SUMS ? 0 : (int32_t)(step.flags >> STEP_SLICE_SHIFT),
                   c->sums[which % HELD_SUMS], which);
}

DEVICE void store_work(Consumer *c, const GradientParams *params, Shared *shared, Step step,
                       bool only_d_v) {
    if (relay_sums(params, work_of(shared, step), (float *)c->sums)) return;
    UNROLL
    for (int32_t i = HELD_SUMS - 1; i >= 0; i--) {
        if (FUSED && !i) await_bulk_reads();
        store_sum(c, params, shared, step, i + only_d_v);
    }
}

/* The last product for d_q takes a turn of its own. */
DEVICE void finish_fused_work(Consumer *c, const GradientParams *params, Shared *shared,
                              Step step) {
    if (!(step.flags & STEP_FIRST)) add_staged_block(shared, c->step_number - 1);
    float own[BLOCK_SUMS] = {0}, *block = BLOCK_IS_X ? c->x : own;
    take_turn(c->index);
    start_query_block(block, c, shared, c->step_number);
    wgmma_wait(0);
    pin_registers(block, BLOCK_SUMS);
    give_turn(c->index);
    release(&shared->resident, c->work_number, RESIDENTS);
    store_work(c, params, shared, step, false);
    if (RELAYS) await_bulk_reads();
    stage_dq_accum(shared->dq_staging, block);
    fence_async_proxy();
    add_staged_block(shared, c->step_number);
}

DEVICE Step await_stage(Shared *shared, uint32_t n) {
    return await_step(&shared->stage, STAGES, &shared->steps[n % STAGES], n);
}

/* Where add_staged_bias starts. */
DEVICE const Vector *staged_bias(const Consumer *c, Shared *shared) {
    const Vector *bias = stage_tile(shared, c->step_number, 2);
    if (!TRANSPOSED) return bias + warp_row() * ROW_VECTORS;
    const uint32_t lane = lane_index(), key = warp_row() + lane / 8 % 2 * 8;
    return bias + (key / SLAB_COLUMNS * BIAS_ROWS + lane % 8 + lane / 16 * 8) * ROW_VECTORS +
           (key / 8 ^ lane) % 8;
}

DEVICE void take_work(Consumer *c, const GradientParams *params, Shared *shared, Step step,
                      bool only_d_v) {
    // NOLINTNEXTLINE(clang-analyzer-deadcode.DeadStores): only the fused variants read it
    const uint32_t first_step = c->step_number;
    start_work(c, params, shared, work_of(shared, step));
    take_turn(c->index);
    for (;; step = await_stage(shared, ++c->step_number)) {
        if (sits_out(step, c->index)) {
            sit_out(c, shared, step);
            if (step.flags & STEP_LAST) break;
            continue;
        }
        const ColumnStats *columns = shared->columns + (TRANSPOSED ? c->step_number % STAGES : 0);
        GradientStep g = {params,
                          work_of(shared, step),
                          step_of_half(step, c->index),
                          thread_row(),
                          false,
                          columns,
                          c->rows,
                          has_staged_bias(params, step),
                          staged_bias(c, shared)};
        start_logits(c, shared, &g, only_d_v);
        if (FUSED && c->step_number - first_step >= 2) add_staged_block(shared, c->step_number - 2);
        if (only_d_v)
            take_weights(c, shared, &g);
        else
            take_logits(c, shared, &g);
        start_sums(c, shared, step, only_d_v);
        if (step.flags & STEP_LAST) break;
    }
    end_turn(c);
    wgmma_wait(0);
    pin_sums(c);
    release(&shared->stage, c->step_number, STAGES);
    if (FUSED)
        finish_fused_work(c, params, shared, step);
    else
        store_work(c, params, shared, step, only_d_v);
}

DEVICE void consume(const GradientParams *params, Shared *shared, int32_t index) {
    Consumer c = {{0}, {0}, {{0}}, {{0}}, {{0}}, index, UINT32_MAX, 0};
    if (index == CONSUMERS - 1) give_turn(index);
    for (;; c.step_number++) {
        const Step step = await_stage(shared, c.step_number);
        if (step.flags & STEP_STOP) break;
        if (SPLITS_SUMS && step.flags >> STEP_SLICE_SHIFT)
            take_work(&c, params, shared, step, true);
        else
            take_work(&c, params, shared, step, false);
    }
    if (index == 0) take_turn(index); /* takes the turn that was passed last */
    await_bulk_reads();
}

KERNEL(KERNEL_NAME, GradientParams, (CONSUMERS + 1) * WARPGROUP, 1) {
    Shared *shared = (Shared *)shared_memory();
    const int32_t warp = (int32_t)shuffle(warp_index(), 0);
    if (thread_index() == 0) {
        init_pipe(&shared->resident, RESIDENTS, 1, CONSUMER_WARPS);
        init_pipe(&shared->stage, STAGES, 1 + TRANSPOSED * WARP, CONSUMER_WARPS);
        barrier_init(&shared->padded_landed, 1);
        fence_async_proxy();
    }
    sync_block();
    begin_launch(params.runs_beside);
    if (warp < WARPGROUP / WARP) {
        release_registers(PRODUCER_REGISTERS);
        if (warp == 0) produce(&params, shared);
        end_launch(params.runs_beside);
    } else {
        claim_registers(CONSUMER_REGISTERS);
        consume(&params, shared, warp / (WARPGROUP / WARP) - 1);
    }
}
