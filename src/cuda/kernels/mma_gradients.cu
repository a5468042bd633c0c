/* One pass of the backward pass with mma.sync; see gradient_params.h. A block takes one piece of
 * one item. A head wider than the tiles goes through them V_WIDTH columns at a time. */
#include "cuda/kernels/gradients.h"
#include "cuda/kernels/mma_tiles.h"

typedef struct Shared {
    Vector residents[2][TILE_ROWS * V_PITCH], tiles[2][TILE_KEYS * V_PITCH];
    ColumnFacts columns;
    Item item;
} Shared;

static_assert(sizeof(Shared) <=
                  MMA_GRADIENT_SHARED_BYTES(ELEMENT_BYTES, V_WIDTH, TILE_ROWS, TILE_KEYS),
              "");

DEVICE int32_t thread_row(void) { return warp_index() * 16 + lane_index() / 4; }

DEVICE void load_tiles(const GradientParams *params, Shared *shared, Step step, int32_t piece,
                       bool with_residents) {
    const Problem *p = &params->tiled.problem;
    const Item *item = &shared->item;
    sync_block();
    UNROLL
    for (int32_t i = 0; i < 2; i++) {
        const int32_t width = i ? p->v_width : p->qk_width;
        const TileCopy resident = {
            shared->residents[i], TILE_ROWS,       V_PITCH, i ? &p->out : &p->q,
            resident_head(item),  piece * V_WIDTH, width};
        const TileCopy tile = {shared->tiles[i],    TILE_KEYS,       V_PITCH, i ? &p->v : &p->k,
                               streamed_head(item), piece * V_WIDTH, width};
        if (with_residents) copy_queries(resident, item);
        copy_keys(tile, &params->tiled, item, step, true);
    }
    if (TRANSPOSED && thread_index() < TILE_KEYS)
        set_column(&shared->columns, thread_index(),
                   facts_of(params, item, step.first_key, thread_index()));
    await_copies();
}

/* One thread adds to each element, in order, unless it is shared with other items. */
DEVICE void add_bias_gradient(const GradientStep *g, const float *d_logits) {
    const View *d_bias = &g->params->d_bias;
    const Sequence *s = &g->item->sequence;
    const int64_t stride = opaque(d_bias->stride[COLUMN]);
    UNROLL
    for (int32_t row = 0; row < 2; row++) {
        const Row own = item_row(g->item, g->first_row + 8 * row);
        float *first = (float *)d_bias->data +
                       view_index(d_bias, s->k_batch, own.head, s->q_start + own.position,
                                  (int64_t)s->k_start + g->step.first_key + quad_column());
        float sum = 0;
        UNROLL
        for (int32_t i = 2 * row; i < SCORE_COUNT; i += i % 2 * 2 + 1) {
            sum += d_logits[i];
            if (stride && own.real && d_logits[i] != 0 &&
                column_of(i) < s->k_len - g->step.first_key - quad_column())
                atomic_add_float(first + column_of(i) * stride, d_logits[i]);
        }
        sum = quad_sum(sum);
        if (!stride && own.real && quad_column() == 0) atomic_add_float(first, sum);
    }
}

DEVICE void take_step(const GradientParams *params, Shared *shared, Step step, int32_t piece,
                      bool first, const QueryFacts *rows, float *sums) {
    float x[SCORE_COUNT] = {0}, y[SCORE_COUNT] = {0}, uncapped[SCORE_COUNT];
    for (int32_t part = 0; part <= params->pieces; part++) {
        const bool multiplies = part < params->pieces;
        if (multiplies || piece != params->pieces - 1)
            load_tiles(params, shared, step, multiplies ? part : piece,
                       multiplies && (first || params->pieces > 1));
        if (!multiplies) break;
        add_row_products(x, 1, shared->residents[0] + warp_index() * 16 * V_PITCH, shared->tiles[0],
                         V_PITCH);
        add_row_products(y, 1, shared->residents[1] + warp_index() * 16 * V_PITCH, shared->tiles[1],
                         V_PITCH);
    }
    GradientStep g = {params, &shared->item, step, thread_row(), false, &shared->columns, rows};
    read_facts(&g);
    centre(y, &g);
    UNROLL
    for (int32_t i = 0; i < SCORE_COUNT; i++)
        uncapped[i] = y[i];
    weigh(x, y, &g);
    if (TRANSPOSED && params->d_bias.dtype && piece == 0) {
        apply_weights(uncapped, x, &g);
        add_bias_gradient(&g, uncapped);
    }
    apply_weights(y, x, &g);
    add_weighted_rows(sums, VALUE_COUNT, y, 1, shared->tiles[0], V_PITCH, false);
    if (!TRANSPOSED) return;
    keep_weights(x, &g);
    add_weighted_rows(sums + (SUM_COUNT - 1) * VALUE_COUNT, VALUE_COUNT, x, 1, shared->tiles[1],
                      V_PITCH, false);
}

KERNEL(KERNEL_NAME, GradientParams, THREADS, 2) {
    Shared *shared = (Shared *)shared_memory();
    const Item *item = &shared->item;
    const int32_t piece = block_index() % params.pieces;
    await_previous_kernel();
    if (thread_index() == 0)
        find_gradient_item(&params, params.first_item + block_index() / params.pieces,
                           &shared->item);
    sync_block();
    if (item->first_row >= item->sequence.q_len) return;

    QueryFacts rows[2] = {{0}};
    UNROLL
    for (int32_t row = 0; !TRANSPOSED && row < 2; row++)
        rows[row] = facts_of(&params, item, item->first_row, thread_row() + 8 * row);
    float sums[SUM_COUNT * VALUE_COUNT] = {0};
    bool first = true;
    for (int32_t heads = TRANSPOSED ? params.forward.group : 1; heads--;) {
        Walk walk = start_walk(&params.tiled.problem, item);
        for (Step step; (step = next_step(&walk, &params.tiled, item)).flags & STEP_LIVE;
             first = false)
            take_step(&params, shared, step, piece, first, rows, sums);
        sync_block();
        if (heads && thread_index() == 0) shared->item.head++;
        sync_block();
    }
    UNROLL
    for (int32_t i = 0; i < SUM_COUNT; i++)
        store_sums(&params, item, thread_row(), piece, sums + i * VALUE_COUNT, i);
}
