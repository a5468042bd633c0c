/* Builds the BlockMask of a mask or a bias. A block takes a cell at a time, and a thread a run of
 * 16 keys. */
#include "cuda/common/params.h"

enum { RUN = 16, RUNS_PER_THREAD = MAX_CELL_ELEMENTS / RUN / BLOCK_MASK_THREADS };
enum { RUN_BIASED = 1 << RUN }; /* above the run's bits */

typedef struct Cell {
    int32_t batch, head, first_row, first_key, rows, keys;
} Cell;

DEVICE Cell cell_at(const BlockMaskParams *params, int64_t number) {
    const BlockMask *s = &params->summary;
    const int64_t strip = number / s->key_cells, matrix = strip / s->row_cells;
    Cell cell;
    cell.batch = (int32_t)(matrix / s->extent[HEAD]);
    cell.head = (int32_t)(matrix % s->extent[HEAD]);
    cell.first_row = (int32_t)(strip % s->row_cells) * params->tile_rows;
    cell.first_key = (int32_t)(number % s->key_cells) * params->tile_keys;
    cell.rows = min_i32(params->tile_rows, s->extent[ROW] - cell.first_row);
    cell.keys = min_i32(params->tile_keys, s->extent[COLUMN] - cell.first_key);
    return cell;
}

/* A bit for each of four bytes that is not 0. */
DEVICE uint32_t nonzero_bytes(uint32_t word) {
    const uint32_t tops = (((word & 0x7f7f7f7f) + 0x7f7f7f7f) | word) & 0x80808080;
    return tops * 0x00204081 >> 28;
}

/* Takes a bias's bits, at the top of a word. */
DEVICE uint32_t classify_bias(uint32_t bits, int32_t dtype, int32_t position) {
    if (bits == (dtype == RAPT_FLOAT16 ? 0xfc000000 : 0xff800000)) return 0;
    return 1U << position | (bits << 1 ? RUN_BIASED : 0);
}

DEVICE uint32_t classify_element(const View *source, int64_t index, int32_t position) {
    if (source->dtype == RAPT_BOOL) return (uint32_t)load_bool(source, index) << position;
    const uint32_t bits = source->dtype == RAPT_FLOAT32
                              ? ((const uint32_t *)source->data)[index]
                              : (uint32_t)((const uint16_t *)source->data)[index] << 16;
    return classify_bias(bits, source->dtype, position);
}

DEVICE uint32_t classify_vectors(const Vector *vectors, int32_t dtype) {
    uint32_t run = 0;
    if (dtype == RAPT_BOOL) {
        const Vector bytes = vectors[0];
        UNROLL
        for (int32_t i = 0; i < 4; i++)
            run |= nonzero_bytes(bytes.word[i]) << 4 * i;
    } else if (dtype == RAPT_FLOAT32) {
        const Vector floats[4] = {vectors[0], vectors[1], vectors[2], vectors[3]};
        UNROLL
        for (int32_t i = 0; i < RUN; i++)
            run |= classify_bias(floats[i / 4].word[i % 4], dtype, i);
    } else {
        const Vector halves[2] = {vectors[0], vectors[1]};
        UNROLL
        for (int32_t i = 0; i < RUN; i++)
            run |= classify_bias(halves[i / 8].word[i / 2 % 4] >> i % 2 * 16 << 16, dtype, i);
    }
    return run;
}

DEVICE uint32_t classify_run(const View *source, int64_t index, int32_t count) {
    const char *start = (const char *)source->data + index * dtype_bytes(source->dtype);
    if (count == RUN && source->stride[COLUMN] == 1 && (uintptr_t)start % sizeof(Vector) == 0)
        return classify_vectors((const Vector *)start, source->dtype);
    uint32_t run = 0;
    UNROLL
    for (int32_t i = 0; i < RUN; i++)
        if (i < count) run |= classify_element(source, index + i * source->stride[COLUMN], i);
    return run;
}

typedef struct Run {
    int32_t row, key;
} Run;

/* Neighbouring threads take runs that are neighbours in memory. A spare one's row is past the end.
 */
