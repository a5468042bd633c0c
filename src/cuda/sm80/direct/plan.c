/* Plans the direct forward pass, which belongs to the mma backend. */
#include "cuda/sm80/direct_plan.h"

#define SERVED(scores) DIRECT_FEATURES
#define MOST_WIDTHS(element, qk_width, v_width) qk_width, qk_width
static const Variant variants[] = {
#include "cuda/sm80/direct/variants.h"
    {0}};

enum { MOST_STRIPS = 8, MOST_KEY_WARPS = 8, MOST_KEYS = 1024 };
static_assert(MOST_STRIPS * 3 * 3 <= MOST_OFFERS, "strips, key warps and stages");

static const char *refusal(const Request *r) {
    if (has_fast_tiles(&r->problem) && r->problem.k_len > MOST_KEYS) return "there are many keys";
    return rapt_direct_refusal(r);
}

static int32_t shared_bytes(const Problem *p, const Variant *v, const Geometry *g) {
    const int32_t merged_pairs = g->strips * (g->key_warps - 1) * SUM_PAIRS(v->v_width) * WARP;
    return max_i32(forward_places(g, p->k_len, v->keys).end * (int32_t)sizeof(Vector),
                   merged_pairs * (int32_t)sizeof(FloatPair));
}

/* A stage has all of a few keys, or two steps for each warp, or one. */
static int32_t list_stages(const Request *r, const Variant *v, Geometry g, Geometry *list) {
    const int32_t steps = (int32_t)ceil_div(r->problem.k_len, v->keys),
                  own = (int32_t)ceil_div(steps, g.key_warps);
    const int32_t stages[] = {steps <= 16 ? steps : 0, own > 4 ? 2 * g.key_warps : 0,
                              own > 2 ? g.key_warps : 0};
    int32_t count = 0;
    g.warps = g.strips * g.slices * g.key_warps;
    for (int32_t i = 0; i < 3; i++) {
        g.keys = stages[i] * v->keys;
        if (g.keys && shared_bytes(&r->problem, v, &g) <= r->device.shared_bytes) list[count++] = g;
    }
    return count;
}

/* Key warps are for multiprocessors that would have room to spare. */
static int32_t list_geometries(const Request *r, const Variant *v, Geometry *list) {
    const Problem *p = &r->problem;
    const int32_t steps = (int32_t)ceil_div(p->k_len, v->keys),
                  strips = (int32_t)ceil_div(count_pair_rows(p), WARP_ROWS);
    Geometry g = rapt_start_geometry(p, v);
    /* Huge scores cancel in a backward pass only if both passes add them up in the same order. */
    g.sharers = p->features & FEATURE_LSE_REST ? 1 : g.slices;
    int32_t count = 0;
    for (g.strips = min_i32(MOST_STRIPS, most_warps(v) / g.slices); g.strips; g.strips--) {
        g.strips = count_even_shares(strips, g.strips);
        g.row_splits = (int32_t)ceil_div(strips, g.strips);
        g.key_warps = 1;
        count += list_stages(r, v, g, list + count);
        const int64_t room =
            most_warps(v) / (g.strips * ceil_div(count_blocks(p, &g), r->device.processors));
        for (int32_t most = MOST_KEY_WARPS / 2; g.slices == 1 && most <= MOST_KEY_WARPS;
             most *= 2) {
            const int32_t key_warps = count_even_shares(steps, clamp_to_i32(room, 1, most));
            if (key_warps == g.key_warps) continue;
            g.key_warps = key_warps;
            count += list_stages(r, v, g, list + count);
        }
    }
    return count;
}

/* `seen` has the keys that a row sees. Sharers take the steps of their whole block. */
static double count_mean_steps(const Problem *p, const Variant *v, const Geometry *g, Load seen) {
    const double most = ceil(seen.most / v->keys),
                 further = g->sharers > 1 ? 0.5 * g->strips * WARP_ROWS / p->group : 0;
    return seen.mean == seen.most ? most : fmin((seen.mean + further) / v->keys + 0.5, most);
}

static BlockEffort effort_of(const Problem *p, const Variant *v, const Geometry *g, Load seen) {
    const double steps = count_mean_steps(p, v, g, seen), pieces = steps * v->keys / 16,
                 stages = ceil(16 * pieces / g->keys), joins = (g->sharers > 1) * steps * g->slices;
    const double strips = ceil(count_pair_rows(p) / 16.0) / g->row_splits,
                 all_pieces = strips * pieces * g->slices;
    const double qk = count_column_blocks(p->qk_width), both = qk + count_column_blocks(p->v_width),
                 own = fmin(both, v->v_width / 8.0),
                 repeated = g->sharers < g->slices ? qk - qk / g->slices : 0; /* by each warp */
    const double most = ceil(seen.most / v->keys),
                 own_pieces = g->key_warps > 1 ? ceil(most / g->key_warps) / most * pieces : pieces;
    const Effort all = {g->warps,
                        stages * g->warps,
                        strips * pieces * both + all_pieces * repeated,
                        all_pieces,
                        all_pieces * has_overlay(p),
                        joins * g->warps,
                        (g->strips / 2.0 + pieces) * both,
                        strips * g->key_warps * both / 2};
    const Effort serial = {1,
                           stages,
                           own_pieces * (own + repeated),
                           own_pieces,
                           own_pieces * has_overlay(p),
                           joins,
                           (0.5 + pieces / (g->strips * g->key_warps)) * own,
                           g->key_warps * own / 2};
    return (BlockEffort){all, serial, most / steps, shared_bytes(p, v, g)};
}

/* One strip's warps stream many keys more slowly than the costs say, and than decoding does. */
static double streaming_factor(const Problem *p) {
    return has_fast_tiles(p) && count_pair_rows(p) <= WARP_ROWS && p->k_len > MOST_KEYS / 2 ? 1.15
                                                                                            : 1;
}

static int32_t offer(const Request *r, const Variant *v, Candidate *offers) {
    const Problem *p = &r->problem;
    const DirectCosts *costs = &r->device.costs->direct[p->q.dtype == RAPT_FLOAT32];
    const Load seen = rapt_estimate_load(p, 1, 1);
    Geometry list[MOST_OFFERS];
    const int32_t count = list_geometries(r, v, list);
    for (int32_t i = 0; i < count; i++) {
        const BlockEffort effort = effort_of(p, v, &list[i], seen);
        const double time = rapt_direct_time(costs, r, v, &list[i], &effort);
        offers[i] = (Candidate){offers->family, v, 1, streaming_factor(p) * time, i};
    }
    return count;
}

static rapt_status attend(void *params, const Launch *launch, const Run *run) {
    rapt_bind_direct(run, params);
    return launch_bound(launch, run, params);
}

static void lay_out(const Request *r, const Candidate *chosen, Plan *plan) {
    const Problem *p = &r->problem;
    const Variant *v = chosen->variant;
    Geometry list[MOST_OFFERS], *g = &list[chosen->geometry];
    if (refusal(r) || !list_geometries(r, v, list)) return; /* the workspace's bound asks anyway */
    const DirectParams params = rapt_direct_params(plan, r, g, INPUT_V);
    rapt_add_launch(
        plan, launch_of(v, attend, count_blocks(p, g), g->warps * WARP, shared_bytes(p, v, g)),
        &params, sizeof params);
}

const Family rapt_sm80_direct = {RAPT_BACKEND_MMA, MODE_FORWARD, 0,       variants,
                                 refusal,          offer,        lay_out, .is_auxiliary = true};
