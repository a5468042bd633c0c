#include "cuda/sm80/direct_plan.h"

/* Sums of a few such numbers fit in 32 bits. */
enum { MOST_EXTENT = 1 << 28 };

const char *rapt_direct_refusal(const Request *r) {
    const Problem *p = &r->problem;
    if (p->features & (FEATURE_OFFSETS | FEATURE_CACHE | FEATURE_NO_KEYS))
        return "sequences differ in length, or are empty";
    if (p->mask.dtype && p->bias.dtype) return "there is both a mask and a bias";
    if (max_i64((int64_t)p->q_len * p->group, p->k_len) > MOST_EXTENT)
        return "a K/V head has more than 2^28 rows or keys";
    return rapt_size_refusal(r);
}

Geometry rapt_start_geometry(const Problem *p, const Variant *v) {
    const int32_t width = max_i32(p->qk_width, p->v_width);
    const int64_t panels = ceil_div((int64_t)width * dtype_bytes(p->q.dtype), 128);
    return (Geometry){.slices = (int32_t)ceil_div(width, v->v_width),
                      .key_warps = 1,
                      .band = (int32_t)panels * PANEL_VECTORS,
                      .row_splits = 1,
                      .key_splits = 1};
}

DirectParams rapt_direct_params(Plan *plan, const Request *r, const Geometry *g,
                                int32_t last_input) {
    const Problem *p = &r->problem;
    const int64_t shift = whole_sequence(p, 0).shift;
    DirectParams params = {*p,
                           p->mask.dtype ? p->mask : p->bias,
                           *g,
                           divisor_of(p->group),
                           divisor_of(p->kv_heads),
                           divisor_of(g->row_splits * g->key_splits),
                           divisor_of(g->slices * g->key_warps),
                           {clamp_to_i32(shift - p->left, -MOST_EXTENT, MOST_EXTENT),
                            clamp_to_i32(shift + p->right + 1, -MOST_EXTENT, MOST_EXTENT)},
                           (float)p->scale};
    for (int32_t i = BATCH; i <= COLUMN; i++)
        params.overlay.stride[i] *= dtype_bytes(params.overlay.dtype);
    Problem *own = &params.problem;
    View *const inputs[] = {&own->q, &own->k, &own->v, &own->out};
    for (int32_t i = INPUT_Q; i <= last_input; i++)
        *inputs[i] = rapt_make_readable(plan, r, i, WHOLE_VECTORS);
    return params;
}

void rapt_bind_direct(const Run *run, DirectParams *params) {
    rapt_bind_problem(run, &params->problem);
    BIND(run, params->overlay.data);
}

static double price(const Effort *prices, const Effort *e) {
    return prices->starts * e->starts + prices->stages * e->stages +
           prices->products * e->products + prices->pieces * e->pieces +
           prices->overlays * e->overlays + prices->joins * e->joins + prices->copies * e->copies +
           prices->stores * e->stores;
}

/* Other families skip the tiles that a long mask may hide, where these still multiply Q by K. The
 * masks that costs are fitted to hide none. */
static double hidden_tile_factor(const Problem *p) {
    return has_overlay(p) && min_i32(p->q_len, p->k_len) > 512 ? 1.2 : 1;
}

/* A block's time is bound by what shares its multiprocessor, or by its own latencies. */
double rapt_direct_time(const DirectCosts *c, const Request *r, const Variant *v, const Geometry *g,
                        const BlockEffort *effort) {
    const Problem *p = &r->problem;
    const double each = ceil((double)count_blocks(p, g) / r->device.processors);
    const int32_t resident = count_resident_blocks(&r->device, v, g, effort->shared_bytes);
    const double busy =
        overlapped((each - 1 + effort->longest) * price(&c->shared, &effort->all),
                   (ceil(each / resident) - 1 + effort->longest) * price(&c->lone, &effort->serial),
                   c->crowding);
    return c->start +
           overlapped(hidden_tile_factor(p) * busy, c->byte * rapt_estimate_bytes(p), c->overlap);
}
