/* Prepares a call's CellMasks, KeptBlocks and SeenKeys, and its schedule's counter and order. A
 * thread block takes a cell at a time, and a thread a run of 16 keys. The code for a block mask
 * would cost other calls 2 us, so it is only in a second kernel, with BLOCKS. */
#include "cuda/support/seen_keys.h"
#include "cuda/support/tile_order.h"

/* One mask or bias. */
typedef struct Overlay {
    const View *source;
    const CellMask *result;
    int32_t tile_rows, tile_keys;
    bool all_bits; /* for packed sequences, whose tiles straddle cells */
} Overlay;

typedef struct Cell {
    int32_t batch, head, first_row, first_key, rows, keys;
} Cell;

DEVICE Cell cell_at(const Overlay *overlay, int64_t number) {
    const CellMask *s = overlay->result;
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

/* Neighbouring threads take runs that are neighbours in memory. */
DEVICE Run run_at(const View *source, Cell cell, int32_t number) {
    const bool by_column = source->stride[ROW] == 1 && source->stride[COLUMN] != 1;
    const int32_t minors = by_column ? cell.rows : (cell.keys + RUN - 1) / RUN;
    const int32_t major = (int32_t)(((float)number + 0.5F) *
                                    fast_reciprocal((float)minors)), /* exact for so few */
        minor = number - major * minors;
    const Run run = {by_column ? minor : major, (by_column ? major : minor) * RUN};
    return run;
}

/* The loops stay rolled: the launch is short, and its code comes from a cold cache. */
DEVICE void classify_cell(const Overlay *overlay, int64_t number, uint32_t *scratch) {
    const CellMask *s = overlay->result;
    const Cell cell = cell_at(overlay, number);
    const View *source = overlay->source;
    const int64_t corner =
        view_index(source, cell.batch, cell.head, cell.first_row, cell.first_key);
    const int32_t runs = cell.rows * ((cell.keys + RUN - 1) / RUN);
    uint16_t *run_bits = (uint16_t *)(scratch + 1);
    uint32_t flags = 0;
    NO_UNROLL
    for (int32_t i = MASK_THREADS + thread_index(); i < runs; i += MASK_THREADS) {
        const Run run = run_at(source, cell, i);
        prefetch_line(address_of(source, corner + view_index(source, 0, 0, run.row, run.key)));
    }
    NO_UNROLL
    for (int32_t i = thread_index(); i < runs; i += MASK_THREADS) {
        const Run run = run_at(source, cell, i);
        const int32_t count = min_i32(RUN, cell.keys - run.key);
        const uint32_t bits =
            classify_run(source, corner + view_index(source, 0, 0, run.row, run.key), count);
        run_bits[i] = (uint16_t)bits;
        if (bits) flags |= CELL_VISIBLE;
        if (~bits & low_bits(count)) flags |= CELL_HIDDEN;
        if (bits & RUN_BIASED) flags |= CELL_BIASED;
    }
    flags = block_or(flags, scratch);
    if (thread_index() == 0) s->cells[number] = (uint8_t)flags;
    if (!overlay->all_bits && (~flags & (CELL_VISIBLE | CELL_HIDDEN))) return;

    const int64_t first_row =
        ((int64_t)cell.batch * s->extent[HEAD] + cell.head) * s->extent[ROW] + cell.first_row;
    NO_UNROLL
    for (int32_t i = thread_index(); i < runs; i += MASK_THREADS) {
        const Run run = run_at(source, cell, i);
        uint16_t *row_bits = (uint16_t *)(s->bits + (first_row + run.row) * s->words);
        row_bits[(cell.first_key + run.key) / RUN] = run_bits[i];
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

/* A thread packs a word at a time. Neighbours take blocks that are neighbours in memory. */
DEVICE void pack_kept_blocks(const TiledParams *tiled, uint32_t block, uint32_t blocks) {
    const KeptBlocks *kept = &tiled->kept;
    const Problem *p = &tiled->problem;
    const View *source = &p->block_mask;
    const uint32_t columns = quotient(p->k_len - 1, kept->keys) + 1, words = (columns + 31) / 32;
    const uint32_t strips = kept->stride[ROW] ? quotient(p->q_len - 1, kept->rows) + 1 : 1;
    const bool by_column = source->stride[ROW] == 1;
    for (uint32_t i = block * MASK_THREADS + thread_index(); i < kept->words;
         i += blocks * MASK_THREADS) {
        const uint32_t own = i % (strips * words), first = i - own;
        const uint32_t strip = by_column ? own % strips : own / words,
                       word = by_column ? own / strips : own % words;
        const uint32_t batch = kept->stride[BATCH] ? first / kept->stride[BATCH] : 0,
                       head = (first - batch * kept->stride[BATCH]) / (strips * words);
        uint32_t bits = 0;
        NO_UNROLL
        for (uint32_t column = 32 * word; column < columns && column / 32 == word; column += RUN)
            bits |= classify_run(source, view_index(source, batch, head, strip, column),
                                 min_i32(RUN, (int32_t)(columns - column)))
                    << column % 32;
        kept->bits[first + strip * words + word] = bits;
    }
}

KERNEL(KERNEL_NAME, MaskParams, MASK_THREADS, 4) {
    const TiledParams *tiled = &params.tiled;
    uint32_t *scratch = (uint32_t *)shared_memory();
    begin_launch(params.runs_beside);
    if (tiled->schedule.counter && block_index() == 0 && thread_index() == 0)
        *tiled->schedule.counter = 0;
    const int32_t first_packer = params.seen_blocks + params.order_blocks;
    const int32_t packer = block_index() - first_packer, packers = block_count() - first_packer;
    if (block_index() < params.seen_blocks)
        find_seen_keys(&params.forward, &tiled->seen, params.seen_blocks, scratch);
    else if (BLOCKS && packer < 0)
        order_work_tiles(&params, block_index() - params.seen_blocks);
    else if (BLOCKS && tiled->kept.bits)
        pack_kept_blocks(tiled, packer, packers);
    NO_UNROLL
    for (int32_t i = 0; i < 2 && packer >= 0; i++) {
        const Overlay overlay = {
            i ? &tiled->problem.bias : &tiled->problem.mask, i ? &tiled->bias : &tiled->mask,
            params.tile_rows, params.tile_keys, (tiled->problem.features & FEATURE_OFFSETS) != 0};
        classify_cells(&overlay, packer, packers, scratch);
    }
    end_launch(params.runs_beside);
}
