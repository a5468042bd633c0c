/* The shared memory of the Hopper tangent kernel, and the warp that fills it. All tiles go through
 * two pipes, whose stages have one size. A work tile uses them in this order:
 *
 *   keys     Q, with the WorkTile; t_q; for each step K and t_k, with the Step, and then any
 *            staged bias and t_bias
 *   values   for each step V and t_v; then the output, which the consumers replace by t_out
 *
 * Values with padding land on padded_landed instead. The warp zeroes that, and then fills their
 * stage. The ring of work tiles needs no guard, as each takes three stages of `keys`. */
#pragma once

#include "cuda/sm90/output.h"
#include "cuda/sm90/tangent/params.h"

enum {
    SLABS = (QK_WIDTH + SLAB_COLUMNS - 1) / SLAB_COLUMNS,
    ROW_TILE_BYTES = SLABS * TILE_ROWS * ROW_BYTES,
    KEY_TILE_VECTORS = SLABS * TILE_KEYS * ROW_VECTORS,
    BIAS_VECTORS = TILE_ROWS * ROW_VECTORS,
    STAGE_VECTORS = (32 << 10) / sizeof(Vector),
    KEY_STAGES = 4,
    VALUE_STAGES = 3,
};

typedef struct Shared {
    Vector key_stages[KEY_STAGES][STAGE_VECTORS], value_stages[VALUE_STAGES][STAGE_VECTORS];
    Pipe keys, values;
    Barrier padded_landed;
    Step steps[KEY_STAGES];
    WorkTile work_tiles[RING];
} Shared;

static_assert(sizeof(Shared) <= HOPPER_SHARED_BYTES &&
                  ROW_TILE_BYTES <= STAGE_VECTORS * sizeof(Vector) &&
                  2 * KEY_TILE_VECTORS <= STAGE_VECTORS &&
                  (!SCORE_MODS || (TILE_KEYS <= SLAB_COLUMNS && 2 * BIAS_VECTORS <= STAGE_VECTORS)),
              "the tiles do not fit");

/* How many of each the producer or a consumer has taken. */
typedef struct Progress {
    uint32_t work_tiles, keys, values, padded_steps;
} Progress;

/* Side 0 is a tensor, and side 1 its tangent. */
DEVICE const Problem *side_of(const HopperTangentParams *params, int32_t side) {
    return side ? &params->pass.tangents : &params->pass.tiled.problem;
}

DEVICE bool stages_bias(const HopperTangentParams *params, Step step, int32_t side) {
    return SCORE_MODS && step.flags & (side ? STEP_LIVE : STEP_BIASED) &&
           params->has_bias_maps[side];
}

DEVICE bool has_bias_stage(const HopperTangentParams *params, Step step) {
    return stages_bias(params, step, 0) || stages_bias(params, step, 1);
}

/* Waits for the next stage of `keys`, describes it, and has it expect `bytes`. */
DEVICE uint32_t open_keys(Shared *shared, Progress *progress, Step step, int32_t bytes) {
    const uint32_t n = progress->keys++, stage = n % KEY_STAGES;
    await_empty(&shared->keys, n, KEY_STAGES);
    if (lane_index() == 0) {
        shared->steps[stage] = step;
        barrier_arrive_expecting(&shared->keys.full[stage], bytes);
    }
    sync_warp();
    return stage;
}

DEVICE uint32_t open_values(Shared *shared, Progress *progress) {
    await_empty(&shared->values, progress->values, VALUE_STAGES);
    sync_warp();
    return progress->values++ % VALUE_STAGES;
}

DEVICE void issue_queries(const HopperTangentParams *params, Shared *shared, Progress *progress,
                          const WorkTile *work) {
    UNROLL
    for (int32_t side = 0; side < 2; side++) {
        const Problem *p = side_of(params, side);
        const Step none = {0, 0};
        const uint32_t stage = open_keys(shared, progress, none, ROW_TILE_BYTES);
        if (is_elected())
            load_slabs(shared->key_stages[stage], SLABS, TILE_ROWS, &params->q_maps[side], &p->q,
                       &shared->keys.full[stage], 0,
                       p->q.dtype ? work->sequence.q_start + work->first_row : p->q_len, work->head,
                       work->sequence.q_batch, false);
    }
}

/* K and t_k, or V and t_v. */
DEVICE void load_pair(const HopperTangentParams *params, const WorkTile *work, Step step,
                      bool of_values, Vector *tiles, Barrier *barrier) {
    UNROLL
    for (int32_t side = 0; side < 2; side++) {
        const Problem *p = side_of(params, side);
        const View *view = of_values ? &p->v : &p->k;
        const bool exists = view->dtype && step.flags & STEP_LIVE;
        load_slabs(tiles + side * KEY_TILE_VECTORS, SLABS, TILE_KEYS,
                   of_values ? &params->v_maps[side] : &params->k_maps[side], view, barrier, 0,
                   exists ? work->sequence.k_start + step.first_key : p->k_rows, work->kv_head,
                   work->sequence.k_batch, false);
    }
}

