/* Finds a block's decode tile, and stores a finished part of one of its rows. */
#pragma once

#include "cuda/common/decode_params.h"
#include "cuda/common/lanes.h"
#include "cuda/common/row_total.h"

/* Gives a tile of a known sequence its rows. `number` counts within the K/V head. */
DEVICE void place_rows(const Problem *p, DecodeTile *work, uint32_t number, int32_t tile_rows) {
    int32_t end = work->sequence.q_len * p->group;
    work->first_row = (int32_t)number * tile_rows;
    if (walks_lists(p)) {
        const uint32_t each = count_row_tiles(p, 1, tile_rows);
        end = (int32_t)(number / each + 1) * p->group;
        work->first_row = end - p->group + (int32_t)(number % each) * tile_rows;
    }
    work->rows = min_i32(tile_rows, end - work->first_row);
}

DEVICE DecodeTile tile_of_sequence(const DecodeParams *params, int32_t index, uint32_t number,
                                   int32_t split_blocks) {
    const Problem *p = &params->problem;
    DecodeTile work;
    work.has_successor = false;
    work.sequence = sequence_at(p, index);
    work.sequence_index = index;
    const Demand demand = demand_of(p, &work.sequence, params->tile_rows);
    work.splits = count_splits(demand, split_blocks);
    work.split_stride = demand.tiles * p->kv_heads;
    // NOLINTNEXTLINE(clang-analyzer-core.DivideZero): a sequence that has a tile has rows
    work.split = (int32_t)(number / work.split_stride);
    work.kv_head = (int32_t)(number % work.split_stride / demand.tiles);
    place_rows(p, &work, number % demand.tiles, params->tile_rows);
    const uint32_t key_blocks = (uint32_t)(demand.key_blocks + work.splits - 1) / work.splits;
    const uint32_t begin = (demand.first_block + work.split * key_blocks) * KEY_BLOCK;
    work.keys.begin = (int32_t)min_i64(begin, demand.end);
    work.keys.end = (int32_t)min_i64((int64_t)begin + key_blocks * KEY_BLOCK, demand.end);
    return work;
}

/* Every sequence has as many decode tiles as one of full length. Reads no memory if there are no
 * lengths. */
DEVICE DecodeTile find_even_tile(const DecodeParams *params) {
    const uint32_t each = (uint32_t)block_count() / params->problem.sequences;
    DecodeTile work = tile_of_sequence(params, (int32_t)(block_index() / each),
                                       block_index() % each, params->split_blocks);
    if (work.split >= work.splits) work.splits = 0;
    return work;
}

DEVICE Demand demand_at(const DecodeParams *params, int32_t index) {
    const Sequence s = sequence_at(&params->problem, index);
    return demand_of(&params->problem, &s, params->tile_rows);
}

/* The block's threads read a length each. Each warp adds those up, and then counts tiles up to the
 * one with this number. */
