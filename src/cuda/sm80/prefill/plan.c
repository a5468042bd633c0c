/* Plans and launches the mma backend. */
#include "cuda/backends.h"
#include "cuda/support/repack.h"
#include "cuda/support/tiling.h"
#include "cuda/variants.h"

static const Variant variants[] = {
#define MMA(...) VARIANT_ENTRIES(mma, __VA_ARGS__)
#include "cuda/kernel_list.h"
};

static const char *refusal(const Problem *p, const Device *device) {
    return p->q.dtype == RAPT_FLOAT64 ? "q is float64" : rapt_size_refusal(p);
}

/* The widest variant of each dtype comes last, and takes any width in pieces. Tiles of 128 rows
 * are for calls that fill the GPU with them. */
static const Variant *choose_variant(const Problem *p, const Device *device) {
    const bool fills = p->q_len > 64 && rapt_count_work_tiles(p, 128) >= 2L * device->processors &&
                       !p->batch_invariant;
    const Variant *widest = variants;
    for (size_t i = 0; i < sizeof variants / sizeof *variants; i++) {
        if (can_serve(&variants[i], p) && (variants[i].rows == 64 || fills)) return &variants[i];
        if (variants[i].dtype == p->q.dtype) widest = &variants[i];
    }
    return widest;
}

static uint64_t lay_out(const Problem *p, const Device *device, const Plan *plan, void *workspace,
                        TiledParams *params) {
    Arena arena = {workspace, 0};
    params->problem = *p;
    rapt_place_copies(&params->problem, WHOLE_VECTORS, &arena);
    params->scaling = rapt_scaling(p, variants[plan->variant].scores != SCORES_plain);
    rapt_lay_out_tiles(params, (Overlays){p->batch, p->heads}, device, plan, false, &arena);
    return arena.used;
}

static void plan(const Problem *p, const Device *device, Plan *chosen) {
    const Variant *variant = choose_variant(p, device);
    TiledParams params;
    *chosen = plan_for(variants, variant);
    chosen->workers = (int32_t)(rapt_count_work_tiles(p, variant->rows) *
                                ceil_div(max_i32(p->v_width, 1), variant->v_width));
    chosen->workspace_bytes = lay_out(p, device, chosen, NULL, &params);
}

static uint64_t workspace_bound(const Problem *p, const Device *device) {
    uint64_t most = 0;
    for (size_t i = 0; i < sizeof variants / sizeof *variants; i++) {
        const Plan candidate = plan_for(variants, &variants[i]);
        TiledParams params;
        if (variants[i].dtype == p->q.dtype)
            most = max_i64((int64_t)most, (int64_t)lay_out(p, device, &candidate, NULL, &params));
    }
    return most;
}

static void describe(const Problem *p, const Device *device, const Plan *plan, Text *text) {
    rapt_describe_tiles(p, plan, text);
    rapt_describe_copies(p, WHOLE_VECTORS, text);
}

static rapt_status run(const Problem *p, const Device *device, const Plan *plan,
                       const Resources *resources) {
    const Variant *v = &variants[plan->variant];
    TiledParams params;
    lay_out(p, device, plan, resources->workspace, &params);
    TRY(rapt_fill_copies(p, &params.problem, device, resources->stream));
    TRY(rapt_prepare_tiles(&params, device, plan, resources->stream));
    const Launch launch = {
        v->kernel, plan->workers, MMA_THREADS,
        MMA_SHARED_BYTES(dtype_bytes(v->dtype), v->qk_width, v->v_width, v->rows, v->keys),
        &params};
    return rapt_launch(device, resources->stream, &launch);
}

const Backend rapt_mma_backend = {RAPT_BACKEND_MMA, refusal, plan, workspace_bound, describe, run};
