/* Plans the hopper backend's forward pass. */
#include "cuda/common/costs.h"
#include "cuda/runtime/tensor_map.h"
#include "cuda/sm90/prefill/params.h"
#include "cuda/support/combine.h"
#include "cuda/support/params.h"
#include "cuda/support/repack.h"
#include "cuda/support/tiling.h"

#define SERVED(scores) (FEATURE_MASK | BLOCKS_IF(FEATURES_OF_##scores))
#define MOST_WIDTHS(element, qk_width, v_width) \
    qk_width, (qk_width) > WIDEST_SLICE ? (qk_width) : (v_width)
static const Variant variants[] = {
#include "cuda/sm90/prefill/variants.h"
    {0}};

enum { MOST_SPLITS = 8, FEWEST_BOX_KEYS = 4 };

static bool is_bf16x3(const Problem *p) { return p->q.dtype == RAPT_FLOAT32; }

static bool is_sliced(const Variant *v) { return v->qk_width > WIDEST_SLICE; }
static int32_t count_slices(const Problem *p, const Variant *v) {
    return p->v_width > v->v_width ? 2 : 1;
}

/* How many work tiles run at once. */
static int32_t count_teams(const Request *r, const Variant *v) {
    return max_i32(r->device.processors / count_slices(&r->problem, v), 1);
}

/* Whether a kernel jumps over the code of many score mods, and its products do not hide that. */
static bool pays_for_mods(const Problem *p, const Variant *v) {
    return v->features & FEATURE_SOFTCAP && !is_bf16x3(p);
}

typedef struct Pace {
    double step, tile;
} Pace;

/* A mask's edges are unknown, and the taller a tile is, the more of its steps they cross. The masks
 * that costs are fitted to have none. */
static const double edge_time = 1.1;

/* The share of the consumers' steps that they sit out. */
static double idle_share(const Problem *p, const Variant *v) {
    if (is_bf16x3(p) || v->key_warps > 1 || p->block_mask.dtype) return 0;
    const Load all = rapt_estimate_load(p, v->rows, v->keys),
               live = rapt_estimate_load(p, 64, v->keys);
    return fmax(1 - 64 * live.tiles * live.mean / (v->rows * all.tiles * all.mean), 0);
}

/* A step is bound by its products, its softmax, the L2 cache or latency. */
static Pace pace_of(const Costs *all, const Problem *p, const Variant *v) {
    const PipelineCosts *c = &all->hopper;
    const double keys = v->keys * v->key_warps, scores = v->rows * keys,
                 widths = v->qk_width + v->v_width;
    const double products = c->product * (is_bf16x3(p) ? 6 : 1) * scores * widths,
                 loads = c->load * keys * widths;
    const double softmax = c->softmax + scores * (c->score + c->score_value * v->v_width);
    const double latency =
        v->rows * v->key_warps == 128 ? c->latency + c->exposed_product * products : 0;
    const double aspect = (double)v->rows / v->keys;
    const bool may_have_edges = p->mask.dtype && p->k_len > 4 * v->rows;
    const double masking =
        hides_keys(p) * c->masking * aspect + may_have_edges * edge_time * fmax(aspect - 1, 0);
    const double dead_step = v->key_warps > 1 && p->k_len <= v->keys ? c->dead_step : 0;
    const double mods = pays_for_mods(p, v),
                 extras = mods + (v->features & FEATURE_PRECISE ? 1 : 0);
    return (Pace){fmax(fmax(products, softmax), fmax(loads, latency)) *
                          (1 + extras * c->score_mods) * (1 - c->sitting_out * idle_share(p, v)) +
                      (p->bias.dtype ? all->biased_score * scores : 0),
                  c->tile + v->rows * (c->row + c->value * v->v_width) + masking + dead_step +
                      mods * c->mods_tile};
}

/* Under a block mask, key warps take kept tiles in turns, wherever those lie. */
static Load load_of(const Problem *p, const Variant *v) {
    if (!p->block_mask.dtype) return rapt_estimate_load(p, v->rows, v->keys * v->key_warps);
    const Load load = rapt_estimate_load(p, v->rows, v->keys);
    return (Load){load.tiles, ceil(load.most / v->key_warps), ceil(load.mean / v->key_warps)};
}

/* Where all work tiles may be alike and long, those of the last round can be split to fill the GPU.
 */
static int32_t most_splits(const Request *r, const Variant *v) {
    const Problem *p = &r->problem;
    if (p->features & FEATURE_BOUNDS || p->batch_invariant || p->q_offsets.dtype ||
        p->q_len <= v->rows / 2)
        return 1;
    const PipelineCosts *costs = &r->device.costs->hopper;
    const int64_t steps = ceil_div(p->k_len, (int64_t)v->keys * v->key_warps);
    return (double)steps * pace_of(r->device.costs, p, v).step > costs->combine
               ? (int32_t)min_i64(steps, MOST_SPLITS)
               : 1;
}