DEVICE void issue_biases(const HopperTangentParams *params, Shared *shared, Progress *progress,
                         const WorkTile *work, Step step) {
    const int32_t count = stages_bias(params, step, 0) + stages_bias(params, step, 1);
    const uint32_t stage = open_keys(shared, progress, step, count * BIAS_VECTORS * sizeof(Vector));
    UNROLL
    for (int32_t side = 0; side < 2; side++)
        if (stages_bias(params, step, side) && is_elected())
            load_slabs(shared->key_stages[stage] + side * BIAS_VECTORS, 1, TILE_ROWS,
                       &params->bias_maps[side], &side_of(params, side)->bias,
                       &shared->keys.full[stage], step.first_key,
                       work->sequence.q_start + work->first_row, work->head, work->sequence.q_batch,
                       false);
}

DEVICE void issue_step(const HopperTangentParams *params, Shared *shared, Progress *progress,
                       const WorkTile *work, Step step) {
    enum { PAIR_BYTES = 2 * KEY_TILE_VECTORS * sizeof(Vector) };
    uint32_t stage = open_keys(shared, progress, step, PAIR_BYTES);
    if (is_elected())
        load_pair(params, work, step, false, shared->key_stages[stage], &shared->keys.full[stage]);
    if (has_bias_stage(params, step)) issue_biases(params, shared, progress, work, step);
    stage = open_values(shared, progress);
    Barrier *full = &shared->values.full[stage];
    Barrier *landed = step.flags & STEP_PADDING ? &shared->padded_landed : full;
    if (is_elected()) {
        barrier_arrive_expecting(landed, PAIR_BYTES);
        load_pair(params, work, step, true, shared->value_stages[stage], landed);
    }
    if (!(step.flags & STEP_PADDING)) return;
    const uint32_t padding = find_padding(&params->pass.tiled, work, step);
    barrier_wait(landed, progress->padded_steps++ % 2);
    zero_padding(padding, shared->value_stages[stage], 2 * SLABS);
    if (lane_index() == 0) barrier_arrive(full);
}

/* In the boxes of store_boxes, with a lane for each consumer warp. */
DEVICE void issue_output(const HopperTangentParams *params, Shared *shared, Progress *progress,
                         const WorkTile *work) {
    const uint32_t stage = open_values(shared, progress);
    Barrier *full = &shared->values.full[stage];
    if (lane_index() == 0) barrier_arrive_expecting(full, ROW_TILE_BYTES);
    sync_warp();
    if (lane_index() < CONSUMER_WARPS)
        load_slabs(shared->value_stages[stage] + lane_index() * SLABS * BOX_VECTORS, SLABS,
                   WARP_ROWS, &params->out_maps[0], &side_of(params, 0)->out, full, 0,
                   work->sequence.q_start + work->first_row + lane_index() * WARP_ROWS, work->head,
                   work->sequence.q_batch, false);
    sync_warp();
}

/* A work tile has at least one step, even a dead one. */
DEVICE void issue_work(const HopperTangentParams *params, Shared *shared, Progress *progress) {
    const TiledParams *tiled = &params->pass.tiled;
    const WorkTile *work = &shared->work_tiles[progress->work_tiles++ % RING];
    issue_queries(params, shared, progress, work);
    Walk walk = start_walk(&tiled->problem, work);
    Step step = next_step(&walk, tiled, work);
    do {
        const Step next = next_step(&walk, tiled, work);
        if (!(next.flags & STEP_LIVE)) step.flags |= STEP_LAST;
        issue_step(params, shared, progress, work, step);
        step = next;
    } while (step.flags & STEP_LIVE);
    if (params->has_out_maps) issue_output(params, shared, progress, work);
}

DEVICE void produce(const HopperTangentParams *params, Shared *shared) {
    const TiledParams *tiled = &params->pass.tiled;
    Progress progress = {0, 0, 0, 0};
    for (int32_t round = 0, number = next_work(&tiled->schedule, 0);
         number < tiled->schedule.work_tiles; number = next_work(&tiled->schedule, ++round)) {
        const bool used = lane_index() == 0 &&
                          find_work(tiled, number, &shared->work_tiles[progress.work_tiles % RING]);
        sync_warp();
        if (warp_any(used)) issue_work(params, shared, &progress);
    }
    const Step stop = {0, STEP_STOP};
    open_keys(shared, &progress, stop, 0);
}
