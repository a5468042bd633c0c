/* Deals out the latent kernel's tiles, on the device, in equal shares of steps.
 *
 * A team is a few blocks that take neighbouring tiles of one K/V head at the same time, so that the
 * L2 cache serves all but one of them. Those tiles are a unit. All units stand in a line, each as
 * long as its steps plus TILE_COST, and each team has an equal share of that line. A unit that
 * crosses the end of a share is split there, or else belongs to the share that it starts in.
 *
 * The boundary before team t owns the slots 2 t - 2 and 2 t - 1 of the Partials, for each block of
 * a team. A unit's splits take the first of the slots of the boundaries that it crosses.
 *
 * No load starts before a block has found its first tile, so every instruction here counts. */
#pragma once

#include "cuda/common/decode_tiles.h"
#include "cuda/sm90/latent/shared.h"

/* A sequence's part of the line. All its units count as long as its middle query. */
typedef struct Stretch {
    Sequence sequence;
    uint32_t tiles, rounds; /* of a K/V head; the latter are its units */
    uint32_t steps;
} Stretch;

DEVICE uint32_t divide_up(uint32_t a, uint32_t b) { return (a + b - 1) / b; }
DEVICE int32_t end_of_sequences(const Problem *p) { return p->sequences + !!p->q_offsets.dtype; }
DEVICE uint32_t team_index(const LatentParams *params) {
    return quotient(block_index(), params->team);
}

/* The first of the run of sequences that a warp surveys. */
DEVICE int32_t first_of_run(const LatentParams *params, int32_t warp) {
    return warp * params->run_sequences - !!params->decode.problem.q_offsets.dtype;
}

DEVICE int32_t count_steps(Range keys) {
    return max_i32((int32_t)divide_up(keys.end - keys.begin, TILE_KEYS), 1);
}

DEVICE Stretch lane_stretch(const LatentParams *params, int32_t first) {
    const Problem *p = &params->decode.problem;
    Stretch own = {{0}};
    if (lane_index() >= end_of_sequences(p) - first) return own;
    own.sequence = sequence_at(p, first + lane_index());
    const int32_t queries = own.sequence.q_len;
    own.tiles = count_row_tiles(p, queries, TILE_ROWS);
    own.rounds = quotient(own.tiles + params->team.value - 1, params->team);
    own.steps = queries ? count_steps(keys_to_walk(p, &own.sequence, queries / 2, queries / 2)) : 0;
    return own;
}

DEVICE Survey warp_survey(Survey own) {
    UNROLL
    for (int32_t mask = 1; mask < WARP; mask *= 2) {
        own.units += shuffle_xor(own.units, mask);
        own.length += shuffle_xor(own.length, mask);
        own.most_steps = max_i32(own.most_steps, (int32_t)shuffle_xor(own.most_steps, mask));
    }
    return own;
}

/* For every warp of the block. */
DEVICE void survey_run(const LatentParams *params, int32_t warp, Survey *surveys) {
    const Problem *p = &params->decode.problem;
    const int32_t end = min_i32(first_of_run(params, warp + 1), end_of_sequences(p));
    Survey survey = {0, 0, 0};
    NO_UNROLL
    for (int32_t first = first_of_run(params, warp); first < end; first += WARP) {
        const Stretch own = lane_stretch(params, first);
        survey.units += own.rounds * p->kv_heads;
        survey.length += own.rounds * p->kv_heads * (own.steps + TILE_COST);
        survey.most_steps = max_i32(survey.most_steps, (int32_t)own.steps);
    }
    surveys[warp] = warp_survey(survey);
}

/* If a whole number of teams for each unit ends nearly as soon, that makes fewer splits. A line
 * that may be too long to count gets whole units, as if each had one step. */
DEVICE void start_cursor(const LatentParams *params, const Survey *surveys, Cursor *cursor) {
    Survey own = {0, 0, 0};
    if (lane_index() < LATENT_WARPS) own = surveys[lane_index()];
    const Survey all = warp_survey(own);
    const uint32_t teams = params->teams.value;
    const bool overflows = (uint64_t)all.units * (all.most_steps + TILE_COST) >> 30;
    Cursor c = {quotient((overflows ? all.units : all.length) + teams - 1, params->teams),
                overflows, params->decode.partials.tiles && !overflows};
    if (c.splits) c.share = max_i32((int32_t)c.share, LEAST_SHARE);
    if (c.splits && all.units && all.units <= teams) {
        const uint32_t each = teams / all.units,
                       share = max_i32((int32_t)divide_up(all.most_steps, each), LEAST_SHARE);
        if (share <= c.share + TILE_COST) c.share = share, c.even_extent = each * share;
    }
    c.position = team_index(params) * c.share;
    c.end = c.position + c.share;

    const uint32_t length = c.even_extent ? own.units * c.even_extent : own.length,
                   before = warp_prefix_sum(length) - length;
    const int32_t run =
        highest_bit(warp_ballot(before <= c.position && lane_index() < LATENT_WARPS));
    c.first_sequence = first_of_run(params, run);
    c.before = shuffle(before, run);
    *cursor = c;
    sync_warp();
}

