/* Plans and launches the backward pass of the hopper and mma backends; see gradient_params.h. */
#include "cuda/backends.h"
#include "cuda/common/gradient_params.h"
#include "cuda/runtime/tensor_map.h"
#include "cuda/support/repack.h"
#include "cuda/support/tiling.h"
#include "cuda/variants.h"

static const Variant hopper_for_queries[] = {
#define HOPPER_DQ(...) VARIANT_ENTRIES(hopper_dq, __VA_ARGS__)
#include "cuda/kernel_list.h"
    {0}};
static const Variant hopper_for_keys[] = {
#define HOPPER_DKV(...) VARIANT_ENTRIES(hopper_dkv, __VA_ARGS__)
#include "cuda/kernel_list.h"
    {0}};
static const Variant hopper_fused[] = {
#define HOPPER_DQKV(...) VARIANT_ENTRIES(hopper_dqkv, __VA_ARGS__)
#include "cuda/kernel_list.h"
    {0}};
static const Variant mma_for_queries[] = {
#define MMA_DQ(...) VARIANT_ENTRIES(mma_dq, __VA_ARGS__)
#include "cuda/kernel_list.h"
    {0}};
static const Variant mma_for_keys[] = {
#define MMA_DKV(...) VARIANT_ENTRIES(mma_dkv, __VA_ARGS__)
#include "cuda/kernel_list.h"
    {0}};

typedef struct Pass {
    GradientParams params;
    const Variant *variant; /* NULL if none of its gradients is wanted */
    Plan plan;
} Pass;

typedef struct Layout {
    Pass passes[2];
    PreprocessParams stats;
    Problem given_d_out, placed, placed_d_out;
    const Variant *fused; /* or NULL */
    bool on_hopper;
} Layout;

static int32_t widest(const Problem *p) { return max_i32(max_i32(p->qk_width, p->v_width), 1); }

/* The first that is wide enough, or else the widest. */
static const Variant *choose_variant(const Variant *variant, const Problem *p) {
    const Variant *chosen = NULL;
    for (; variant->dtype && (!chosen || chosen->qk_width < widest(p)); variant++)
        if (variant->dtype == p->q.dtype && variant->scores >= needs_score_mods(p))
            chosen = variant;
    return chosen;
}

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

/* d_bias is deterministic if only one (batch, head) at a time adds to it. */
static bool runs_pair_by_pair(const Backward *call) {
    const Gradients *g = &call->gradients;
    return g->deterministic && g->d_bias.dtype &&
           ((call->problem.sequences > 1 && !g->d_bias.stride[BATCH]) ||
            (call->problem.kv_heads > 1 && !g->d_bias.stride[HEAD]));
}

/* DqAccum that overflow the L2 cache cost as much as fusing saves in this many key tiles. */
static int32_t break_even_tiles(const Variant *fused) { return fused->qk_width > 64 ? 10 : 6; }

static const Variant *choose_fused(const Backward *call) {
    const Gradients *g = &call->gradients;
    const Problem *p = &call->problem;
    const Variant *variant = choose_variant(hopper_fused, p);
    if (!variant || variant->qk_width < widest(p) || g->deterministic) return NULL;
    if (!g->d_q.dtype || !(g->d_k.dtype || g->d_v.dtype)) return NULL;
    const int64_t bytes =
        rapt_count_work_tiles(p, variant->keys) * DQ_TILE_SUMS * (int64_t)sizeof(float);
    const bool pays =
        bytes <= call->device.cache_bytes / 2 ||
        rapt_estimate_load(p, variant->keys, variant->rows).mean > break_even_tiles(variant);
    return pays ? variant : NULL;
}

static void lay_out_dq_accum(const Backward *call, Layout *layout, Arena *arena) {
    const Problem *p = &call->problem;
    const int32_t rows = layout->fused->keys;
    layout->stats.dq_accum = (DqAccum){
        arena_take(arena, rapt_count_work_tiles(p, rows) * DQ_TILE_SUMS * (int64_t)sizeof(float)),
        rows, (int32_t)query_slots(p, rows)};
    layout->stats.d_q_in_vectors = rapt_is_in_vectors(&call->gradients.d_q, 1, p->qk_width);
}