/* Of all tiles together, which bounds the workspace. */
static int32_t room_for_splits(const Request *r, const Variant *v) {
    return count_teams(r, v) * 256 / max_i32(v->rows, 128);
}

static int32_t count_split_tiles(const Request *r, const Variant *v) {
    return (int32_t)(count_work_tiles(&r->problem, v->rows) % count_teams(r, v));
}

/* Such a cache is likely to be misaligned, and the other families need no copy of it. */
static bool has_odd_widths(const Problem *p) { return p->qk_width % 8 || p->v_width % 8; }

/* TMA starts too few boxes in a step for these. Only two consumers leave a producer the registers
 * to copy them instead. */
static bool has_tiny_pages(const Problem *p) {
    return p->pages.dtype && p->k_rows % FEWEST_BOX_KEYS && !has_odd_widths(p) &&
           !(p->features & FEATURE_NO_KEYS);
}

/* Whether 32 bits can count the vectors up to any row of a cache. */
static bool counts_vectors(const Problem *p, const View *cache) {
    return view_index(cache, p->k_batch - 1, 0, p->k_rows - 1, 0) / 8 < UINT32_MAX;
}

/* Costs cannot depend on strides, so a bias is taken to be dense. */
static double overlay_time(const Costs *c, const Problem *p) {
    const bool copies = p->bias.dtype && !is_bf16x3(p) && p->k_len % 8;
    return has_overlay(p) * c->preparing +
           copies * (c->bias_copy + c->bias_byte * 2 * p->heads * p->q_len * p->k_len);
}

static double whole_time(const Request *r, double busy) {
    const Problem *p = &r->problem;
    const Costs *c = r->device.costs;
    const double bytes = rapt_estimate_bytes(p);
    const double time =
        (c->hopper.start + overlapped(busy, c->hopper.byte * bytes, c->hopper.overlap)) *
        (p->q_len <= MOST_SHORT_QUERIES ? c->hopper.few_queries : 1);
    const bool may_copy_cache = p->features & FEATURE_CACHE && has_odd_widths(p);
    return (may_copy_cache ? 16 : raggedness(p)) *
           (time + overlay_time(c, p) +
            (is_bf16x3(p) ? 3 * c->hopper.start + c->part_byte * bytes : 0));
}

/* Parts seldom pay for these, and would swell the workspace's bound. */
static bool is_too_small_for_parts(const Request *r) {
    const Problem *p = &r->problem;
    return is_bf16x3(p) && !r->backend &&
           ((int64_t)p->q_len * p->group <= 64 || p->k_len <= 32 ||
            (p->q_offsets.dtype && !p->k_offsets.dtype));
}

static int32_t offer(const Request *r, const Variant *v, Candidate *offers) {
    if (is_too_small_for_parts(r) ||
        (has_tiny_pages(&r->problem) && v->rows * v->key_warps > 128) ||
        (r->problem.batch_invariant && !r->backend &&
         (has_odd_widths(&r->problem) || is_sliced(v))))
        return 0;
    const PipelineCosts *costs = &r->device.costs->hopper;
    const int32_t processors = count_teams(r, v), most = most_splits(r, v),
                  last = count_split_tiles(r, v);
    const Pace pace = pace_of(r->device.costs, &r->problem, v);
    const Load load = load_of(&r->problem, v);
    const double unsplit = makespan(load, pace.step, pace.tile, costs->tail, processors);
    double best = INFINITY;
    for (int32_t splits = 2; last && splits <= most && last * splits <= room_for_splits(r, v);
         splits++) {
        const double steps = ceil(load.most / splits);
        const double time = makespan((Load){last * splits, steps, steps}, pace.step, pace.tile,
                                     costs->tail, processors) +
                            costs->combine + costs->partial * last * splits * v->rows * v->v_width;
        if (time < 0.98 * best) best = time, offers[1].splits = splits; /* worth the memory */
    }
    offers[0].time = whole_time(r, unsplit);
    if (best == INFINITY) return 1;
    /* It must be worth the memory, and the risk that a mask makes the tiles uneven. */
    offers[1].time = whole_time(r, unsplit - (load.most * pace.step + pace.tile) + best) /
                     (r->problem.mask.dtype ? 0.97 : 0.98);
    return 2;
}

