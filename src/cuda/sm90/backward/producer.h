/* The shared memory of the Hopper backward kernel, and the warp that fills it.
 *
 *   barrier        filled by                          read by
 *   resident       warp 0, with a work tile's tiles   consumers, until its last step
 *   stage          warp 0, with a step's tiles        consumers, who also read its Step and stats
 *   padded_landed  TMA, for tiles with padding        warp 0, which zeroes that and fills stage
 *
 * A stage gets an arrival for the tiles and the Step, and one from each lane for the stats. */
#pragma once

#include "cuda/sm90/backward/dq_accum.h"
#include "cuda/sm90/backward/halves.h"
#include "cuda/sm90/backward/relay.h"

/* The registers hold one sum of a wide head, so each work tile is taken twice: for d_k, and then
 * for d_v, which needs neither Y nor V. */
enum { SPLITS_SUMS = TRANSPOSED && QK_WIDTH > 128, HELD_SUMS = SPLITS_SUMS ? 1 : SUM_COUNT };

enum {
    SLABS = QK_WIDTH / SLAB_COLUMNS,
    RESIDENT_BYTES = 2 * SLABS * TILE_ROWS * ROW_BYTES,
    STAGE_BYTES = 2 * SLABS * TILE_KEYS * ROW_BYTES,
    /* A step's bias has a row for each query, in either pass. */
    BIAS_ROWS = TRANSPOSED ? TILE_KEYS : TILE_ROWS,
    BIAS_SLABS =
        SCORE_MODS * ((TRANSPOSED ? TILE_ROWS : TILE_KEYS) + SLAB_COLUMNS - 1) / SLAB_COLUMNS,
    BIAS_BYTES = BIAS_SLABS * BIAS_ROWS * ROW_BYTES,
    STAGE_ROOM = STAGE_BYTES + BIAS_BYTES + (TRANSPOSED ? sizeof(ColumnStats) : 0),
    SLAB_BYTES = TILE_ROWS * ROW_BYTES,
    STAGED_QUADS = FUSED ? STEP_SUMS / 4 : 1,
    WHOLE_ROOM =
        HOPPER_SHARED_BYTES - 736 - (LOGIT_STAGES * LOGIT_VECTORS + STAGED_QUADS) * sizeof(Vector),
    /* Room goes to a third stage, to staging the sums, to second residents and to a fourth stage.
     */
    FIRST_STAGES = RESIDENT_BYTES + 3 * STAGE_ROOM <= WHOLE_ROOM ? 3 : 2,
    SPARE = WHOLE_ROOM - RESIDENT_BYTES - FIRST_STAGES * STAGE_ROOM,
    OUT_SLABS = SLABS * SLAB_BYTES <= SPARE ? SLABS
                : SLABS > 2                 ? SPARE / SLAB_BYTES
                                            : 0,
    RESIDENTS = OUT_SLABS * SLAB_BYTES + RESIDENT_BYTES <= SPARE ? 2 : 1,
    ROOM = WHOLE_ROOM - OUT_SLABS * SLAB_BYTES,
    FITTING_STAGES = (ROOM - RESIDENTS * RESIDENT_BYTES) / STAGE_ROOM,
    STAGES = FITTING_STAGES < 4 ? FITTING_STAGES : 4,
};

/* Further flags of a step. Each head of a group has its own entry in the ring. */
enum { STEP_ENTRY_SHIFT = 20, STEP_SLICE_SHIFT = 24 };

typedef struct Shared {
    Vector residents[RESIDENTS][2][RESIDENT_BYTES / 2 / sizeof(Vector)];
    Vector stages[STAGES]
                 [(STAGE_BYTES + BIAS_BYTES) / sizeof(Vector)]; /* two tiles, and the bias */
    Vector logits[LOGIT_STAGES][LOGIT_VECTORS];
    Vector staging[OUT_SLABS ? OUT_SLABS * SLAB_BYTES / sizeof(Vector) : 1];
    FloatQuad dq_staging[STAGED_QUADS];
    ColumnStats columns[TRANSPOSED ? STAGES : 1];
    Pipe resident, stage;
    FloatQuad *dq_accum[RING]; /* by step; read up to two steps after the stage is released */
    Barrier padded_landed;
    uint32_t padded_rows[RESIDENTS]
                        [TILE_ROWS / WARP]; /* a bit for each resident key that is padding */
    Step steps[STAGES];
    WorkTile work_tiles[RING];
} Shared;

