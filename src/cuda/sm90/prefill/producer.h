/* The Hopper kernel's first warpgroup: one warp finds the steps, and three load their tiles. Each
 * gets as far as its first load before it waits for the previous kernel. All blocks then start at
 * once and share the bandwidth, so V and later keys hold back for each consumer's first keys. */
#pragma once

#include "cuda/sm90/prefill/packed.h"
#include "cuda/sm90/prefill/pages.h"

/* Also arrives at the barrier, which is to expect `bytes` in all. */
DEVICE void load_keys(const HopperParams *params, const WorkTile *work, Step step, Vector *tile,
                      int32_t slabs, int32_t column, const TensorMap *map, const View *view,
                      Barrier *barrier, int32_t bytes, bool first) {
    const Problem *p = &params->tiled.problem;
    const int32_t row =
        step.flags & STEP_LIVE ? work->sequence.k_start + step.first_key : p->k_rows;
    const int32_t head = work->kv_head, batch = work->sequence.k_batch;
    sync_warp();
    if (first) pdl_wait();
    if (CONSUMERS == 2 && params->copies_pages) {
        copy_pages(p, work, step.first_key, tile, slabs, column, view);
        if (is_elected()) barrier_arrive_expecting(barrier, bytes - slabs * TILE_KEYS * ROW_BYTES);
        return;
    }
    if (is_elected()) {
        barrier_arrive_expecting(barrier, bytes);
        if (!p->pages.dtype)
            load_slabs(tile, slabs, TILE_KEYS, map, view, barrier, column, row, head, batch, false);
    }
    if (p->pages.dtype)
        load_pages(params, work, step.first_key, tile, slabs, column, map, view, barrier);
}

typedef struct Progress {
    uint32_t work_tiles, steps;
    int32_t ticket; /* lane 0 takes the next number a step early, to hide the counter's latency */
} Progress;

DEVICE bool opens_work(Step step, uint32_t n) {
    return step.flags & STEP_FIRST && n % KEY_WARPS == 0;
}

/* Running ahead of the loads hides the time that finding a masked work tile's steps takes. */
DEVICE void announce_step(Shared *shared, uint32_t n, Step step) {
    enum { LEAD = RING - STAGES - 3 };
    if (n >= LEAD) barrier_wait(&shared->step_issued[(n - LEAD) % RING], (n - LEAD) / RING % 2);
    if (lane_index() < VIEWS) shared->steps[n % RING][lane_index()] = step;
    if (VIEWS > 1) sync_warp();
    if (lane_index() == 0) barrier_arrive(&shared->step_ready[n % RING]);
}

/* The lane's. A consumer's rows may lie past the end or, if the tile has more rows than keys, all
 * on one side of an edge. A dead step keeps STEP_EDGE, which ends the consumer's tight loop. */
DEVICE Step view_of(const TiledParams *params, const WorkTile *work, Step step) {
    if (VIEWS == 1 || lane_index() == 0) return step;
    const int32_t row = 64 * (lane_index() - 1);
    bool sees = result_row(params, work, row).real;
    if (TILE_ROWS > TILE_KEYS && step.flags & STEP_EDGE) {
        const int32_t first = work_row(work, row).position,
                      last = work_row(work, row + 63).position;
        const Range keys = visible_keys(&params->problem, &work->sequence, first, last);
        sees &= step.first_key < keys.end && keys.begin - step.first_key < TILE_KEYS;
        if (!has_edge(&params->problem, work, first, last, step.first_key))
            step.flags &= ~STEP_EDGE;
    }
    if (!sees) step.flags = (step.flags & (STEP_FIRST | STEP_LAST)) | STEP_EDGE;
    return step;
}

/* The work tile after the last has this head. */
enum { NO_HEAD = -1 };

DEVICE void announce_work(Shared *shared, uint32_t n) {
    if (n == 0) await_barriers();
    if (lane_index() == 0) barrier_arrive(&shared->work_ready[n % RING]);
}

/* The first work tile's queries end early, as if its sequence did. */
DEVICE void lift_work(const Problem *p, WorkTile *work) {
    const int32_t lift = count_lifted_rows(p, work->sequence.q_len, TILE_ROWS);
    if (work->first_row)
        work->first_row -= lift;
    else
        work->sequence.q_len = min_i32(work->sequence.q_len, TILE_ROWS - lift);
}

/* `through` is the lane's count of packed tiles. */
DEVICE void share_work(const TiledParams *params, uint32_t through, int32_t number,
                       WorkTile *work) {
    const Schedule *schedule = &params->schedule;
    const int32_t kv_split = number - schedule->first_split;
    if (kv_split >= 0)
        number = schedule->first_split + (int32_t)((uint32_t)kv_split / schedule->splits);
    if (params->problem.q_offsets.dtype)
        find_packed_work(params, through, number, work);
    else if (lane_index() == 0)
        find_work(params, number, work);
    if (TILE_ROWS > 128 && lane_index() == 0) lift_work(&params->problem, work);
    if (lane_index() == 0) work->kv_split = kv_split;
    sync_warp();
}

