/* Usage: variants [PART OF A NAME]. Forces each compiled attention kernel, and checks its results.
 */
#include "case.h"
#include "core/attention.h"
#include <stdio.h>

static const Variant *forced;
static int32_t launches; /* of that variant */

static bool launches_forced(const Plan *plan) {
    for (int32_t i = 0; i < plan->launch_count; i++)
        if (plan->launches[i].variant == forced) return true;
    return false;
}

/* Takes the last candidate that launches the variant, which splits the keys if any does. */
static rapt_status run_forced_call(Arguments *call) {
    static rapt_plan plan;
    Candidate candidates[MOST_CANDIDATES];
    plan.arguments = *call;
    TRY(rapt_open_plan(&plan));
    for (int32_t i = rapt_find_candidates(&plan.request, candidates);
         i-- && !launches_forced(&plan.plan);) {
        rapt_start_plan(&plan.plan);
        rapt_add_candidate(&plan.plan, &plan.request, &candidates[i]);
    }
    launches += launches_forced(&plan.plan);
    const uint64_t bytes = call->args.workspace_bytes =
        with_alignment_room(plan.plan.workspace_bytes);
    Tensor workspace = new_tensor(RAPT_BOOL, 1, &(int64_t){(int64_t)bytes}, DENSE);
    call->args.workspace = upload(&workspace).data;
    const rapt_status status = rapt_run_plan(&plan, call, true);
    download(&workspace);
    free_tensor(&workspace);
    return status;
}

static rapt_status run_forced(rapt_attention_args args, const rapt_gradient_args *gradients) {
    if ((forced->pass != PASS_FORWARD) != (gradients != NULL))
        return run_with_workspace(args, gradients);
    Arguments call;
    TRY(rapt_read_arguments(&args, gradients, &call));
    return run_forced_call(&call);
}

static rapt_status run_forced_tangents(rapt_attention_args args,
                                       const rapt_tangent_args *tangents) {
    Arguments call;
    TRY(rapt_read_arguments(&args, NULL, &call));
    TRY(rapt_read_tangents(tangents, &call));
    return run_forced_call(&call);
}

/* A case at the variant's widths, with ragged tiles both ways and the features that it declares. */
static Case case_for(const Variant *v) {
    const bool forward = v->pass == PASS_FORWARD, transposed = v->pass >= PASS_DKV,
               mods = v->features & FEATURE_SOFTCAP;
    const int32_t rows = v->rows == 16 ? 15 : v->rows + 13, keys = 2 * v->keys * v->key_warps + 7;
    return (Case){v->name,
                  1,
                  2,
                  1,
                  transposed ? keys : rows,
                  transposed ? rows : keys,
                  v->qk_width,
                  forward ? v->v_width : 0,
                  __builtin_ctz(v->dtypes),
                  v->needs & FEATURE_FP8_KV ? RAPT_FLOAT8_E4M3 : 0,
                  .causal = RAPT_CAUSAL_BOTTOM_RIGHT,
                  .softcap = mods ? 8 : 0,
                  .dropout = mods ? 0.25 : 0,
                  .precise = v->features & FEATURE_PRECISE,
                  .alibi = mods,
                  .sinks = true,
                  .fp32_out = v->features & FEATURE_PRECISE,
                  .mask = {v->features & FEATURE_MASK ? UNSEEN : ABSENT},
                  .bias = {v->features & FEATURE_BIAS ? SMOOTH : ABSENT},
                  .tree_size = v->features & FEATURE_TREE_MASK ? rows : 0,
                  .listed_keys = v->needs & FEATURE_INDICES ? keys : 0,
                  .latent = strstr(v->name, "latent"),
                  .block_rows = v->needs & FEATURE_BLOCK_MASK ? 64 : 0,
                  .block_keys = v->needs & FEATURE_BLOCK_MASK ? 64 : 0,
                  .backward = v->pass >= PASS_DQ,
                  .tangents = v->pass == PASS_TANGENT,
                  .seed = (uint32_t)v->kernel};
}

/* Hopper's consumers sit out steps on both sides of a window, before the first key and past the
 * last query, and tall tiles are lifted by all of their consumers but one, or by one alone. */
static Case with_idle_consumers(Case c, const Variant *v) {
    const int32_t first = v->rows + 13, both = first + 2 * v->rows - 70;
    c.q_len = both, c.k_len = both + 10, c.heads = c.kv_heads = 3, c.sequences = 2;
    c.q_offsets[1] = first, c.k_offsets[1] = first + 50;
    c.q_offsets[2] = c.q_len, c.k_offsets[2] = c.k_len;
    c.left_span = 40;
    c.data = NAN_IN_QUERY; /* which must not reach a later work tile's sums */
    c.mask.pattern = ABSENT;
    return c;
}

static bool check_forced(const Case *c) {
    launches = 0;
    check_case(c);
    return EXPECT(launches == 2, "%s was not launched", forced->name);
}

/* A direct kernel's last geometry has key warps if a head is one slice. They hold few keys, and
 * stream many. */
static void check_shared_work(Case c, const Family *family) {
    if (family->backend == RAPT_BACKEND_HOPPER) {
        c = with_idle_consumers(c, forced);
        c.v_width = forced->most_v_width; /* which may take two column slices */
        check_forced(&c);
    } else if (family->is_auxiliary && family->backend == RAPT_BACKEND_MMA) {
        c.q_len = 21, c.width = 24, c.v_width = 32;
        for (c.k_len = 150; c.k_len < 1000; c.k_len += 550)
            check_forced(&c);
    }
}

int main(int count, char **words) {
    open_target("cuda", "auto");
    Device device;
    if (rapt_open_device(RAPT_CUDA, 0, &device)) return 1;
    run_pass = run_forced;
    run_tangents = run_forced_tangents;
    int32_t checked = 0;
    for (const Family *const *family = device.platform->families; *family; family++) {
        if ((*family)->backend == RAPT_BACKEND_REFERENCE || !runs_on(*family, &device)) continue;
        for (forced = (*family)->variants; forced->name; forced++) {
            if (count > 1 && !strstr(forced->name, words[1])) continue;
            Case c = case_for(forced);
            if (strstr(forced->name, "direct"))
                narrow_to_direct(&c), c.q_len = 45, c.k_len = 71, c.width = 168, c.v_width = 200;
            checked += check_forced(&c);
            if (forced->pass == PASS_FORWARD) check_shared_work(c, *family);
        }
    }
    printf("%d variants checked, %d failures\n", checked, failure_count);
    return failure_count || !checked;
}
