/* The planner, for both passes and both devices: families offer costed candidates for each part of
 * a call, and the cheapest that passes the filters lays out its launches. */
#include "core/plan.h"

#include "core/tensor.h"
#include <assert.h>

void rapt_start_plan(Plan *plan) {
    memset(plan, 0, offsetof(Plan, launches));
    plan->kernel = "none";
    plan->splits = 1;
    plan->arena.memory = address_in(WORKSPACE_BUFFER, 0);
}

void rapt_add_launch(Plan *plan, Launch launch, const void *params, size_t bytes) {
    assert(plan->launch_count < MOST_LAUNCHES && bytes <= MOST_PARAMS_BYTES &&
           plan->params_bytes + bytes <= sizeof plan->params);
    launch.params_offset = plan->params_bytes;
    launch.params_bytes = (int32_t)bytes;
    memcpy(plan->params + plan->params_bytes, params, bytes);
    plan->params_bytes += (int32_t)bytes;
    plan->launches[plan->launch_count++] = launch;
}

static rapt_status run_task(void *params, const Launch *launch, const Run *run) {
    Task *task = params;
    if (task->kind == TASK_FILL) {
        BIND(run, task->fill.view.data);
    } else {
        rapt_bind_problem(run, &task->reference.problem);
        rapt_bind_gradients(run, &task->reference.gradients);
    }
    return rapt_run_task(run->device, run->resources.stream, task);
}

void rapt_add_task(Plan *plan, const char *name, const Task *task) {
    if (task->rows) rapt_add_launch(plan, (Launch){name, run_task}, task, sizeof *task);
}

/* ---- Candidates ---- */

static bool is_eligible(const Family *family, const Request *r) {
    return family->mode == mode_of(r) && runs_on(family, &r->device) &&
           (!r->backend || r->backend == family->backend);
}

static const Variant *first_variant(const Family *family, const Problem *p) {
    const Variant *variant = family->variants;
    while (variant->name && !serves(variant, p))
        variant++;
    return variant->name ? variant : NULL;
}

/* Those much wider than the first, or with more slabs of 64 columns, are never worth costing. */
static const Variant *next_variant(const Variant *variant, const Variant *first, const Problem *p) {
    const int64_t widest = min_i64(first->qk_width + 32, round_up(first->qk_width, 64));
    while ((++variant)->name)
        if (serves(variant, p) && variant->qk_width <= widest) return variant;
    return NULL;
}

int32_t rapt_find_candidates(const Request *r, Candidate *candidates) {
    const Problem *p = &r->problem;
    int32_t count = 0;
    for (const Family *const *each = r->device.platform->families; *each; each++) {
        const Family *family = *each;
        if (!is_eligible(family, r) || (family->refusal && family->refusal(r))) continue;
        const Variant *first = first_variant(family, p);
        const int32_t earlier = count;
        for (const Variant *v = first; v; v = next_variant(v, first, p)) {
            assert(count + MOST_OFFERS <= MOST_CANDIDATES);
            candidates[count] = candidates[count + 1] = (Candidate){family, v, 1, 0};
            count += family->offer ? family->offer(r, v, &candidates[count]) : 1;
            /* Costs depend on the batch, so an invariant call takes the first that serves. */
            if (count && p->batch_invariant && family->mode == MODE_FORWARD) return 1;
        }
        if (family->is_shortcut && count > earlier) {
            memmove(candidates, candidates + earlier, (count - earlier) * sizeof *candidates);
            return count - earlier;
        }
    }
    return count;
}

void rapt_add_candidate(Plan *plan, const Request *r, const Candidate *candidate) {
    const uint64_t kept = plan->arena.used;
    const int32_t first = plan->launch_count;
    candidate->family->lay_out(r, candidate, plan);
    if (plan->arena.used > plan->workspace_bytes) plan->workspace_bytes = plan->arena.used;
    plan->arena.used = kept; /* parts run one after another, so they share the workspace */
    plan->parts++;
    if (candidate->time < plan->time) return;
    plan->backend = candidate->family->backend;
    plan->splits = candidate->splits;
    plan->time = candidate->time;
    plan->kernel = candidate->variant->name;
    for (int32_t i = first; i < plan->launch_count; i++)
        if (plan->launches[i].variant == candidate->variant) plan->kernel = plan->launches[i].name;
}

