/* The warp of the latent kernel that takes the block's tiles from the schedule, and tells the
 * loaders where each of their rows is. A key that none of the tile's rows sees becomes a row of
 * zeros. */
#pragma once

#include "cuda/common/key_places.h"
#include "cuda/sm90/latent/schedule.h"

enum { LANE_KEYS = TILE_KEYS / WARP };

DEVICE uintptr_t row_address(const View *view, int32_t batch, int32_t head, int32_t row) {
    return (uintptr_t)view->data + (uintptr_t)(view_index(view, batch, head, row, 0) *
                                               (view->dtype == RAPT_FLOAT8_E4M3 ? 1 : 2));
}

DEVICE void announce(Shared *shared, uint32_t n, SourceKind kind) {
    if (lane_index() == 0) shared->kinds[n % SOURCE_STAGES] = kind;
    arrive_as_warp(&shared->sources.full[n % SOURCE_STAGES]);
}

DEVICE void find_queries(const LatentParams *params, const DecodeTile *tile, Shared *shared,
                         uint32_t n) {
    const Problem *p = &params->decode.problem;
    const Sequence *s = &tile->sequence;
    await_empty(&shared->sources, n, SOURCE_STAGES);
    NO_UNROLL
    for (int32_t i = 0; i < LANE_KEYS; i++) {
        const int32_t row = i * WARP + lane_index(),
                      position = (int32_t)quotient(tile->first_row + row, params->group);
        const int32_t head = tile->first_row + row + (tile->kv_head - position) * p->group;
        shared->rows[n % SOURCE_STAGES][row].address =
            row < tile->rows ? row_address(&p->q, s->q_batch, head, s->q_start + position) : 0;
    }
    announce(shared, n, QUERY_ROWS);
}

/* For a key that not every row sees, or one that is listed and may be no key at all. */
DEVICE bool is_seen(const Problem *p, const Work *work, int32_t key) {
    const Sequence *s = &work->tile.sequence;
    const Range all = visible_keys(p, s, work->positions.begin, work->positions.end - 1);
    bool seen = key >= all.begin && key < all.end;
    if (!warp_any(seen && key >= first_tree_key(p, s))) return seen;
    seen = false;
    const int32_t end = (int32_t)shuffle(work->positions.end, 0);
    NO_UNROLL
    for (int32_t position = (int32_t)shuffle(work->positions.begin, 0); position < end;
         position++) {
        const Range keys = visible_keys(p, s, position, position);
        seen |= key >= keys.begin && key < keys.end &&
                !tree_hides(p, s, work->tile.sequence_index, position, key);
    }
    return seen;
}

DEVICE uint32_t first_key_of(const Work *work, int32_t step) {
    return (uint32_t)work->tile.keys.begin + (uint32_t)step * TILE_KEYS;
}

/* Also gives the lane's keys, with -1 for those that no row sees. */
DEVICE Visibility find_visibility(const Problem *p, const Work *work, int32_t step,
                                  const Entry *listed, int32_t *keys) {
    const uint32_t first = first_key_of(work, step);
    bool is_plain = true;
    UNROLL
    for (int32_t i = 0; i < LANE_KEYS; i++) {
        const Entry walked = {first + i * WARP + lane_index(), 0};
        keys[i] = p->indices.dtype ? entry_below(listed[i], INT32_MAX)
                                   : entry_below(walked, work->tile.keys.end);
        is_plain &= keys[i] < 0 || (keys[i] >= work->plain.begin && keys[i] < work->plain.end);
    }
    is_plain = !warp_any(!is_plain);
    Visibility visibility = {0, (int32_t)first, !is_plain && !p->indices.dtype};
    NO_UNROLL
    for (int32_t i = 0; !is_plain && i < LANE_KEYS; i++) {
        const int32_t key = is_seen(p, work, keys[0]) ? keys[0] : -1;
        keys[0] = keys[1], keys[1] = key;
    }
    visibility.present = warp_ballot(keys[0] >= 0) | (uint64_t)warp_ballot(keys[1] >= 0) << WARP;
    return visibility;
}

DEVICE void announce_keys(const LatentParams *params, const Work *work, int32_t step,
                          const PageEntry *pages, Shared *shared, uint32_t n) {
    const Problem *p = &params->decode.problem;
    const KeyPlace places[] = {place_of(p, pages[0]), place_of(p, pages[1])};
    const bool in_boxes =
        params->box_keys &&
        !warp_any(places[0].batch < 0 || places[1].batch < 0 ||
                  (p->pages.dtype && first_key_of(work, step) & (params->box_keys - 1)));
    Source sources[LANE_KEYS];
    UNROLL
    for (int32_t i = 0; i < LANE_KEYS; i++) {
        if (in_boxes)
            sources[i].place = places[i];
        else
            sources[i].address =
                places[i].batch < 0
                    ? 0
                    : row_address(&p->k, places[i].batch, work->tile.kv_head, places[i].row);
    }
    await_empty(&shared->sources, n, SOURCE_STAGES);
    UNROLL
    for (int32_t i = 0; i < LANE_KEYS; i++)
        shared->rows[n % SOURCE_STAGES][i * WARP + lane_index()] = sources[i];
    announce(shared, n, in_boxes ? KEY_BOXES : KEY_ROWS);
}

/* A key is looked up in the list, then in the page table and then announced, each a turn later.
 * `earlier_steps` and `n` number the tile's first step and its use of `sources`. */
DEVICE void find_keys(const LatentParams *params, const Work *work, int32_t steps, Shared *shared,
                      uint32_t earlier_steps, uint32_t n) {
    const Problem *p = &params->decode.problem;
    Entry listed[LANE_KEYS] = {{0}};
    PageEntry pages[LANE_KEYS] = {{{0}}};
    NO_UNROLL
    for (int32_t step = p->indices.dtype ? -2 : -1; step < steps; step++) {
        if (step == 0) find_queries(params, &work->tile, shared, n - 1);
        if (step >= 0) announce_keys(params, work, step, pages, shared, n + step);
        if (step >= -1 && step + 1 < steps) {
            int32_t keys[LANE_KEYS];
            const Visibility visibility = find_visibility(p, work, step + 1, listed, keys);
            if (lane_index() == 0) shared->steps[(earlier_steps + step + 1) % RING] = visibility;
            UNROLL
            for (int32_t i = 0; i < LANE_KEYS; i++)
                pages[i] = fetch_place(p, &work->tile.sequence, keys[i]);
        }
        UNROLL
        for (int32_t i = 0; p->indices.dtype && i < LANE_KEYS; i++)
            listed[i] = fetch_listed_key(p, &work->tile, work->positions.begin,
                                         first_key_of(work, step + 2) + i * WARP + lane_index());
    }
}

DEVICE void find(const LatentParams *params, Shared *shared) {
    start_cursor(params, shared->surveys, &shared->cursor);
    NO_UNROLL
    for (uint32_t number = 0, step = 0;; number++) {
        Work *work = &shared->work[number % RING];
        find_next_work(params, &shared->cursor, work);
        const int32_t steps = (int32_t)shuffle(work->steps, 0);
        if (steps) {
            find_keys(params, work, steps, shared, step, step + number + 1);
        } else {
            await_empty(&shared->sources, step + number, SOURCE_STAGES);
            announce(shared, step + number, NO_MORE_ROWS);
        }
        if (is_elected()) record_work(params, work, number == 0);
        if (!steps) return;
        step += steps;
    }
}