DEVICE DecodeTile find_ragged_tile(const DecodeParams *params, uint32_t number, int32_t threads) {
    const Problem *p = &params->problem;
    const int32_t begin = p->q_offsets.dtype ? -1 : 0, end = p->sequences - begin;
    Demand *kept = (Demand *)shared_memory();
    const int32_t count = min_i32(end - begin, KEPT_DEMANDS);
    NO_UNROLL
    for (int32_t i = thread_index(); i < count; i += threads)
        kept[i] = demand_at(params, begin + i);
    sync_block();
    float total = 0;
    NO_UNROLL
    for (int32_t i = lane_index(); i < count; i += WARP)
        total = fmaf((float)kept[i].tiles, (float)kept[i].key_blocks, total);
    UNROLL
    for (int32_t mask = 1; mask < WARP; mask *= 2)
        total += shuffle_xor_float(total, mask);
    const int32_t split_blocks = params->split_blocks
                                     ? params->split_blocks
                                     : choose_ragged_blocks(total * (float)p->kv_heads,
                                                            params->processors, params->tile_rows);

    uint32_t before = 0, in_sequence = 0;
    int32_t sequence = end;
    for (int32_t first = begin;
         first < end && before <= number + (params->most_tiles > block_count() ? block_count() : 0);
         first += WARP) {
        const int32_t index = first + lane_index();
        Demand demand = {0};
        if (index < end)
            demand = index - begin < count ? kept[index - begin] : demand_at(params, index);
        const uint32_t own = demand.tiles * p->kv_heads * count_splits(demand, split_blocks);
        const uint32_t through = before + warp_prefix_sum(own),
                       holder = warp_ballot(number - (through - own) < own);
        if (holder) {
            sequence = first + highest_bit(holder);
            in_sequence = number - shuffle(through - own, highest_bit(holder));
        }
        before = shuffle(through, WARP - 1);
    }
    sync_block();
    const DecodeTile spare = {{0}};
    if (sequence == end) return spare;
    DecodeTile work = tile_of_sequence(params, sequence, in_sequence, split_blocks);
    work.has_successor = number + block_count() < min_i64(before, params->most_tiles);
    /* Offsets that do not rise can ask for more tiles than there is room for. Those are dropped. */
    const int64_t first = number - (int64_t)work.split * work.split_stride;
    if (first < 0 || first + (work.splits - 1L) * work.split_stride >= params->most_tiles)
        work.splits = 0;
    return work;
}

/* For a whole block of so many threads. It overwrites the start of shared memory. */
DEVICE DecodeTile find_decode_tile(const DecodeParams *params, int32_t number, int32_t threads) {
    return has_even_tiles(params) ? find_even_tile(params)
                                  : find_ragged_tile(params, number, threads);
}

DEVICE int32_t position_of(const Problem *p, const DecodeTile *work, int32_t row) {
    return (int32_t)((uint32_t)(work->first_row + row) / p->group);
}

DEVICE int32_t head_of(const Problem *p, const DecodeTile *work, int32_t row) {
    return work->kv_head * p->group + (int32_t)((uint32_t)(work->first_row + row) % p->group);
}

DEVICE int32_t quads_in_row(const Problem *p) { return (p->v_width + 3) / 4; }

DEVICE void add_share(FloatQuad *whole, FloatQuad part, float share) {
    UNROLL
    for (int32_t i = 0; i < 4; i++)
        whole->value[i] = fmaf(part.value[i], share, whole->value[i]);
}

/* A row of the output. Finding it reads no memory. */
typedef struct OutputRow {
    int64_t index;
    int32_t head, position;
} OutputRow;

DEVICE OutputRow output_row(const Problem *p, const DecodeTile *work, int32_t row) {
    const int32_t head = head_of(p, work, row), position = position_of(p, work, row);
    const OutputRow out = {
        view_index(&p->out, work->sequence.q_batch, head, work->sequence.q_start + position, 0),
        head, position};
    return out;
}

/* Returns what the row's values are to be multiplied by. */
DEVICE float finish_row(const DecodeParams *params, const DecodeTile *work, OutputRow out,
                        float maximum, float sum, bool stores_lse) {
    const Normaliser total =
        normalise(&params->problem, out.head, rounded_product(maximum, params->scaling.unit), sum);
    if (stores_lse) store_lse(&params->problem, &work->sequence, out.head, out.position, total);
    return sum == 0 ? 0 : total.factor;
}

DEVICE void store_quad(const DecodeParams *params, OutputRow row, int32_t quad, FloatQuad values,
                       float factor) {
    const View *out = &params->problem.out;
    float x[4];
    UNROLL
    for (int32_t i = 0; i < 4; i++)
        x[i] = values.value[i] * factor;
    store_four(out, row.index + 4 * quad * out->stride[COLUMN], params->problem.v_width - 4 * quad,
               params->out_takes_quads, x);
}
