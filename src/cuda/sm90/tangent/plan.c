/* Plans the tangent pass of the hopper backend. */
#include "cuda/common/costs.h"
#include "cuda/runtime/tensor_map.h"
#include "cuda/sm90/tangent/params.h"
#include "cuda/support/tangent.h"

#define SERVED(scores) TANGENT_FEATURES(scores)
#define MOST_WIDTHS(element, qk_width, v_width) qk_width, v_width
static const Variant variants[] = {
#include "cuda/sm90/tangent/variants.h"
    {0}};

static_assert(sizeof(HopperTangentParams) <= MOST_PARAMS_BYTES, "a launch cannot hold them");

static const char *refusal(const Request *r) {
    return r->problem.features & FEATURE_NO_KEYS ? "there are no keys" : rapt_size_refusal(r);
}

static rapt_status encode_pair(TensorMap *maps, const View *view, const View *tangent,
                               const int32_t extent[4], int32_t box_rows) {
    TRY(rapt_encode_tensor_map(&maps[0], view, extent, box_rows, false));
    return rapt_encode_tensor_map(&maps[1], tangent->dtype ? tangent : view, extent, box_rows,
                                  false);
}

static rapt_status run_pass(void *argument, const Launch *launch, const Run *run) {
    HopperTangentParams *params = argument;
    rapt_bind_tangents(run, &params->pass);
    const Problem *p = &params->pass.tiled.problem, *t = &params->pass.tangents;
    const Variant *v = launch->variant;
    int32_t rows[] = {p->batch, p->heads, p->q_len, p->qk_width},
            keys[] = {p->k_batch, p->kv_heads, p->k_rows, p->qk_width};
    TRY(encode_pair(params->q_maps, &p->q, &t->q, rows, v->rows));
    TRY(encode_pair(params->k_maps, &p->k, &t->k, keys, v->keys));
    rows[COLUMN] = keys[COLUMN] = p->v_width;
    TRY(encode_pair(params->v_maps, &p->v, &t->v, keys, v->keys));
    params->has_out_maps = rapt_is_in_vectors(&p->out, p->q_len, p->v_width) &&
                           rapt_is_in_vectors(&t->out, p->q_len, p->v_width);
    if (params->has_out_maps) TRY(encode_pair(params->out_maps, &p->out, &t->out, rows, WARP_ROWS));
    for (int32_t side = 0; side < 2; side++)
        if (params->has_bias_maps[side])
            TRY(rapt_encode_bias_map(&params->bias_maps[side], side ? t : p, v->rows));
    return launch_bound(launch, run, params);
}

/* A counter evens out uneven tiles, and lets time follow the multiprocessors that other streams
 * leave free. A short, even call would notice the launch that clears it. */
static bool wants_counter(const Request *r, const Variant *v) {
    enum { FEWEST_EVEN_STEPS = 64 };
    const Load load = rapt_estimate_load(&r->problem, v->rows, v->keys);
    const double rounds = load.tiles / r->device.processors;
    return r->has_workspace && rounds > 1 &&
           (!rapt_is_uniform(&r->problem) || rounds * load.mean >= FEWEST_EVEN_STEPS);
}

static void lay_out(const Request *r, const Candidate *chosen, Plan *plan) {
    const Variant *v = chosen->variant;
    HopperTangentParams params = {0};
    params.pass =
        rapt_prepare_tangents(plan, r, v, ALIGNED_ROWS, wants_counter(r, v), params.has_bias_maps);
    const int32_t blocks = min_i32(params.pass.tiled.schedule.work_tiles, r->device.processors);
    rapt_add_launch(plan,
                    launch_of(v, run_pass, blocks, 2 * v->rows + WARPGROUP, HOPPER_SHARED_BYTES),
                    &params, sizeof params);
}

const Family rapt_sm90_tangent = {RAPT_BACKEND_HOPPER, MODE_TANGENT, 90, variants, refusal,
                                  .lay_out = lay_out};
