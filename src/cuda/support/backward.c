#include "cuda/support/backward.h"

#include "cuda/runtime/tensor_map.h"

static View transposed_view(View view) {
    return (View){view.data,
                  {view.stride[BATCH], view.stride[HEAD], view.stride[COLUMN], view.stride[ROW]},
                  view.dtype};
}

static Problem transposed(const Problem *p) {
    Problem t = *p;
    t.q = p->k, t.out = p->v, t.k = p->q, t.v = p->out;
    t.mask = transposed_view(p->mask), t.bias = transposed_view(p->bias);
    t.q_offsets = p->k_offsets, t.k_offsets = p->q_offsets, t.k_lengths = (View){0};
    t.batch = p->k_batch, t.k_batch = p->batch;
    t.heads = p->kv_heads, t.group = 1;
    t.q_len = p->k_len, t.k_len = t.k_rows = p->q_len;
    t.left = p->right, t.right = p->left;
    return t;
}

const char *rapt_backward_refusal(const Request *r) {
    const View *d_bias = &r->gradients.d_bias;
    if (r->gradients.deterministic && d_bias->dtype && r->problem.k_len > 1 &&
        !d_bias->stride[COLUMN])
        return "a deterministic d_bias would be summed over the keys";
    return rapt_size_refusal(r) ? rapt_size_refusal(r)
                                : rapt_size_refusal(&(Request){transposed(&r->problem)});
}

static int32_t count_column_slices(const Problem *p, const Variant *variant) {
    return (int32_t)ceil_div(max_i32(max_i32(p->qk_width, p->v_width), 1), variant->v_width);
}

static int64_t dq_accum_bytes(const Problem *p, const Variant *fused) {
    return count_work_tiles(p, fused->keys) * DQ_TILE_SUMS * (int64_t)sizeof(float);
}

/* Lists the passes that a variant makes, for the gradients that are wanted, and returns how many.
 */
static int32_t list_passes(const BackwardFamily *family, const Request *r, const Variant *for_keys,
                           const Variant **passes) {
    const Gradients *g = &r->gradients;
    int32_t count = 0;
    if ((g->d_k.dtype || g->d_v.dtype || g->d_bias.dtype) &&
        !(r->problem.features & FEATURE_NO_KEYS))
        passes[count++] = for_keys;
    for (const Variant *v = family->family.variants;
         g->d_q.dtype && for_keys->pass == PASS_DKV && v->name; v++)
        if (v->pass == PASS_DQ && serves(v, &r->problem)) return passes[count] = v, count + 1;
    return count;
}

int32_t rapt_offer_backward(const Request *r, const Variant *variant, Candidate *offers) {
    const BackwardFamily *family = (const BackwardFamily *)offers->family;
    const Problem *p = &r->problem, flipped = transposed(p);
    const Gradients *g = &r->gradients;
    const bool fuses = g->d_q.dtype && (g->d_k.dtype || g->d_v.dtype) && !g->deterministic;
    if (variant->pass == PASS_DQ || (variant->pass == PASS_DQKV && !fuses)) return 0;
    const Variant *passes[2];
    for (int32_t i = list_passes(family, r, variant, passes); i--;) {
        const Variant *v = passes[i];
        const double slices = count_column_slices(p, v);
        /* Each slice works out the whole of the scores again. */
        const double repeats =
            (v->pass == PASS_DQ ? 1 : p->group) * ceil(slices * v->v_width / v->qk_width);
        const Load load = rapt_estimate_load(v->pass == PASS_DQ ? p : &flipped, v->rows, v->keys);
        offers->time += rapt_estimate_time(
            family->costs(r, v), r, v,
            (Load){load.tiles * slices, load.most * repeats, load.mean * repeats});
    }
    if (variant->pass == PASS_DKV) return 1;
    const double bytes = (double)dq_accum_bytes(p, variant);
    offers->time += bytes * r->device.costs->dq_accum_byte +
                    fmax(bytes - 0.5 * (double)r->device.cache_bytes, 0) *
                        r->device.costs->spilled_dq_accum_byte;
    return 1;
}