static void lay_out_pass(const Backward *call, Layout *layout, bool for_keys, Arena *arena) {
    static const Variant *const tables[2][2] = {{mma_for_queries, mma_for_keys},
                                                {hopper_for_queries, hopper_for_keys}};
    const Gradients *g = &call->gradients;
    const Problem *p = &call->problem;
    Pass *pass = &layout->passes[for_keys];
    const bool wanted =
        for_keys ? (g->d_k.dtype || g->d_v.dtype || g->d_bias.dtype) && p->k_len && p->k_batch
                 : g->d_q.dtype && !layout->fused;
    const Variant *variant = pass->variant =
        !wanted         ? NULL
        : layout->fused ? layout->fused
                        : choose_variant(tables[layout->on_hopper][for_keys], p);
    if (!variant) return;
    GradientParams *params = &pass->params;
    *params = (GradientParams){.forward = layout->placed,
                               .stats = layout->stats.stats,
                               .dq_accum = layout->stats.dq_accum,
                               .sums = {for_keys ? g->d_k : g->d_q, g->d_v},
                               .d_bias = transposed_view(g->d_bias),
                               .column_slices = (int32_t)ceil_div(widest(p), variant->v_width)};
    params->forward.out = layout->placed_d_out.q;
    TiledParams *tiled = &params->tiled;
    tiled->problem = for_keys ? transposed(&params->forward) : params->forward;
    tiled->scaling = rapt_scaling(p, variant->scores != SCORES_plain);
    pass->plan = plan_for(variant, variant);
    const int64_t blocks =
        rapt_count_work_tiles(&tiled->problem, variant->rows) * params->column_slices;
    pass->plan.workers =
        (int32_t)(layout->on_hopper ? min_i64(blocks, call->device.processors) : blocks);
    const Overlays overlays = {p->batch, p->heads};
    rapt_lay_out_tiles(tiled, overlays, &call->device, &pass->plan, layout->on_hopper, arena);
    tiled->schedule.first_slots_first = for_keys;
    if (!for_keys || !runs_pair_by_pair(call)) return;
    rapt_cut_into_l2_groups(tiled, 1);
    pass->plan.workers = tiled->schedule.slots * params->column_slices;
}

static uint64_t lay_out(const Backward *call, bool on_hopper, void *workspace, Layout *layout) {
    const Problem *p = &call->problem;
    const View *d_out = &call->gradients.d_out;
    Arena arena = {workspace, 0};
    layout->on_hopper = on_hopper;
    layout->placed = layout->given_d_out = *p;
    layout->given_d_out.q = *d_out;
    layout->given_d_out.qk_width = p->v_width;
    layout->given_d_out.k_rows = 0;
    layout->placed_d_out = layout->given_d_out;
    rapt_place_copies(&layout->placed, on_hopper ? ALIGNED_ROWS : WHOLE_VECTORS, &arena);
    rapt_place_copies(&layout->placed_d_out, on_hopper ? ALIGNED_ROWS : WHOLE_VECTORS, &arena);
    layout->stats = (PreprocessParams){
        *p, call->gradients,
        arena_take(&arena, (int64_t)p->batch * p->heads * p->q_len * (int64_t)sizeof(RowStats)),
        .in_vectors = rapt_is_in_vectors(&p->out, 1, p->v_width) &&
                      rapt_is_in_vectors(&layout->placed_d_out.q, 1, p->v_width)};
    layout->stats.gradients.d_out = layout->placed_d_out.q;
    layout->fused = on_hopper ? choose_fused(call) : NULL;
    if (layout->fused) lay_out_dq_accum(call, layout, &arena);
    lay_out_pass(call, layout, false, &arena);
    lay_out_pass(call, layout, true, &arena);
    return arena.used;
}

static rapt_status encode_maps(Pass *pass, bool for_keys) {
    const Problem *p = &pass->params.tiled.problem, *forward = &pass->params.forward;
    const View *views[] = {&p->q, &p->out, &p->k, &p->v};
    for (int32_t i = 0; i < 4; i++) {
        const bool resident = i < 2;
        const int32_t extent[] = {resident ? p->batch : p->k_batch,
                                  resident == for_keys ? forward->kv_heads : forward->heads,
                                  resident ? p->q_len : p->k_rows,
                                  i % 2 ? p->v_width : p->qk_width};
        TRY(rapt_encode_tensor_map(&pass->params.maps[i], views[i], extent,
                                   resident ? pass->plan.tile_rows : pass->plan.tile_keys,
                                   PLAIN_READS));
        if (resident && i <= for_keys)
            TRY(rapt_encode_output_map(&pass->params.sum_maps[i], &pass->params.sums[i], extent,
                                       &pass->params.has_sum_map[i]));
    }
    return RAPT_OK;
}

