/* Plans the direct backward pass, which belongs to the mma backend. */
#include "cuda/sm80/direct_plan.h"
#include "cuda/support/backward_ends.h"

#define SERVED(scores) (DIRECT_FEATURES | FEATURE_D_BIAS | FEATURE_DETERMINISTIC)
#define MOST_WIDTHS(element, qk_width, v_width) qk_width, qk_width
static const Variant variants[] = {
#include "cuda/sm80/direct_backward/variants.h"
    {0}};

enum { MOST_STRIPS = 8, KEY_TILINGS = 3, MOST_SPLITS = 64 };
static_assert(KEY_TILINGS * 4 * 2 * 3 <= MOST_OFFERS, "tilings, strips, warps and splits");

enum { LONGEST_SHORT_SIDE = 512, MOST_SUM_BYTES = 256 << 20 };

static const char *refusal(const Request *r) {
    const Problem *p = &r->problem;
    if (r->gradients.deterministic && r->gradients.d_bias.dtype) return "d_bias is deterministic";
    if (has_fast_tiles(p) && min_i32(p->q_len, p->k_len) > LONGEST_SHORT_SIDE)
        return "there are many queries and many keys";
    return rapt_direct_refusal(r);
}

static int32_t shared_bytes(const Problem *p, const Geometry *g) {
    return backward_places(g, dtype_bytes(p->q.dtype)).end * (int32_t)sizeof(Vector);
}

/* Key tiles add up d_q in floats, which may be d_q itself. */
static bool sums_d_q_apart(const Request *r, const Geometry *g) {
    return g->key_splits > 1 ||
           (r->problem.k_len > g->keys && r->gradients.d_q.dtype != RAPT_FLOAT32);
}

/* Of one split of one pair. */
static double count_d_q_sums(const Problem *p) { return (double)count_pair_rows(p) * p->qk_width; }
static double count_d_kv_sums(const Problem *p) {
    return (double)p->k_len * (p->qk_width + p->v_width);
}

static double count_sum_bytes(const Request *r, const Geometry *g) {
    const Problem *p = &r->problem;
    return (sums_d_q_apart(r, g) * g->key_splits * count_d_q_sums(p) +
            (g->row_splits > 1) * g->row_splits * count_d_kv_sums(p)) *
           p->batch * p->kv_heads * sizeof(float);
}

static int32_t count_splits(int64_t tiles, int64_t most) {
    return count_even_shares(tiles, clamp_to_i32(most, 1, MOST_SPLITS));
}

/* As many splits as have `room` and fit the memory, in the proportion that takes the least. */
static Geometry split_thriftily(const Request *r, Geometry g, int64_t key_tiles, int64_t row_tiles,
                                int64_t room) {
    const Problem *p = &r->problem;
    const double of_queries = count_d_q_sums(p), of_keys = count_d_kv_sums(p),
                 most = (double)MOST_SUM_BYTES / sizeof(float) / p->batch / p->kv_heads;
    const double rows = fmin(sqrt((double)room * of_queries / of_keys), most / 2 / of_keys);
    g.row_splits = count_splits(row_tiles, min_i64(llround(rows), room));
    g.key_splits =
        count_splits(key_tiles, min_i64(room / g.row_splits,
                                        (int64_t)((most - g.row_splits * of_keys) / of_queries)));
    return g;
}

/* No splits, or as many as fill the GPU: first of the keys, or first of the rows. */
static int32_t list_splits(const Request *r, const Variant *v, Geometry g, Geometry *list) {
    const Problem *p = &r->problem;
    const int64_t key_tiles = ceil_div(p->k_len, g.keys),
                  row_tiles = ceil_div(count_pair_rows(p), (int64_t)g.strips * WARP_ROWS),
                  room = (int64_t)r->device.processors *
                         count_resident_blocks(&r->device, v, &g, shared_bytes(p, &g)) /
                         count_blocks(p, &g);
    g.sharers = g.slices > 1 && g.warps >= 2 * g.strips * (g.keys / 16) ? 2 : 1;
    Geometry ways[3] = {g, g, g};
    ways[1].key_splits = count_splits(key_tiles, room);
    ways[1].row_splits = count_splits(row_tiles, room / ways[1].key_splits);
    ways[2].row_splits = count_splits(row_tiles, room);
    ways[2].key_splits = count_splits(key_tiles, room / ways[2].row_splits);
    if (fmin(count_sum_bytes(r, &ways[1]), count_sum_bytes(r, &ways[2])) > MOST_SUM_BYTES)
        ways[1] = split_thriftily(r, g, key_tiles, row_tiles, room);
    int32_t count = 0;
    for (int32_t i = 0; i < 3; i++)
        if ((!i || memcmp(&ways[i], &ways[i - 1], sizeof g) != 0) &&
            count_sum_bytes(r, &ways[i]) <= MOST_SUM_BYTES)
            list[count++] = ways[i];
    return count;
}

/* The largest key tiles that fit, and two smaller ones. A block has the warps that hold its keys,
 * or more where the pieces would keep them busy. */