/* Once past its first step and its edges, a work tile may go on from its first key upwards. Trained
 * models score the nearest keys and the first ones highest, so most rows soon have their maxima.
 * `pivot` is negative until then. */
DEVICE Step turn_around(const HopperParams *params, const Walk *walk, Step step, int32_t *pivot) {
    if (!params->turns_around || (step.flags & ~STEP_LAST) != STEP_LIVE) return step;
    if (*pivot < 0) *pivot = step.first_key + walk->lowest * TILE_KEYS;
    step.first_key = *pivot - step.first_key;
    return step;
}

/* Looks ahead, so as to mark each consumer's last step. Dead steps give each as many, and at least
 * one. */
DEVICE void issue_work(const HopperParams *params, Shared *shared, Progress *progress) {
    const WorkTile *work = &shared->work_tiles[progress->work_tiles % RING];
    announce_work(shared, progress->work_tiles);
    Walk walk = start_split_walk(&params->tiled.problem, work,
                                 work->kv_split < 0 ? 1 : params->tiled.schedule.splits);
    Step step = next_step(&walk, &params->tiled, work);
    step.flags |= STEP_FIRST;
    int32_t pivot = -1;
    do {
        Step twin = KEY_WARPS > 1 ? next_step(&walk, &params->tiled, work) : step;
        const Step next = next_step(&walk, &params->tiled, work);
        if (!(next.flags & STEP_LIVE)) step.flags |= STEP_LAST;
        if (step.flags & STEP_LAST && params->tiled.schedule.counter && lane_index() == 0)
            progress->ticket = atomic_add(params->tiled.schedule.counter, 1);
        twin.flags |= step.flags & (STEP_FIRST | STEP_LAST);
        /* At a block's start, the first turn should not wait for a diagonal tile's masking. That
         * changes the bits, so timing must not have chosen the tile, as it may among packed ones.
         */
        const bool swaps = KEY_WARPS > 1 && !progress->steps && !params->tiled.schedule.counter &&
                           !params->tiled.problem.q_offsets.dtype &&
                           !has_block_mask(&params->tiled);
        NO_UNROLL
        for (int32_t i = 0; i < KEY_WARPS; i++)
            announce_step(shared, progress->steps++,
                          view_of(&params->tiled, work,
                                  turn_around(params, &walk, i == swaps ? step : twin, &pivot)));
        step = next;
    } while (step.flags & STEP_LIVE);
    progress->work_tiles++;
}

/* Without lengths, masks or a counter, finding the first step reads no memory. */
DEVICE void produce_steps(const HopperParams *params, Shared *shared) {
    const TiledParams *tiled = &params->tiled;
    const Problem *p = &tiled->problem;
    if (is_ragged(p) || tiled->mask.cells || tiled->bias.cells || has_block_mask(tiled) ||
        tiled->schedule.counter)
        pdl_wait();
    Progress progress = {0, 0, 0};
    if (p->q_offsets.dtype) shared->packed_tiles[lane_index()] = count_packed_tiles(p);
    const int32_t *counter = tiled->schedule.counter;
    const bool works = !counter || !params->shares_processors || block_index() < counter[1];
    while (works) {
        const uint32_t through = p->q_offsets.dtype ? shared->packed_tiles[lane_index()] : 0;
        const int32_t drawn = counter && progress.work_tiles
                                  ? (int32_t)shuffle(progress.ticket, 0)
                                  : next_work(&tiled->schedule, (int32_t)progress.work_tiles);
        const int32_t number = IS_SLICED ? drawn >> params->has_two_slices : drawn;
        if (number >= (p->q_offsets.dtype ? (int32_t)all_packed_tiles(tiled, through) * p->heads
                                          : tiled->schedule.work_tiles))
            break;
        if (IS_SLICED && lane_index() == 0)
            shared->first_columns[progress.work_tiles % RING] =
                (drawn & params->has_two_slices) * V_WIDTH;
        share_work(tiled, through, number, &shared->work_tiles[progress.work_tiles % RING]);
        issue_work(params, shared, &progress);
    }
    if (lane_index() == 0) shared->work_tiles[progress.work_tiles % RING].head = NO_HEAD;
    announce_work(shared, progress.work_tiles);
    for (uint32_t n = progress.steps; n < progress.steps + KEY_WARPS; n++) {
        const Step stop = {0, STEP_STOP};
        announce_step(shared, n, stop);
    }
}