static rapt_status attend(void *argument, const Launch *launch, const Run *run) {
    HopperParams *params = argument;
    rapt_bind_tiled(run, &params->tiled);
    rapt_bind_partials(run, &params->partials);
    const Problem *p = &params->tiled.problem;
    const int32_t rows = launch->variant->rows, parts_width = FLOAT_PARTS * rapt_part_width(p);
    const bool in_parts = launch->variant->dtypes == DTYPE_BIT(RAPT_FLOAT32);
    const int32_t qk_width = in_parts ? parts_width : p->qk_width,
                  v_width = in_parts ? parts_width : p->v_width;
    const int32_t pack = params->tiled.packed_heads;
    TRY(rapt_encode_tensor_map(&params->q_map, &p->q,
                               (int32_t[]){p->batch, pack ? p->q_len : p->heads,
                                           pack ? p->heads * pack : p->q_len, qk_width},
                               rows, params->is_query_bound && qk_width % 128 == 0));
    if (!pack)
        TRY(rapt_encode_output_map(&params->out_map, &p->out,
                                   (int32_t[]){p->batch, p->heads, p->q_len, p->v_width},
                                   &params->has_out_map));
    /* Without keys, any valid map will do: what it loads is hidden. */
    const bool keyless = p->features & FEATURE_NO_KEYS;
    const View first_query = {p->q.data};
    int32_t extent[] = {p->k_batch, p->kv_heads, p->k_rows, keyless ? 1 : qk_width};
    TRY(rapt_encode_tensor_map(&params->k_map, keyless ? &first_query : &p->k, extent,
                               params->box_keys, false));
    if (!keyless) extent[COLUMN] = v_width;
    TRY(rapt_encode_tensor_map(&params->v_map, keyless ? &first_query : &p->v, extent,
                               params->box_keys, false));
    if (params->has_bias_map) TRY(rapt_encode_bias_map(&params->bias_map, p, rows));
    return launch_bound(launch, run, params);
}

/* A counter evens out uneven tiles, and lets time follow the multiprocessors that other streams
 * leave free. But clearing it takes a launch, and each ticket a trip to the L2 cache. */
static bool wants_counter(const Request *r, const Candidate *chosen) {
    const Problem *p = &r->problem;
    const Variant *v = chosen->variant;
    const Load load = load_of(p, v);
    const double rounds = load.tiles / count_teams(r, v);
    const bool launches_anyway = has_overlay(p);
    if (p->block_mask.dtype) return rounds > 1;
    if (r->has_workspace && p->batch_invariant && is_ragged(p)) /* no split evens out the lengths */
        return count_work_tiles(p, v->rows) > count_teams(r, v);
    if (!r->has_workspace || rounds <= 1) return false;
    return (chosen->time > 100 && load.mean >= 4) ||
           (!rapt_is_uniform(p) &&
            (launches_anyway || (rounds > 3 && (is_ragged(p) || load.most > load.mean))));
}

static rapt_status share(void *argument, const Launch *launch, const Run *run) {
    ShareParams *params = argument;
    rapt_bind_problem(run, &params->whole);
    BIND(run, params->counter);
    return launch_bound(launch, run, params);
}

/* Decoding runs beside a prefill that takes no workspace but its counter, if it needs no copy of q.
 * With few tiles, the blocks that have none leave by themselves. */
static bool may_share_processors(const Plan *plan, const Request *r, const Variant *v) {
    const Problem *p = &r->problem;
    return is_long_part(p) && !p->batch_invariant && r->has_workspace && !plan->arena.used &&
           !(p->features & (FEATURE_MASK | FEATURE_BLOCK_MASK | FEATURE_BIAS)) &&
           !has_odd_widths(p) && !is_sliced(v) &&
           2 * rapt_estimate_load(p, v->rows, v->keys).tiles > r->device.processors;
}

/* A prefill's time is overestimated by the margin, as one that ends late costs more than one that
 * ends early. */
static const double margin = 2;
static const double bus_filling_share = 0.8;
static const double read_byte_time = 3.3e-7;

/* Returns the counter. */
static int32_t *add_sharing(Plan *plan, const Request *r, const Variant *v) {
    const Problem *p = &r->problem;
    const Pace pace = pace_of(r->device.costs, p, v);
    ShareParams params = {*p,
                          arena_take(&plan->arena, 2 * sizeof(int32_t)),
                          p->last_skipped,
                          v->rows,
                          r->device.processors,
                          (float)(margin * (pace.tile + pace.step)),
                          (float)(margin * pace.step / (v->keys * v->key_warps)),
                          (float)(read_byte_time * 2 * p->kv_heads * (p->qk_width + p->v_width)),
                          (float)bus_filling_share};
    params.whole.last_skipped = 0;
    rapt_add_launch(plan,
                    LAUNCH(share_processors, share, 1, SHARE_THREADS, SHARE_THREADS,
                           .note = "between prefills and decoding"),
                    &params, sizeof params);
    return params.counter;
}

static Partials take_partials(Arena *arena, const Problem *p, const Variant *v, int64_t splits) {
    return rapt_take_partials(arena, splits * v->rows / WARP_ROWS, WARP_ROWS, p->v_width, true);
}

