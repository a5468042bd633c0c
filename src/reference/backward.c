/* The reference backend's backward pass, on either device. */
#include "core/device.h"
#include "reference/definition.h"
#include "reference/reference.h"

static rapt_status run_rows(const Backward *call, TaskKind kind, int64_t rows) {
    const Task task = {kind, rows, .reference = {call->problem, call->gradients}};
    return rapt_run_task(&call->device, call->resources.stream, &task);
}

rapt_status rapt_reference_sink_gradient(const Backward *call) {
    const View *d_sinks = &call->gradients.d_sinks;
    return d_sinks->dtype
               ? run_rows(call, TASK_SINK_GRADIENT, d_sinks->stride[HEAD] ? call->problem.heads : 1)
               : RAPT_OK;
}

static const char *refusal(const Backward *call) { return NULL; }
static uint64_t workspace(const Backward *call) { return 0; }

static rapt_status run(const Backward *call) {
    const Problem *p = &call->problem;
    const Gradients *g = &call->gradients;
    const int64_t *stride = g->d_bias.stride;
    if (g->d_q.dtype) TRY(run_rows(call, TASK_QUERY_GRADIENT, row_numbers(p)));
    if (g->d_k.dtype || g->d_v.dtype)
        TRY(run_rows(call, TASK_KEY_GRADIENT, (int64_t)p->k_batch * p->kv_heads * p->k_len));
    if (g->d_bias.dtype && p->k_len)
        TRY(run_rows(call, TASK_BIAS_GRADIENT,
                     (stride[BATCH] ? p->batch : 1L) * (stride[HEAD] ? p->heads : 1) *
                         (stride[ROW] ? p->q_len : 1)));
    return rapt_reference_sink_gradient(call);
}

const BackwardBackend rapt_reference_backward = {RAPT_BACKEND_REFERENCE, refusal, workspace, run};
