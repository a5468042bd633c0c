/* The entry points of attention and of its derivatives. Each validates, plans, and then runs the
 * plan or reads it. */
#include "core/attention.h"

#include <inttypes.h>
#include <stdlib.h>

rapt_status rapt_open_plan(rapt_plan *plan) {
    TRY(rapt_validate(&plan->arguments, &plan->request));
    for (int32_t i = 0; i < count_operands(&plan->arguments); i++) {
        View *view = (View *)((char *)&plan->request + rapt_operands[i].view);
        if (view->dtype)
            view->data = address_in(FIRST_TENSOR_BUFFER + i, (uintptr_t)view->data % 16);
    }
    rapt_start_plan(&plan->plan);
    return RAPT_OK;
}

static void add_zeroing(Plan *plan, const rapt_tensor *tensor, View view) {
    Task task = {TASK_FILL, .fill = {rapt_view_of(tensor, 4), .extent = {1, 1, 1, 1}}};
    int32_t *extent = task.fill.extent;
    if (!tensor->dtype) return;
    for (int32_t i = 0; i < tensor->rank; i++)
        extent[4 - tensor->rank + i] = (int32_t)tensor->shape[i];
    task.rows = extent[COLUMN] ? (int64_t)extent[BATCH] * extent[HEAD] * extent[ROW] : 0;
    task.fill.view.data = view.data;
    rapt_add_task(plan, "zeroing", &task);
}

rapt_status rapt_make_plan(rapt_plan *plan, bool has_workspace) {
    TRY(rapt_open_plan(plan));
    Request *r = &plan->request;
    const Problem *p = &r->problem;
    const rapt_gradient_args *g = &plan->arguments.gradients;
    const bool backward = mode_of(r) == MODE_BACKWARD;
    r->has_workspace = has_workspace;
    if (backward) add_zeroing(&plan->plan, &g->d_bias, r->gradients.d_bias);
    if (backward && (!has_rows(p) || p->k_offsets.dtype || p->k_lengths.dtype)) {
        add_zeroing(&plan->plan, &g->d_k, r->gradients.d_k);
        add_zeroing(&plan->plan, &g->d_v, r->gradients.d_v);
    }
    if (has_rows(p)) return rapt_choose(&plan->plan, r);
    if (backward) add_zeroing(&plan->plan, &g->d_sinks, r->gradients.d_sinks);
    plan->plan.backend = r->backend ? r->backend : RAPT_BACKEND_REFERENCE;
    return RAPT_OK;
}

/* This and the next take a plan that has only its arguments. */
static rapt_status size_call(rapt_plan *plan, uint64_t *bytes) {
    if (!bytes) return INVALID("bytes is NULL; expected a place for the size");
    TRY(rapt_make_plan(plan, true));
    *bytes = with_alignment_room(plan->plan.workspace_bytes);
    return RAPT_OK;
}

static rapt_status run_call(rapt_plan *plan) {
    TRY(rapt_make_plan(plan, plan->arguments.args.workspace_bytes));
    return rapt_run_plan(plan, &plan->arguments, true);
}

static rapt_status plan_call(const rapt_attention_args *args, const rapt_gradient_args *gradients,
                             rapt_plan *plan, uint64_t *bytes) {
    TRY(rapt_read_arguments(args, gradients, &plan->arguments));
    return size_call(plan, bytes);
}

static rapt_status plan_and_run(const rapt_attention_args *args,
                                const rapt_gradient_args *gradients) {
    rapt_plan plan;
    TRY(rapt_read_arguments(args, gradients, &plan.arguments));
    return run_call(&plan);
}

rapt_status rapt_attention(const rapt_attention_args *args) { return plan_and_run(args, NULL); }

rapt_status rapt_attention_backward(const rapt_attention_args *args,
                                    const rapt_gradient_args *gradients) {
    return gradients ? plan_and_run(args, gradients) : INVALID("gradients is NULL");
}

rapt_status rapt_attention_workspace(const rapt_attention_args *args, uint64_t *bytes) {
    rapt_plan plan;
    return plan_call(args, NULL, &plan, bytes);
}

rapt_status rapt_attention_backward_workspace(const rapt_attention_args *args,
                                              const rapt_gradient_args *gradients,
                                              uint64_t *bytes) {
    rapt_plan plan;
    return gradients ? plan_call(args, gradients, &plan, bytes) : INVALID("gradients is NULL");
}

rapt_status rapt_attention_tangent(const rapt_attention_args *args,
                                   const rapt_tangent_args *tangents) {
    rapt_plan plan;
    TRY(rapt_read_arguments(args, NULL, &plan.arguments));
    TRY(rapt_read_tangents(tangents, &plan.arguments));
    return run_call(&plan);
}

