/* Plans and launches the Hopper backend. */
#include "cuda/backends.h"
#include "cuda/repack.h"
#include "cuda/tensor_map.h"
#include "cuda/tiled.h"
#include "cuda/variants.h"

static const Variant variants[] = {
#define HOPPER(...) VARIANT_ENTRIES(hopper, __VA_ARGS__)
#include "cuda/kernel_list.h"
};

enum { VARIANT_COUNT = sizeof variants / sizeof *variants };

static bool fits(const Variant *variant, const Problem *p) {
    return can_serve(variant, p) && variant->scores == scores_needed(p);
}

static const char *refusal(const Problem *p, const Device *device) {
    if (device->architecture != 90) return "the GPU is not a Hopper (sm_90)";
    if (dtype_bytes(p->q.dtype) != 2) return "q is not float16 or bfloat16";
    if (!p->qk_width || !p->v_width) return "a head has width 0";
    if (max_i32(p->qk_width, p->v_width) > (p->precise ? 128 : 256))
        return "a head is wider than 256, or than 128 with precise";
    return rapt_size_refusal(p);
}

/* In microseconds, fitted on an H200. A step is bound by its products or by its softmax, which more
 * consumers overlap better. A lone consumer overlaps little, but shortens the longest item. */
static double estimate_time(const Variant *variant, const Problem *p, const Device *device) {
    const double products =
        3.5e-7 * variant->rows * variant->keys * (variant->qk_width + variant->v_width);
    const double softmax = variant->keys / 128.0 * (variant->rows == 192 ? 1.55 : 1.2);
    const double step =
        variant->rows == 64 ? 0.5 + 0.9 * products : fmax(products, softmax) + 0.1 * products;
    const double per_item =
        1e-4 * variant->v_width * variant->rows + (variant->rows == 192 ? 0.8 : 0.3);
    const Load load = rapt_estimate_load(p, variant->rows, variant->keys);
    const double rounds = (double)rapt_count_items(p, variant->rows) / device->processors;
    const double shared_out =
        (load.mean == load.most ? ceil(rounds) : rounds) * (load.mean * step + per_item);
    return fmax(shared_out, load.most * step + per_item);
}

static Plan plan_variant(int32_t index, const Problem *p, const Device *device) {
    Plan plan = plan_for(variants, &variants[index]);
    plan.workers = (int32_t)min_i64(rapt_count_items(p, plan.tile_rows), device->processors);
    return plan;
}

static uint64_t lay_out(const Problem *p, const Device *device, const Plan *plan, void *workspace,
                        TiledParams *params) {
    Arena arena = {workspace, 0};
    params->problem = *p;
    rapt_place_copies(&params->problem, ALIGNED_ROWS, &arena);
    params->scaling = rapt_scaling(p, scores_needed(p) != SCORES_lean);
    rapt_lay_out_tiles(params, (Overlays){p->batch, p->heads}, device, plan, true, &arena);
    return arena.used;
}

static void plan(const Problem *p, const Device *device, Plan *chosen) {
    double least = INFINITY;
    int32_t best = 0;
    for (int32_t i = 0; i < VARIANT_COUNT; i++) {
        const double time =
            fits(&variants[i], p) ? estimate_time(&variants[i], p, device) : INFINITY;
        if (time >= least) continue;
        least = time;
        best = i;
    }
    TiledParams params;
    *chosen = plan_variant(best, p, device);
    chosen->workspace_bytes = lay_out(p, device, chosen, NULL, &params);
}

/* A smaller problem may choose another variant, and may want a counter. */
static uint64_t workspace_bound(const Problem *p, const Device *device) {
    uint64_t most = 0;
    for (int32_t i = 0; i < VARIANT_COUNT; i++) {
        if (device->architecture != 90 || !fits(&variants[i], p)) continue;
        const Plan candidate = plan_variant(i, p, device);
        TiledParams params;
        const uint64_t bytes = lay_out(p, device, &candidate, NULL, &params) + WORKSPACE_ALIGNMENT;
        if (bytes > most) most = bytes;
    }
    return most;
}

static void describe(const Problem *p, const Device *device, const Plan *plan, Text *text) {
    rapt_describe_tiles(p, plan, text);
    rapt_describe_copies(p, ALIGNED_ROWS, text);
}

static int32_t greatest_common_divisor(int32_t a, int32_t b) {
    while (b) {
        const int32_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

static rapt_status encode_maps(HopperParams *params, const Plan *plan) {
    const Problem *p = &params->tiled.problem;
    params->box_keys =
        p->pages.dtype ? greatest_common_divisor(plan->tile_keys, p->k_rows) : plan->tile_keys;
    TRY(rapt_encode_tensor_map(&params->q_map, &p->q,
                               (int32_t[]){p->batch, p->heads, p->q_len, p->qk_width},
                               plan->tile_rows));
    /* Without keys, any valid map will do: what it loads is hidden. */
    const bool keyless = !p->k_rows || !p->k_batch;
    const View first_query = {p->q.data};
    int32_t extent[] = {p->k_batch, p->kv_heads, p->k_rows, keyless ? 1 : p->qk_width};
    TRY(rapt_encode_tensor_map(&params->k_map, keyless ? &first_query : &p->k, extent,
                               params->box_keys));
    if (!keyless) extent[COLUMN] = p->v_width;
    TRY(rapt_encode_tensor_map(&params->v_map, keyless ? &first_query : &p->v, extent,
                               params->box_keys));
    /* A box must start on a vector, which a packed sequence's keys need not. */
    params->has_bias_map = p->bias.dtype == p->q.dtype && p->k_len && !p->k_offsets.dtype &&
                           rapt_is_addressable(&p->bias, p->q_len, p->k_len);
    if (!params->has_bias_map) return RAPT_OK;
    return rapt_encode_tensor_map(&params->bias_map, &p->bias,
                                  (int32_t[]){p->batch, p->heads, p->q_len, p->k_len},
                                  plan->tile_rows);
}

static rapt_status run(const Problem *p, const Device *device, const Plan *plan,
                       const Resources *resources) {
    HopperParams params;
    lay_out(p, device, plan, resources->workspace, &params.tiled);
    TRY(encode_maps(&params, plan));
    TRY(rapt_fill_copies(p, &params.tiled.problem, device, resources->stream));
    TRY(rapt_prepare_tiles(&params.tiled, device, plan, resources->stream));
    const Launch launch = {variants[plan->variant].kernel, plan->workers,
                           2 * plan->tile_rows + WARPGROUP, HOPPER_SHARED_BYTES, &params};
    return rapt_launch(device, resources->stream, &launch);
}

const Backend rapt_hopper_backend = {RAPT_BACKEND_HOPPER, refusal,  plan,
                                     workspace_bound,     describe, run};
