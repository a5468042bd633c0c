#include "cuda/support/backward.h"

#include "cuda/support/backward_ends.h"

enum { MOST_SPLITS = 32, MOST_SPLIT_ROUNDS = 3, PASS_COUNTERS = 2 };

static View transposed_view(View view) {
    return (View){view.data,
                  {view.stride[BATCH], view.stride[HEAD], view.stride[COLUMN], view.stride[ROW]},
                  view.dtype};
}

static Problem transposed(const Problem *p) {
    Problem t = *p;
    t.q = p->k, t.out = p->v, t.k = p->q, t.v = p->out;
    t.mask = transposed_view(p->mask), t.bias = transposed_view(p->bias);
    t.block_mask = transposed_view(p->block_mask);
    t.partial_blocks = transposed_view(p->partial_blocks);
    t.block_rows = p->block_keys, t.block_keys = p->block_rows;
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

bool rapt_blocks_share_d_bias(const Request *r) {
    const View *d_bias = &r->gradients.d_bias;
    return d_bias->dtype && ((r->problem.sequences > 1 && !d_bias->stride[BATCH]) ||
                             (r->problem.kv_heads > 1 && !d_bias->stride[HEAD]));
}

static int32_t widest(const Problem *p) { return max_i32(max_i32(p->qk_width, p->v_width), 1); }

/* Registers that hold one wide sum take d_k and d_v in turn. */
static bool splits_sums(const Variant *v) { return v->pass == PASS_DKV && v->v_width > 128; }

static int32_t count_column_slices(const Problem *p, const Variant *variant) {
    return splits_sums(variant) ? 2 : (int32_t)ceil_div(widest(p), variant->v_width);
}

static int32_t dq_tile_rows(const Variant *fused) { return DQ_TILE_SUMS / fused->qk_width; }

static int64_t dq_accum_bytes(const Problem *p, const Variant *fused) {
    return count_work_tiles(p, dq_tile_rows(fused)) * DQ_TILE_SUMS * (int64_t)sizeof(float);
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

/* The heads that a work tile of the pass sums over. */
static int32_t summed_heads(const Problem *p, const Variant *v) {
    return v->pass == PASS_DQ ? 1 : p->group;
}

/* For the pass that sums d_k and d_v; see Relay. The queries, d_out and DqAccum of the legs that
 * run at once should take two thirds of the L2 cache at most. */
static int32_t count_legs(const Request *r, const Variant *v) {
    const Problem *p = &r->problem;
    const Problem own = transposed(p);
    if (v->pass != PASS_DQKV || v->qk_width != 128 || rapt_is_uniform(p) ||
        2 * count_work_tiles(&own, v->rows) <= r->device.processors)
        return 1;
    const Load load = rapt_estimate_load(&own, v->rows, v->keys);
    const double at_once =
        fmax(floor(r->device.processors / (double)query_slots(&own, v->rows)), 1);
    const double head_bytes = 8 * at_once * load.most * v->keys * v->qk_width;
    const double fewest = 1.5 * p->group * head_bytes / (double)r->device.cache_bytes;
    int32_t legs = 1;
    while (legs < p->group && (legs < fewest || p->group % legs))
        legs++;
    return legs;
}

typedef struct Estimate {
    double time, tiles;
    int32_t splits;
} Estimate;

/* With the best number of splits, if it `may_split`. */
static Estimate estimate_pass(const BackwardFamily *family, const Request *r, const Variant *v,
                              bool may_split) {
    const Problem *p = &r->problem, own = v->pass == PASS_DQ ? *p : transposed(p);
    /* Such a variant's consumers sit out the steps that are hidden from their half. */
    const int32_t halves = v->needs & FEATURE_BLOCK_MASK && v->pass != PASS_DQKV ? 2 : 1;
    Load whole = rapt_estimate_load(&own, v->rows / halves, v->keys);
    whole.tiles = ceil(whole.tiles / halves);
    const double slices = count_column_slices(p, v);
    const double bytes = (double)own.batch * own.heads * own.q_len * sizeof(float) *
                         (p->qk_width + (v->pass == PASS_DQ ? 0 : p->v_width));
    Estimate best = {INFINITY};
    for (int32_t splits = 1; splits <= MOST_SPLITS; splits++) {
        const int32_t head_splits = greatest_common_divisor(splits, summed_heads(p, v)),
                      step_splits = splits / head_splits, legs = splits > 1 ? 1 : count_legs(r, v);
        const double tiles = whole.tiles * slices * splits * legs;
        if (splits > 1 && (!may_split || tiles > MOST_SPLIT_ROUNDS * r->device.processors)) break;
        if (step_splits > whole.most) continue;
        /* Each slice works out the whole of the scores again. Two sums apart take five products. */
        const double repeats = (splits_sums(v) ? 5 / 8.0 : 1) *
                               (double)ceil_div(widest(p), v->qk_width) * summed_heads(p, v) /
                               head_splits / legs;
        const double most = ceil(whole.most / step_splits) * repeats;
        const double time =
            rapt_estimate_time(family->costs(r, v), r, v,
                               (Load){tiles, most, most * (whole.mean / whole.most)}) +
            (splits > 1) * bytes * splits * r->device.costs->split_byte;
        if (time < 0.97 * best.time) best = (Estimate){time, tiles, splits}; /* worth the memory */
    }
    return best;
}

/* A candidate's splits are the most of any of its passes. */
static void estimate(const Request *r, bool may_split, Candidate *offer) {
    const BackwardFamily *family = (const BackwardFamily *)offer->family;
    const Costs *costs = r->device.costs;
    const Variant *passes[2];
    Estimate each[2] = {{0}};
    for (int32_t i = list_passes(family, r, offer->variant, passes); i--;)
        each[i] = estimate_pass(family, r, passes[i], may_split);
    const double rounds = (each[0].tiles + each[1].tiles) / r->device.processors;
    offer->splits = max_i32(max_i32(each[0].splits, each[1].splits), 1);
    offer->time = overlapped(each[0].time, each[1].time, fmin(costs->crowding * rounds, 1)) +
                  has_overlay(&r->problem) * costs->backward_preparing;
    if (offer->variant->pass == PASS_DKV) {
        offer->time += (offer->splits > 1) * costs->split_start;
        return;
    }
    if (offer->splits == 1 && count_legs(r, offer->variant) > 1) offer->time += costs->relay;
    const double bytes = (double)dq_accum_bytes(&r->problem, offer->variant);
    offer->time +=
        bytes * costs->dq_accum_byte +
        fmax(bytes - 0.5 * (double)r->device.cache_bytes, 0) * costs->spilled_dq_accum_byte;
}

int32_t rapt_offer_backward(const Request *r, const Variant *variant, Candidate *offers) {
    const Gradients *g = &r->gradients;
    const bool fuses = g->d_q.dtype && (g->d_k.dtype || g->d_v.dtype) && !g->deterministic;
    if (variant->pass == PASS_DQ || (variant->pass == PASS_DQKV && !fuses)) return 0;
    estimate(r, false, &offers[0]);
    /* Rows outside the sequences would have no sums, and splits would share elements of d_bias. */
    if (is_ragged(&r->problem) || (g->deterministic && g->d_bias.dtype)) return 1;
    estimate(r, true, &offers[1]);
    return offers[1].splits > 1 ? 2 : 1;
}

void rapt_bind_pass(const Run *run, GradientParams *params) {
    rapt_bind_tiled(run, &params->tiled);
    rapt_bind_problem(run, &params->forward);
    BIND(run, params->stats);
    BIND(run, params->dq_accum.quads);
    BIND(run, params->relay.sums);
    BIND(run, params->relay.finished);
    BIND(run, params->sums[0].data);
    BIND(run, params->sums[1].data);
    BIND(run, params->d_bias.data);
}

static PreprocessParams take_support(Plan *plan, const Request *r, const Variant *variant,
                                     View d_out, int64_t relayed_warps) {
    const Problem *p = &r->problem;
    PreprocessParams params = rapt_take_support(plan, r, d_out);
    params.counter_count = (int32_t)(PASS_COUNTERS + relayed_warps);
    params.counters =
        arena_take(&plan->arena, params.counter_count * (int64_t)sizeof *params.counters);
    if (variant->pass == PASS_DQKV)
        params.dq_accum =
            (DqAccum){arena_take(&plan->arena, dq_accum_bytes(p, variant)), dq_tile_rows(variant),
                      (int32_t)query_slots(p, dq_tile_rows(variant))};
    return params;
}

static void prepare_pass(Plan *plan, const Request *r, const Variant *v, int32_t splits,
                         GradientParams *params, PreprocessParams *support) {
    const Problem *forward = &params->forward;
    const bool for_keys = v->pass != PASS_DQ;
    const int32_t head_splits = greatest_common_divisor(splits, summed_heads(forward, v));
    params->sums[0] = for_keys ? r->gradients.d_k : r->gradients.d_q;
    params->sums[1] = r->gradients.d_v;
    params->column_slices = count_column_slices(forward, v);
    params->splits = splits;
    params->step_splits = splits / head_splits;
    params->split_heads = summed_heads(forward, v) / head_splits / params->relay.legs;
    params->tiled.problem = for_keys ? transposed(forward) : *forward;
    params->tiled.scaling = scaling_of(forward, has_score_mods(v));
    rapt_schedule(&params->tiled, r, v);
    /* DqAccum is added to again soon, and so from the L2 cache, if a round of blocks has few heads.
     */
    const int32_t slots = params->tiled.schedule.slots,
                  pairs = params->tiled.schedule.l2_group_pairs.value;
    if (v->pass == PASS_DQKV && !params->tiled.schedule.batch_minor)
        rapt_cut_into_l2_groups(&params->tiled,
                                clamp_to_i32(r->device.processors / slots, 1, pairs));
    params->tiled.schedule.work_tiles *= splits;
    for (int32_t i = 0; i <= for_keys && splits > 1; i++)
        params->sums[i] = rapt_take_split_sums(plan, support, for_keys + i, splits);
    rapt_add_block_masks(plan, &params->tiled, r, v);
}

void rapt_lay_out_backward(const Request *r, const Candidate *chosen, Plan *plan) {
    const BackwardFamily *family = (const BackwardFamily *)chosen->family;
    const Variant *variant = chosen->variant, *passes[2];
    GradientParams params[2] = {
        {.forward = r->problem, .d_bias = transposed_view(r->gradients.d_bias)}};
    Problem *forward = &params->forward;
    View *const inputs[] = {&forward->q, &forward->k, &forward->v, &forward->out};
    for (int32_t i = INPUT_Q; i <= INPUT_D_OUT; i++)
        *inputs[i] = rapt_make_readable(plan, r, i, family->needs);
    params->has_bias_map = family->family.backend == RAPT_BACKEND_HOPPER &&
                           rapt_make_bias_addressable(plan, r, &forward->bias);
    const Problem of_keys = transposed(forward);
    params->relay.legs = chosen->splits > 1 ? 1 : count_legs(r, variant);
    const int64_t relayed_warps =
        params->relay.legs > 1
            ? count_work_tiles(&of_keys, variant->rows) * variant->rows / WARP_ROWS
            : 0;
    PreprocessParams support = take_support(plan, r, variant, forward->out, relayed_warps);
    params->relay.finished = (uint32_t *)support.counters + PASS_COUNTERS;
    params->relay.sums = arena_take(&plan->arena, relayed_warps * 2 * WARP_ROWS * variant->v_width *
                                                      (int64_t)sizeof(float));
    params->stats = support.stats;
    params->dq_accum = support.dq_accum;
    const int32_t count = list_passes(family, r, variant, passes), earlier = plan->launch_count;
    Request own = *r;
    double tile_times[2] = {0};
    for (int32_t i = 0; i < count; i++) {
        if (i) params[i] = params[0]; /* with the same seen keys */
        const Estimate pass = estimate_pass(family, r, passes[i], chosen->splits > 1);
        tile_times[i] = pass.time / ceil(pass.tiles / r->device.processors);
        prepare_pass(plan, &own, passes[i], pass.splits, &params[i], &support);
        support.runs_beside = own.runs_beside = plan->launch_count > earlier;
    }
    rapt_add_preprocess(plan, &support);
    /* A pass with much shorter work tiles comes second, to fill the other's last round. One for
     * d_bias may be a series of launches, each of which has to wait. */
    const bool swaps = !r->gradients.d_bias.dtype && tile_times[1] > 2 * tile_times[0];
    for (int32_t turn = 0; turn < count; turn++) {
        const int32_t i = turn ^ swaps;
        params[i].runs_beside = turn;
        family->add_pass(plan, r, passes[i], &params[i], support.counters + i);
    }
    rapt_add_postprocess(plan, &support);
}
