/* Plans and launches the Hopper backend. */
#include "cuda/backends.h"
#include "cuda/runtime/tensor_map.h"
#include "cuda/support/repack.h"
#include "cuda/support/tiling.h"
#include "cuda/variants.h"

static const Variant variants[] = {
#define HOPPER(...) VARIANT_ENTRIES(hopper, __VA_ARGS__)
#include "cuda/kernel_list.h"
};

enum { VARIANT_COUNT = sizeof variants / sizeof *variants };

static bool is_bf16x3(const Problem *p) { return p->q.dtype == RAPT_FLOAT32; }

static uint32_t input_needs(const Problem *p) { return is_bf16x3(p) ? BF16X3_ROWS : ALIGNED_ROWS; }

static bool fits(const Variant *variant, const Problem *p) {
    if (is_bf16x3(p))
        return variant->scores == SCORES_bf16x3 && variant->qk_width == rapt_part_width(p);
    return can_serve(variant, p) && variant->scores == scores_needed(p);
}

/* The backward pass rounds fp32 scores as mma does, and huge ones cancel only if they agree. */
static const char *bf16x3_refusal(const Problem *p) {
    if (rapt_part_width(p) > 128) return "a float32 head is wider than 128";
    if (p->lse_rest.dtype) return "q is float32, and a backward pass is to follow";
    if (p->k_lengths.dtype || p->pages.dtype) return "q is float32, and a cache is never copied";
    if (p->batch_invariant) return "q is float32, with batch_invariant";
    return p->k_rows && p->k_batch ? NULL : "q is float32, and there are no keys";
}

/* Cutting a row of q, k or v into parts costs what the faster products save on this many scores. */
enum { BREAK_EVEN_SCORES = 96 };

/* A work tile of one step is all latency, which mma hides behind its other blocks. At other widths
 * it would copy the inputs, or lack a small tile. */
static bool suits_mma(const Problem *p) {
    return p->q_len <= 64 && p->k_len <= 64 && max_i32(p->qk_width, p->v_width) <= 128 &&
           p->qk_width % 8 == 0 && p->v_width % 8 == 0 && !p->batch_invariant;
}

static const char *drawback(const Problem *p, const Device *device) {
    if (!is_bf16x3(p))
        return suits_mma(p) ? "mma is faster with at most 64 queries and keys" : NULL;
    if (!p->batch) return NULL;
    const double rows = (double)p->q_len * p->group;
    const double scores = rows * 64 * rapt_estimate_load(p, 128, 64).mean;
    const bool pays = max_i32(p->qk_width, p->v_width) > 32 &&
                      scores > BREAK_EVEN_SCORES * (rows + 2.0 * p->k_len);
    return pays ? NULL : "q is float32, and the call is too small to pay for its copies";
}

static const char *refusal(const Problem *p, const Device *device) {
    if (device->architecture != 90) return "the GPU is not a Hopper (sm_90)";
    if (p->q.dtype == RAPT_FLOAT64) return "q is float64";
    if (is_bf16x3(p) && bf16x3_refusal(p)) return bf16x3_refusal(p);
    if (!p->qk_width || !p->v_width) return "a head has width 0";
    if (max_i32(p->qk_width, p->v_width) > (p->precise ? 128 : 256))
        return "a head is wider than 256, or than 128 with precise";
    return rapt_size_refusal(p);
}

enum { MOST_SPLITS = 8, MOST_PIECES_PER_PROCESSOR = 2 };

/* Strides must not decide, or the layout would change the bits. */
static bool hides_keys(const Problem *p) {
    return p->left != UNBOUNDED || p->right != UNBOUNDED || p->mask.dtype;
}

/* Where all work tiles are alike, those of the last round can be split to fill the GPU. */
static int32_t splittable_work_tiles(const Problem *p, const Device *device, int32_t tile_rows) {
    if (hides_keys(p) || p->batch_invariant || p->q_offsets.dtype) return 0;
    return (int32_t)(rapt_count_work_tiles(p, tile_rows) % device->processors);
}

/* In microseconds, fitted on an H200. */
typedef struct Costs {
    double step, work, join, kv_split;
} Costs;

static double larger(double a, double b) { return a > b ? a : b; }

/* A step is bound by its products, by its softmax or by the L2 cache. Two consumers cannot hide
 * all of each other's latency. */
static Costs costs_of(const Variant *v, const Problem *p) {
    const double keys = v->keys * v->key_warps, scores = v->rows * keys,
                 widths = v->qk_width + v->v_width;
    const double terms = v->scores == SCORES_bf16x3 ? 6 : 1;
    const double products = 3.27e-7 * terms * scores * widths, loads = 4.32e-5 * keys * widths;
    const double softmax = 0.27 + scores * (3.4e-5 + 1.38e-7 * v->v_width);
    const double latency = v->rows * v->key_warps == 128 ? 0.6 + 0.6 * products : 0;
    const double masking = hides_keys(p) ? 0.74 * v->rows / v->keys : 0;
    const double dead_step = v->key_warps > 1 && p->k_len <= v->keys ? 1.2 : 0;
    return (Costs){larger(larger(products, softmax), larger(loads, latency)),
                   0.36 + v->rows * (2.1e-3 + 1.41e-4 * v->v_width) + masking + dead_step, 6.5,
                   1e-6 * v->rows * v->v_width};
}

