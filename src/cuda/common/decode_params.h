/* How decoding is cut into work, and the argument of the decode and combine kernels.
 *
 * The rows of a K/V head are its (position, head in the group) pairs, heads innermost. A DecodeTile
 * is one KV split of one tile of those rows, and is one block's work. A sequence's are in the order
 * (split, K/V head, tile of rows). With indices a tile has one position, and its keys are slots of
 * that one's list. */
#pragma once

#include "cuda/common/params.h"

enum { DECODE_STAGES = 3, DECODE_STAGE_BYTES = 32 << 10, COMBINE_THREADS = 128 };
enum {
    KEY_BLOCK = 128 /* splits begin on multiples of it */,
    MOST_SPLITS_PER_PROCESSOR = 3,
    SHORT_SPLIT_BLOCKS = 8,
    MOST_RAGGED_SEQUENCES =
        1024 /* whose splits the device works out, as every block reads all the lengths */
};

typedef struct DecodeTile {
    Sequence sequence;
    int32_t sequence_index, kv_head, first_row, rows;
    int32_t split, splits; /* there are no splits if the block is spare */
    int32_t split_stride;  /* between the blocks that have the same rows */
    Range keys;
    bool has_successor; /* the block also has the tile whose number is a grid's worth higher */
} DecodeTile;

/* For each decode tile that is one of several splits. */
typedef struct Partials {
    DecodeTile *tiles; /* unless the combine kernel can work them out */
    FloatPair *totals; /* (decode tiles, tile_rows): the maximum and the sum */
    FloatQuad *values; /* (decode tiles, tile_rows, ceil(v_width / 4)) */
} Partials;

typedef struct DecodeParams {
    Problem problem;
    Scaling scaling;
    int32_t tile_rows, processors;
    int32_t most_tiles; /* more than the blocks, if packed sequences are unlikely to need them */
    bool out_takes_quads, gathers_cache, runs_beside;
    int32_t split_blocks; /* the most key blocks in a split; 0 if the device must work it out */
    Partials partials;
    int32_t combine_shift; /* the combine kernel has 2^this blocks for each stored tile */
} DecodeParams;

typedef struct Demand {
    int32_t tiles; /* of each K/V head */
    int32_t first_block, key_blocks;
    int32_t end;
} Demand;

/* So many sequences' lie in shared memory while a block finds its tile. */
enum { KEPT_DEMANDS = MOST_RAGGED_SEQUENCES + 2 };

/* A kernel that is never given indices says so, and starts sooner. */
#ifndef TAKES_INDICES
#define TAKES_INDICES 1
#endif

SHARED_INLINE bool walks_lists(const Problem *p) { return TAKES_INDICES && p->indices.dtype; }

/* Of one K/V head. */
SHARED_INLINE int32_t count_row_tiles(const Problem *p, uint32_t queries, uint32_t tile_rows) {
    const uint32_t lists = walks_lists(p) ? queries : 1, each = walks_lists(p) ? 1 : queries;
    return (int32_t)(lists * ((each * p->group + tile_rows - 1) / tile_rows));
}

SHARED_INLINE int32_t most_keys_to_walk(const Problem *p) {
    return walks_lists(p) ? p->listed_keys : p->k_len;
}

/* For the queries in [first, last]. */
SHARED_INLINE Range keys_to_walk(const Problem *p, const Sequence *s, int32_t first, int32_t last) {
    const Range slots = {0, (s->k_len > 0) * p->listed_keys};
    return walks_lists(p) ? slots : visible_keys(p, s, first, last);
}

SHARED_INLINE Demand demand_of(const Problem *p, const Sequence *s, int32_t tile_rows) {
    const Range keys = keys_to_walk(p, s, 0, s->q_len - 1);
    const uint32_t first = (uint32_t)keys.begin / KEY_BLOCK;
    const Demand demand = {count_row_tiles(p, s->q_len, tile_rows), (int32_t)first,
                           (int32_t)(((uint32_t)keys.end + KEY_BLOCK - 1) / KEY_BLOCK - first),
                           keys.end};
    return demand;
}

/* One decode tile for each multiprocessor is enough to fill the memory bus. Long calls take more,
 * so that a ragged batch has no long tail. `total` counts the key blocks of all tiles. Splits may
 * grow to `short_split` before there are more of them. */
SHARED_INLINE int32_t choose_split_blocks(float total, int32_t processors, float short_split) {
    const float even = total / (float)processors;
    return (int32_t)fminf(fmaxf(fminf(even, short_split), even / MOST_SPLITS_PER_PROCESSOR),
                          0x1p24F) +
           1;
}

/* Large tiles' partial sums would swell the workspace. */
SHARED_INLINE int32_t most_ragged_splits_per_processor(int32_t tile_rows) {
    return tile_rows == WARP_ROWS ? 8 : MOST_SPLITS_PER_PROCESSOR;
}

/* As choose_split_blocks, where only the device knows the lengths. Two tiles for each
 * multiprocessor run at once. Beyond that they stay short, as one that starts late cannot fill the
 * memory bus by itself. */
SHARED_INLINE int32_t choose_ragged_blocks(float total, int32_t processors, int32_t tile_rows) {
    const float even = total / (float)processors;
    const float wanted =
        fmaxf(fminf(even, SHORT_SPLIT_BLOCKS), fminf(even / 2, 2 * SHORT_SPLIT_BLOCKS));
    const float least = even / (float)most_ragged_splits_per_processor(tile_rows);
    return (int32_t)fminf(fmaxf(wanted, least), 0x1p24F) + 1;
}

SHARED_INLINE int32_t count_splits(Demand demand, int32_t split_blocks) {
    return max_i32((int32_t)((uint32_t)(demand.key_blocks + split_blocks - 1) / split_blocks), 1);
}

/* Whether a block's number tells its tile, whatever the lengths. */
SHARED_INLINE bool has_even_tiles(const DecodeParams *params) {
    return params->split_blocks && !params->problem.q_offsets.dtype;
}
