/* The tangent pass on Hopper, in a persistent block for each multiprocessor; see tangent_params.h.
 *
 * One warp loads by TMA (producer.h). Each of two consumers holds 64 rows of Q and t_q in
 * registers, as from shared memory their reads would take as long as the products. Its loop is:
 *
 *   await X[j]; weigh P[j]                                             common/tangents.h
 *   await V[j] and Y[j]; release K[j]; weigh H[j]
 *   take the turn; start sums += P[j] t_v[j] + H[j] V[j]
 *   await K[j + 1]; start X[j + 1]
 *   await the sums; release V[j]; start Y[j + 1], in the registers of P[j] and H[j]; give the turn
 */
#include "cuda/common/tangents.h"
#include "cuda/sm90/tangent/producer.h"

typedef struct Consumer {
    uint32_t queries[2][QK_WIDTH / 4]; /* Q and t_q */
    float x[SCORE_COUNT], y[SCORE_COUNT], sums[VALUE_COUNT];
    uint32_t packed[2][SCORE_COUNT / 2]; /* H and P */
    Progress taken;
} Consumer;

/* Each consumer has its own named barrier for its turn at the tensor cores. 0 is sync_block's. */
enum { BARRIER_TURN = 1 };
static_assert(CONSUMERS == 2, "the turn goes back and forth");

DEVICE int32_t consumer_index(void) { return warp_index() / (WARPGROUP / WARP) - 1; }
DEVICE void take_turn(void) { named_barrier_sync(BARRIER_TURN + consumer_index(), 2 * WARPGROUP); }

DEVICE void give_turn(void) {
    named_barrier_arrive(BARRIER_TURN + 1 - consumer_index(), 2 * WARPGROUP);
}

DEVICE Step await_keys(const Consumer *c, Shared *shared) {
    const uint32_t n = c->taken.keys;
    return await_step(&shared->keys, KEY_STAGES, &shared->steps[n % KEY_STAGES], n);
}

DEVICE void hold_queries(Consumer *c, Shared *shared) {
    UNROLL
    for (int32_t side = 0; side < 2; side++) {
        const uint32_t n = c->taken.keys++;
        if (side) await_full(&shared->keys, n, KEY_STAGES);
        UNROLL
        for (int32_t i = 0; i < QK_WIDTH / 16; i++)
            load_matrices(c->queries[side] + 4 * i, shared->key_stages[n % KEY_STAGES] +
                                                        matrix_index(TILE_ROWS, warp_row(), i));
        pin_words(c->queries[side], QK_WIDTH / 4);
        sync_warp();
        release(&shared->keys, n, KEY_STAGES);
    }
}

/* Part of a batch: scores (+)= (Q or t_q) (K or t_k)^T. */
DEVICE void start_product(const Consumer *c, const Shared *shared, float *scores, int32_t q_side,
                          int32_t k_side, bool accumulate) {
    const uint32_t k =
        operand_at(shared->key_stages[c->taken.keys % KEY_STAGES] + k_side * KEY_TILE_VECTORS);
    UNROLL
    for (int32_t i = 0; i < QK_WIDTH / 16; i++)
        wgmma_held(TILE_KEYS, scores, c->queries[q_side] + 4 * i,
                   descriptor(k + i / 4 * TILE_KEYS * ROW_VECTORS + i % 4 * 2),
                   i > 0 || accumulate);
}

DEVICE void start_x(Consumer *c, const Shared *shared) {
    wgmma_fence();
    start_product(c, shared, c->x, 0, 0, false);
    wgmma_commit();
}

DEVICE void start_y(Consumer *c, const Shared *shared) {
    wgmma_fence();
    start_product(c, shared, c->y, 1, 0, false);
    start_product(c, shared, c->y, 0, 1, true);
    wgmma_commit();
}

/* X becomes the weights, and Y becomes H. */
DEVICE void take_products(Consumer *c, const HopperTangentParams *params, Shared *shared,
                          TangentRows *rows, Step step) {
    const TiledParams *tiled = &params->pass.tiled;
    const uint32_t n = c->taken.keys++;
    const Vector *biases = shared->key_stages[(n + 1) % KEY_STAGES] + warp_row() * ROW_VECTORS;
    const StagedBias bias = {stages_bias(params, step, 0), biases},
                     t_bias = {stages_bias(params, step, 1), biases + BIAS_VECTORS};
    if (has_bias_stage(params, step)) await_full(&shared->keys, n + 1, KEY_STAGES);
    if (!SCORE_MODS) {
        wgmma_wait(1);
        pin_registers(c->x, SCORE_COUNT);
        weigh(c->x, NULL, tiled, rows, step, bias);
        pin_registers(c->x, SCORE_COUNT);
    }
    /* Here, this loop also keeps ptxas from moving the wait for Y before the exponentials. */
    await_full(&shared->values, c->taken.values, VALUE_STAGES);
    wgmma_wait(0);
    pin_registers(c->x, SCORE_COUNT);
    pin_registers(c->y, SCORE_COUNT);
    release(&shared->keys, n, KEY_STAGES);
    if (SCORE_MODS) weigh(c->x, c->y, tiled, rows, step, bias);
    shape_tangents(c->y, &params->pass, rows, step, t_bias);
    if (has_bias_stage(params, step)) {
        sync_warp();
        release(&shared->keys, c->taken.keys++, KEY_STAGES);
    }
    weigh_tangents(c->x, c->y, &tiled->problem, rows, step);
}

