/* Attention with mma.sync, for any GPU from sm_80 on. A block takes one work tile, and V_WIDTH of
 * its output columns. V loads during Q K^T, and the next K during P V. */
#include "cuda/common/epilogue.h"

enum { WIDENS_E4M3 = SCORE_MODS && ELEMENT_BYTES == 2 };
#include "cuda/sm80/tiles.h"

enum { ROW_BLOCKS = TILE_ROWS / 16 / (THREADS / WARP) };

typedef struct Shared {
    Vector q[TILE_ROWS * QK_PITCH], k[TILE_KEYS * QK_PITCH], v[TILE_KEYS * V_PITCH];
    WorkTile work;
} Shared;

static_assert(sizeof(Shared) ==
                  MMA_SHARED_BYTES(ELEMENT_BYTES, QK_WIDTH, V_WIDTH, TILE_ROWS, TILE_KEYS),
              "");

DEVICE int32_t thread_row(int32_t row_block) {
    return (warp_index() * ROW_BLOCKS + row_block) * 16 + lane_index() / 4;
}

DEVICE void copy_q_and_k(const TiledParams *params, Shared *shared, Step step, int32_t column,
                         bool with_q, bool placed) {
    const Problem *p = &params->problem;
    const WorkTile *work = &shared->work;
    const QueryPlace place = place_queries(params, work);
    const int32_t rows =
        has_packed_heads(params) ? params->packed_heads : work->sequence.q_len - work->first_row;
    const TileCopy q = {shared->q, TILE_ROWS, QK_PITCH, &p->q, place.head, column, p->qk_width};
    const TileCopy k = {shared->k, TILE_KEYS, QK_PITCH, &p->k, work->kv_head, column, p->qk_width};
    if (with_q) copy_even_rows(q, work->sequence.q_batch, place.row, rows);
    copy_keys(k, params, work, step, placed);
}

/* A head wider than the tiles goes through them in pieces. */
DEVICE void score_tile(float *scores, const TiledParams *params, Shared *shared, Step step,
                       bool placed) {
    UNROLL
    for (int32_t i = 0; i < ROW_BLOCKS * SCORE_COUNT; i++)
        scores[i] = 0;
    for (int32_t column = QK_WIDTH;; column += QK_WIDTH) {
        add_row_products(scores, ROW_BLOCKS, shared->q + warp_index() * ROW_BLOCKS * 16 * QK_PITCH,
                         shared->k, QK_PITCH);
        await_copies();
        if (!TAKES_ANY_WIDTH || column >= params->problem.qk_width) return;
        copy_q_and_k(params, shared, step, column, true, placed);
        await_copies();
    }
}

typedef struct Progress {
    float values[ROW_BLOCKS * VALUE_COUNT];
    Totals totals[2];
    Walk walk;
    Step step;
} Progress;

DEVICE void take_step(Progress *own, const TiledParams *params, Shared *shared,
                      int32_t first_column, bool placed) {
    const Problem *p = &params->problem;
    const WorkTile *work = &shared->work;
    const Step step = own->step;
    const TileCopy v = {shared->v,     TILE_KEYS,    V_PITCH,   &p->v,
                        work->kv_head, first_column, p->v_width};
    const float log2_unit = params->scaling.log2_unit;
    float scores[ROW_BLOCKS * SCORE_COUNT];
    await_copies();
    copy_keys(v, params, work, step, placed || step.flags & STEP_PADDING);
    score_tile(scores, params, shared, step, placed);
    own->step = next_step(&own->walk, params, work);
    if (own->step.flags & STEP_LIVE)
        copy_q_and_k(params, shared, own->step, 0, TAKES_ANY_WIDTH && p->qk_width > QK_WIDTH,
                     placed);
    UNROLL
    for (int32_t r = 0; r < ROW_BLOCKS; r++) {
        float *rows = scores + r * SCORE_COUNT;
        const ScoreTile tile = score_tile_of(work, step, thread_row(r));
        if (holds_e4m3(&p->k))
            scale_scores(rows, cache_scale(p, &p->k_scale, work->sequence_index, work->kv_head));
        if (SCORE_MODS) apply_score_mods(rows, NULL, p, &params->scaling, &tile);
        mask_scores(rows, params, work, step, thread_row(r));
        weigh_scores(rows, own->values + r * VALUE_COUNT, &own->totals[r],
                     settle_maxima(&own->totals[r], rows, log2_unit), log2_unit);
        if (SCORE_MODS && p->dropout_threshold) apply_dropout(rows, p, &tile);
    }
    add_weighted_rows(own->values, VALUE_COUNT, scores, ROW_BLOCKS, shared->v, V_PITCH, p->precise);
}

KERNEL(KERNEL_NAME, TiledParams, THREADS, 2) {
    const Problem *p = &params.problem;
    Shared *shared = (Shared *)shared_memory();
    const WorkTile *work = &shared->work;
    const int32_t column_slices =
        TAKES_ANY_WIDTH ? max_i32((p->v_width + V_WIDTH - 1) / V_WIDTH, 1) : 1;
    const int32_t first_column = block_index() % column_slices * V_WIDTH;
    const bool placed = p->pages.dtype || params.gathers_cache;
    pdl_wait();
    if (!share_work(&params, block_index() / column_slices, &shared->work)) return;

    Progress own = {{0}, {no_totals(), no_totals()}, start_walk(p, work)};
    own.step = next_step(&own.walk, &params, work);
    copy_q_and_k(&params, shared, own.step, 0, true, placed);
    while (own.step.flags & STEP_LIVE) {
        /* Knowing all this, the compiler leaves a loop with no rare code to jump over. */
        while (!SCORE_MODS && !placed && own.step.flags == STEP_LIVE && own.walk.unvisited)
            take_step(&own, &params, shared, first_column, false);
        take_step(&own, &params, shared, first_column, placed);
    }
    await_copies();
    if (holds_e4m3(&p->v)) {
        const float scale = cache_scale(p, &p->v_scale, work->sequence_index, work->kv_head);
        UNROLL
        for (int32_t i = 0; i < ROW_BLOCKS * VALUE_COUNT; i++)
            own.values[i] *= scale;
    }
    UNROLL
    for (int32_t i = 0; i < 2 * ROW_BLOCKS; i++)
        store_row(p, &work->sequence, result_row(&params, work, thread_row(i / 2) + i % 2 * 8),
                  first_column, own.values + i / 2 * VALUE_COUNT, i % 2,
                  row_total(&own.totals[i / 2], i % 2), params.scaling.unit);
}
