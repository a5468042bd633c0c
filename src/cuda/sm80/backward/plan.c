/* Plans the backward pass of the mma backend. */
#include "cuda/sm80/params.h"
#include "cuda/support/backward.h"

#define SERVED(scores)                                                                         \
    (BACKWARD_FEATURES | BLOCKS_IF(FEATURES_OF_##scores) | FEATURE_D_BIAS | FEATURE_EMPTY_QK | \
     FEATURE_EMPTY_V)
#define MOST_WIDTH(width) ((width) == 128 ? MAX_WIDTH : (width)) /* in column slices */
#define MOST_WIDTHS(element, qk_width, v_width) MOST_WIDTH(qk_width), MOST_WIDTH(qk_width)
static const Variant variants[] = {
#include "cuda/sm80/backward/variants.h"
    {0}};

static const BlockCosts *costs_of(const Request *r, const Variant *variant) {
    return &r->device.costs->mma_backward[r->problem.q.dtype == RAPT_FLOAT32];
}

static rapt_status run_pass(void *argument, const Launch *launch, const Run *run) {
    GradientParams *params = argument;
    rapt_bind_pass(run, params);
    for (; params->first_work < params->tiled.schedule.work_tiles;
         params->first_work += launch->blocks / params->column_slices)
        TRY(launch_bound(launch, run, params));
    return RAPT_OK;
}

static void add_pass(Plan *plan, const Request *r, const Variant *v, GradientParams *params,
                     int32_t *counter) {
    const Schedule *schedule = &params->tiled.schedule;
    Launch launch = launch_of(
        v, run_pass, (int64_t)schedule->work_tiles * params->column_slices, MMA_THREADS,
        MMA_GRADIENT_SHARED_BYTES(dtype_bytes(r->problem.q.dtype), v->v_width, v->rows, v->keys));
    /* d_bias is deterministic if only one (batch, head) at a time adds to it. */
    if (v->pass == PASS_DKV && r->gradients.deterministic && rapt_blocks_share_d_bias(r)) {
        rapt_cut_into_l2_groups(&params->tiled, 1);
        launch.blocks = schedule->slots * params->column_slices;
        launch.note = "once for each batch entry and K/V head";
    }
    rapt_add_launch(plan, launch, params, sizeof *params);
}

const BackwardFamily rapt_sm80_backward = {{RAPT_BACKEND_MMA, true, 0, variants,
                                            rapt_backward_refusal, rapt_offer_backward,
                                            rapt_lay_out_backward},
                                           WHOLE_VECTORS,
                                           costs_of,
                                           add_pass};
