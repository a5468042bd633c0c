#include "cuda/support/tangent.h"

#include "core/tangents.h"

TangentParams rapt_prepare_tangents(Plan *plan, const Request *r, const Variant *v, RowNeeds needs,
                                    bool counts, bool *has_bias_maps) {
    const Problem *p = &r->problem;
    TangentParams params = {
        {*p, scaling_of(p, has_score_mods(v))}, tangents_of(p, &r->gradients), (float)p->scale};
    /* The supporting kernels run as they do before a forward pass. */
    Request sides[] = {{*p, .device = r->device, .has_workspace = r->has_workspace},
                       {params.tangents, .device = r->device, .has_workspace = r->has_workspace}};
    sides[1].problem.q.dtype = p->q.dtype; /* which copies take, even without a t_q */
    for (int32_t side = 0; side < 2; side++) {
        Problem *own = side ? &params.tangents : &params.tiled.problem;
        View *const inputs[] = {&own->q, &own->k, &own->v};
        for (int32_t i = INPUT_Q; i <= INPUT_V; i++)
            if (inputs[i]->dtype) *inputs[i] = rapt_make_readable(plan, &sides[side], i, needs);
        if (has_bias_maps)
            has_bias_maps[side] = rapt_make_bias_addressable(plan, &sides[side], &own->bias);
    }
    Schedule *schedule = &params.tiled.schedule;
    rapt_schedule(&params.tiled, sides, v);
    if (counts) schedule->counter = arena_take(&plan->arena, sizeof *schedule->counter);
    rapt_add_block_masks(plan, &params.tiled, sides, v);
    return params;
}

void rapt_bind_tangents(const Run *run, TangentParams *params) {
    rapt_bind_tiled(run, &params->tiled);
    rapt_bind_problem(run, &params->tangents);
}