static void lay_out(const Request *r, const Candidate *chosen, Plan *plan) {
    const Problem *p = &r->problem;
    const Variant *v = chosen->variant;
    const bool scales_scores = p->features & SCORE_MOD_FEATURES & ~FEATURE_DROPOUT;
    HopperParams params = {.tiled = {*p, scaling_of(p, scales_scores)},
                           .scales_scores = scales_scores,
                           .box_keys = p->pages.dtype ? greatest_common_divisor(v->keys, p->k_rows)
                                                      : v->keys};
    TiledParams *tiled = &params.tiled;
    Schedule *schedule = &tiled->schedule;
    View *const inputs[] = {&tiled->problem.q, &tiled->problem.k, &tiled->problem.v};
    for (int32_t i = INPUT_Q; i <= INPUT_V; i++)
        *inputs[i] = rapt_make_readable(plan, r, i, is_bf16x3(p) ? BF16X3_ROWS : ALIGNED_ROWS);
    params.copies_pages = has_tiny_pages(p) && counts_vectors(p, inputs[INPUT_K]) &&
                          counts_vectors(p, inputs[INPUT_V]);
    params.has_two_slices = count_slices(p, v) == 2;
    params.has_bias_map =
        !is_sliced(v) && rapt_make_bias_addressable(plan, r, &tiled->problem.bias);
    /* An invariant row needs one order in any tile, and copy_pages looks ahead downwards. */
    params.turns_around = !has_overlay(p) && !p->block_mask.dtype && p->left == UNBOUNDED &&
                          !p->batch_invariant && !params.copies_pages;
    const double cache_bytes = (double)r->device.cache_bytes;
    params.streams = rapt_estimate_bytes(p) > 0.75 * cache_bytes;
    params.is_query_bound =
        p->k_len <= v->keys && 2.0 * p->batch * p->heads * p->q_len * p->qk_width > cache_bytes;
    rapt_schedule_forward(tiled, r, v);
    /* The heads of a token tend to be neighbours in memory. */
    if (params.is_query_bound && p->q_len > v->rows)
        rapt_cut_into_l2_groups(tiled, tiled->problem.heads);
    params.shares_processors = may_share_processors(plan, r, v);
    if (params.shares_processors) {
        schedule->counter = add_sharing(plan, r, v);
    } else {
        if (wants_counter(r, chosen))
            schedule->counter = arena_take(&plan->arena, sizeof *schedule->counter);
        if (schedule->counter && !p->q_offsets.dtype && !params.is_query_bound &&
            !tiled->packed_heads)
            rapt_shrink_l2_groups(tiled, r->device.processors);
        rapt_add_block_masks(plan, tiled, r, v);
    }

    const int32_t split_tiles = chosen->splits > 1 ? count_split_tiles(r, v) : 0,
                  splits = split_tiles * chosen->splits;
    schedule->first_split = schedule->work_tiles - split_tiles;
    schedule->splits = chosen->splits;
    schedule->work_tiles = schedule->first_split + splits;
    if (splits) params.partials = take_partials(&plan->arena, p, v, splits);
    rapt_add_launch(
        plan,
        launch_of(v, attend,
                  min_i64((int64_t)schedule->work_tiles * count_slices(p, v), r->device.processors),
                  2 * v->rows * v->key_warps + WARPGROUP, HOPPER_SHARED_BYTES),
        &params, sizeof params);
    if (!splits) return;
    DecodeParams combine = {tiled->problem, tiled->scaling, WARP_ROWS,
                            .out_takes_quads = takes_four_elements(&p->out, p->v_width),
                            .partials = params.partials};
    combine.problem.group = 1;
    rapt_add_combine(plan, &combine, splits * v->rows / WARP_ROWS);
}

/* A smaller problem may want a counter or a copy of its bias, and may be split. */
static uint64_t workspace_bound(const Request *r, const Variant *v, uint64_t unsplit_bytes) {
    if (is_too_small_for_parts(r)) return 0;
    const int64_t tiles = count_work_tiles(&r->problem, v->rows), processors = count_teams(r, v),
                  each = most_splits(r, v);
    Arena arena = {NULL, unsplit_bytes + (tiles > processors ? WORKSPACE_ALIGNMENT : 0)};
    arena_take(&arena, rapt_bias_copy_bound(&r->problem));
    if (each > 1)
        take_partials(&arena, &r->problem, v, min_i64(tiles * each, room_for_splits(r, v)));
    return arena.used;
}

const Family rapt_sm90_prefill = {RAPT_BACKEND_HOPPER, false, 90,      variants,
                                  rapt_size_refusal,   offer, lay_out, workspace_bound,
                                  .packs_heads = true};
