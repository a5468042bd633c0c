/* One pass of the backward pass on Hopper; see gradient_params.h.
 *
 * Warp 0 describes each item in a ring and loads its two resident tiles, which the `resident` pipe
 * guards. For each step it fills a stage: two tiles, the Step and any ColumnFacts. The stage's
 * `full` gets an arrival for the tiles, one for the Step, and one from each lane for the facts. */
#ifndef LATE_PACK
#define LATE_PACK 0
#endif

#ifndef SWAP
#define SWAP 0
#endif
#ifndef AHEAD
#define AHEAD 1
#endif
#ifndef DK_FIRST
#define DK_FIRST 0
#endif
#include "cuda/kernels/hopper_output.h"
#include "cuda/kernels/hopper_query_sums.h"

enum {
    SLABS = QK_WIDTH / SLAB_COLUMNS,
    RESIDENT_BYTES = 2 * SLABS * TILE_ROWS * ROW_BYTES,
    STAGE_BYTES = 2 * SLABS * TILE_KEYS * ROW_BYTES,
    STAGE_ROOM = STAGE_BYTES + (TRANSPOSED ? sizeof(ColumnFacts) : 0),
    LOGIT_BYTES = FUSED * TILE_KEYS / SLAB_COLUMNS * TILE_ROWS * ROW_BYTES,
    SLAB_BYTES = TILE_ROWS * ROW_BYTES,
    WHOLE_ROOM = HOPPER_SHARED_BYTES - 3072 - LOGIT_BYTES,
    /* A fused kernel stages its blocks of d_q there too. */
    OUT_SLABS = FUSED                                                                ? 2
                : RESIDENT_BYTES + 3 * STAGE_ROOM + SLABS * SLAB_BYTES <= WHOLE_ROOM ? SLABS
                                                                                     : 0,
    ROOM = WHOLE_ROOM - OUT_SLABS * SLAB_BYTES,
    RESIDENTS = 2 * RESIDENT_BYTES + (FUSED ? 2 : 3) * STAGE_ROOM <= ROOM ? 2 : 1,
    FITTING_STAGES = (ROOM - RESIDENTS * RESIDENT_BYTES) / STAGE_ROOM,
    STAGES = FITTING_STAGES < 4 ? FITTING_STAGES : 4,
};

/* Further flags of a step. Each head of a group has its own entry in the ring. */
enum { STEP_ENTRY_SHIFT = 16, STEP_PIECE_SHIFT = 24 };

typedef struct Shared {
    Vector residents[RESIDENTS][2][RESIDENT_BYTES / 2 / sizeof(Vector)];
    Vector tiles[STAGES][2][STAGE_BYTES / 2 / sizeof(Vector)];

    Vector staging[OUT_SLABS ? OUT_SLABS * SLAB_BYTES / sizeof(Vector) : 1];
    Vector logits[FUSED ? LOGIT_BYTES / sizeof(Vector) : 1];
    ColumnFacts columns[TRANSPOSED ? STAGES : 1];
    Pipe resident, stage, logit;
    FloatQuad *query_sums[STAGES];
    Barrier padded_landed; /* stands in for stage.full until the padding has been zeroed */
    Step steps[STAGES];
    Item items[RING];
} Shared;

static_assert(sizeof(Shared) <= HOPPER_SHARED_BYTES && STAGES >= 2, "the tiles do not fit");

typedef struct Progress {
    uint32_t items, entries, steps, padded_steps;
} Progress;

DEVICE void load_residents(const GradientParams *params, Shared *shared, const Item *item,
                           uint32_t n) {
    const Problem *p = &params->tiled.problem;
    Barrier *full = &shared->resident.full[n % RESIDENTS];
    await_empty(&shared->resident, n, RESIDENTS);
    if (lane_index() == 0) {
        barrier_arrive_expecting(full, RESIDENT_BYTES);
        UNROLL
        for (int32_t i = 0; i < 2; i++)
            load_slabs(shared->residents[n % RESIDENTS][i], SLABS, TILE_ROWS, &params->maps[i],
                       i ? &p->out : &p->q, full, 0, item->sequence.q_start + item->first_row,
                       resident_head(item), item->sequence.q_batch);
    }
    sync_warp();
}

