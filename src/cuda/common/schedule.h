/* From a work tile's number to its sequence, head and rows. */
#pragma once

#include "cuda/common/scores.h"

typedef struct WorkTile {
    Sequence sequence;
    int32_t sequence_index, head, kv_head, first_row;
    int32_t kv_split; /* its number among splits; in a forward pass, negative if it is whole */
} WorkTile;

/* A step is one key tile of one work tile. */
enum {
    STEP_LIVE = 1,      /* some query may see some key */
    STEP_EDGE = 2,      /* a length, the diagonal or the window crosses the tile */
    STEP_MASK_BITS = 4, /* a mask hides part of it, as the STEP_BY flags tell */
    STEP_BIAS_BITS = 8, /* so does the bias */
    STEP_BIASED = 16,   /* the bias must be added */
    STEP_PADDING = 32,  /* V has rows that no query sees, and that may hold NaN */
    STEP_FIRST = 64,
    STEP_LAST = 128,
    STEP_STOP = 256,           /* not a tile: the block has no more work */
    STEP_UNSEEN = 512,         /* SeenKeys tells which rows are padding */
    STEP_BY_CELLS = 1 << 10,   /* the mask's bits */
    STEP_BY_PATTERN = 1 << 11, /* one partial block's bits, from word `detail` of partial_bits on */
    STEP_BY_QUARTERS = 1 << 12, /* up to four whole blocks; see kept_blocks.h */
    STEP_BY_BLOCKS = 1 << 13,   /* any other blocks, which each thread looks up */
};

typedef struct Step {
    alignas(16) int32_t first_key;
    uint32_t flags, detail;
} Step;

/* Lane 0 sets the work tile's heads. */
DEVICE Slot find_slot(const Schedule *schedule, uint32_t slots, bool counted, int32_t number,
                      WorkTile *work) {
    const Slot slot = slot_at(schedule, slots, counted, TRANSPOSED, number);
    if (lane_index() == 0)
        work->head = slot.head, work->kv_head = (int32_t)quotient(slot.head, schedule->group);
    return slot;
}

DEVICE bool set_query_tile(const Problem *p, QueryTile tile, WorkTile *work) {
    work->sequence_index = tile.sequence;
    work->first_row = tile.first_row;
    work->sequence = sequence_at(p, tile.sequence);
    return tile.first_row < work->sequence.q_len;
}

enum { TAKES_BLOCKS = BLOCKS || ALL_MODS };

/* Returns false for an unused slot. */
DEVICE bool find_work(const TiledParams *params, int32_t number, WorkTile *work) {
    const Problem *p = &params->problem;
    const Schedule *schedule = &params->schedule;
    if (TAKES_BLOCKS && schedule->order && number >= schedule->first_reordered)
        number = schedule->order[number - schedule->first_reordered];
    const Slot slot = find_slot(schedule, schedule->slots, false, number, work);
    if (is_ragged(p))
        return set_query_tile(p, query_tile_at(p, slot.batch, slot.number, TILE_ROWS), work);
    /* The same, without the jumps that delay a block's start. */
    work->sequence_index = slot.batch;
    work->first_row = slot.number * TILE_ROWS;
    work->sequence = whole_sequence(p, slot.batch);
    return true;
}

DEVICE int32_t last_row_of(const WorkTile *work) {
    return work->first_row + min_i32(TILE_ROWS, work->sequence.q_len - work->first_row) - 1;
}

DEVICE Row work_row(const WorkTile *work, int32_t row_in_tile) {
    const bool real = row_in_tile < work->sequence.q_len - work->first_row;
    const Row row = {real ? work->first_row + row_in_tile : work->sequence.q_len - 1, work->head,
                     real};
    return row;
}

DEVICE bool has_packed_heads(const TiledParams *params) { return ALL_MODS && params->packed_heads; }

/* Where the work tile's queries start in the problem's q. */
typedef struct QueryPlace {
    int32_t head, row;
} QueryPlace;

DEVICE QueryPlace place_queries(const TiledParams *params, const WorkTile *work) {
    const QueryPlace usual = {work->head, work->sequence.q_start + work->first_row};
    const QueryPlace packed = {usual.row, work->head * params->packed_heads};
    return has_packed_heads(params) ? packed : usual;
}

DEVICE Row result_row(const TiledParams *params, const WorkTile *work, int32_t row_in_tile) {
    if (!has_packed_heads(params)) return work_row(work, row_in_tile);
    const int32_t real = min_i32(row_in_tile, params->packed_heads - 1);
    const Row row = {0, work->head * params->packed_heads + real, real == row_in_tile};
    return row;
}

/* `first_row` is the thread's. */
DEVICE ScoreTile score_tile_of(const WorkTile *work, Step step, int32_t first_row) {
    const ScoreTile tile = {&work->sequence,
                            work->sequence_index,
                            step.first_key,
                            {work_row(work, first_row), work_row(work, first_row + 8)},
                            (step.flags & STEP_BIASED) != 0};
    return tile;
}