DEVICE void issue_step(const HopperParams *params, Shared *shared, const WorkTile *work, uint32_t n,
                       Step step) {
    const Problem *p = &params->tiled.problem;
    Vector *tile = shared->k_tiles[n % STAGES];
    Barrier *full = &shared->k.full[n % STAGES];
    const bool biased = BIAS_SLABS > 0 && step.flags & STEP_BIASED && params->has_bias_map;
    if (n == KEY_WARPS && !(step.flags & STEP_FIRST)) await_full(&shared->k, 0, STAGES);
    load_keys(params, work, step, tile, QK_SLABS, 0, &params->k_map, &p->k, full,
              K_BYTES + (biased ? BIAS_BYTES : 0), n == 0);
    if (biased && is_elected())
        load_slabs(tile + K_BYTES / sizeof(Vector), BIAS_SLABS, TILE_ROWS, &params->bias_map,
                   &p->bias, full, step.first_key, work->sequence.q_start + work->first_row,
                   work->head, work->sequence.q_batch, false);
}

DEVICE void produce_keys(const HopperParams *params, Shared *shared) {
    uint32_t work_number = UINT32_MAX;
    await_barriers();
    for (uint32_t n = 0, stops = 0; stops < KEY_WARPS; n++) {
        barrier_wait(&shared->step_ready[n % RING], n / RING % 2);
        const Step step = shared->steps[n % RING][0];
        if (opens_work(step, n)) work_number++;
        await_empty(&shared->k, n, STAGES);
        if (step.flags & STEP_STOP)
            stops++;
        else
            issue_step(params, shared, &shared->work_tiles[work_number % RING], n, step);
        sync_warp();
        if (lane_index() == 0 && stops) barrier_arrive(&shared->k.full[n % STAGES]);
        if (lane_index() == 0) barrier_arrive(&shared->step_issued[n % RING]);
    }
}

DEVICE void draw_streams(const Problem *p, const WorkTile *work, uint32_t *streams) {
    NO_UNROLL
    for (int32_t row = lane_index(); row < TILE_ROWS; row += WARP)
        streams[row] = stream_of(p, &work->sequence, work_row(work, row));
    sync_warp();
}

DEVICE void produce_queries(const HopperParams *params, Shared *shared) {
    if (is_elected()) {
        prefetch_tensor_map(&params->q_map);
        prefetch_tensor_map(&params->k_map);
        if (params->has_out_map) prefetch_tensor_map(&params->out_map);
    }
    await_barriers();
    for (uint32_t n = 0;; n++) {
        barrier_wait(&shared->work_ready[n % RING], n / RING % 2);
        const WorkTile *work = &shared->work_tiles[n % RING];
        if (work->head == NO_HEAD) return;
        const QueryPlace place = place_queries(&params->tiled, work);
        const int32_t batch = work->sequence.q_batch;
        Barrier *full = &shared->q.full[n % Q_STAGES];
        await_empty(&shared->q, n, Q_STAGES);
        sync_warp();
        if (n == 0) pdl_wait();
        if (DROPS && params->tiled.problem.dropout_threshold)
            draw_streams(&params->tiled.problem, work, shared->dropout_streams[n % STREAM_STAGES]);
        if (!is_elected()) continue;
        barrier_arrive_expecting(full, Q_BYTES);
        load_slabs(shared->q_tiles[n % Q_STAGES], QK_SLABS, TILE_ROWS, &params->q_map,
                   &params->tiled.problem.q, full, 0, place.row, place.head, batch,
                   params->streams);
    }
}

DEVICE void produce_values(const HopperParams *params, Shared *shared) {
    uint32_t work_number = UINT32_MAX, padded_steps = 0;
    if (is_elected()) prefetch_tensor_map(&params->v_map);
    await_barriers();
    for (uint32_t n = 0;; n++) {
        barrier_wait(&shared->step_ready[n % RING], n / RING % 2);
        const Step step = shared->steps[n % RING][0];
        if (step.flags & STEP_STOP) return;
        if (opens_work(step, n)) work_number++;
        const WorkTile *work = &shared->work_tiles[work_number % RING];
        Vector *tile = shared->v_tiles[n % STAGES];
        Barrier *full = &shared->v.full[n % STAGES];
        Barrier *landed = step.flags & STEP_PADDING ? &shared->padded_v_landed : full;
        if (n == 0) barrier_wait(&shared->step_issued[KEY_WARPS - 1], 0);
        await_empty(&shared->v, n, STAGES);
        load_keys(params, work, step, tile, V_SLABS, first_column_of(shared, work), &params->v_map,
                  &params->tiled.problem.v, landed, V_BYTES, n == 0);
        if (!(step.flags & STEP_PADDING)) continue;
        const uint32_t padding = find_padding(&params->tiled, work, step);
        barrier_wait(landed, padded_steps++ % 2);
        zero_padding(padding, tile, V_SLABS);
        if (lane_index() == 0) barrier_arrive(full);
    }
}
