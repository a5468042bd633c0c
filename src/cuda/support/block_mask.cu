/* Prepares a call's BlockMasks and SeenKeys, and clears its counter. A block takes a cell at a
 * time, and a thread a run of 16 keys. */
#include "cuda/support/seen_keys.h"

/* One mask or bias. */
typedef struct Overlay {
    const View *source;
    const BlockMask *result;
    int32_t tile_rows, tile_keys;
    bool all_bits; /* for packed sequences, whose tiles straddle cells */
} Overlay;

enum { RUNS_PER_THREAD = MAX_CELL_ELEMENTS / RUN / BLOCK_MASK_THREADS };

typedef struct Cell {
    int32_t batch, head, first_row, first_key, rows, keys;
} Cell;

DEVICE Cell cell_at(const Overlay *overlay, int64_t number) {
    const BlockMask *s = overlay->result;
    const int64_t strip = number / s->key_cells, matrix = strip / s->row_cells;
    Cell cell;
    cell.batch = (int32_t)(matrix / s->extent[HEAD]);
    cell.head = (int32_t)(matrix % s->extent[HEAD]);
    cell.first_row = (int32_t)(strip % s->row_cells) * overlay->tile_rows;
    cell.first_key = (int32_t)(number % s->key_cells) * overlay->tile_keys;
    cell.rows = min_i32(overlay->tile_rows, s->extent[ROW] - cell.first_row);
    cell.keys = min_i32(overlay->tile_keys, s->extent[COLUMN] - cell.first_key);
    return cell;
}

typedef struct Run {
    int32_t row, key;
} Run;

/* Neighbouring threads take runs that are neighbours in memory. A spare one's row is past the end.
 */
DEVICE Run run_at(const View *source, Cell cell, int32_t round) {
    const int32_t number = round * BLOCK_MASK_THREADS + thread_index(),
                  row_runs = (cell.keys + RUN - 1) / RUN;
    const int32_t row =
        (int32_t)(((float)number + 0.5F) * fast_reciprocal((float)row_runs)); /* exact for so few */
    Run run = {row, (number - row * row_runs) * RUN};
    if (source->stride[ROW] == 1 && source->stride[COLUMN] != 1 && run.row < cell.rows) {
        run.row = number % cell.rows;
        run.key = number / cell.rows * RUN;
    }
    return run;
}

DEVICE void classify_cell(const Overlay *overlay, int64_t number, uint32_t *block_flags) {
    const BlockMask *s = overlay->result;
    const Cell cell = cell_at(overlay, number);
    const View *source = overlay->source;
    const int64_t corner =
        view_index(source, cell.batch, cell.head, cell.first_row, cell.first_key);
    uint32_t runs[RUNS_PER_THREAD] = {0}, flags = 0;
    /* With no branch between them, all of a thread's loads are in flight at once. */
    const bool is_batched =
        source->dtype == RAPT_BOOL && source->stride[COLUMN] == 1 &&
        (((uintptr_t)source->data + corner) | source->stride[ROW] | cell.keys) % RUN == 0;
    UNROLL
    for (int32_t i = 0; is_batched && i < RUNS_PER_THREAD; i++) {
        const Run run = run_at(source, cell, i);
        const int64_t index =
            corner + min_i32(run.row, cell.rows - 1) * source->stride[ROW] + run.key;
        runs[i] = classify_vectors((const Vector *)((const char *)source->data + index), RAPT_BOOL);
    }
    UNROLL
    for (int32_t i = 0; i < RUNS_PER_THREAD; i++) {
        const Run run = run_at(source, cell, i);
        if (run.row >= cell.rows) continue;
        const int32_t count = min_i32(RUN, cell.keys - run.key);
        if (!is_batched)
            runs[i] =
                classify_run(source, corner + view_index(source, 0, 0, run.row, run.key), count);
        if (runs[i]) flags |= CELL_VISIBLE;
        if (~runs[i] & low_bits(count)) flags |= CELL_HIDDEN;
        if (runs[i] & RUN_BIASED) flags |= CELL_BIASED;
    }
    flags = block_or(flags, block_flags);
    if (thread_index() == 0) s->cells[number] = (uint8_t)flags;
    if (!overlay->all_bits && (~flags & (CELL_VISIBLE | CELL_HIDDEN))) return;

    const int64_t first_row =
        ((int64_t)cell.batch * s->extent[HEAD] + cell.head) * s->extent[ROW] + cell.first_row;
    UNROLL
    for (int32_t i = 0; i < RUNS_PER_THREAD; i++) {
        const Run run = run_at(overlay->source, cell, i);
        if (run.row >= cell.rows) continue;
        uint16_t *row_bits = (uint16_t *)(s->bits + (first_row + run.row) * s->words);
        row_bits[(cell.first_key + run.key) / RUN] = (uint16_t)runs[i];
    }
}

/* Attention adds all of a biased cell, so one biased corner saves reading the rest. */
DEVICE bool has_biased_corner(const Overlay *overlay, int64_t number) {
    const View *source = overlay->source;
    if (source->dtype == RAPT_BOOL || overlay->all_bits) return false;
    const Cell cell = cell_at(overlay, number);
    const int64_t corner =
        view_index(source, cell.batch, cell.head, cell.first_row + cell.rows - 1, cell.first_key);
    return classify_element(source, corner, 0) & RUN_BIASED;
}

DEVICE void classify_cells(const Overlay *overlay, int64_t block, int64_t blocks,
                           uint32_t *scratch) {
    const int64_t cells = count_cells(overlay->result);
    for (int64_t first = block; first < cells; first += WARP * blocks) {
        const int64_t own = first + lane_index() * blocks;
        const bool biased = own < cells && has_biased_corner(overlay, own);
        if (biased && warp_index() == 0) overlay->result->cells[own] = CELL_VISIBLE | CELL_BIASED;
        for (uint32_t left = warp_ballot(own < cells && !biased); left;) {
            const int32_t lane = highest_bit(left);
            left ^= 1U << lane;
            classify_cell(overlay, first + lane * blocks, scratch);
        }
    }
}

KERNEL(KERNEL_NAME, BlockMaskParams, BLOCK_MASK_THREADS, 4) {
    const TiledParams *tiled = &params.tiled;
    uint32_t *scratch = (uint32_t *)shared_memory();
    pdl_wait();
    pdl_launch_dependents();
    if (tiled->schedule.counter && block_index() == 0 && thread_index() == 0)
        *tiled->schedule.counter = 0;
    if (block_index() < params.seen_blocks) {
        find_seen_keys(&params.forward, &tiled->seen, params.seen_blocks, scratch);
        return;
    }
    NO_UNROLL
    for (int32_t i = 0; i < 2; i++) {
        const Overlay overlay = {
            i ? &tiled->problem.bias : &tiled->problem.mask, i ? &tiled->bias : &tiled->mask,
            params.tile_rows, params.tile_keys, (tiled->problem.features & FEATURE_OFFSETS) != 0};
        classify_cells(&overlay, block_index() - params.seen_blocks,
                       block_count() - params.seen_blocks, scratch);
    }
}