static rapt_status run_support(void *argument, const Launch *launch, const Run *run) {
    PreprocessParams *params = argument;
    rapt_bind_problem(run, &params->problem);
    rapt_bind_gradients(run, &params->gradients);
    BIND(run, params->stats);
    BIND(run, params->dq_accum.quads);
    BIND(run, params->counters);
    return launch_bound(launch, run, params);
}

void rapt_bind_pass(const Run *run, GradientParams *params) {
    rapt_bind_tiled(run, &params->tiled);
    rapt_bind_problem(run, &params->forward);
    BIND(run, params->stats);
    BIND(run, params->dq_accum.quads);
    BIND(run, params->sums[0].data);
    BIND(run, params->sums[1].data);
    BIND(run, params->d_bias.data);
}

static PreprocessParams add_preprocess(Plan *plan, const Request *r, const Variant *variant,
                                       View d_out) {
    const Problem *p = &r->problem;
    const View *d_sinks = &r->gradients.d_sinks;
    PreprocessParams params = {*p, r->gradients,
                               arena_take(&plan->arena, (int64_t)p->batch * p->heads * p->q_len *
                                                            (int64_t)sizeof(RowStats)),
                               .in_vectors = rapt_is_in_vectors(&p->out, 1, p->v_width) &&
                                             rapt_is_in_vectors(&d_out, 1, p->v_width),
                               rapt_is_in_vectors(&r->gradients.d_q, 1, p->qk_width)};
    params.gradients.d_out = d_out;
    params.counters = arena_take(&plan->arena, 2 * sizeof *params.counters);
    if (variant->pass == PASS_DQKV)
        params.dq_accum = (DqAccum){arena_take(&plan->arena, dq_accum_bytes(p, variant)),
                                    variant->keys, (int32_t)query_slots(p, variant->keys)};
    const int64_t blocks =
        ceil_div(p->q_len, PREPROCESS_THREADS / PREPROCESS_ROW_LANES) * p->batch * p->heads;
    rapt_add_launch(plan, LAUNCH(backward_preprocess, run_support, blocks, PREPROCESS_THREADS),
                    &params, sizeof params);
    if (d_sinks->dtype)
        rapt_add_launch(plan,
                        LAUNCH(sink_gradient, run_support, d_sinks->stride[HEAD] ? p->heads : 1,
                               PREPROCESS_THREADS, PREPROCESS_THREADS * sizeof(double)),
                        &params, sizeof params);
    return params;
}

void rapt_lay_out_backward(const Request *r, const Candidate *chosen, Plan *plan) {
    const BackwardFamily *family = (const BackwardFamily *)chosen->family;
    const Variant *variant = chosen->variant;
    const Gradients *g = &r->gradients;
    GradientParams params = {.forward = r->problem, .d_bias = transposed_view(g->d_bias)};
    Problem *forward = &params.forward;
    View *const inputs[] = {&forward->q, &forward->k, &forward->v, &forward->out};
    for (int32_t i = INPUT_Q; i <= INPUT_D_OUT; i++)
        *inputs[i] = rapt_make_readable(plan, r, i, family->needs);
    const PreprocessParams support = add_preprocess(plan, r, variant, forward->out);
    params.stats = support.stats;
    params.dq_accum = support.dq_accum;
    const Variant *passes[2];
    for (int32_t i = 0, count = list_passes(family, r, variant, passes); i < count; i++) {
        const Variant *v = passes[i];
        params.sums[0] = v->pass == PASS_DQ ? g->d_q : g->d_k;
        params.sums[1] = g->d_v;
        params.column_slices = count_column_slices(forward, v);
        params.tiled.problem = v->pass == PASS_DQ ? *forward : transposed(forward);
        params.tiled.scaling = scaling_of(forward, has_score_mods(v));
        rapt_schedule(&params.tiled, r, v);
        rapt_add_block_masks(plan, &params.tiled, r, v);
        family->add_pass(plan, r, v, &params, support.counters + i);
    }
    if (variant->pass == PASS_DQKV)
        rapt_add_launch(plan,
                        LAUNCH(backward_postprocess, run_support,
                               count_work_tiles(forward, variant->keys), POSTPROCESS_THREADS),
                        &support, sizeof support);
}