DEVICE void copy_columns(const GradientParams *params, const Item *item, int32_t first,
                         ColumnFacts *columns, Barrier *full) {
    NO_UNROLL
    for (int32_t i = lane_index(); i < TILE_KEYS; i += WARP) {
        const QueryFacts *found = find_facts(params, item, first, i),
                         *facts = found ? found : params->facts;
        copy_word_async((float *)columns->offset + i, &facts->offset, found);
        copy_word_async((float *)columns->minus_delta + i, &facts->minus_delta, found);
        copy_word_async((float *)columns->excess + i, &facts->excess, found);
        if (GENERAL) copy_word_async(columns->stream + i, &facts->stream, found);
    }
    barrier_arrive_after_copies(full);
}

DEVICE void issue_step(const GradientParams *params, Shared *shared, Progress *progress,
                       const Item *item, Step step) {
    const Problem *p = &params->tiled.problem;
    const uint32_t stage = progress->steps % STAGES;
    Barrier *full = &shared->stage.full[stage];
    Barrier *landed = step.flags & STEP_PADDING ? &shared->padded_landed : full;
    await_empty(&shared->stage, progress->steps++, STAGES);
    if (lane_index() == 0) {
        barrier_arrive_expecting(landed, STAGE_BYTES);
        UNROLL
        for (int32_t i = 0; i < 2; i++)
            load_slabs(shared->tiles[stage][i], SLABS, TILE_KEYS, &params->maps[2 + i],
                       i ? &p->v : &p->k, landed, 0,
                       step.flags & STEP_LIVE ? item->sequence.k_start + step.first_key : p->k_rows,
                       streamed_head(item), item->sequence.k_batch);
    }
    sync_warp();
    if (TRANSPOSED)
        copy_columns(params, item, step.first_key, &shared->columns[TRANSPOSED ? stage : 0], full);
    if (step.flags & STEP_PADDING) {
        barrier_wait(landed, progress->padded_steps++ % 2);
        zero_padding(&params->tiled, item, step, shared->tiles[stage][0], 2 * SLABS);
        if (lane_index() == 0) barrier_arrive(full);
    }
    sync_warp();
    if (lane_index() == 0) {

        if (FUSED) shared->query_sums[stage] = find_query_sums(params, item, step);
        shared->steps[stage] = step;
        barrier_arrive(full);
    }
}

/* Each head gets at least one step, even a dead one, so that the ring cannot be overrun. */
DEVICE void issue_item(const GradientParams *params, Shared *shared, Progress *progress,
                       uint32_t piece) {
    uint32_t first = STEP_FIRST;
    for (int32_t heads = TRANSPOSED ? params->forward.group : 1; heads--;) {
        const uint32_t entry = progress->entries++ % RING;
        const Item *item = &shared->items[entry];
        Walk walk = start_walk(&params->tiled.problem, item);
        Step step = next_step(&walk, &params->tiled, item);
        do {
            const Step next = next_step(&walk, &params->tiled, item);
            if (!heads && !(next.flags & STEP_LIVE)) step.flags |= STEP_LAST;
            step.flags |= first | entry << STEP_ENTRY_SHIFT | piece << STEP_PIECE_SHIFT;
            if (first && RESIDENTS > 1) load_residents(params, shared, item, progress->items++);
            issue_step(params, shared, progress, item, step);
            if (first && RESIDENTS == 1) load_residents(params, shared, item, progress->items++);
            first = 0;
            step = next;
        } while (step.flags & STEP_LIVE);
        if (heads && lane_index() == 0) {
            shared->items[progress->entries % RING] = *item;
            shared->items[progress->entries % RING].head++;
        }
        sync_warp();
    }
}

DEVICE void produce(const GradientParams *params, Shared *shared) {
    const Schedule *schedule = &params->tiled.schedule;
    Progress progress = {0, 0, 0, 0};
    for (int32_t round = 0, number = block_index(); number < schedule->items * params->pieces;
         number = next_item(schedule, ++round)) {
        const bool used =
            lane_index() == 0 && find_gradient_item(params, number / params->pieces,
                                                    &shared->items[progress.entries % RING]);
        sync_warp();
        if (warp_any(used)) issue_item(params, shared, &progress, number % params->pieces);
    }
    await_empty(&shared->stage, progress.steps, STAGES);
    if (lane_index() == 0) shared->steps[progress.steps % STAGES].flags = STEP_STOP;
    sync_warp();
    if (TRANSPOSED) barrier_arrive(&shared->stage.full[progress.steps % STAGES]);
    if (lane_index() < 2) barrier_arrive(&shared->stage.full[progress.steps % STAGES]);
}

/* Y's sums start from -delta, which takes reading it off the path between the products. */
enum { STARTS_CENTRED = TRANSPOSED && !GENERAL };