static_assert(sizeof(Shared) <= HOPPER_SHARED_BYTES && STAGES >= 2, "the tiles do not fit");

DEVICE Vector *stage_tile(Shared *shared, uint32_t n, int32_t which) {
    return shared->stages[n % STAGES] + which * (STAGE_BYTES / 2 / sizeof(Vector));
}

DEVICE bool has_staged_bias(const GradientParams *params, Step step) {
    return SCORE_MODS && step.flags & STEP_BIASED && params->has_bias_map;
}

typedef struct Progress {
    uint32_t work_tiles, entries, steps, padded_steps;
} Progress;

DEVICE void load_residents(const GradientParams *params, Shared *shared, const WorkTile *work,
                           uint32_t n, bool only_d_v) {
    const Problem *p = &params->tiled.problem;
    Barrier *full = &shared->resident.full[n % RESIDENTS];
    if (RESIDENTS == 1 && is_elected()) { /* a single one comes free only as it is needed */
        UNROLL
        for (int32_t i = 0; i < 2 - only_d_v; i++)
            prefetch_slabs(SLABS, &params->maps[i], i ? &p->out : &p->q,
                           work->sequence.q_start + work->first_row, resident_head(work),
                           work->sequence.q_batch);
    }
    uint32_t padded = 0; /* lane i keeps word i */
    NO_UNROLL
    for (int32_t i = 0; TRANSPOSED && i < TILE_ROWS / WARP; i++) {
        const uint32_t word =
            warp_ballot(is_padding_row(&params->tiled, work, i * WARP + lane_index()));
        if (lane_index() == i) padded = word;
    }
    await_empty(&shared->resident, n, RESIDENTS);
    if (TRANSPOSED && lane_index() < TILE_ROWS / WARP)
        shared->padded_rows[n % RESIDENTS][lane_index()] = padded;
    sync_warp();
    if (is_elected()) {
        barrier_arrive_expecting(full, RESIDENT_BYTES >> only_d_v);
        UNROLL
        for (int32_t i = 0; i < 2 - only_d_v; i++)
            load_slabs(shared->residents[n % RESIDENTS][i], SLABS, TILE_ROWS, &params->maps[i],
                       i ? &p->out : &p->q, full, 0, work->sequence.q_start + work->first_row,
                       resident_head(work), work->sequence.q_batch, false);
    }
    sync_warp();
}

/* `stats` is the lane's first. `present` counts the columns from that one on. */
DEVICE void copy_columns(const RowStats *stats, int32_t present, ColumnStats *columns,
                         Barrier *full) {
    UNROLL
    for (int32_t i = 0; i < TILE_KEYS; i += WARP) {
        const int32_t own = i + lane_index();
        if (TILE_KEYS % WARP && own >= TILE_KEYS) break;
        copy_word_async((float *)columns->offset + own, &stats[i].offset, i < present);
        copy_word_async((float *)columns->minus_delta + own, &stats[i].minus_delta, i < present);
        copy_word_async((float *)columns->excess + own, &stats[i].excess, i < present);
        if (ALL_MODS) copy_word_async(columns->stream + own, &stats[i].stream, i < present);
    }
    barrier_arrive_after_copies(full);
}

/* The products keep shared memory so busy that each read of the work tile would cost 100 clocks or
 * more, so all comes from one copy, and before the wait. */
