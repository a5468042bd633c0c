/* Plans the direct forward pass, which belongs to the mma backend. */
#include "cuda/sm80/direct_plan.h"

#define SERVED(scores) DIRECT_FEATURES
#define MOST_WIDTHS(element, qk_width, v_width) qk_width, qk_width
static const Variant variants[] = {
#include "cuda/sm80/direct/variants.h"
    {0}};

enum { MOST_STRIPS = 8, MOST_GEOMETRIES = 12 };

static int32_t shared_bytes(const Problem *p, const Variant *v, const Geometry *g) {
    return forward_places(g, p->k_len, v->keys).end * (int32_t)sizeof(Vector);
}

/* A stage has one step's keys, those of two, or all of a few. */
static int32_t list_geometries(const Request *r, const Variant *v, Geometry *list) {
    const Problem *p = &r->problem;
    const int32_t steps = (int32_t)ceil_div(p->k_len, v->keys);
    const int32_t stages[] = {steps <= 16 ? steps : 0, steps > 4 ? 2 : 0, steps > 2};
    Geometry g = rapt_start_geometry(p, v);
    int32_t count = 0;
    for (g.strips = 1; g.strips <= MOST_STRIPS && g.strips * g.slices <= most_warps(v) &&
                       g.strips / 2 * WARP_ROWS < count_pair_rows(p);
         g.strips *= 2) {
        g.warps = g.strips * g.slices;
        g.row_splits = (int32_t)ceil_div(count_pair_rows(p), (int64_t)g.strips * WARP_ROWS);
        for (int32_t i = 0; i < 3; i++) {
            g.keys = stages[i] * v->keys;
            if (g.keys && shared_bytes(p, v, &g) <= r->device.shared_bytes) list[count++] = g;
        }
    }
    return count;
}

static BlockEffort effort_of(const Problem *p, const Variant *v, const Geometry *g, double share) {
    const double all_steps = ceil((double)p->k_len / v->keys),
                 mean_steps = fmin(share * p->k_len / v->keys + 0.5, all_steps),
                 steps = share < 1 ? mean_steps : all_steps, pieces = steps * v->keys / 16;
    const double strips = ceil(count_pair_rows(p) / 16.0) / g->row_splits,
                 columns = count_column_blocks(p->qk_width) + count_column_blocks(p->v_width),
                 own_columns = fmin(columns, v->v_width / 8.0),
                 stages = ceil(16 * pieces / g->keys);
    const bool has_overlay = p->mask.dtype || p->bias.dtype;
    const double joins = (g->slices > 1) * steps * g->slices;
    return (BlockEffort){{g->warps, stages * g->warps, strips * pieces * columns,
                          strips * pieces * g->slices, strips * pieces * g->slices * has_overlay,
                          joins * g->warps, (g->strips / 2.0 + pieces) * columns,
                          strips * columns / 2},
                         {1, stages, pieces * own_columns, pieces, pieces * has_overlay, joins,
                          (0.5 + pieces / g->strips) * own_columns, own_columns / 2},
                         shared_bytes(p, v, g)};
}

/* Returns its time, which is infinite if none fits. */
static double choose_geometry(const Request *r, const Variant *v, Geometry *best) {
    const Problem *p = &r->problem;
    const DirectCosts *costs = &r->device.costs->direct[p->q.dtype == RAPT_FLOAT32];
    const double share = rapt_visible_share(p);
    Geometry list[MOST_GEOMETRIES];
    double least = INFINITY;
    for (int32_t i = list_geometries(r, v, list); i--;) {
        const BlockEffort effort = effort_of(p, v, &list[i], share);
        const double time = rapt_direct_time(costs, r, v, &list[i], &effort);
        if (time < least) least = time, *best = list[i];
    }
    return least;
}

static int32_t offer(const Request *r, const Variant *v, Candidate *offers) {
    offers->time = choose_geometry(r, v, &(Geometry){0});
    return offers->time < INFINITY;
}

static rapt_status attend(void *params, const Launch *launch, const Run *run) {
    rapt_bind_direct(run, params);
    return launch_bound(launch, run, params);
}

static void add_launches(Plan *plan, const Request *r, const Variant *v, const Geometry *g) {
    const Problem *p = &r->problem;
    const DirectParams params = rapt_direct_params(plan, r, g, INPUT_V);
    rapt_add_launch(
        plan, launch_of(v, attend, count_blocks(p, g), g->warps * WARP, shared_bytes(p, v, g)),
        &params, sizeof params);
}

/* The workspace's bound also lays out calls that were not offered. */
static void lay_out(const Request *r, const Candidate *chosen, Plan *plan) {
    Geometry g;
    if (!rapt_direct_refusal(r) && choose_geometry(r, chosen->variant, &g) < INFINITY)
        add_launches(plan, r, chosen->variant, &g);
}

const Family rapt_sm80_direct = {RAPT_BACKEND_MMA,    MODE_FORWARD, 0,       variants,
                                 rapt_direct_refusal, offer,        lay_out, .is_auxiliary = true};