bool rapt_explain_refusal(const Family *family, const Request *r, Text *text) {
#define FEATURE_WORDS(name, words) words,
    static const char *const feature_words[] = {FEATURES(FEATURE_WORDS)};
    const Problem *p = &r->problem;
    const char *lack = rapt_dtype_names[p->q.dtype];
    for (const Variant *v = family->variants; v->name && lack; v++) {
        if (!(v->dtypes & DTYPE_BIT(p->q.dtype)) || v->needs & ~p->features) continue;
        const uint32_t missing = p->features & ~v->features;
        if (p->qk_width <= v->most_qk_width && p->v_width <= v->most_v_width)
            lack = missing ? feature_words[__builtin_ctz(missing)] : NULL;
        else if (lack == rapt_dtype_names[p->q.dtype])
            lack = "heads as wide as these";
    }
    const char *limit = family->refusal ? family->refusal(r) : NULL;
    if (!runs_on(family, &r->device))
        rapt_append(text, "the GPU is not sm_%d", family->architecture);
    else if (lack)
        rapt_append(text, "no variant serves %s", lack);
    else if (limit)
        rapt_append(text, "%s", limit);
    return runs_on(family, &r->device) && !lack && !limit;
}

/* Only a forced backend can leave no candidate, as the reference serves everything. */
static rapt_status refuse(const Request *r) {
    static const char *const jobs[] = {"serve this call", "compute these gradients",
                                       "compute these tangents"};
    char reason[128];
    Text text = {reason, sizeof reason, 0};
    for (const Family *const *family = r->device.platform->families; *family; family++)
        if ((*family)->backend == r->backend && !(*family)->is_auxiliary &&
            (*family)->mode == mode_of(r))
            rapt_explain_refusal(*family, r, &text);
    if (!text.length)
        rapt_append(&text, "it does not run on %s",
                    r->device.kind == RAPT_CPU ? "the CPU" : "a GPU");
    return FAIL(RAPT_UNSUPPORTED, "backend %s cannot %s: %s", rapt_backend_name(r->backend),
                jobs[mode_of(r)], reason);
}

/* Only a layout tells whether a candidate needs a workspace, so that filter comes last. */
static rapt_status choose_part(Plan *plan, const Request *r) {
    Candidate candidates[MOST_CANDIDATES];
    const int32_t count = rapt_find_candidates(r, candidates);
    if (!count) return refuse(r);
    char before[offsetof(Plan, launches)];
    memcpy(before, plan, sizeof before);
    for (bool is_fallback = false;; is_fallback = true) {
        Candidate *best = candidates;
        for (Candidate *other = best + 1; other < candidates + count; other++)
            if (other->time < best->time) best = other;
        if (is_fallback && best->time == INFINITY)
            return INVALID(
                "workspace_bytes is 0; expected the size that the call's workspace function gives");
        rapt_add_candidate(plan, r, best);
        if (r->has_workspace || !plan->workspace_bytes) return RAPT_OK;
        memcpy(plan, before, sizeof before);
        best->time = INFINITY;
    }
}

/* ---- Parts ---- */

/* Decoding runs beside prefills that take no more workspace than a counter. */
enum { MOST_BYTES_BESIDE = WORKSPACE_ALIGNMENT };

/* The host cannot read the offsets, so each part's kernels skip the other's sequences. A few rows
 * in all, or sequences with hardly more keys than queries, are not worth a second kernel. */
static bool may_mix_decodes_and_prefills(const Request *r) {
    const Problem *p = &r->problem;
    if (!p->q_offsets.dtype || p->indices.dtype || p->q_len <= most_short_queries(p)) return false;
    if (p->sequences < 2 || (p->k_offsets.dtype && p->k_len <= 2L * p->q_len)) return false;
    if (p->batch_invariant) return may_pack_heads(p);
    return !r->backend && (int64_t)p->q_len * p->group > MOST_UNPARTITIONED_ROWS;
}