DEVICE Run run_at(const View *source, Cell cell, int32_t round) {
    const int32_t number = round * BLOCK_MASK_THREADS + thread_index(),
                  row_runs = (cell.keys + RUN - 1) / RUN;
    Run run = {number / row_runs, number % row_runs * RUN};
    if (source->stride[ROW] == 1 && run.row < cell.rows) {
        run.row = number % cell.rows;
        run.key = number / cell.rows * RUN;
    }
    return run;
}

DEVICE void classify_cell(const BlockMaskParams *params, int64_t number, uint32_t *block_flags) {
    const BlockMask *s = &params->summary;
    const Cell cell = cell_at(params, number);
    uint32_t runs[RUNS_PER_THREAD] = {0}, flags = 0;
    if (thread_index() == 0) *block_flags = 0;
    sync_block();
    UNROLL
    for (int32_t i = 0; i < RUNS_PER_THREAD; i++) {
        const Run run = run_at(&params->source, cell, i);
        const int32_t row = run.row, key = run.key;
        if (row >= cell.rows) continue;
        const int32_t count = min_i32(RUN, cell.keys - key);
        const int64_t index = view_index(&params->source, cell.batch, cell.head,
                                         cell.first_row + row, cell.first_key + key);
        runs[i] = classify_run(&params->source, index, count);
        if (runs[i]) flags |= CELL_VISIBLE;
        if (~runs[i] & low_bits(count)) flags |= CELL_HIDDEN;
        if (runs[i] & RUN_BIASED) flags |= CELL_BIASED;
    }
    UNROLL
    for (int32_t mask = WARP / 2; mask; mask /= 2)
        flags |= shuffle_xor(flags, mask);
    if (thread_index() % WARP == 0) atomic_or(block_flags, flags);
    sync_block();
    flags = *block_flags;
    sync_block();
    if (thread_index() == 0) s->cells[number] = (uint8_t)flags;
    if (!params->all_bits && (~flags & (CELL_VISIBLE | CELL_HIDDEN))) return;

    const int64_t first_row =
        ((int64_t)cell.batch * s->extent[HEAD] + cell.head) * s->extent[ROW] + cell.first_row;
    UNROLL
    for (int32_t i = 0; i < RUNS_PER_THREAD; i++) {
        const Run run = run_at(&params->source, cell, i);
        if (run.row >= cell.rows) continue;
        uint16_t *row_bits = (uint16_t *)(s->bits + (first_row + run.row) * s->words);
        row_bits[(cell.first_key + run.key) / RUN] = (uint16_t)runs[i];
    }
}

/* Attention adds all of a biased cell, so one biased corner saves reading the rest. A bias shared
 * by all queries is always read, even transposed, because its bits say which keys are padding. */
DEVICE bool has_biased_corner(const BlockMaskParams *params, int64_t number) {
    const View *source = &params->source;
    if (source->dtype == RAPT_BOOL || !source->stride[ROW] || !source->stride[COLUMN] ||
        params->all_bits)
        return false;
    const Cell cell = cell_at(params, number);
    const int64_t corner =
        view_index(source, cell.batch, cell.head, cell.first_row + cell.rows - 1, cell.first_key);
    return classify_element(source, corner, 0) & RUN_BIASED;
}

KERNEL(KERNEL_NAME, BlockMaskParams, BLOCK_MASK_THREADS, 4) {
    const BlockMask *s = &params.summary;
    const int64_t cells = (int64_t)s->extent[BATCH] * s->extent[HEAD] * s->row_cells * s->key_cells;
    const int64_t stride = block_count();
    pdl_wait();
    pdl_launch_dependents();
    if (params.counter && block_index() == 0 && thread_index() == 0) *params.counter = 0;
    for (int64_t first = block_index(); first < cells; first += WARP * stride) {
        const int64_t own = first + thread_index() % WARP * stride;
        const bool biased = own < cells && has_biased_corner(&params, own);
        if (biased && thread_index() < WARP) s->cells[own] = CELL_VISIBLE | CELL_BIASED;
        for (uint32_t left = warp_ballot(own < cells && !biased); left;) {
            const int32_t lane = highest_bit(left);
            left ^= 1U << lane;
            classify_cell(&params, first + lane * stride, (uint32_t *)shared_memory());
        }
    }
}