DEVICE void issue_step(const GradientParams *params, Shared *shared, Progress *progress,
                       const WorkTile *entry, Step step) {
    const Problem *p = &params->tiled.problem;
    const WorkTile work = *entry;
    const uint32_t n = progress->steps++, stage = n % STAGES;
    const int32_t row = step.flags & STEP_LIVE ? work.sequence.k_start + step.first_key : p->k_rows;
    // NOLINTBEGIN(clang-analyzer-deadcode.DeadStores): only the transposed variants read them
    const RowStats *stats = first_stats(params, &work) + step.first_key + lane_index();
    const int32_t present = work.sequence.k_len - step.first_key - lane_index();
    // NOLINTEND(clang-analyzer-deadcode.DeadStores)
    Barrier *full = &shared->stage.full[stage];
    Barrier *landed = step.flags & STEP_PADDING ? &shared->padded_landed : full;
    if (FUSED && lane_index() == 0) shared->dq_accum[n % RING] = find_dq_accum(params, &work, step);
    await_empty(&shared->stage, n, STAGES);
    sync_warp();
    if (is_elected()) {
        shared->steps[stage] = step;
        barrier_arrive_expecting(landed, STAGE_BYTES + has_staged_bias(params, step) * BIAS_BYTES);
        UNROLL
        for (int32_t i = 0; i < 2; i++)
            load_slabs(stage_tile(shared, n, i), SLABS, TILE_KEYS, &params->maps[2 + i],
                       i ? &p->v : &p->k, landed, 0, row, streamed_head(&work),
                       work.sequence.k_batch, false);
        const int32_t own = work.sequence.q_start + work.first_row;
        if (has_staged_bias(params, step))
            load_slabs(stage_tile(shared, n, 2), BIAS_SLABS, BIAS_ROWS, &params->bias_map, &p->bias,
                       landed, TRANSPOSED ? own : row, TRANSPOSED ? row : own, work.head,
                       overlay_batch(&work.sequence), false);
    }
    if (TRANSPOSED) copy_columns(stats, present, &shared->columns[TRANSPOSED ? stage : 0], full);
    if (!(step.flags & STEP_PADDING)) return;
    const uint32_t padding = find_padding(&params->tiled, entry, step);
    barrier_wait(landed, progress->padded_steps++ % 2);
    zero_padding(padding, stage_tile(shared, n, 0), 2 * SLABS);
    if (lane_index() == 0) barrier_arrive(full);
}

/* Each head gets at least one step, even a dead one, so that the ring cannot be overrun. */
DEVICE void issue_work(const GradientParams *params, Shared *shared, Progress *progress,
                       uint32_t column_slice) {
    uint32_t first = STEP_FIRST;
    for (int32_t heads = TRANSPOSED ? params->split_heads : 1; heads--;) {
        const uint32_t entry = progress->entries++ % RING;
        const WorkTile *work = &shared->work_tiles[entry];
        Walk walk = start_split_walk(&params->tiled.problem, work, params->step_splits);
        /* A step waits a round, to learn if it is the last. */
        for (Step step = {0, 0, 0};; step = take_next_step(&walk, work)) {
            if (!has_next_halves(&walk, &params->tiled, work) && !heads && step.flags)
                step.flags |= STEP_LAST;
            if (!step.flags) continue;
            step.flags |= first | entry << STEP_ENTRY_SHIFT | column_slice << STEP_SLICE_SHIFT;
            if (first && RESIDENTS > 1)
                load_residents(params, shared, work, progress->work_tiles++,
                               SPLITS_SUMS && column_slice);
            issue_step(params, shared, progress, work, step);
            if (first && RESIDENTS == 1)
                load_residents(params, shared, work, progress->work_tiles++,
                               SPLITS_SUMS && column_slice);
            if (step.flags & STEP_LAST) prefetch_relay(params, work);
            first = 0;
            if (!walk.unvisited) break;
        }
        if (heads && lane_index() == 0) {
            shared->work_tiles[progress->entries % RING] = *work;
            shared->work_tiles[progress->entries % RING].head++;
        }
        sync_warp();
    }
}

DEVICE void produce(const GradientParams *params, Shared *shared) {
    const Schedule *schedule = &params->tiled.schedule;
    Progress progress = {0, 0, 0, 0};
    for (int32_t round = 0, number = next_work(schedule, 0);
         number < schedule->work_tiles * params->column_slices * params->relay.legs;
         number = next_work(schedule, ++round)) {
        const bool used =
            lane_index() == 0 && find_gradient_work(params, number / params->column_slices,
                                                    &shared->work_tiles[progress.entries % RING]);
        sync_warp();
        if (warp_any(used)) issue_work(params, shared, &progress, number % params->column_slices);
    }
    await_empty(&shared->stage, progress.steps, STAGES);
    if (lane_index() == 0) shared->steps[progress.steps % STAGES].flags = STEP_STOP;
    sync_warp();
    if (TRANSPOSED) barrier_arrive(&shared->stage.full[progress.steps % STAGES]);
    if (lane_index() == 0) barrier_arrive(&shared->stage.full[progress.steps % STAGES]);
}
