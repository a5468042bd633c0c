/* The attention entry points: validate, canonicalise, plan, then run one backend. */
#include "core/device.h"
#include "core/tensor.h"
#include "core/validate.h"
#include <inttypes.h>

#define END_OF(type, field) (offsetof(type, field) + sizeof(((type *)0)->field))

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

/* Takes the first backend that will serve. The last one, the reference, serves everything. */
static rapt_status choose_backend(Call *call) {
    const int32_t forced = call->args.backend;
    if (!rapt_backend_name(forced))
        return INVALID("backend is %d; expected a rapt_backend", forced);
    for (const Backend *const *backend = call->platform->backends; *backend; backend++) {
        if (forced && (*backend)->id != forced) continue;
        const char *refusal = (*backend)->refusal(&call->problem, &call->device);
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

static bool has_rows(const Problem *p) { return p->batch && p->heads && p->q_len; }

static rapt_status plan_call(const rapt_attention_args *given, Call *call) {
    const rapt_attention_args *args = &call->args;
    TRY(rapt_read_struct("args", given, &call->args, sizeof call->args,
                         END_OF(rapt_attention_args, pool)));
    TRY(rapt_make_problem(args, &call->problem));
    if (args->threads < 0) return INVALID("threads is %d; expected 0 or more", args->threads);
    TRY(rapt_open_device(args->device, args->device_index, &call->device, &call->platform));
    if (args->device == RAPT_CPU && args->threads) call->device.processors = args->threads;
    TRY(choose_backend(call));
    if (call->platform->check_problem && args->backend != RAPT_BACKEND_REFERENCE)
        TRY(call->platform->check_problem(&call->problem));
    call->plan = (Plan){.kernel = "none"};
    if (has_rows(&call->problem)) call->backend->plan(&call->problem, &call->device, &call->plan);
    return RAPT_OK;
}

/* The caller's workspace may start anywhere. */
static uint64_t with_alignment_room(uint64_t bytes) {
    return bytes ? bytes + WORKSPACE_ALIGNMENT - 1 : 0;
}

static rapt_status check_memory(const Call *call) {
    const rapt_attention_args *a = &call->args;
    const uint64_t needed = with_alignment_room(call->plan.workspace_bytes);
    if (a->workspace_bytes < needed)
        return INVALID("workspace_bytes is %" PRIu64 "; expected at least %" PRIu64
                       ", from rapt_attention_workspace",
                       a->workspace_bytes, needed);
    const rapt_tensor workspace = {a->workspace, RAPT_BOOL, 1, {(int64_t)needed}, {1}};
    const Argument arguments[] = {
        {"q", &a->q, false},
        {"k", &a->k, false},
        {"v", &a->v, false},
        {"out", &a->out, true},
        {"lse", &a->lse, true},
        {"lse_rest", &a->lse_rest, true},
        {"seed_offset", &a->seed_offset, false},
        {"mask", &a->mask, false},
        {"bias", &a->bias, false},
        {"alibi", &a->alibi, false},
        {"sinks", &a->sinks, false},
        {"q_offsets", &a->q_offsets, false},
        {"k_offsets", &a->k_offsets, false},
        {"k_lengths", &a->k_lengths, false},
        {"pages", &a->pages, false},
        {"workspace", &workspace, true},
    };
    return rapt_check_memory(call->platform, &call->device, a->stream, arguments,
                             sizeof arguments / sizeof *arguments);
}

rapt_status rapt_attention(const rapt_attention_args *args) {
    Call call;
    TRY(plan_call(args, &call));
    TRY(check_memory(&call));
    if (call.device.kind == RAPT_CPU) TRY(rapt_check_indices(&call.problem));
    if (!has_rows(&call.problem)) return RAPT_OK;
    Resources resources = {NULL, call.args.stream, call.args.parallel_for, call.args.pool};
    if (call.plan.workspace_bytes)
        resources.workspace =
            (char *)call.args.workspace + -(uintptr_t)call.args.workspace % WORKSPACE_ALIGNMENT;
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
        const char *reason = (*other)->refusal(&call->problem, &call->device);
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
