/* One pass of the backward pass with mma.sync; see gradient_params.h. A block takes one column
 * slice of one work tile. A head wider than the tiles goes through them V_WIDTH columns at a time.
 */
#include "cuda/common/gradients.h"

enum { WIDENS_E4M3 = false };
#include "cuda/sm80/tiles.h"

typedef struct Shared {
    Vector residents[2][TILE_ROWS * V_PITCH], tiles[2][TILE_KEYS * V_PITCH];
    ColumnStats columns;
    WorkTile work;
} Shared;

static_assert(sizeof(Shared) <=
                  MMA_GRADIENT_SHARED_BYTES(ELEMENT_BYTES, V_WIDTH, TILE_ROWS, TILE_KEYS),
              "");

DEVICE int32_t thread_row(void) { return warp_index() * 16 + lane_index() / 4; }

/* Of the lane's resident row in a transposed problem. */
DEVICE KeyPlace place_of_key(const GradientParams *params, const WorkTile *work) {
    const int32_t row = placed_row(TILE_ROWS);
    const KeyPlace place = {is_padding_row(&params->tiled, work, row) ? -1 : work->sequence.q_batch,
                            work->sequence.q_start + work->first_row + row};
    return place;
}

DEVICE void load_tiles(const GradientParams *params, Shared *shared, Step step,
                       int32_t column_slice, bool with_residents) {
    const Problem *p = &params->tiled.problem;
    const WorkTile *work = &shared->work;
    sync_block();
    UNROLL
    for (int32_t i = 0; i < 2; i++) {
        const int32_t width = i ? p->v_width : p->qk_width;
        const TileCopy resident = {
            shared->residents[i],   TILE_ROWS, V_PITCH, i ? &p->out : &p->q, resident_head(work),
            column_slice * V_WIDTH, width};
        const TileCopy tile = {
            shared->tiles[i],       TILE_KEYS, V_PITCH, i ? &p->v : &p->k, streamed_head(work),
            column_slice * V_WIDTH, width};
        if (with_residents && TRANSPOSED)
            copy_placed_rows(resident, place_of_key(params, work), false);
        if (with_residents && !TRANSPOSED) copy_queries(resident, work);
        copy_keys(tile, &params->tiled, work, step, step.flags & STEP_PADDING);
    }
    if (TRANSPOSED && thread_index() < TILE_KEYS)
        set_column(&shared->columns, thread_index(),
                   stats_of(params, work, step.first_key, thread_index()));
    await_copies();
}

DEVICE void take_step(const GradientParams *params, Shared *shared, Step step, int32_t column_slice,
                      bool first, const RowStats *rows, float *sums) {
    float x[SCORE_COUNT] = {0}, y[SCORE_COUNT] = {0}, uncapped[SCORE_COUNT];
    for (int32_t part = 0; part <= params->column_slices; part++) {
        const bool multiplies = part < params->column_slices;
        if (multiplies || column_slice != params->column_slices - 1)
            load_tiles(params, shared, step, multiplies ? part : column_slice,
                       multiplies && (first || params->column_slices > 1));
        if (!multiplies) break;
        add_row_products(x, 1, shared->residents[0] + warp_index() * 16 * V_PITCH, shared->tiles[0],
                         V_PITCH);
        add_row_products(y, 1, shared->residents[1] + warp_index() * 16 * V_PITCH, shared->tiles[1],
                         V_PITCH);
    }
    GradientStep g = {params, &shared->work, step, thread_row(), false, &shared->columns, rows};
    read_stats(&g);
    centre(y, &g);
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++)
        uncapped[i] = y[i];
    weigh(x, y, &g);
    if (TRANSPOSED && params->d_bias.dtype && column_slice == 0) {
        apply_weights(uncapped, x, &g);
        add_bias_gradient(&g, uncapped);
    }
    apply_weights(y, x, &g);
    add_weighted_rows(sums, VALUE_COUNT, y, 1, shared->tiles[0], V_PITCH, params->forward.precise);
    if (!TRANSPOSED) return;
    keep_weights(x, &g);
    add_weighted_rows(sums + (SUM_COUNT - 1) * VALUE_COUNT, VALUE_COUNT, x, 1, shared->tiles[1],
                      V_PITCH, params->forward.precise);
}

DEVICE void take_work(const GradientParams *params, Shared *shared, int32_t column_slice) {
    const WorkTile *work = &shared->work;
    RowStats rows[2] = {{0}};
    UNROLL
    for (int32_t row = 0; !TRANSPOSED && row < 2; row++)
        rows[row] = stats_of(params, work, work->first_row, thread_row() + 8 * row);
    float sums[SUM_COUNT * VALUE_COUNT] = {0};
    bool first = true;
    for (int32_t heads = TRANSPOSED ? params->split_heads : 1; heads--;) {
        Walk walk = start_split_walk(&params->tiled.problem, work, params->step_splits);
        for (Step step; (step = next_step(&walk, &params->tiled, work)).flags & STEP_LIVE;
             first = false)
            take_step(params, shared, step, column_slice, first, rows, sums);
        sync_block();
        if (heads && thread_index() == 0) shared->work.head++;
        sync_block();
    }
    UNROLL
    for (int32_t i = 0; i < SUM_COUNT; i++)
        store_sums(params, work, thread_row(), column_slice, sums + i * VALUE_COUNT, i);
}

KERNEL(KERNEL_NAME, GradientParams, THREADS, 2) {
    Shared *shared = (Shared *)shared_memory();
    begin_launch(params.runs_beside);
    if (thread_index() == 0)
        find_gradient_work(&params, params.first_work + block_index() / params.column_slices,
                           &shared->work);
    sync_block();
    if (shared->work.first_row < shared->work.sequence.q_len)
        take_work(&params, shared, block_index() % params.column_slices);
    end_launch(params.runs_beside);
}