rapt_status rapt_attention_tangent_workspace(const rapt_attention_args *args,
                                             const rapt_tangent_args *tangents, uint64_t *bytes) {
    rapt_plan plan;
    TRY(rapt_read_arguments(args, NULL, &plan.arguments));
    TRY(rapt_read_tangents(tangents, &plan.arguments));
    return size_call(&plan, bytes);
}

rapt_status rapt_attention_workspace_bound(const rapt_attention_args *args, uint64_t *bytes) {
    rapt_plan plan;
    TRY(plan_call(args, NULL, &plan, bytes));
    if (has_rows(&plan.request.problem))
        *bytes = with_alignment_room(rapt_workspace_bound(&plan.request));
    return RAPT_OK;
}

rapt_status rapt_attention_explain(const rapt_attention_args *args, rapt_explanation *explanation) {
    rapt_plan plan;
    TRY(plan_call(args, NULL, &plan, &(uint64_t){0}));
    return rapt_plan_explain(&plan, explanation);
}

rapt_status rapt_new_plan(const Arguments *call, rapt_plan **plan) {
    rapt_plan *made = malloc(sizeof *made);
    if (!made) return FAIL(RAPT_OUT_OF_MEMORY, "there is no memory for a plan");
    made->arguments = *call;
    const rapt_status status = rapt_make_plan(made, true);
    if (status)
        free(made);
    else
        *plan = made;
    return status;
}

rapt_status rapt_plan_create(const rapt_attention_args *args, const rapt_gradient_args *gradients,
                             rapt_plan **plan, uint64_t *bytes) {
    if (!plan) return INVALID("plan is NULL; expected a place for the plan");
    if (!bytes) return INVALID("bytes is NULL; expected a place for the size");
    Arguments call;
    TRY(rapt_read_arguments(args, gradients, &call));
    TRY(rapt_new_plan(&call, plan));
    *bytes = with_alignment_room((*plan)->plan.workspace_bytes);
    return RAPT_OK;
}

rapt_status rapt_plan_run(const rapt_plan *plan, const rapt_attention_args *args,
                          const rapt_gradient_args *gradients) {
    if (!plan) return INVALID("plan is NULL; expected one from rapt_plan_create");
    Arguments call;
    TRY(rapt_read_arguments(args, gradients, &call));
    const char *mismatch = rapt_find_mismatch(plan, &call, false);
    if (!mismatch) return rapt_run_plan(plan, &call, true);
    return INVALID("%s does not suit the plan; expected the planned options, dtypes, shapes and "
                   "strides, and pointers that are as well aligned, up to 16 bytes",
                   mismatch);
}

void rapt_plan_destroy(rapt_plan *plan) { free(plan); }

static void explain_others(const rapt_plan *plan, Text *text) {
    const Request *r = &plan->request;
    for (const Family *const *each = r->device.platform->families; *each; each++) {
        if ((*each)->backend == plan->plan.backend || (*each)->is_auxiliary ||
            (*each)->mode != mode_of(r))
            continue;
        rapt_append(text, "not %s: ", rapt_backend_name((*each)->backend));
        if (rapt_explain_refusal(*each, r, text))
            rapt_append(text, r->backend ? "another backend is forced" : "it is slower");
        rapt_append(text, "\n");
    }
}

rapt_status rapt_plan_explain(const rapt_plan *whole, rapt_explanation *explanation) {
    if (!whole) return INVALID("plan is NULL; expected one from rapt_plan_create");
    if (!explanation) return INVALID("explanation is NULL; expected a rapt_explanation");
    if (explanation->size < END_OF(rapt_explanation, text))
        return INVALID("explanation->size is %" PRIu32 "; expected the struct's size, %zu",
                       explanation->size, sizeof *explanation);
    const Plan *plan = &whole->plan;
    explanation->backend = plan->backend;
    rapt_append(&(Text){explanation->kernel, sizeof explanation->kernel, 0}, "%s", plan->kernel);
    Text text = {explanation->text, sizeof explanation->text, 0};
    rapt_append(&text, "backend: %s\nworkspace: %" PRIu64 " bytes\n",
                rapt_backend_name(plan->backend), with_alignment_room(plan->workspace_bytes));
    if (plan->splits > 1) rapt_append(&text, "key splits: %d\n", plan->splits);

    for (const Launch *launch = plan->launches; launch < plan->launches + plan->launch_count;
         launch++) {
        rapt_append(&text, "launch: %s", launch->name);
        if (launch->blocks)
            rapt_append(&text, " on %d %s", launch->blocks, launch->threads ? "blocks" : "threads");
        rapt_append(&text, "%s%s\n", launch->note ? "; " : "", launch->note ? launch->note : "");
    }
    if (plan->parts == 1) explain_others(whole, &text);
    return RAPT_OK;
}
