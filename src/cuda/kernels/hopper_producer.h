/* The two warps of the Hopper kernel that load tiles. */
#ifndef RAPT_KERNELS_HOPPER_PRODUCER_H
#define RAPT_KERNELS_HOPPER_PRODUCER_H

#include "cuda/kernels/hopper_shared.h"

/* Each lane loads one box at a time. A row out of bounds gives zeros for a missing page. */
DEVICE void load_keys(const HopperParams *params, const Item *item, int32_t first_key, Vector *tile,
                      int32_t slabs, const TensorMap *map, const View *view, Barrier *barrier) {
    const Problem *p = &params->tiled.problem;
    NO_UNROLL
    for (int32_t row = lane_index() * params->box_keys; row < TILE_KEYS;
         row += WARP * params->box_keys) {
        KeyPlace place = {-1, 0};
        if (row < item->sequence.k_len - first_key)
            place = locate_key(p, &item->sequence, first_key + row);
        load_slabs(tile + row * ROW_VECTORS, slabs, TILE_KEYS, map, view, barrier, 0,
                   place.batch < 0 ? p->k_rows : place.row, item->kv_head, max_i32(place.batch, 0));
    }
}

typedef struct Progress {
    uint32_t items, steps;
} Progress;

DEVICE bool opens_item(Step step, uint32_t n) {
    return step.flags & STEP_FIRST && n % KEY_WARPS == 0;
}

DEVICE void announce_step(Shared *shared, uint32_t n, Step step) {
    if (lane_index() == 0) {
        shared->steps[n % RING] = step;
        barrier_arrive(&shared->step_ready[n % RING]);
    }
    await_empty(&shared->k, n, STAGES);
}

DEVICE void load_queries(const HopperParams *params, Shared *shared, uint32_t n) {
    const Item *item = &shared->items[n % RING];
    Barrier *full = &shared->q.full[n % Q_STAGES];
    await_empty(&shared->q, n, Q_STAGES);
    if (lane_index() == 0) {
        barrier_arrive_expecting(full, Q_BYTES);
        load_slabs(shared->q_tiles[n % Q_STAGES], QK_SLABS, TILE_ROWS, &params->q_map,
                   &params->tiled.problem.q, full, 0, item->sequence.q_start + item->first_row,
                   item->head, item->sequence.q_batch);
    }
    sync_warp();
}

DEVICE void issue_step(const HopperParams *params, Shared *shared, Progress *progress, Step step) {
    const Problem *p = &params->tiled.problem;
    const Item *item = &shared->items[progress->items % RING];
    const uint32_t n = progress->steps++;
    Vector *tile = shared->k_tiles[n % STAGES];
    Barrier *full = &shared->k.full[n % STAGES];
    const bool biased = BIAS_SLABS > 0 && step.flags & STEP_BIASED && params->has_bias_map;
    announce_step(shared, n, step);
    sync_warp();
    if (lane_index() == 0) {
        barrier_arrive_expecting(full, K_BYTES + (biased ? BIAS_BYTES : 0));
        if (biased)
            load_slabs(tile + K_BYTES / sizeof(Vector), BIAS_SLABS, TILE_ROWS, &params->bias_map,
                       &p->bias, full, step.first_key, item->sequence.q_start + item->first_row,
                       item->head, item->sequence.q_batch);
    }
    sync_warp();
    load_keys(params, item, step.first_key, tile, QK_SLABS, &params->k_map, &p->k, full);
    /* A single stage of Q comes free later than K's. */
    if (Q_STAGES == 1 && opens_item(step, n)) load_queries(params, shared, progress->items);
}

DEVICE bool find_piece(const TiledParams *params, int32_t number, Item *item) {
    const Schedule *schedule = &params->schedule;
    item->piece = number - schedule->first_split;
    if (item->piece >= 0)
        number = schedule->first_split + (int32_t)((uint32_t)item->piece / schedule->splits);
    return find_item(params, number, item);
}

DEVICE Walk walk_of(const TiledParams *params, const Item *item) {
    Walk walk = start_walk(&params->problem, item);
    if (item->piece < 0) return walk;
    const uint32_t splits = params->schedule.splits, split = (uint32_t)item->piece % splits;
    const uint32_t tiles = max_i32(walk.base - walk.lowest, 0);
    walk.base = walk.lowest + (int32_t)(tiles * (split + 1) / splits);
    walk.lowest += (int32_t)(tiles * split / splits);
    return walk;
}

