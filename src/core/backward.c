/* The entry points of the backward pass. */
#include "core/device.h"
#include "core/validate.h"

typedef struct Call {
    rapt_attention_args args;
    rapt_gradient_args given;
    Backward backward;
    const Platform *platform;
    const BackwardBackend *backend;
} Call;

static rapt_status check_gradient(const char *name, const rapt_tensor *gradient,
                                  const rapt_tensor *of, uint32_t dtypes) {
    if (!is_given(gradient)) return RAPT_OK;
    if (!is_given(of)) return INVALID("%s is given; expected %s too", name, name + 2);
    TRY(rapt_check_tensor(name, gradient, dtypes, of->rank));
    return rapt_check_shape(name, gradient, of->shape, "that of the tensor that it belongs to");
}

static rapt_status check_gradients(const rapt_attention_args *a, const rapt_gradient_args *g) {
    const uint32_t like_q = DTYPE_BIT(a->q.dtype), fp32 = DTYPE_BIT(RAPT_FLOAT32);
    const uint32_t wide = fp32 | (like_q & DTYPE_BIT(RAPT_FLOAT64));
    if (a->pages.dtype)
        return INVALID("pages is given; expected keys that are not paged, for gradients");
    if (!a->lse.dtype)
        return INVALID("lse is absent; expected the one that the forward call wrote");
    if (!is_given(&g->d_out)) return INVALID("d_out is absent; expected the gradient of out");
    TRY(check_gradient("d_out", &g->d_out, &a->out, like_q));
    TRY(check_gradient("d_lse", &g->d_lse, &a->lse, fp32));
    TRY(check_gradient("d_q", &g->d_q, &a->q, like_q | fp32));
    TRY(check_gradient("d_k", &g->d_k, &a->k, like_q | fp32));
    TRY(check_gradient("d_v", &g->d_v, &a->v, like_q | fp32));
    TRY(check_gradient("d_bias", &g->d_bias, &a->bias, wide));
    return check_gradient("d_sinks", &g->d_sinks, &a->sinks, wide);
}

/* A forced backend without a backward pass of its own leaves the choice free. */
static rapt_status choose_backend(Call *call) {
    const int32_t forced = call->args.backend == RAPT_BACKEND_DECODE ? 0 : call->args.backend;
    const char *refusal = "it does not run on this device";
    if (!rapt_backend_name(forced))
        return INVALID("backend is %d; expected a rapt_backend", forced);
    for (const BackwardBackend *const *backend = call->platform->backward_backends; *backend;
         backend++) {
        if (forced && (*backend)->id != forced) continue;
        call->backend = *backend;
        refusal = (*backend)->refusal(&call->backward);
        if (!refusal) return RAPT_OK;
    }
    return FAIL(RAPT_UNSUPPORTED, "backend %s cannot compute these gradients: %s",
                rapt_backend_name(forced), refusal);
}

static rapt_status plan_call(const rapt_attention_args *args, const rapt_gradient_args *gradients,
                             Call *call, uint64_t *bytes) {
    const rapt_gradient_args *g = &call->given;
    Problem *p = &call->backward.problem;
    TRY(rapt_read_attention(args, &call->args, p));
    TRY(rapt_read_struct("gradients", gradients, &call->given, sizeof *g,
                         END_OF(rapt_gradient_args, d_sinks)));
    TRY(check_gradients(&call->args, g));
    /* Expanded heads of K and V each get a gradient of their own. */
    p->kv_heads = (int32_t)call->args.k.shape[HEAD];
    p->group = max_i32(p->heads / p->kv_heads, 1);
    call->backward.gradients =
        (Gradients){rapt_view_of(&g->d_out, 4),   rapt_view_of(&g->d_lse, 3),
                    rapt_view_of(&g->d_q, 4),     rapt_view_of(&g->d_k, 4),
                    rapt_view_of(&g->d_v, 4),     rapt_view_of(&g->d_bias, 4),
                    rapt_view_of(&g->d_sinks, 2), g->deterministic};
    TRY(rapt_open_for(&call->args, &call->backward.device, &call->platform));
    TRY(choose_backend(call));
    *bytes = has_rows(p) ? with_alignment_room(call->backend->workspace(&call->backward)) : 0;
    return RAPT_OK;
}

rapt_status rapt_attention_backward_workspace(const rapt_attention_args *args,
                                              const rapt_gradient_args *gradients,
                                              uint64_t *bytes) {
    if (!bytes) return INVALID("bytes is NULL; expected a place for the size");
    Call call;
    return plan_call(args, gradients, &call, bytes);
}

static rapt_status zero(const Backward *backward, const rapt_tensor *tensor) {
    Task task = {TASK_FILL, .fill = {rapt_view_of(tensor, 4), .extent = {1, 1, 1, 1}}};
    int32_t *extent = task.fill.extent;
    for (int32_t i = 0; i < tensor->rank; i++)
        extent[4 - tensor->rank + i] = (int32_t)tensor->shape[i];
    task.rows =
        tensor->dtype && extent[COLUMN] ? (int64_t)extent[BATCH] * extent[HEAD] * extent[ROW] : 0;
    return rapt_run_task(&backward->device, backward->resources.stream, &task);
}

static rapt_status run(const Call *call) {
    const Backward *backward = &call->backward;
    const Problem *p = &backward->problem;
    TRY(zero(backward, &call->given.d_bias));
    if (!has_rows(p) || p->k_offsets.dtype || p->k_lengths.dtype) {
        TRY(zero(backward, &call->given.d_k));
        TRY(zero(backward, &call->given.d_v));
    }
    return has_rows(p) ? call->backend->run(backward) : zero(backward, &call->given.d_sinks);
}

rapt_status rapt_attention_backward(const rapt_attention_args *args,
                                    const rapt_gradient_args *gradients) {
    Call call;
    uint64_t bytes;
    TRY(plan_call(args, gradients, &call, &bytes));
    const rapt_gradient_args *g = &call.given;
    const Device *device = &call.backward.device;
    const Argument more[] = {{"d_out", &g->d_out, false},   {"d_lse", &g->d_lse, false},
                             {"d_q", &g->d_q, true},        {"d_k", &g->d_k, true},
                             {"d_v", &g->d_v, true},        {"d_bias", &g->d_bias, true},
                             {"d_sinks", &g->d_sinks, true}};
    TRY(rapt_check_attention_memory(&call.args, device, bytes, false, more,
                                    sizeof more / sizeof *more));
    if (device->kind == RAPT_CPU) TRY(rapt_check_indices(&call.backward.problem));
    call.backward.resources = rapt_resources_of(&call.args, bytes);
    bool state;
    TRY(enter_device(call.platform, device, &state));
    return leave_device(call.platform, state, run(&call));
}
