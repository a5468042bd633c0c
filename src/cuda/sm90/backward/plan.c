/* Plans the backward pass of the hopper backend. */
#include "cuda/runtime/tensor_map.h"
#include "cuda/support/backward.h"

#define SERVED(scores)                                             \
    (BACKWARD_FEATURES | BLOCKS_IF(FEATURES_OF_##scores) |         \
     (NEEDS_OF_##scores & FEATURE_BIAS ? 0 : FEATURE_OWN_SCORES) | \
     (FEATURES_OF_##scores & FEATURE_BIAS ? FEATURE_D_BIAS : 0))
#define MOST_WIDTHS(element, qk_width, v_width) qk_width, qk_width
static const Variant variants[] = {
#include "cuda/sm90/backward/variants.h"
    {0}};

static const char *refusal(const Request *r) {
    const Gradients *g = &r->gradients;
    if (r->problem.features & FEATURE_NO_KEYS) return "there are no keys";
    if (g->d_bias.dtype && r->problem.softcap != 0) return "d_bias is asked for under a softcap";
    if (g->deterministic && rapt_blocks_share_d_bias(r))
        return "a deterministic d_bias would be summed over the batch or the heads";
    return rapt_backward_refusal(r);
}

/* Plain variants serve every width, and are faster. */
static int32_t offer(const Request *r, const Variant *v, Candidate *offers) {
    const Problem *p = &r->problem;
    if (has_score_mods(v) && !needs_score_mods(p) && !p->block_mask.dtype) return 0;
    return rapt_offer_backward(r, v, offers);
}

static const BlockCosts *costs_of(const Request *r, const Variant *variant) {
    return &r->device.costs->hopper_backward[variant->pass - PASS_DQ];
}

static rapt_status run_pass(void *argument, const Launch *launch, const Run *run) {
    GradientParams *params = argument;
    rapt_bind_pass(run, params);
    const Problem *p = &params->tiled.problem, *forward = &params->forward;
    const View *views[] = {&p->q, &p->out, &p->k, &p->v};
    const bool for_keys = launch->variant->pass != PASS_DQ;
    for (int32_t i = 0; i < 4; i++) {
        const bool resident = i < 2;
        const int32_t extent[] = {resident ? p->batch : p->k_batch,
                                  resident == for_keys ? forward->kv_heads : forward->heads,
                                  resident ? p->q_len : p->k_rows,
                                  i % 2 ? p->v_width : p->qk_width};
        TRY(rapt_encode_tensor_map(&params->maps[i], views[i], extent,
                                   resident ? launch->variant->rows : launch->variant->keys,
                                   false));
        if (resident && i <= for_keys)
            TRY(rapt_encode_output_map(&params->sum_maps[i], &params->sums[i], extent,
                                       &params->has_sum_map[i]));
    }
    if (params->has_bias_map)
        TRY(rapt_encode_bias_map(&params->bias_map, forward,
                                 for_keys ? launch->variant->keys : launch->variant->rows));
    return launch_bound(launch, run, params);
}

static void add_pass(Plan *plan, const Request *r, const Variant *v, GradientParams *params,
                     int32_t *counter) {
    const int64_t tiles =
        (int64_t)params->tiled.schedule.work_tiles * params->column_slices * params->relay.legs;
    if (tiles > r->device.processors) params->tiled.schedule.counter = counter;
    Launch launch = launch_of(v, run_pass, min_i64(tiles, r->device.processors),
                              2 * v->rows + WARPGROUP, HOPPER_SHARED_BYTES);
    if (params->relay.legs > 1) launch.note = "shared heads relay their sums";
    rapt_add_launch(plan, launch, params, sizeof *params);
}

const BackwardFamily rapt_sm90_backward = {
    {RAPT_BACKEND_HOPPER, true, 90, variants, refusal, offer, rapt_lay_out_backward},
    ALIGNED_ROWS,
    costs_of,
    add_pass};