static rapt_status run_pass(const Backward *call, Layout *layout, bool for_keys) {
    Pass *pass = &layout->passes[for_keys];
    const Variant *v = pass->variant;
    GradientParams *params = &pass->params;
    if (!v) return RAPT_OK;
    TRY(rapt_prepare_tiles(&params->tiled, &call->device, &pass->plan, call->resources.stream));
    if (layout->on_hopper) {
        TRY(encode_maps(pass, for_keys));
        const Launch launch = {v->kernel, pass->plan.workers, 2 * v->rows + WARPGROUP,
                               HOPPER_SHARED_BYTES, params};
        return rapt_launch(&call->device, call->resources.stream, &launch);
    }
    const Launch launch = {
        v->kernel, pass->plan.workers, MMA_THREADS,
        MMA_GRADIENT_SHARED_BYTES(dtype_bytes(v->dtype), v->v_width, v->rows, v->keys), params};
    for (; params->first_work < params->tiled.schedule.work_tiles;
         params->first_work += launch.blocks / params->column_slices)
        TRY(rapt_launch(&call->device, call->resources.stream, &launch));
    return RAPT_OK;
}

static rapt_status run(const Backward *call, bool on_hopper) {
    const Problem *p = &call->problem;
    const Device *device = &call->device;
    const View *d_sinks = &call->gradients.d_sinks;
    void *stream = call->resources.stream;
    Layout layout;
    lay_out(call, on_hopper, call->resources.workspace, &layout);
    TRY(rapt_fill_copies(p, &layout.placed, device, stream));
    TRY(rapt_fill_copies(&layout.given_d_out, &layout.placed_d_out, device, stream));
    const int64_t blocks =
        ceil_div(p->q_len, PREPROCESS_THREADS / PREPROCESS_ROW_LANES) * p->batch * p->heads;
    TRY(rapt_launch(device, stream,
                    &(Launch){KERNEL_backward_preprocess, (int32_t)blocks, PREPROCESS_THREADS, 0,
                              &layout.stats}));
    if (d_sinks->dtype)
        TRY(rapt_launch(device, stream,
                        &(Launch){KERNEL_sink_gradient, d_sinks->stride[HEAD] ? p->heads : 1,
                                  PREPROCESS_THREADS, PREPROCESS_THREADS * sizeof(double),
                                  &layout.stats}));
    TRY(run_pass(call, &layout, true));
    if (!layout.fused) return run_pass(call, &layout, false);
    return rapt_launch(device, stream,
                       &(Launch){KERNEL_backward_postprocess,
                                 (int32_t)rapt_count_work_tiles(p, layout.fused->keys),
                                 POSTPROCESS_THREADS, 0, &layout.stats});
}

static const char *mma_refusal(const Backward *call) {
    const Problem *p = &call->problem, t = transposed(p);
    const View *d_bias = &call->gradients.d_bias;
    if (p->q.dtype == RAPT_FLOAT64) return "q is float64";
    const bool keys_share = p->k_len > 1 && !d_bias->stride[COLUMN];
    if (call->gradients.deterministic && d_bias->dtype && keys_share)
        return "a deterministic d_bias would be summed over the keys";
    return rapt_size_refusal(p) ? rapt_size_refusal(p) : rapt_size_refusal(&t);
}

static const char *hopper_refusal(const Backward *call) {
    const Problem *p = &call->problem;
    if (call->device.architecture != 90) return "the GPU is not a Hopper (sm_90)";
    if (dtype_bytes(p->q.dtype) != 2) return "q is not float16 or bfloat16";
    if (!p->qk_width || !p->v_width || widest(p) > 256) return "a head's width is not 1 to 256";
    if (!p->k_len || !p->k_batch) return "there are no keys";
    if (call->gradients.d_bias.dtype) return "d_bias is wanted";
    return mma_refusal(call);
}

static uint64_t hopper_workspace(const Backward *call) {
    return lay_out(call, true, NULL, &(Layout){0});
}
static uint64_t mma_workspace(const Backward *call) {
    return lay_out(call, false, NULL, &(Layout){0});
}
static rapt_status hopper_run(const Backward *call) { return run(call, true); }
static rapt_status mma_run(const Backward *call) { return run(call, false); }

const BackwardBackend rapt_hopper_backward = {RAPT_BACKEND_HOPPER, hopper_refusal, hopper_workspace,
                                              hopper_run};
const BackwardBackend rapt_mma_backward = {RAPT_BACKEND_MMA, mma_refusal, mma_workspace, mma_run};