typedef struct Choice {
    double time;
    int32_t variant, splits;
} Choice;

static Choice estimate(int32_t index, const Problem *p, const Device *device) {
    const Variant *variant = &variants[index];
    const Costs costs = costs_of(variant, p);
    const Load load = rapt_estimate_load(p, variant->rows, variant->keys * variant->key_warps);
    const int64_t work_tiles = rapt_count_work_tiles(p, variant->rows),
                  processors = device->processors;
    const double longest = load.most * costs.step + costs.work;
    const double rounds = load.mean == load.most ? (double)ceil_div(work_tiles, processors)
                                                 : (double)work_tiles / (double)processors;
    Choice best = {larger(rounds * (load.mean * costs.step + costs.work), longest), index, 1};
    const double earlier_rounds = best.time - longest;
    const int64_t last = longest > costs.join ? splittable_work_tiles(p, device, variant->rows) : 0;
    for (int32_t splits = 2; last && splits <= MOST_SPLITS; splits++) {
        const int64_t kv_splits = last * splits;
        if (kv_splits > MOST_PIECES_PER_PROCESSOR * processors) break;
        const double each = (double)ceil_div((int64_t)load.most, splits) * costs.step + costs.work;
        const double time = earlier_rounds + (double)ceil_div(kv_splits, processors) * each +
                            costs.join + (double)kv_splits * costs.kv_split;
        if (time < 0.98 * best.time) best = (Choice){time, index, splits}; /* worth the memory */
    }
    return best;
}

static Plan plan_variant(int32_t index, int32_t splits, const Problem *p, const Device *device) {
    Plan plan = plan_for(variants, &variants[index]);
    plan.key_splits = splits;
    plan.workers =
        (int32_t)min_i64(rapt_count_work_tiles(p, plan.tile_rows) * splits, device->processors);
    return plan;
}

static void take_kv_splits(HopperParams *params, int64_t kv_splits, int32_t tile_rows,
                           Arena *arena) {
    params->partials.tiles =
        arena_take(arena, kv_splits * tile_rows / WARP_ROWS * (int64_t)sizeof(DecodeTile));
    rapt_take_partials(&params->partials, kv_splits * tile_rows, params->tiled.problem.v_width,
                       arena);
}

static bool streams(const Problem *p, const Device *device, const Plan *plan) {
    const double bytes = 2.0 * p->batch * p->heads * p->q_len * p->qk_width;
    return p->k_len <= plan->tile_keys && bytes > (double)device->cache_bytes;
}

static uint64_t lay_out(const Problem *p, const Device *device, const Plan *plan, void *workspace,
                        HopperParams *params) {
    Arena arena = {workspace, 0};
    TiledParams *tiled = &params->tiled;
    tiled->problem = *p;
    rapt_place_copies(&tiled->problem, input_needs(p), &arena);
    params->scales_scores = needs_score_mods(p);
    tiled->scaling = rapt_scaling(p, params->scales_scores);
    rapt_lay_out_tiles(tiled, (Overlays){p->batch, p->heads}, device, plan, true, &arena);
    params->streams = streams(p, device, plan);
    /* The heads of a token tend to be neighbours in memory. */
    if (params->streams && p->q_len > plan->tile_rows) rapt_cut_into_l2_groups(tiled, p->heads);
    const int32_t split =
        plan->key_splits > 1 ? splittable_work_tiles(p, device, plan->tile_rows) : 0;
    tiled->schedule.first_split = tiled->schedule.work_tiles - split;
    tiled->schedule.splits = plan->key_splits;
    tiled->schedule.work_tiles += split * (plan->key_splits - 1);
    take_kv_splits(params, (int64_t)split * plan->key_splits, plan->tile_rows, &arena);
    return arena.used;
}

static void plan(const Problem *p, const Device *device, Plan *chosen) {
    Choice best = {INFINITY};
    for (int32_t i = 0; i < VARIANT_COUNT; i++) {
        if (!fits(&variants[i], p)) continue;
        if (best.time < INFINITY && variants[i].qk_width > variants[best.variant].qk_width + 32)
            break; /* the rest are wider still */
        const Choice choice = estimate(i, p, device);
        if (choice.time < best.time) best = choice;
    }
    HopperParams params;
    *chosen = plan_variant(best.variant, best.splits, p, device);
    chosen->workspace_bytes = lay_out(p, device, chosen, NULL, &params);
}

static void economise(const Problem *p, const Device *device, Plan *chosen) {
    HopperParams params;
    *chosen = plan_variant(chosen->variant, 1, p, device);
    chosen->forgoes_counter = true;
    chosen->workspace_bytes = lay_out(p, device, chosen, NULL, &params);
}

