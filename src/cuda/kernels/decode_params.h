/* How decoding is cut into units, and the arguments of its two kernels.
 *
 * The rows of a K/V head are its (position, head in the group) pairs, heads innermost. A unit is
 * one split of the keys of one tile of those rows, and is one block's work. A sequence's units are
 * in the order (split, K/V head, tile). */
#ifndef RAPT_KERNELS_DECODE_PARAMS_H
#define RAPT_KERNELS_DECODE_PARAMS_H

#include "cuda/kernels/params.h"

enum { DECODE_STAGES = 3, DECODE_STAGE_BYTES = 32 << 10, JOIN_THREADS = 128 };
enum {
    KEY_GRAIN = 128 /* splits begin on multiples of it */,
    MOST_UNITS_PER_PROCESSOR = 3,
    SHORT_UNIT_GRAINS = 8,
    INVARIANT_GRAINS = 4
};

typedef struct Unit {
    Sequence sequence;
    int32_t sequence_index, kv_head, first_row, rows;
    int32_t split, splits; /* there are no splits if the block is spare */
    int32_t split_stride;  /* between the numbers of a tile's units */
    Range keys;
} Unit;

/* For each unit that is one of several splits. */
typedef struct Partials {
    Unit *units;       /* unless the join can work them out */
    FloatPair *totals; /* (units, tile_rows): the maximum and the sum */
    FloatQuad *values; /* (units, tile_rows, ceil(v_width / 4)) */
} Partials;

typedef struct DecodeParams {
    Problem problem;
    Scaling scaling;
    int32_t tile_rows, processors;
    bool out_takes_quads;
    int32_t split_grains; /* the most grains of keys in a unit; 0 if the device must work it out */
    Partials partials;
} DecodeParams;

SHARED_INLINE bool is_ragged(const Problem *p) {
    return p->q_offsets.dtype || p->k_offsets.dtype || p->k_lengths.dtype;
}

typedef struct Demand {
    int32_t tiles;               /* of each K/V head */
    int32_t first_grain, grains; /* of keys */
    int32_t end;
} Demand;

SHARED_INLINE Demand demand_of(const DecodeParams *params, const Sequence *s) {
    const Range keys = visible_keys(&params->problem, s, 0, s->q_len - 1);
    const uint32_t rows = s->q_len * params->problem.group,
                   first = (uint32_t)keys.begin / KEY_GRAIN;
    const Demand demand = {
        (int32_t)((rows + params->tile_rows - 1) / params->tile_rows), (int32_t)first,
        (int32_t)(((uint32_t)keys.end + KEY_GRAIN - 1) / KEY_GRAIN - first), keys.end};
    return demand;
}

/* One unit for each multiprocessor is enough to fill the memory bus. Long calls take more, so that
 * a ragged batch has no long tail. `total` counts the grains of all tiles. Units may grow to
 * `short_unit` before there are more of them. */
SHARED_INLINE int32_t choose_split_grains(float total, int32_t processors, float short_unit) {
    const float even = total / (float)processors;
    return (int32_t)fminf(fmaxf(fminf(even, short_unit), even / MOST_UNITS_PER_PROCESSOR),
                          0x1p24F) +
           1;
}

SHARED_INLINE int32_t count_splits(Demand demand, int32_t split_grains) {
    return max_i32((int32_t)((uint32_t)(demand.grains + split_grains - 1) / split_grains), 1);
}

#endif
