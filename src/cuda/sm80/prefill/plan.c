/* Plans the mma backend. */
#include "cuda/common/costs.h"
#include "cuda/sm80/params.h"
#include "cuda/support/repack.h"
#include "cuda/support/tiling.h"

#define SERVED(scores)                                                                     \
    (FEATURE_MASK | BLOCKS_IF(FEATURES_OF_##scores) | FEATURE_EMPTY_QK | FEATURE_EMPTY_V | \
     (FEATURES_OF_##scores ? FEATURE_FP8_KV : 0))
#define MOST_WIDTH(element, qk_width, width) \
    (BYTES_OF_##element * (qk_width) == MMA_WIDEST_ROW_BYTES ? MAX_WIDTH : (width))
#define MOST_WIDTHS(element, qk_width, v_width) \
    MOST_WIDTH(element, qk_width, qk_width), MOST_WIDTH(element, qk_width, v_width)
static const Variant variants[] = {
#include "cuda/sm80/prefill/variants.h"
    {0}};

static int64_t count_column_slices(const Problem *p, const Variant *v) {
    return ceil_div(max_i32(p->v_width, 1), v->v_width);
}

static int32_t offer(const Request *r, const Variant *v, Candidate *offers) {
    const Problem *p = &r->problem;
    if (p->batch_invariant && v->rows > 64) return 0;
    const Load load = rapt_estimate_load(p, v->rows, v->keys);
    const double passes = (double)ceil_div(max_i32(p->qk_width, 1), v->qk_width);
    const double gathering = p->features & FEATURE_FP8_KV ? 8 : 1;
    offers->time = gathering * raggedness(p) *
                       rapt_estimate_time(&r->device.costs->mma[p->q.dtype == RAPT_FLOAT32], r, v,
                                          (Load){load.tiles * (double)count_column_slices(p, v),
                                                 load.most * passes, load.mean * passes}) +
                   has_overlay(p) * r->device.costs->preparing +
                   spare_blocks_time(p, count_work_tiles(p, v->rows), load.tiles);
    return 1;
}

static rapt_status attend(void *params, const Launch *launch, const Run *run) {
    rapt_bind_tiled(run, params);
    return launch_bound(launch, run, params);
}

static void lay_out(const Request *r, const Candidate *chosen, Plan *plan) {
    const Problem *p = &r->problem;
    const Variant *v = chosen->variant;
    TiledParams params = {*p, scaling_of(p, has_score_mods(v))};
    params.gathers_cache = rapt_make_readable_or_gather(plan, r, v, &params.problem);
    rapt_schedule_forward(&params, r, v);
    rapt_add_block_masks(plan, &params, r, v);
    rapt_add_launch(plan,
                    launch_of(v, attend, params.schedule.work_tiles * count_column_slices(p, v),
                              MMA_THREADS,
                              MMA_SHARED_BYTES(dtype_bytes(p->q.dtype), v->qk_width, v->v_width,
                                               v->rows, v->keys)),
                    &params, sizeof params);
}

const Family rapt_sm80_prefill = {RAPT_BACKEND_MMA,  false, 0,       variants,
                                  rapt_size_refusal, offer, lay_out, .packs_heads = true};
