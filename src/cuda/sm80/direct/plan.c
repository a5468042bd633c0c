/* Plans the direct forward pass, which belongs to the mma backend. */
#include "cuda/sm80/direct_plan.h"

#define SERVED(scores) DIRECT_FEATURES
#define MOST_WIDTHS(element, qk_width, v_width) qk_width, qk_width
static const Variant variants[] = {
#include "cuda/sm80/direct/variants.h"
    {0}};

enum { MOST_STRIPS = 8, MOST_KEYS = 1024 };

static const char *refusal(const Request *r) {
    if (has_fast_tiles(&r->problem) && r->problem.k_len > MOST_KEYS) return "there are many keys";
    return rapt_direct_refusal(r);
}

static int32_t shared_bytes(const Problem *p, const Variant *v, const Geometry *g) {
    return forward_places(g, p->k_len, v->keys).end * (int32_t)sizeof(Vector);
}

/* A stage has one step's keys, those of two, or all of a few. */
static int32_t list_geometries(const Request *r, const Variant *v, Geometry *list) {
    const Problem *p = &r->problem;
    const int32_t steps = (int32_t)ceil_div(p->k_len, v->keys),
                  strips = (int32_t)ceil_div(count_pair_rows(p), WARP_ROWS);
    const int32_t stages[] = {steps <= 16 ? steps : 0, steps > 4 ? 2 : 0, steps > 2};
    Geometry g = rapt_start_geometry(p, v);
    int32_t count = 0;
    for (g.strips = min_i32(MOST_STRIPS, most_warps(v) / g.slices); g.strips; g.strips--) {
        g.row_splits = (strips + g.strips - 1) / g.strips;
        g.strips = (strips + g.row_splits - 1) / g.row_splits; /* the fewest for so many blocks */
        g.warps = g.strips * g.slices;
        for (int32_t i = 0; i < 3; i++) {
            g.keys = stages[i] * v->keys;
            if (g.keys && shared_bytes(p, v, &g) <= r->device.shared_bytes) list[count++] = g;
        }
    }
    return count;
}

/* `seen` has the keys that a row sees. */
static BlockEffort effort_of(const Problem *p, const Variant *v, const Geometry *g, Load seen) {
    const double most_steps = ceil(seen.most / v->keys),
                 tile_positions = (double)g->strips * WARP_ROWS / p->group,
                 steps =
                     seen.mean == seen.most
                         ? most_steps
                         : fmin((seen.mean + (g->slices > 1 ? tile_positions / 2 : 0)) / v->keys +
                                    0.5,
                                most_steps),
                 pieces = steps * v->keys / 16;
    const double strips = ceil(count_pair_rows(p) / 16.0) / g->row_splits,
                 columns = count_column_blocks(p->qk_width) + count_column_blocks(p->v_width),
                 own_columns = fmin(columns, v->v_width / 8.0),
                 stages = ceil(16 * pieces / g->keys);
    const double joins = (g->slices > 1) * steps * g->slices;
    return (BlockEffort){{g->warps, stages * g->warps, strips * pieces * columns,
                          strips * pieces * g->slices, strips * pieces * g->slices * has_overlay(p),
                          joins * g->warps, (g->strips / 2.0 + pieces) * columns,
                          strips * columns / 2},
                         {1, stages, pieces * own_columns, pieces, pieces * has_overlay(p), joins,
                          (0.5 + pieces / g->strips) * own_columns, own_columns / 2},
                         most_steps / steps,
                         shared_bytes(p, v, g)};
}

static int32_t offer(const Request *r, const Variant *v, Candidate *offers) {
    const Problem *p = &r->problem;
    const DirectCosts *costs = &r->device.costs->direct[p->q.dtype == RAPT_FLOAT32];
    const Load seen = rapt_estimate_load(p, 1, 1);
    Geometry list[MOST_OFFERS];
    const int32_t count = list_geometries(r, v, list);
    for (int32_t i = 0; i < count; i++) {
        const BlockEffort effort = effort_of(p, v, &list[i], seen);
        offers[i] =
            (Candidate){offers->family, v, 1, rapt_direct_time(costs, r, v, &list[i], &effort), i};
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
