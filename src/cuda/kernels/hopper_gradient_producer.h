/* The shared memory of the Hopper backward kernel, and the warp that fills it.
 *
 *   barrier        filled by                                      read by
 *   resident       warp 0, with an item's two tiles               consumers, until its last step
 *   stage          warp 0, with two tiles, a Step and its facts   consumers
 *   padded_landed  TMA, for tiles that have padding to zero       warp 0, which then fills stage
 *
 * A stage gets an arrival for the tiles and the Step, and one from each lane for the facts. */
#ifndef RAPT_KERNELS_HOPPER_GRADIENT_PRODUCER_H
#define RAPT_KERNELS_HOPPER_GRADIENT_PRODUCER_H

#include "cuda/kernels/hopper_query_sums.h"

enum {
    SLABS = QK_WIDTH / SLAB_COLUMNS,
    RESIDENT_BYTES = 2 * SLABS * TILE_ROWS * ROW_BYTES,
    STAGE_BYTES = 2 * SLABS * TILE_KEYS * ROW_BYTES,
    STAGE_ROOM = STAGE_BYTES + (TRANSPOSED ? sizeof(ColumnFacts) : 0),
    SLAB_BYTES = TILE_ROWS * ROW_BYTES,
    STAGED_QUADS = FUSED ? QUERY_TILE_SUMS / 4 : 1,
    WHOLE_ROOM =
        HOPPER_SHARED_BYTES - 736 - (LOGIT_STAGES * LOGIT_VECTORS + STAGED_QUADS) * sizeof(Vector),
    /* Room goes to a third stage, to staging the sums, to second residents and to a fourth stage.
     */
    FIRST_STAGES = RESIDENT_BYTES + 3 * STAGE_ROOM <= WHOLE_ROOM ? 3 : 2,
    SPARE = WHOLE_ROOM - RESIDENT_BYTES - FIRST_STAGES * STAGE_ROOM,
    OUT_SLABS = SLABS * SLAB_BYTES <= SPARE && V_WIDTH == QK_WIDTH ? SLABS : 0,
    RESIDENTS = OUT_SLABS * SLAB_BYTES + RESIDENT_BYTES <= SPARE ? 2 : 1,
    ROOM = WHOLE_ROOM - OUT_SLABS * SLAB_BYTES,
    FITTING_STAGES = (ROOM - RESIDENTS * RESIDENT_BYTES) / STAGE_ROOM,
    STAGES = FITTING_STAGES < 4 ? FITTING_STAGES : 4,
};

/* Further flags of a step. Each head of a group has its own entry in the ring. */
enum { STEP_ENTRY_SHIFT = 16, STEP_PIECE_SHIFT = 24 };

typedef struct Shared {
    Vector residents[RESIDENTS][2][RESIDENT_BYTES / 2 / sizeof(Vector)];
    Vector tiles[STAGES][2][STAGE_BYTES / 2 / sizeof(Vector)];
    Vector logits[LOGIT_STAGES][LOGIT_VECTORS];
    Vector staging[OUT_SLABS ? OUT_SLABS * SLAB_BYTES / sizeof(Vector) : 1];
    FloatQuad query_staging[STAGED_QUADS];
    ColumnFacts columns[TRANSPOSED ? STAGES : 1];
    Pipe resident, stage;
    FloatQuad *query_sums[RING]; /* by step; read up to two steps after the stage is released */
    Barrier padded_landed;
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
    if (RESIDENTS == 1 && is_elected()) { /* a single one comes free only as it is needed */
        UNROLL
        for (int32_t i = 0; i < 2; i++)
            prefetch_slabs(SLABS, &params->maps[i], i ? &p->out : &p->q,
                           item->sequence.q_start + item->first_row, resident_head(item),
                           item->sequence.q_batch);
    }
    await_empty(&shared->resident, n, RESIDENTS);
    if (is_elected()) {
        barrier_arrive_expecting(full, RESIDENT_BYTES);
        UNROLL
        for (int32_t i = 0; i < 2; i++)
            load_slabs(shared->residents[n % RESIDENTS][i], SLABS, TILE_ROWS, &params->maps[i],
                       i ? &p->out : &p->q, full, 0, item->sequence.q_start + item->first_row,
                       resident_head(item), item->sequence.q_batch, false);
    }
    sync_warp();
}

/* `facts` is the lane's first. `present` counts the columns from that one on. */
DEVICE void copy_columns(const QueryFacts *facts, int32_t present, ColumnFacts *columns,
                         Barrier *full) {
    UNROLL
    for (int32_t i = 0; i < TILE_KEYS; i += WARP) {
        const int32_t own = i + lane_index();
        if (TILE_KEYS % WARP && own >= TILE_KEYS) break;
        copy_word_async((float *)columns->offset + own, &facts[i].offset, i < present);
        copy_word_async((float *)columns->minus_delta + own, &facts[i].minus_delta, i < present);
        copy_word_async((float *)columns->excess + own, &facts[i].excess, i < present);
        if (GENERAL) copy_word_async(columns->stream + own, &facts[i].stream, i < present);
    }
    barrier_arrive_after_copies(full);
}

/* The products keep shared memory so busy that each read of the item would cost 100 clocks or more,
 * so all comes from one copy, and before the wait. */
DEVICE void issue_step(const GradientParams *params, Shared *shared, Progress *progress,
                       const Item *entry, Step step) {
    const Problem *p = &params->tiled.problem;
    const Item item = *entry;
    const uint32_t n = progress->steps++, stage = n % STAGES;
    const int32_t row = step.flags & STEP_LIVE ? item.sequence.k_start + step.first_key : p->k_rows;
    const QueryFacts *facts = first_facts(params, &item) + step.first_key + lane_index();
    const int32_t present = item.sequence.k_len - step.first_key - lane_index();
    Barrier *full = &shared->stage.full[stage];
    Barrier *landed = step.flags & STEP_PADDING ? &shared->padded_landed : full;
    if (FUSED && lane_index() == 0)
        shared->query_sums[n % RING] = find_query_sums(params, &item, step);
    await_empty(&shared->stage, n, STAGES);
    sync_warp();
    if (is_elected()) {
        shared->steps[stage] = step;
        barrier_arrive_expecting(landed, STAGE_BYTES);
        UNROLL
        for (int32_t i = 0; i < 2; i++)
            load_slabs(shared->tiles[stage][i], SLABS, TILE_KEYS, &params->maps[2 + i],
                       i ? &p->v : &p->k, landed, 0, row, streamed_head(&item),
                       item.sequence.k_batch, false);
    }
    if (TRANSPOSED) copy_columns(facts, present, &shared->columns[TRANSPOSED ? stage : 0], full);
    if (!(step.flags & STEP_PADDING)) return;
    barrier_wait(landed, progress->padded_steps++ % 2);
    zero_padding(&params->tiled, entry, step, shared->tiles[stage][0], 2 * SLABS);
    if (lane_index() == 0) barrier_arrive(full);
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
    if (lane_index() == 0) barrier_arrive(&shared->stage.full[progress.steps % STAGES]);
}

#endif
