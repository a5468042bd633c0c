/* Arguments that the attention kernels share. */
#pragma once

#include "core/problem.h"
#include "cuda/runtime/types.h"

/* Scores become weights as 2^((score - maximum) * log2_unit). Plain kernels leave them unscaled. */
typedef struct Scaling {
    float unit, log2_unit;
    float scale; /* for score_mods kernels: divided by the softcap, if there is one */
    float softcap;
} Scaling;

/* What a thread hands to another that has the same rows: their totals, and its values. */
#define SUM_PAIRS(v_width) (2 + (v_width) / 4)

/* Divides numbers below 2^31 by a product and a shift, in a tenth of the time. */
typedef struct Divisor {
    uint32_t value, multiplier, shift;
} Divisor;

SHARED_INLINE uint32_t quotient(uint32_t n, Divisor divisor) {
    return (uint32_t)((uint64_t)n * divisor.multiplier >> divisor.shift);
}

/* A work tile is one query slot of one (batch, head) pair. Pairs come in L2 groups, whose keys fit
 * the L2 cache together. Within an L2 group the last slots, the longest under a causal mask, go
 * first; in a transposed problem, the first do. */
typedef struct Schedule {
    int32_t work_tiles, slots;
    Divisor l2_group_tiles, l2_group_pairs;
    Divisor first_pairs, last_pairs; /* the first L2 group may have fewer, and the last one more */
    uint32_t last_l2_group;
    Divisor minors, group; /* the batch or the heads, whichever varies faster; the problem's */
    bool batch_minor;      /* neighbouring pairs share a head, and so a broadcast bias */
    /* Work tiles from `first_split` on are KV splits, `splits` to a tile, each with a share of its
     * keys. */
    int32_t first_split, splits;
    int32_t *counter; /* hands out work tiles if not NULL; else blocks take them in turns */
    int32_t *order;   /* if not NULL, the work tiles to take from `first_reordered` on */
    int32_t first_reordered;
} Schedule;

/* Under a causal mask the first tile has the fewest keys, so it should be the one with spare rows.
 * Tall tiles therefore start this many rows early, unless they must stay on a mask's cells. */
SHARED_INLINE int32_t count_lifted_rows(const Problem *p, int32_t q_len, uint32_t tile_rows) {
    if (tile_rows <= 128 ||
        (p->features & (FEATURE_BOUNDS | FEATURE_MASK | FEATURE_BIAS)) != FEATURE_BOUNDS)
        return 0;
    return (int32_t)((tile_rows - 1 - (uint32_t)(q_len - 1) % tile_rows) / 64 * 64);
}

typedef struct Slot {
    int32_t batch, head, number;
} Slot;

/* `slots` is the schedule's, unless the device has `counted` them. */
SHARED_INLINE Slot slot_at(const Schedule *schedule, uint32_t slots, bool counted, bool transposed,
                           int32_t number) {
    const uint32_t missing = schedule->l2_group_pairs.value - schedule->first_pairs.value;
    const uint32_t padded = number + missing * slots;
    const uint32_t l2_group = min_i32(counted ? quotient(padded / slots, schedule->l2_group_pairs)
                                              : quotient(padded, schedule->l2_group_tiles),
                                      schedule->last_l2_group);
    const uint32_t first_pair = l2_group ? l2_group * schedule->l2_group_pairs.value - missing : 0;
    const Divisor pairs = l2_group == schedule->last_l2_group ? schedule->last_pairs
                          : l2_group                          ? schedule->l2_group_pairs
                                                              : schedule->first_pairs;
    const uint32_t rank = number - first_pair * slots, turn = quotient(rank, pairs);
    const uint32_t pair = first_pair + rank - turn * pairs.value;
    const int32_t major = (int32_t)quotient(pair, schedule->minors),
                  minor = (int32_t)(pair - major * schedule->minors.value);
    const Slot slot = {schedule->batch_minor ? minor : major, schedule->batch_minor ? major : minor,
                       (int32_t)(transposed ? turn : slots - 1 - turn)};
    return slot;
}

/* What a cell, the part of a mask or bias that one tile covers, may hold. */
enum { CELL_VISIBLE = 1, CELL_HIDDEN = 2, CELL_BIASED = 4 };

/* A mask or a bias, as flags for each cell and a bit for each element. Dimensions that the source
 * broadcasts have extent 1, or 32 for keys. Indices are clamped to the extents. */
typedef struct CellMask {
    uint8_t *cells; /* (batch, head, row_cells, key_cells); NULL if there is no source */
    uint32_t *bits; /* (batch, head, row, words), set if visible; only for CELL_HIDDEN cells */
    int32_t extent[4];
    int32_t row_cells, key_cells, words;
} CellMask;

/* The block mask, as a bit for each block. A strip is a row of blocks. */
typedef struct KeptBlocks {
    uint32_t *bits;     /* (batch, head, strip, words); NULL without a block mask */
    uint32_t stride[3]; /* in words; 0 where the block mask broadcasts */
    uint32_t words;     /* in all */
    Divisor rows, keys; /* of a block */
    Divisor tiles;      /* the most key tiles that one overlaps */
} KeptBlocks;

/* A bit for each key of each K/V head, clear if the masks, the bias and the bounds together hide it
 * from every query. Such a key is padding: its rows of K and V may hold NaN. Each sequence starts
 * on a word of its own. Strides count words, and are 0 where the bits would repeat. */
typedef struct SeenKeys {
    uint32_t *bits; /* NULL if no step can meet such a key */
    uint32_t words, head_stride, sequence_stride;
} SeenKeys;

/* Packed keys have the numbers of their query slots, for tiles of 32. */
SHARED_INLINE const uint32_t *seen_words(const SeenKeys *seen, int32_t kv_head, int32_t sequence,
                                         int32_t k_start) {
    return seen->bits +
           (kv_head * seen->head_stride + sequence * seen->sequence_stride + k_start / 32 + 1);
}

/* For the kernels that give each block tiles of one head's queries. */
typedef struct TiledParams {
    Problem problem;
    Scaling scaling;
    Schedule schedule;
    CellMask mask, bias;
    KeptBlocks kept;
    SeenKeys seen;
    bool gathers_cache; /* element by element, as its rows are not aligned vectors of q's dtype */
    /* If not 0, each of the problem's heads stands for so many of the call's, which are the rows of
     * a sequence's one query. The HEAD and ROW of q have then changed places. */
    int32_t packed_heads;
} TiledParams;