typedef struct Consumer {
    float x[SCORE_COUNT], y[SCORE_COUNT], sums[SUM_COUNT][VALUE_COUNT];
    uint32_t packed[SUM_COUNT][SCORE_COUNT / 2]; /* d_logits, and the weights */
    float block[BLOCK_SUMS];
    QueryFacts rows[2];
    int32_t index;
    uint32_t item_number, step_number;
} Consumer;

DEVICE void start_item(Consumer *c, const GradientParams *params, Shared *shared,
                       const Item *item) {
    UNROLL
    for (int32_t row = 0; !TRANSPOSED && row < 2; row++)
        c->rows[row] = facts_of(params, item, item->first_row, thread_row() + 8 * row);
    await_full(&shared->resident, ++c->item_number, RESIDENTS);
    if (!FUSED) return;
    zero_padded_keys(params, item, shared->residents[c->item_number % RESIDENTS][0]);
    sync_warp();
}

DEVICE void pack_terms(Consumer *c, int32_t which) {
    pack_floats(c->packed[which], which ? c->x : c->y, SCORE_COUNT);
    pin_words(c->packed[which], SCORE_COUNT / 2);
    pin_registers(c->sums[which], VALUE_COUNT);
}

/* One batch. */
DEVICE void start_sum(Consumer *c, const Shared *shared, Step step, int32_t which) {
    const int32_t piece = V_WIDTH < QK_WIDTH ? (int32_t)(step.flags >> STEP_PIECE_SHIFT) : 0;
    const Vector *tile = shared->tiles[c->step_number % STAGES][which];
    wgmma_fence();
    start_weighted_rows(c->sums[which], c->packed[which],
                        tile + piece * (V_WIDTH / SLAB_COLUMNS) * TILE_KEYS * ROW_VECTORS,
                        !(step.flags & STEP_FIRST));
    wgmma_commit();
}

DEVICE void start_product(Consumer *c, const Shared *shared, int32_t which) {
    start_row_products(which ? c->y : c->x,
                       shared->residents[c->item_number % RESIDENTS][which] +
                           c->index * 64 * ROW_VECTORS,
                       shared->tiles[c->step_number % STAGES][which], which && STARTS_CENTRED);
}

DEVICE void pin_sums(Consumer *c) {
    UNROLL
    for (int32_t i = 0; i < SUM_COUNT; i++)
        pin_registers(c->sums[i], VALUE_COUNT);
}

/* X becomes the weights, and Y d_logits. */
DEVICE void take_logits(Consumer *c, Shared *shared, GradientStep *g) {
    if (AHEAD) {
        start_product(c, shared, 0);
        wgmma_wait(1);
        pin_sums(c);
        if (!(g->step.flags & STEP_FIRST)) release(&shared->stage, c->step_number - 1, STAGES);
    }
    UNROLL
    for (int32_t i = 0; STARTS_CENTRED && i < SCORE_COUNT; i++)
        c->y[i] = FACT(g, minus_delta, i);
    if (STARTS_CENTRED) pin_registers(c->y, SCORE_COUNT);
    if (!AHEAD) start_product(c, shared, 0);
    start_product(c, shared, 1);
    read_facts(g);
    wgmma_wait(GENERAL ? 0 : 1);
    pin_registers(c->x, SCORE_COUNT);
    if (GENERAL) {
        pin_registers(c->y, SCORE_COUNT);
        centre(c->y, g);
    }
    weigh(c->x, c->y, g);
    if (!GENERAL) {
        wgmma_wait(0);
        pin_registers(c->y, SCORE_COUNT);
        if (!STARTS_CENTRED) centre(c->y, g);
    }
    if (!FUSED && g->step.flags & STEP_LAST) release(&shared->resident, c->item_number, RESIDENTS);
    apply_weights(c->y, c->x, g);
    if (TRANSPOSED) keep_weights(c->x, g);
}