static int32_t list_geometries(const Request *r, const Variant *v, Geometry *list) {
    const Problem *p = &r->problem;
    const int64_t key_blocks = ceil_div(p->k_len, 16);
    Geometry g = rapt_start_geometry(p, v);
    int32_t count = 0, most = most_warps(v) / g.slices;
    for (int32_t tilings = 0; most && tilings < KEY_TILINGS;) {
        const int32_t own = count_even_shares(key_blocks, most), earlier = count;
        g.keys = 16 * own;
        for (g.strips = 1;
             g.strips <= MOST_STRIPS && g.strips / 2 * WARP_ROWS < count_pair_rows(p) &&
             shared_bytes(p, &g) <= r->device.shared_bytes;
             g.strips *= 2) {
            g.warps = own * g.slices;
            count += list_splits(r, v, g, list + count);
            g.warps = min_i32(g.strips * max_i32(own, g.slices), most_warps(v));
            if (g.warps > own * g.slices) count += list_splits(r, v, g, list + count);
        }
        tilings += count > earlier;
        most = count > earlier ? own / 2 : own - 1;
    }
    return count;
}

/* `share` is that of the keys which a row sees. */
static BlockEffort effort_of(const Problem *p, const Geometry *g, double share) {
    const double key_blocks = ceil(p->k_len / 16.0), strips = ceil(count_pair_rows(p) / 16.0),
                 own_keys = g->keys / 16.0, warps = g->warps,
                 key_tiles = ceil(ceil(key_blocks / own_keys) / g->key_splits),
                 row_tiles = ceil(ceil(strips / g->strips) / g->row_splits);
    const double steps = fmax(key_tiles * row_tiles * share, row_tiles),
                 pieces = fmin(share * key_blocks + 0.5, key_blocks) * strips /
                          (g->key_splits * g->row_splits);
    const double qk = count_column_blocks(p->qk_width), both = qk + count_column_blocks(p->v_width),
                 panels = ceil(qk * dtype_bytes(p->q.dtype) / 8);
    /* Of one warp, in a step. */
    const double own_pieces = ceil(g->strips * own_keys / warps),
                 own_d_q = ceil(g->strips * panels / warps) * qk / panels, slice = both / g->slices;
    const double added = fmax(steps - row_tiles, 0);
    return (BlockEffort){
        {warps, steps * warps, pieces * (2 * both + qk), pieces, pieces * has_overlay(p),
         added * g->strips * qk, (key_tiles * own_keys + steps * g->strips) * both,
         key_tiles * own_keys * both + row_tiles * g->strips * qk},
        {1, steps,
         steps * (own_pieces * both / g->sharers + own_d_q * own_keys + g->strips * slice),
         steps * own_pieces, steps * own_pieces * has_overlay(p), added * own_d_q,
         (key_tiles + steps * ceil(g->strips * g->slices / warps)) * slice,
         key_tiles * slice + row_tiles * own_d_q},
        1,
        shared_bytes(p, g)};
}

static int32_t offer(const Request *r, const Variant *v, Candidate *offers) {
    const Problem *p = &r->problem;
    const DirectCosts *costs = &r->device.costs->direct_backward[p->q.dtype == RAPT_FLOAT32];
    const double share = rapt_estimate_load(p, 1, 1).mean / p->k_len;
    Geometry list[MOST_OFFERS];
    const int32_t count = list_geometries(r, v, list);
    for (int32_t i = 0; i < count; i++) {
        const Geometry *g = &list[i];
        const BlockEffort effort = effort_of(p, g, share);
        const double bytes = count_sum_bytes(r, g);
        const double time = rapt_direct_time(costs, r, v, g, &effort) +
                            (bytes > 0) * costs->sums_start + bytes * costs->sum_byte;
        offers[i] = (Candidate){offers->family, v, g->row_splits * g->key_splits, time, i};
    }
    return count;
}

static rapt_status run_pass(void *argument, const Launch *launch, const Run *run) {
    DirectBackwardParams *params = argument;
    rapt_bind_direct(run, &params->direct);
    BIND(run, params->stats);
    BIND(run, params->d_bias.data);
    for (int32_t i = 0; i < 3; i++)
        BIND(run, params->sums[i].data);
    return launch_bound(launch, run, params);
}

static void lay_out(const Request *r, const Candidate *chosen, Plan *plan) {
    const Problem *p = &r->problem;
    const Variant *v = chosen->variant;
    Geometry list[MOST_OFFERS], *g = &list[chosen->geometry];
    list_geometries(r, v, list);
    const Gradients *wanted = &r->gradients;
    DirectBackwardParams params = {rapt_direct_params(plan, r, g, INPUT_D_OUT),
                                   divisor_of(g->row_splits),
                                   .sums = {wanted->d_q, wanted->d_k, wanted->d_v}, wanted->d_bias};
    PreprocessParams support = rapt_take_support(plan, r, params.direct.problem.out);
    params.stats = support.stats;
    if (sums_d_q_apart(r, g))
        params.sums[0] = rapt_take_split_sums(plan, &support, 0, g->key_splits);
    for (int32_t i = 1; i < 3 && g->row_splits > 1; i++)
        params.sums[i] = rapt_take_split_sums(plan, &support, i, g->row_splits);
    rapt_add_preprocess(plan, &support);
    rapt_add_launch(plan,
                    launch_of(v, run_pass, count_blocks(p, g), g->warps * WARP, shared_bytes(p, g)),
                    &params, sizeof params);
    rapt_add_postprocess(plan, &support);
}

const Family rapt_sm80_direct_backward = {
    RAPT_BACKEND_MMA, MODE_BACKWARD, 0, variants, refusal, offer, lay_out, .is_auxiliary = true};
