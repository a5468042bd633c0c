/* The attention entry points: validate, canonicalise, plan, then run one backend. */
#include "core/device.h"
#include "core/validate.h"
#include <inttypes.h>

typedef struct Call {
    rapt_attention_args args;
    Problem problem;
    Device device;
    const Platform *platform;
    const Backend *backend;
    Plan plan;
} Call;

static const char *device_name(const Device *device) {
    return device->kind == RAPT_CPU ? "the CPU" : "a GPU";
}

static const char *objection(const Backend *backend, const Call *call) {
    const char *refusal = backend->refusal(&call->problem, &call->device);
    if (refusal || call->args.backend || !backend->drawback) return refusal;
    return backend->drawback(&call->problem, &call->device);
}

/* Takes the first backend that will serve. The last one, the reference, serves everything. */
static rapt_status choose_backend(Call *call) {
    const int32_t forced = call->args.backend;
    if (!rapt_backend_name(forced))
        return INVALID("backend is %d; expected a rapt_backend", forced);
    for (const Backend *const *backend = call->platform->backends; *backend; backend++) {
        if (forced && (*backend)->id != forced) continue;
        const char *refusal = objection(*backend, call);
        if (refusal && forced)
            return FAIL(RAPT_UNSUPPORTED, "backend %s cannot serve this call: %s",
                        rapt_backend_name(forced), refusal);
        if (refusal) continue;
        call->backend = *backend;
        return RAPT_OK;
    }
    return FAIL(RAPT_UNSUPPORTED, "backend %s cannot serve this call: it does not run on %s",
                rapt_backend_name(forced), device_name(&call->device));
}

static rapt_status plan_call(const rapt_attention_args *given, Call *call) {
    const rapt_attention_args *args = &call->args;
    TRY(rapt_read_attention(given, &call->args, &call->problem));
    TRY(rapt_open_for(args, &call->device, &call->platform));
    TRY(choose_backend(call));
    if (call->platform->check_problem && args->backend != RAPT_BACKEND_REFERENCE)
        TRY(call->platform->check_problem(&call->problem));
    call->plan = (Plan){.kernel = "none"};
    if (has_rows(&call->problem)) call->backend->plan(&call->problem, &call->device, &call->plan);
    return RAPT_OK;
}

/* A caller that has never needed a workspace must not be refused because a plan has learnt to use
 * one. Decoding does need its splits, as any other plan would be far slower. */
static void do_without_workspace(Call *call) {
    if (call->backend->id == RAPT_BACKEND_DECODE) return;
    for (const Backend *const *next = call->platform->backends; *next; next++) {
        const Backend *backend = *next;
        if (call->args.backend && backend != call->backend) continue;
        if (backend->id == RAPT_BACKEND_REFERENCE ||
            backend->refusal(&call->problem, &call->device))
            continue;
        Plan plan;
        backend->plan(&call->problem, &call->device, &plan);
        if (backend->economise) backend->economise(&call->problem, &call->device, &plan);
        if (plan.workspace_bytes) continue;
        call->backend = backend;
        call->plan = plan;
        return;
    }
}

rapt_status rapt_attention(const rapt_attention_args *args) {
    Call call;
    TRY(plan_call(args, &call));
    if (call.plan.workspace_bytes && !call.args.workspace_bytes) do_without_workspace(&call);
    const uint64_t bytes = with_alignment_room(call.plan.workspace_bytes);
    TRY(rapt_check_attention_memory(&call.args, &call.device, bytes, true, NULL, 0));
    if (call.device.kind == RAPT_CPU) TRY(rapt_check_indices(&call.problem));
    if (!has_rows(&call.problem)) return RAPT_OK;
    const Resources resources = rapt_resources_of(&call.args, bytes);
    bool state;
    TRY(enter_device(call.platform, &call.device, &state));
    return leave_device(call.platform, state,
                        call.backend->run(&call.problem, &call.device, &call.plan, &resources));
}

rapt_status rapt_attention_workspace(const rapt_attention_args *args, uint64_t *bytes) {
    if (!bytes) return INVALID("bytes is NULL; expected a place for the size");
    Call call;
    TRY(plan_call(args, &call));
    *bytes = with_alignment_room(call.plan.workspace_bytes);
    return RAPT_OK;
}

rapt_status rapt_attention_workspace_bound(const rapt_attention_args *args, uint64_t *bytes) {
    if (!bytes) return INVALID("bytes is NULL; expected a place for the size");
    Call call;
    TRY(plan_call(args, &call));
    uint64_t most = 0;
    for (const Backend *const *backend = call.platform->backends; *backend; backend++) {
        if (!has_rows(&call.problem) || (call.args.backend && *backend != call.backend)) continue;
        uint64_t bound = (*backend)->workspace_bound(&call.problem, &call.device);
        if (bound > most) most = bound;
    }
    *bytes = with_alignment_room(most);
    return RAPT_OK;
}

static void explain_others(const Call *call, Text *text) {
    for (const Backend *const *other = call->platform->backends; *other; other++) {
        if (*other == call->backend) continue;
        const char *reason = objection(*other, call);
        if (!reason) reason = call->args.backend ? "another backend is forced" : "it is slower";
        rapt_append(text, "not %s: %s\n", rapt_backend_name((*other)->id), reason);
    }
}

rapt_status rapt_attention_explain(const rapt_attention_args *args, rapt_explanation *explanation) {
    if (!explanation) return INVALID("explanation is NULL; expected a rapt_explanation");
    if (explanation->size < END_OF(rapt_explanation, text))
        return INVALID("explanation->size is %" PRIu32 "; expected the struct's size, %zu",
                       explanation->size, sizeof *explanation);
    Call call;
    TRY(plan_call(args, &call));
    explanation->backend = call.backend->id;
    rapt_append(&(Text){explanation->kernel, sizeof explanation->kernel, 0}, "%s",
                call.plan.kernel);
    Text text = {explanation->text, sizeof explanation->text, 0};
    rapt_append(&text, "backend: %s\nkernel: %s\n", rapt_backend_name(call.backend->id),
                call.plan.kernel);
    if (has_rows(&call.problem))
        call.backend->describe(&call.problem, &call.device, &call.plan, &text);
    rapt_append(&text, "workspace: %" PRIu64 " bytes\n",
                with_alignment_room(call.plan.workspace_bytes));
    explain_others(&call, &text);
    return RAPT_OK;
}