DEVICE void start_sums(Consumer *c, Shared *shared) {
    UNROLL
    for (int32_t side = 0; side < 2; side++) {
        pack_floats(c->packed[side], side ? c->x : c->y, SCORE_COUNT);
        pin_words(c->packed[side], SCORE_COUNT / 2);
    }
    pin_registers(c->sums, VALUE_COUNT);
    take_turn();
    wgmma_fence();
    UNROLL
    for (int32_t side = 0; side < 2; side++)
        start_weighted_rows(
            c->sums, c->packed[side],
            shared->value_stages[c->taken.values % VALUE_STAGES] + side * KEY_TILE_VECTORS, true);
    wgmma_commit();
}

/* Follows the wait for them. */
DEVICE void take_sums(Consumer *c, Shared *shared) {
    pin_registers(c->sums, VALUE_COUNT);
    release(&shared->values, c->taken.values++, VALUE_STAGES);
}

DEVICE void finish_work(Consumer *c, const HopperTangentParams *params, Shared *shared,
                        TangentRows *rows) {
    const Problem *p = &params->pass.tiled.problem;
    Vector *stage = shared->value_stages[c->taken.values % VALUE_STAGES];
    finish_t_lse(&params->pass, rows, true);
    if (params->has_out_maps) {
        await_full(&shared->values, c->taken.values, VALUE_STAGES);
        UNROLL
        for (int32_t block = 0; block < V_WIDTH / 16; block++) {
            uint32_t pairs[4];
            load_matrices(pairs, stage + warp_row() * ROW_VECTORS * SLABS +
                                     matrix_index(WARP_ROWS, 0, block));
            UNROLL
            for (int32_t i = 0; i < 8; i++)
                take_off_output(c->sums, 8 * block + i, unpack_element(pairs[i / 2], i % 2), p,
                                rows);
        }
    } else {
        take_off_outputs(c->sums, p, rows, 0);
    }
    const float ones[2] = {1, 1};
    if (params->has_out_maps && box_fits(p, rows->work))
        store_boxes(&params->out_maps[1], stage, SLABS, rows->work, rows->work->head, c->sums, ones,
                    false);
    else
        store_t_out(c->sums, &params->pass.tangents, rows, 0);
    sync_warp(); /* without it, ptxas keeps the descriptors out of uniform registers */
}

DEVICE void take_work(Consumer *c, const HopperTangentParams *params, Shared *shared) {
    const uint32_t number = c->taken.work_tiles++;
    hold_queries(c, shared);
    Step step = await_keys(c, shared);
    take_turn();
    start_x(c, shared);
    start_y(c, shared);
    give_turn();
    TangentRows rows =
        open_rows(&params->pass.tiled.problem, &shared->work_tiles[number % RING], thread_row());
    if (params->has_out_maps && number) { /* the last t_out has had time to leave its stage */
        await_bulk_reads();
        sync_warp();
        release(&shared->values, c->taken.values++, VALUE_STAGES);
    }
    UNROLL
    for (int32_t i = 0; i < VALUE_COUNT; i++)
        c->sums[i] = 0;
    for (;;) {
        rows.first_row = (int32_t)opaque(thread_row());
        take_products(c, params, shared, &rows, step);
        start_sums(c, shared);
        if (step.flags & STEP_LAST) break;
        step = await_keys(c, shared);
        start_x(c, shared);
        wgmma_wait(1);
        take_sums(c, shared);
        start_y(c, shared);
        give_turn();
    }
    give_turn();
    wgmma_wait(0);
    take_sums(c, shared);
    finish_work(c, params, shared, &rows);
}

KERNEL(KERNEL_NAME, HopperTangentParams, (CONSUMERS + 1) * WARPGROUP, 1) {
    Shared *shared = (Shared *)shared_memory();
    const int32_t warp = (int32_t)shuffle(warp_index(), 0);
    if (thread_index() == 0) {
        init_pipe(&shared->keys, KEY_STAGES, 1, CONSUMER_WARPS);
        init_pipe(&shared->values, VALUE_STAGES, 1, CONSUMER_WARPS);
        barrier_init(&shared->padded_landed, 1);
        fence_async_proxy();
    }
    sync_block();
    begin_launch(false);
    if (warp < WARPGROUP / WARP) {
        release_registers(PRODUCER_REGISTERS);
        if (warp == 0) produce(&params, shared);
        return;
    }
    claim_registers(CONSUMER_REGISTERS);
    Consumer c = {{{0}}};
    const bool is_first = warp < 2 * WARPGROUP / WARP;
    if (!is_first) give_turn();
    while (!(await_keys(&c, shared).flags & STEP_STOP))
        take_work(&c, &params, shared);
    if (is_first) take_turn(); /* the one that was given last */
    await_bulk_reads();
}