/* Returns false if the unit has no tile for this block. Units alternate between a sequence's first
 * and last rows, so that a share of them is even under a causal mask. */
DEVICE bool choose_rows(const LatentParams *params, const Stretch *stretch, uint32_t unit,
                        DecodeTile *tile) {
    const uint32_t turn = unit % stretch->rounds,
                   round = turn % 2 ? stretch->rounds - 1 - turn / 2 : turn / 2;
    const uint32_t number = (round - team_index(params)) * params->team.value + block_index();
    tile->kv_head = (int32_t)(unit / stretch->rounds);
    place_rows(&params->decode.problem, tile, number, TILE_ROWS);
    return number < stretch->tiles;
}

/* For a unit whose steps cover `unit` of the line. The last split takes all that remains, as a tile
 * may have more steps than its unit. */
DEVICE void choose_keys(const LatentParams *params, const Cursor *cursor, Range unit, Work *work) {
    const Problem *p = &params->decode.problem;
    DecodeTile *tile = &work->tile;
    const uint32_t team = team_index(params), first_team = unit.begin / cursor->share,
                   last_team = cursor->splits ? (unit.end - 1) / cursor->share : team;
    tile->split = (int32_t)(team - first_team);
    tile->splits = (int32_t)(last_team - first_team + 1);
    tile->split_stride = (int32_t)params->team.value;
    work->slot = block_index() + (int32_t)first_team * tile->split_stride;

    const int32_t first = (int32_t)quotient(tile->first_row, params->group),
                  last = (int32_t)quotient(tile->first_row + tile->rows - 1, params->group);
    const Range all = keys_to_walk(p, &tile->sequence, first, last);
    const int64_t skipped = cursor->position - unit.begin, reached = cursor->end - unit.begin;
    tile->keys.begin = (int32_t)min_i64(all.begin + skipped * TILE_KEYS, all.end);
    tile->keys.end =
        team == last_team ? all.end : (int32_t)min_i64(all.begin + reached * TILE_KEYS, all.end);
    work->steps = count_steps(tile->keys);
    work->positions.begin = first, work->positions.end = last + 1;
    work->plain = visible_keys(p, &tile->sequence, last, first);
    work->plain.end = clamp_to_i32(first_tree_key(p, &tile->sequence), 0, work->plain.end);
}

/* For the lane whose stretch holds the cursor, `within` it. Moves the cursor to the next unit, and
 * returns whether this one has work for the block. */
DEVICE bool take_unit(const LatentParams *params, Cursor *cursor, const Stretch *stretch,
                      uint32_t within, uint32_t extent, Work *result) {
    const Cursor c = *cursor;
    const uint32_t offset = within % extent, start = c.position - offset;
    const Range unit = {(int32_t)start, (int32_t)(start + stretch->steps)};
    Work work = {{stretch->sequence, c.first_sequence + lane_index()}};
    cursor->position = start + extent;
    if (offset >= (c.splits ? stretch->steps : 1) ||
        !choose_rows(params, stretch, within / extent, &work.tile))
        return false;
    choose_keys(params, &c, unit, &work);
    *result = work;
    return true;
}

/* For one warp. */
DEVICE void find_next_work(const LatentParams *params, Cursor *cursor, Work *work) {
    const Problem *p = &params->decode.problem;
    for (bool found = false; !found; sync_warp()) {
        const Cursor c = *cursor;
        if (warp_any(c.position >= c.end || c.first_sequence >= end_of_sequences(p))) {
            work->steps = 0;
            break;
        }
        const Stretch own = lane_stretch(params, c.first_sequence);
        const uint32_t extent = c.even_extent ? c.even_extent : own.steps + TILE_COST,
                       length = own.rounds * p->kv_heads * extent;
        const uint32_t through = c.before + warp_prefix_sum(length),
                       within = c.position - (through - length);
        const uint32_t holders = warp_ballot(within < length);
        if (!holders && lane_index() == WARP - 1)
            cursor->first_sequence += WARP, cursor->before = through;
        if (holders && lane_index() == highest_bit(holders))
            found = take_unit(params, cursor, &own, within, extent, work);
        found = warp_any(found);
    }
    sync_warp();
}

/* Tells the combine kernel of a split and, with a block's first work, of the slots that stay empty.
 */
DEVICE void record_work(const LatentParams *params, const Work *work, bool is_first) {
    DecodeTile *records = params->decode.partials.tiles;
    const DecodeTile *tile = &work->tile;
    const int32_t stride = (int32_t)params->team.value, team = (int32_t)team_index(params);
    if (!records) return;
    if (work->steps && tile->splits > 1) records[work->slot] = *tile;
    if (!is_first || !team) return;
    const bool continues = work->steps && tile->split > 0;
    const int32_t last =
        continues ? work->slot + (tile->splits - 2) * stride : block_index() + (team - 1) * stride;
    UNROLL
    for (int32_t i = 0; i < 2; i++)
        if (i < (continues ? tile->split > 1 : 2))
            records[last - i * stride].splits = 0, records[last - i * stride].has_successor = false;
}
