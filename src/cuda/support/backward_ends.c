#include "cuda/support/backward_ends.h"

#include "cuda/runtime/tensor_map.h"
#include "cuda/support/tiling.h"

PreprocessParams rapt_take_support(Plan *plan, const Request *r, View d_out) {
    const Problem *p = &r->problem;
    PreprocessParams params = {*p,
                               r->gradients,
                               arena_take(&plan->arena, (int64_t)p->batch * p->heads * p->q_len *
                                                            (int64_t)sizeof(RowStats)),
                               .heads = divisor_of(p->heads),
                               divisor_of((int32_t)ceil_div(p->q_len, PREPROCESS_WARP_ROWS)),
                               p->out.dtype == d_out.dtype && p->v_width % 8 == 0 &&
                                   rapt_is_addressable(&p->out, 1, p->v_width) &&
                                   rapt_is_addressable(&d_out, 1, p->v_width),
                               rapt_is_in_vectors(&r->gradients.d_q, 1, p->qk_width)};
    params.gradients.d_out = d_out;
    return params;
}

View rapt_take_split_sums(Plan *plan, PreprocessParams *params, int32_t gradient, int32_t splits) {
    const Problem *p = &params->problem;
    const Gradients *g = &params->gradients;
    if (!(const View *[]){&g->d_q, &g->d_k, &g->d_v}[gradient]->dtype) return (View){0};
    const int32_t quads = (int32_t)ceil_div(gradient == 2 ? p->v_width : p->qk_width, 4),
                  rows = gradient ? p->k_len : p->q_len, heads = gradient ? p->kv_heads : p->heads;
    const int64_t entry = (int64_t)heads * rows * quads;
    FloatQuad *sums = arena_take(&plan->arena, entry * p->batch * splits * (int64_t)sizeof *sums);
    params->split_sums[gradient] = (SplitSums){sums,
                                               splits,
                                               (int32_t)(entry * p->batch),
                                               divisor_of(quads),
                                               divisor_of(rows),
                                               divisor_of(heads)};
    return (View){sums, {4 * entry, 4L * rows * quads, 4L * quads, 1}, RAPT_FLOAT32};
}

static rapt_status run_support(void *argument, const Launch *launch, const Run *run) {
    PreprocessParams *params = argument;
    rapt_bind_problem(run, &params->problem);
    rapt_bind_gradients(run, &params->gradients);
    BIND(run, params->stats);
    BIND(run, params->dq_accum.quads);
    BIND(run, params->counters);
    for (int32_t i = 0; i < 3; i++)
        BIND(run, params->split_sums[i].sums);
    return launch_bound(launch, run, params);
}

void rapt_add_preprocess(Plan *plan, const PreprocessParams *params) {
    const Problem *p = &params->problem;
    const View *d_sinks = &params->gradients.d_sinks;
    const int64_t blocks = ceil_div((int64_t)params->head_warps.value * p->batch * p->heads,
                                    PREPROCESS_THREADS / WARP);
    rapt_add_launch(plan, LAUNCH(backward_preprocess, run_support, blocks, PREPROCESS_THREADS),
                    params, sizeof *params);
    if (d_sinks->dtype)
        rapt_add_launch(plan,
                        LAUNCH(sink_gradient, run_support, d_sinks->stride[HEAD] ? p->heads : 1,
                               PREPROCESS_THREADS, PREPROCESS_THREADS * sizeof(double)),
                        params, sizeof *params);
}

void rapt_add_postprocess(Plan *plan, const PreprocessParams *params) {
    const Problem *p = &params->problem;
    int64_t blocks = (int64_t)p->batch * p->heads * params->dq_accum.slots;
    for (int32_t i = 0; i < 3; i++)
        blocks += count_split_blocks(&params->split_sums[i]);
    if (blocks)
        rapt_add_launch(plan,
                        LAUNCH(backward_postprocess, run_support, blocks, POSTPROCESS_THREADS),
                        params, sizeof *params);
}
