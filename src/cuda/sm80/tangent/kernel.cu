/* The tangent pass with mma.sync, for any GPU from sm_80 on; see tangent_params.h. A block takes
 * one work tile, and V_WIDTH of its columns. V and t_v load during X and Y, and the next K and t_k
 * during the sums. The products of an absent tangent are left out. */
#include "cuda/common/tangents.h"
#include "cuda/sm80/tangent/params.h"

enum { WIDENS_E4M3 = false };
#include "cuda/sm80/tiles.h"

/* Each pair is a tensor's tile and its tangent's. */
typedef struct Shared {
    Vector q[2][TILE_ROWS * V_PITCH], k[2][TILE_KEYS * V_PITCH], v[2][TILE_KEYS * V_PITCH];
    WorkTile work;
} Shared;

static_assert(sizeof(Shared) <= TANGENT_SHARED_BYTES(ELEMENT_BYTES, V_WIDTH, TILE_ROWS, TILE_KEYS),
              "");

enum { IS_SLICED = V_WIDTH * ELEMENT_BYTES == SLICED_ROW_BYTES };

DEVICE bool has_qk_pieces(const Problem *p) { return IS_SLICED && p->qk_width > QK_WIDTH; }

DEVICE void copy_q_and_k(const TangentParams *params, Shared *shared, Step step, int32_t column,
                         bool with_q) {
    const WorkTile *work = &shared->work;
    UNROLL
    for (int32_t side = 0; side < 2; side++) {
        const Problem *p = side ? &params->tangents : &params->tiled.problem;
        const TileCopy q = {shared->q[side], TILE_ROWS, V_PITCH,    &p->q,
                            work->head,      column,    p->qk_width};
        const TileCopy k = {shared->k[side], TILE_KEYS, V_PITCH,    &p->k,
                            work->kv_head,   column,    p->qk_width};
        if (with_q && p->q.dtype) copy_queries(q, work);
        if (p->k.dtype) copy_keys(k, &params->tiled, work, step, false);
    }
}

DEVICE void copy_values(const TangentParams *params, Shared *shared, Step step,
                        int32_t first_column) {
    UNROLL
    for (int32_t side = 0; side < 2; side++) {
        const Problem *p = side ? &params->tangents : &params->tiled.problem;
        const TileCopy v = {shared->v[side],      TILE_KEYS,    V_PITCH,   &p->v,
                            shared->work.kv_head, first_column, p->v_width};
        if (p->v.dtype)
            copy_keys(v, &params->tiled, &shared->work, step, step.flags & STEP_PADDING);
    }
}

/* A head wider than the tiles goes through them in pieces. */
DEVICE void add_products(float *x, float *y, const TangentParams *params, Shared *shared,
                         Step step) {
    const Problem *t = &params->tangents;
    const int32_t own = warp_index() * 16 * V_PITCH;
    for (int32_t column = QK_WIDTH;; column += QK_WIDTH) {
        add_row_products(x, 1, shared->q[0] + own, shared->k[0], V_PITCH);
        NO_UNROLL
        for (int32_t side = 0; side < 2; side++)
            if (side ? t->q.dtype : t->k.dtype)
                add_row_products(y, 1, shared->q[side] + own, shared->k[1 - side], V_PITCH);
        await_copies();
        if (!has_qk_pieces(t) || column >= t->qk_width) return;
        copy_q_and_k(params, shared, step, column, true);
        await_copies();
    }
}

KERNEL(KERNEL_NAME, TangentParams, THREADS, 2) {
    const TiledParams *tiled = &params.tiled;
    const Problem *p = &tiled->problem;
    Shared *shared = (Shared *)shared_memory();
    const WorkTile *work = &shared->work;
    const int32_t column_slices = IS_SLICED ? count_column_slices(p, V_WIDTH) : 1;
    const int32_t first_column = block_index() % column_slices * V_WIDTH;
    pdl_wait();
    if (!share_work(tiled, block_index() / column_slices, &shared->work)) return;

    Walk walk = start_walk(p, work);
    Step next = next_step(&walk, tiled, work);
    if (next.flags & STEP_LIVE) copy_q_and_k(&params, shared, next, 0, true);
    TangentRows rows = open_rows(p, work, warp_index() * 16 + lane_index() / 4);
    float sums[VALUE_COUNT] = {0};
    while (next.flags & STEP_LIVE) {
        const Step step = next;
        const StagedBias unstaged = {false, NULL};
        float x[SCORE_COUNT] = {0}, y[SCORE_COUNT] = {0};
        await_copies();
        copy_values(&params, shared, step, first_column);
        add_products(x, y, &params, shared, step);
        next = next_step(&walk, tiled, work);
        if (next.flags & STEP_LIVE) copy_q_and_k(&params, shared, next, 0, has_qk_pieces(p));
        weigh(x, y, tiled, &rows, step, unstaged);
        shape_tangents(y, &params, &rows, step, unstaged);
        weigh_tangents(x, y, p, &rows, step);
        add_weighted_rows(sums, VALUE_COUNT, y, 1, shared->v[0], V_PITCH, p->precise);
        if (params.tangents.v.dtype)
            add_weighted_rows(sums, VALUE_COUNT, x, 1, shared->v[1], V_PITCH, p->precise);
    }
    finish_t_lse(&params, &rows, first_column == 0);
    take_off_outputs(sums, p, &rows, first_column);
    store_t_out(sums, &params.tangents, &rows, first_column);
}
