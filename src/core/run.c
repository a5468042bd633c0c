/* Runs a plan: checks a call's memory, binds the plan's addresses to it, and launches. */
#include "core/attention.h"
#include <assert.h>
#include <stdalign.h>

static_assert(FIRST_TENSOR_BUFFER + OPERANDS <= BUFFERS, "each tensor needs a buffer's number");

static void bind_views(const Run *run, void *part, size_t offset, int32_t first, int32_t end) {
    for (int32_t i = first; i < end; i++)
        BIND(run, ((View *)((char *)part + (rapt_operands[i].view - offset)))->data);
}

void rapt_bind_problem(const Run *run, Problem *problem) {
    bind_views(run, problem, offsetof(Request, problem), 0, FORWARD_OPERANDS);
    problem->seed = run->seed;
}

void rapt_bind_gradients(const Run *run, Gradients *gradients) {
    bind_views(run, gradients, offsetof(Request, gradients), FORWARD_OPERANDS, OPERANDS);
}

/* No kernel asks for more than 16 bytes. */
static uintptr_t alignment_of(const rapt_tensor *tensor) {
    return (uintptr_t)1 << __builtin_ctzl((uintptr_t)tensor->data | 16);
}

static bool suits(const rapt_tensor *given, const rapt_tensor *planned, bool exactly) {
    if (!planned->dtype) return !is_given(given);
    bool same = given->dtype == planned->dtype && given->rank == planned->rank;
    for (int32_t i = 0; same && i < given->rank; i++)
        same = given->shape[i] == planned->shape[i] && given->stride[i] == planned->stride[i];
    return same && (exactly ? alignment_of(given) == alignment_of(planned)
                            : alignment_of(given) >= alignment_of(planned));
}

const char *rapt_find_mismatch(const rapt_plan *plan, const Arguments *call, bool exactly) {
    const rapt_attention_args *a = &call->args, *planned = &plan->arguments.args;
    if (mode_of_call(call) != mode_of_call(&plan->arguments)) return "gradients";
    for (int32_t i = 0; i < count_operands(call); i++)
        if (!suits(tensor_of(call, i), tensor_of(&plan->arguments, i), exactly))
            return rapt_operands[i].name;
    if (call->gradients.size &&
        call->gradients.deterministic != plan->arguments.gradients.deterministic)
        return "deterministic";
    if (!call->extras.score_function != !plan->arguments.extras.score_function) return "score_mod";
    const bool shares_kv = plan->request.problem.shares_kv;
    if ((shares_kv || exactly) && rapt_shares_kv(a) != shares_kv) return "v";
#define DIFFERS(name) memcmp(&a->name, &planned->name, sizeof a->name) != 0 ? #name:
    // clang-format off
    // NOLINTBEGIN(bugprone-suspicious-memory-comparison): an unused scale may be NaN
    return DIFFERS(device) DIFFERS(device_index) DIFFERS(backend) DIFFERS(threads) DIFFERS(causal)
           DIFFERS(has_scale) DIFFERS(scale) DIFFERS(softcap) DIFFERS(dropout) DIFFERS(precise)
           DIFFERS(has_window_left) DIFFERS(window_left) DIFFERS(has_window_right)
           DIFFERS(window_right) DIFFERS(batch_invariant) DIFFERS(k_scale_value)
           DIFFERS(v_scale_value) DIFFERS(block_rows) DIFFERS(block_keys) NULL;
    // NOLINTEND(bugprone-suspicious-memory-comparison)
    // clang-format on
}

static rapt_status launch_all(const Plan *plan, const Run *run) {
    alignas(128) char params[MOST_PARAMS_BYTES];
    for (const Launch *launch = plan->launches; launch < plan->launches + plan->launch_count;
         launch++) {
        memcpy(params, plan->params + launch->params_offset, launch->params_bytes);
        TRY(launch->run(params, launch, run));
    }
    return RAPT_OK;
}

rapt_status rapt_run_plan(const rapt_plan *plan, const Arguments *call, bool checks_places) {
    const Device *device = &plan->request.device;

    const uint64_t bytes = with_alignment_room(plan->plan.workspace_bytes);
    TRY(rapt_check_call_memory(call, device, checks_places, bytes, NULL, 0));
    Run run = {device, rapt_resources_of(&call->args, bytes), call->args.seed,
               call->extras.score_function};
    run.shifts[WORKSPACE_BUFFER] =
        (uintptr_t)run.resources.workspace - (uintptr_t)address_in(WORKSPACE_BUFFER, 0);
    for (int32_t i = 0; i < count_operands(call); i++) {
        const View *view = (const View *)((const char *)&plan->request + rapt_operands[i].view);
        run.shifts[FIRST_TENSOR_BUFFER + i] =
            (uintptr_t)tensor_of(call, i)->data - (uintptr_t)view->data;
    }
    if (device->kind == RAPT_CPU) {
        Problem problem = plan->request.problem;
        rapt_bind_problem(&run, &problem);
        TRY(rapt_check_indices(&problem));
    }
    RETURN_ON_DEVICE(device, launch_all(&plan->plan, &run));
}
