/* Plans the reference backend, as tasks for either device. */
#include "reference/reference.h"

#include "reference/definition.h"

static const Variant variants[] = {{~0U, ~0U, MAX_WIDTH, MAX_WIDTH, "reference"}, {0}};

static int32_t offer(const Request *request, const Variant *variant, Candidate *offers) {
    offers->time = INFINITY;
    return 1;
}

static void add_rows(Plan *plan, const Request *r, const char *name, TaskKind kind, int64_t rows) {
    rapt_add_task(plan, name, &(Task){kind, rows, .reference = {r->problem, r->gradients}});
}

static void lay_out_forward(const Request *r, const Candidate *chosen, Plan *plan) {
    add_rows(plan, r, "reference", TASK_ATTEND, row_numbers(&r->problem));
    plan->launches[plan->launch_count - 1].note =
        "plain loops in double, far slower than any other backend";
}

void rapt_add_sink_gradient(Plan *plan, const Request *r) {
    const View *d_sinks = &r->gradients.d_sinks;
    if (d_sinks->dtype)
        add_rows(plan, r, "reference_d_sinks", TASK_SINK_GRADIENT,
                 d_sinks->stride[HEAD] ? r->problem.heads : 1);
}

static void lay_out_backward(const Request *r, const Candidate *chosen, Plan *plan) {
    const Problem *p = &r->problem;
    const Gradients *g = &r->gradients;
    const int64_t *stride = g->d_bias.stride;
    if (g->d_q.dtype) add_rows(plan, r, "reference_dq", TASK_QUERY_GRADIENT, row_numbers(p));
    if (g->d_k.dtype || g->d_v.dtype)
        add_rows(plan, r, "reference_dkv", TASK_KEY_GRADIENT,
                 (int64_t)p->k_batch * p->kv_heads * p->k_len);
    if (g->d_bias.dtype && p->k_len)
        add_rows(plan, r, "reference_d_bias", TASK_BIAS_GRADIENT,
                 (stride[BATCH] ? p->batch : 1L) * (stride[HEAD] ? p->heads : 1) *
                     (stride[ROW] ? p->q_len : 1));
    rapt_add_sink_gradient(plan, r);
}

static void lay_out_tangent(const Request *r, const Candidate *chosen, Plan *plan) {
    add_rows(plan, r, "reference_tangent", TASK_TANGENT, row_numbers(&r->problem));
}

const Family rapt_reference_forward = {
    RAPT_BACKEND_REFERENCE, MODE_FORWARD, 0, variants, NULL, offer, lay_out_forward};
const Family rapt_reference_backward = {
    RAPT_BACKEND_REFERENCE, MODE_BACKWARD, 0, variants, NULL, offer, lay_out_backward};
const Family rapt_reference_tangent = {
    RAPT_BACKEND_REFERENCE, MODE_TANGENT, 0, variants, NULL, offer, lay_out_tangent};