/* A smaller problem may choose another variant, may want a counter, and may be split. */
static uint64_t workspace_bound(const Problem *p, const Device *device) {
    if (device->architecture != 90 || (is_bf16x3(p) && bf16x3_refusal(p))) return 0;
    uint64_t most = 0;
    for (int32_t i = 0; i < VARIANT_COUNT; i++) {
        if (!fits(&variants[i], p)) continue;
        const Plan candidate = plan_variant(i, 1, p, device);
        HopperParams params;
        Arena arena = {NULL, lay_out(p, device, &candidate, NULL, &params) + WORKSPACE_ALIGNMENT};
        take_kv_splits(&params, (int64_t)MOST_PIECES_PER_PROCESSOR * device->processors,
                       candidate.tile_rows, &arena);
        if (arena.used > most) most = arena.used;
    }
    return most;
}

static void describe(const Problem *p, const Device *device, const Plan *plan, Text *text) {
    rapt_describe_tiles(p, plan, text);
    if (plan->key_splits > 1)
        rapt_append(text, "key splits: %d, for the last %d tiles\n", plan->key_splits,
                    splittable_work_tiles(p, device, plan->tile_rows));
    rapt_describe_copies(p, input_needs(p), text);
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
    const bool bf16x3 = variants[plan->variant].scores == SCORES_bf16x3;
    const int32_t qk_width = bf16x3 ? FLOAT_PARTS * rapt_part_width(p) : p->qk_width;
    const int32_t v_width = bf16x3 ? qk_width : p->v_width;
    params->box_keys =
        p->pages.dtype ? greatest_common_divisor(plan->tile_keys, p->k_rows) : plan->tile_keys;
    TRY(rapt_encode_tensor_map(&params->q_map, &p->q,
                               (int32_t[]){p->batch, p->heads, p->q_len, qk_width}, plan->tile_rows,
                               params->streams && qk_width % 128 == 0 ? WIDE_READS : PLAIN_READS));
    TRY(rapt_encode_output_map(&params->out_map, &p->out,
                               (int32_t[]){p->batch, p->heads, p->q_len, p->v_width},
                               &params->has_out_map));
    /* Without keys, any valid map will do: what it loads is hidden. */
    const bool keyless = !p->k_rows || !p->k_batch;
    const View first_query = {p->q.data};
    int32_t extent[] = {p->k_batch, p->kv_heads, p->k_rows, keyless ? 1 : qk_width};
    TRY(rapt_encode_tensor_map(&params->k_map, keyless ? &first_query : &p->k, extent,
                               params->box_keys, PLAIN_READS));
    if (!keyless) extent[COLUMN] = v_width;
    TRY(rapt_encode_tensor_map(&params->v_map, keyless ? &first_query : &p->v, extent,
                               params->box_keys, PLAIN_READS));
    /* A box must start on a vector, which a packed sequence's keys need not. */
    params->has_bias_map = p->bias.dtype == p->q.dtype && p->k_len && !p->k_offsets.dtype &&
                           rapt_is_addressable(&p->bias, p->q_len, p->k_len);
    if (!params->has_bias_map) return RAPT_OK;
    return rapt_encode_tensor_map(&params->bias_map, &p->bias,
                                  (int32_t[]){p->batch, p->heads, p->q_len, p->k_len},
                                  plan->tile_rows, PLAIN_READS);
}

static rapt_status join_kv_splits(const HopperParams *params, const Device *device,
                                  const Plan *plan, void *stream) {
    const TiledParams *tiled = &params->tiled;
    DecodeParams join = {tiled->problem, tiled->scaling, WARP_ROWS,
                         .out_takes_quads =
                             takes_four_elements(&tiled->problem.out, tiled->problem.v_width),
                         .partials = params->partials};
    join.problem.group = 1;
    const int32_t kv_splits = tiled->schedule.work_tiles - tiled->schedule.first_split;
    return rapt_launch(device, stream,
                       &(Launch){KERNEL_combine, kv_splits * plan->tile_rows / WARP_ROWS,
                                 COMBINE_THREADS, 0, &join});
}

static rapt_status run(const Problem *p, const Device *device, const Plan *plan,
                       const Resources *resources) {
    HopperParams params;
    lay_out(p, device, plan, resources->workspace, &params);
    TRY(encode_maps(&params, plan));
    TRY(rapt_fill_copies(p, &params.tiled.problem, device, resources->stream));
    TRY(rapt_prepare_tiles(&params.tiled, device, plan, resources->stream));
    const Launch launch = {variants[plan->variant].kernel, plan->workers,
                           2 * plan->tile_rows * variants[plan->variant].key_warps + WARPGROUP,
                           HOPPER_SHARED_BYTES, &params};
    TRY(rapt_launch(device, resources->stream, &launch));
    return plan->key_splits > 1 ? join_kv_splits(&params, device, plan, resources->stream)
                                : RAPT_OK;
}

const Backend rapt_hopper_backend = {
    RAPT_BACKEND_HOPPER, refusal, plan, workspace_bound, describe, run, drawback, economise};
