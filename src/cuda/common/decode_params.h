/* How decoding is cut into decode tiles, and the arguments of its two kernels.
 *
 * The rows of a K/V head are its (position, head in the group) pairs, heads innermost. A decode
 * tile is one split of the keys of one tile of those rows, and is one block's work. A sequence's
 * decode tiles are in the order (split, K/V head, tile). */
#ifndef RAPT_CUDA_COMMON_DECODE_PARAMS_H
#define RAPT_CUDA_COMMON_DECODE_PARAMS_H

#include "cuda/common/params.h"

enum { DECODE_STAGES = 3, DECODE_STAGE_BYTES = 32 << 10, COMBINE_THREADS = 128 };
enum {
    KEY_BLOCK = 128 /* splits begin on multiples of it */,
    MOST_SPLITS_PER_PROCESSOR = 3,
    SHORT_SPLIT_BLOCKS = 8,
    INVARIANT_SPLIT_BLOCKS = 4
};

typedef struct DecodeTile {
    Sequence sequence;
    int32_t sequence_index, kv_head, first_row, rows;
    int32_t split, splits; /* there are no splits if the block is spare */
    int32_t split_stride;  /* between the numbers of a tile's decode tiles */
    Range keys;
} DecodeTile;

/* For each decode tile that is one of several splits. */
typedef struct Partials {
    DecodeTile *tiles; /* unless the join can work them out */
    FloatPair *totals; /* (decode tiles, tile_rows): the maximum and the sum */
    FloatQuad *values; /* (decode tiles, tile_rows, ceil(v_width / 4)) */
} Partials;

typedef struct DecodeParams {
    Problem problem;
    Scaling scaling;
    int32_t tile_rows, processors;
    bool out_takes_quads;
    int32_t split_blocks; /* the most key blocks of keys in a decode tile; 0 if the device must work
                             it out */
    Partials partials;
} DecodeParams;

SHARED_INLINE bool is_ragged(const Problem *p) {
    return p->q_offsets.dtype || p->k_offsets.dtype || p->k_lengths.dtype;
}

typedef struct Demand {
    int32_t tiles;                   /* of each K/V head */
    int32_t first_block, key_blocks; /* of keys */
    int32_t end;
} Demand;

SHARED_INLINE Demand demand_of(const DecodeParams *params, const Sequence *s) {
    const Range keys = visible_keys(&params->problem, s, 0, s->q_len - 1);
    const uint32_t rows = s->q_len * params->problem.group,
                   first = (uint32_t)keys.begin / KEY_BLOCK;
    const Demand demand = {
        (int32_t)((rows + params->tile_rows - 1) / params->tile_rows), (int32_t)first,
        (int32_t)(((uint32_t)keys.end + KEY_BLOCK - 1) / KEY_BLOCK - first), keys.end};
    return demand;
}

/* One decode tile for each multiprocessor is enough to fill the memory bus. Long calls take more,
 * so that a ragged batch has no long tail. `total` counts the key blocks of all tiles. Units may
 * grow to `short_unit` before there are more of them. */
SHARED_INLINE int32_t choose_split_blocks(float total, int32_t processors, float short_split) {
    const float even = total / (float)processors;
    return (int32_t)fminf(fmaxf(fminf(even, short_split), even / MOST_SPLITS_PER_PROCESSOR),
                          0x1p24F) +
           1;
}

SHARED_INLINE int32_t count_splits(Demand demand, int32_t split_blocks) {
    return max_i32((int32_t)((uint32_t)(demand.key_blocks + split_blocks - 1) / split_blocks), 1);
}

#endif