/* The product for d_v covers the wait for the other consumer, and that for d_k the addition. */
DEVICE void start_fused_sums(Consumer *c, Shared *shared, Step step) {
    float *block = SCORE_COUNT == (int)BLOCK_SUMS ? c->x : c->block; /* ptxas needs the hint */
    pack_terms(c, 0);
    if (!LATE_PACK) pack_terms(c, SUM_COUNT - 1);
    share_logits(&shared->logit, c->step_number, shared->logits, c->packed[0]);
    if (LATE_PACK == 1) pack_terms(c, SUM_COUNT - 1);
    publish_logits(&shared->logit);
    if (LATE_PACK == 2) pack_terms(c, SUM_COUNT - 1);
    start_sum(c, shared, step, SWAP ? 0 : SUM_COUNT - 1);
    if (DK_FIRST) start_sum(c, shared, step, SWAP);
    await_full(&shared->logit, c->step_number, 1);
    start_query_products(block, c->index, shared->logits,
                         shared->residents[c->item_number % RESIDENTS][0]);
    if (!DK_FIRST) start_sum(c, shared, step, SWAP);
    FloatQuad *tile = shared->query_sums[c->step_number % STAGES];
    wgmma_wait(!DK_FIRST);
    pin_registers(block, BLOCK_SUMS);
    release(&shared->logit, c->step_number, 1);
    if (step.flags & STEP_LAST) release(&shared->resident, c->item_number, RESIDENTS);
    add_query_sums(tile, block, (FloatQuad *)shared->staging);
}

DEVICE void start_sums(Consumer *c, Shared *shared, Step step) {
    UNROLL
    for (int32_t i = 0; i < SUM_COUNT; i++)
        pack_terms(c, i);
    UNROLL
    for (int32_t i = 0; i < SUM_COUNT; i++)
        start_sum(c, shared, step, i);
}

DEVICE void store_item(const Consumer *c, const GradientParams *params, Shared *shared,
                       const Item *item, int32_t piece) {
    const Problem *p = &params->tiled.problem;
    UNROLL
    for (int32_t i = 0; i < SUM_COUNT; i++) {
        const float factor = i ? p->kept_scale : (float)p->scale, factors[2] = {factor, factor};
        if (OUT_SLABS && params->has_sum_map[i] && box_fits(p, item))
            store_boxes(&params->sum_maps[i], shared->staging, OUT_SLABS, item, resident_head(item),
                        c->sums[i], factors);
        else
            store_sums(params, item, thread_row(), piece, c->sums[i], i);
    }
}

DEVICE const Item *item_of(const Shared *shared, Step step) {
    return &shared->items[step.flags >> STEP_ENTRY_SHIFT & (RING - 1)];
}

DEVICE void consume(const GradientParams *params, Shared *shared, int32_t index) {
    Consumer c = {{0}, {0}, {{0}}, {{0}}, {0}, {{0}}, index, UINT32_MAX, 0};
    for (;; c.step_number++) {
        Step step = await_step(&shared->stage, STAGES, &shared->steps[c.step_number % STAGES],
                               c.step_number);
        if (step.flags & STEP_STOP) break;
        start_item(&c, params, shared, item_of(shared, step));
        for (;;) {
            GradientStep g = {params, item_of(shared, step),
                              step,   thread_row(),
                              false,  shared->columns + (TRANSPOSED ? c.step_number % STAGES : 0),
                              c.rows};
            take_logits(&c, shared, &g);
            if (FUSED)
                start_fused_sums(&c, shared, step);
            else
                start_sums(&c, shared, step);
            if (step.flags & STEP_LAST) break;
            c.step_number++;
            step = await_step(&shared->stage, STAGES, &shared->steps[c.step_number % STAGES],
                              c.step_number);
            if (AHEAD) continue;
            wgmma_wait(0);
            pin_sums(&c);
            release(&shared->stage, c.step_number - 1, STAGES);
        }
        wgmma_wait(0);
        pin_sums(&c);
        release(&shared->stage, c.step_number, STAGES);
        store_item(&c, params, shared, item_of(shared, step),
                   (int32_t)(step.flags >> STEP_PIECE_SHIFT));
    }
    await_bulk_reads();
}

KERNEL(KERNEL_NAME, GradientParams, (CONSUMERS + 1) * WARPGROUP, 1) {
    Shared *shared = (Shared *)shared_memory();
    const int32_t warp = (int32_t)shuffle(warp_index(), 0);
    if (thread_index() == 0) {
        init_pipe(&shared->resident, RESIDENTS, 1, CONSUMER_WARPS);
        init_pipe(&shared->stage, STAGES, 2 + TRANSPOSED * WARP, CONSUMER_WARPS);
        if (FUSED) init_pipe(&shared->logit, 1, CONSUMER_WARPS, CONSUMER_WARPS);
        barrier_init(&shared->padded_landed, 1);
        fence_async_proxy();
    }
    sync_block();
    await_previous_kernel();
    allow_next_kernel();
    if (warp < WARPGROUP / WARP) {
        release_registers(PRODUCER_REGISTERS);
        if (warp == 0) produce(&params, shared);
    } else {
        claim_registers(CONSUMER_REGISTERS);
        consume(&params, shared, warp / (WARPGROUP / WARP) - 1);
    }
}