/* Looks ahead, so as to mark each consumer's last step. Dead steps give each as many, and at least
 * one. */
DEVICE void issue_item(const HopperParams *params, Shared *shared, Progress *progress, Walk walk) {
    const Item *item = &shared->items[progress->items % RING];
    if (Q_STAGES > 1) load_queries(params, shared, progress->items);
    Step step = next_step(&walk, &params->tiled, item);
    step.flags |= STEP_FIRST;
    do {
        Step twin = KEY_WARPS > 1 ? next_step(&walk, &params->tiled, item) : step;
        const Step next = next_step(&walk, &params->tiled, item);
        if (!(next.flags & STEP_LIVE)) step.flags |= STEP_LAST;
        twin.flags |= step.flags & (STEP_FIRST | STEP_LAST);
        issue_step(params, shared, progress, step);
        if (KEY_WARPS > 1) issue_step(params, shared, progress, twin);
        step = next;
    } while (step.flags & STEP_LIVE);
    progress->items++;
}

DEVICE void prefetch_item(const HopperParams *params, const Item *item, Walk walk) {
    const Problem *p = &params->tiled.problem;
    const Sequence *s = &item->sequence;
    if (!is_elected()) return;
    prefetch_slabs(QK_SLABS, &params->q_map, &p->q, item->first_row, item->head, s->q_batch);
    NO_UNROLL
    for (int32_t tile = walk.base - 1; tile >= max_i32(walk.base - 2, walk.lowest); tile--) {
        prefetch_slabs(QK_SLABS, &params->k_map, &p->k, tile * TILE_KEYS, item->kv_head,
                       s->k_batch);
        prefetch_slabs(V_SLABS, &params->v_map, &p->v, tile * TILE_KEYS, item->kv_head, s->k_batch);
    }
}

/* Without lengths or pages, finding the first item reads no memory, and so need not wait. */
DEVICE void produce_steps(const HopperParams *params, Shared *shared) {
    const Schedule *schedule = &params->tiled.schedule;
    const bool starts_early =
        !is_ragged(&params->tiled.problem) && !params->tiled.problem.pages.dtype;
    Progress progress = {0, 0};
    if (!starts_early) await_previous_kernel();
    for (int32_t round = 0, number = block_index(); number < schedule->items;
         number = next_item(schedule, ++round)) {
        Item *item = &shared->items[progress.items % RING];
        const bool used = lane_index() == 0 && find_piece(&params->tiled, number, item);
        sync_warp();
        const Walk walk = walk_of(&params->tiled, item);
        if (round == 0) {
            if (starts_early) prefetch_item(params, item, walk);
            await_previous_kernel();
            allow_next_kernel();
        }
        if (warp_any(used)) issue_item(params, shared, &progress, walk);
    }
    for (uint32_t n = progress.steps; n < progress.steps + KEY_WARPS; n++) {
        const Step stop = {0, STEP_STOP};
        announce_step(shared, n, stop);
        sync_warp();
        if (lane_index() == 0) barrier_arrive(&shared->k.full[n % STAGES]);
    }
}

DEVICE void produce_values(const HopperParams *params, Shared *shared) {
    uint32_t item_number = UINT32_MAX, padded_steps = 0;
    await_previous_kernel();
    allow_next_kernel();
    for (uint32_t n = 0;; n++) {
        barrier_wait(&shared->step_ready[n % RING], n / RING % 2);
        const Step step = shared->steps[n % RING];
        if (step.flags & STEP_STOP) return;
        if (opens_item(step, n)) item_number++;
        const Item *item = &shared->items[item_number % RING];
        Vector *tile = shared->v_tiles[n % STAGES];
        Barrier *full = &shared->v.full[n % STAGES];
        Barrier *landed = step.flags & STEP_PADDING ? &shared->padded_v_landed : full;
        await_empty(&shared->v, n, STAGES);
        sync_warp();
        if (lane_index() == 0) barrier_arrive_expecting(landed, V_BYTES);
        sync_warp();
        load_keys(params, item, step.first_key, tile, V_SLABS, &params->v_map,
                  &params->tiled.problem.v, landed);
        if (!(step.flags & STEP_PADDING)) continue;
        barrier_wait(landed, padded_steps++ % 2);
        zero_padding(&params->tiled, item, step, tile, V_SLABS);
        if (lane_index() == 0) barrier_arrive(full);
    }
}

#endif