static rapt_status choose_forward(Plan *plan, const Request *r) {
    if (!may_mix_decodes_and_prefills(r)) return choose_part(plan, r);
    const int32_t most_short = most_short_queries(&r->problem);
    Request decodes = *r, prefills = *r;
    if (!r->problem.batch_invariant) decodes.backend = RAPT_BACKEND_DECODE;
    decodes.problem.first_skipped = most_short + 1;
    decodes.problem.last_skipped = INT32_MAX;
    prefills.problem.last_skipped = most_short;
    prefills.problem.features &= ~FEATURE_TREE_MASK;
    Candidate candidates[MOST_CANDIDATES];
    if (!rapt_find_candidates(&decodes, candidates) || candidates->family->is_shortcut ||
        (r->problem.batch_invariant && !candidates->family->packs_heads))
        return choose_part(plan, r);
    TRY(choose_part(plan, &prefills));
    const uint64_t kept = plan->arena.used;
    decodes.runs_beside = !r->problem.batch_invariant && plan->workspace_bytes <= MOST_BYTES_BESIDE;
    if (decodes.runs_beside) plan->arena.used = plan->workspace_bytes;
    TRY(choose_part(plan, &decodes));
    plan->arena.used = kept;
    return RAPT_OK;
}

/* A precise backward pass first recomputes the output in fp32. Rounding it would shift all of a
 * row's d_logits alike, and whatever the keys have in common would multiply that. */
static rapt_status recompute_output(Plan *plan, Request *backward) {
    Problem *p = &backward->problem;
    const int64_t matrix = (int64_t)p->q_len * p->v_width;
    p->out = (View){arena_take(&plan->arena, matrix * p->heads * p->batch * (int64_t)sizeof(float)),
                    {p->heads * matrix, matrix, p->v_width, 1},
                    RAPT_FLOAT32};
    Request forward = {*p, .device = backward->device, backward->backend, true};
    forward.problem.lse = forward.problem.lse_rest = (View){0};
    forward.problem.features &= ~(FEATURE_D_BIAS | FEATURE_DETERMINISTIC);
    TRY(choose_forward(plan, &forward));
    plan->time = plan->parts = 0;
    return RAPT_OK;
}

rapt_status rapt_choose(Plan *plan, const Request *r) {
    if (!r->gradients.d_out.dtype) return choose_forward(plan, r);
    Request backward = *r;
    const Problem *p = &r->problem;
    if (p->precise && p->out.dtype != RAPT_FLOAT32 && r->has_workspace)
        TRY(recompute_output(plan, &backward));
    /* Forcing a backend that has no such backward pass leaves the choice free. */
    if (r->backend == RAPT_BACKEND_DECODE || (r->backend == RAPT_BACKEND_HOPPER && p->precise))
        backward.backend = RAPT_BACKEND_AUTO;
    return choose_part(plan, &backward);
}

uint64_t rapt_workspace_bound(const Request *r) {
    uint64_t most = 0;
    for (const Family *const *each = r->device.platform->families; *each; each++) {
        const Family *family = *each;
        const Variant *first = is_eligible(family, r) ? first_variant(family, &r->problem) : NULL;
        for (const Variant *v = first; v; v = next_variant(v, first, &r->problem)) {
            Plan plan;
            rapt_start_plan(&plan);
            family->lay_out(r, &(Candidate){family, v, 1}, &plan);
            const uint64_t bytes = family->workspace_bound
                                       ? family->workspace_bound(r, v, plan.arena.used)
                                       : plan.arena.used;
            if (bytes > most) most = bytes;
        }
    }
    return most + (most && r->problem.q_offsets.dtype && !r->problem.batch_invariant
                       ? MOST_BYTES_BESIDE
                       : 0);
}
