/* Runs a case on the target and judges the result. */
#include "case.h"
#include <stdio.h>

static const char *const names[TENSORS] = {[OUT] = "out", "lse",    [D_Q] = "d_q", "d_k",
                                           "d_v",         "d_bias", "d_sinks"};

rapt_status (*run_pass)(rapt_attention_args, const rapt_gradient_args *) = run_with_workspace;

rapt_status run_with_workspace(rapt_attention_args args, const rapt_gradient_args *gradients) {
    rapt_status status =
        gradients ? rapt_attention_backward_workspace(&args, gradients, &args.workspace_bytes)
                  : rapt_attention_workspace(&args, &args.workspace_bytes);
    if (status) return status;
    Tensor workspace =
        new_tensor(RAPT_BOOL, 1, &(int64_t){(int64_t)args.workspace_bytes}, MISALIGNED);
    args.workspace = upload(&workspace).data;
    status = gradients ? rapt_attention_backward(&args, gradients) : rapt_attention(&args);
    download(&workspace); /* waits for the GPU */
    free_tensor(&workspace);
    return status;
}

/* The limits that the manual gives for each backend. */
static bool is_refused(const Case *c, bool backward) {
    const int32_t v_width = c->v_width ? c->v_width : c->width, widest = max_i32(c->width, v_width);
    const bool fp32 = c->dtype == RAPT_FLOAT32, d_bias = c->d_bias && c->bias.pattern;
    if (target.backend <= RAPT_BACKEND_REFERENCE || !c->batch || !c->heads || !c->q_len)
        return false;
    if (c->dtype == RAPT_FLOAT64) return true;
    if (target.backend == RAPT_BACKEND_DECODE)
        return !backward && ((fp32 ? widest > 128 : c->width > 576 || v_width > 512) || !v_width);
    if ((c->tree_size || c->listed_keys) && target.device == RAPT_CUDA) return true;
    if (target.backend == RAPT_BACKEND_MMA)
        return backward && d_bias && c->deterministic && c->bias.broadcast >> COLUMN & 1 &&
               c->k_len > 1;
    if (target.backend == RAPT_BACKEND_CPU) return false;
    const int32_t summed = c->bias.broadcast;
    const bool shares_d_bias =
        (c->sequences > 1 || (c->batch > 1 && summed >> BATCH & 1)) ||
        ((c->expand_heads ? c->heads : c->kv_heads) > 1 && summed >> HEAD & 1) ||
        (c->k_len > 1 && summed >> COLUMN & 1);
    if (backward)
        return !c->precise &&
               (!c->k_len || widest > 256 ||
                (d_bias && (c->softcap != 0 || (c->deterministic && shares_d_bias))));
    return c->cache_dtype == RAPT_FLOAT8_E4M3 || !c->width ||
           widest > (fp32 || c->precise ? 128 : 512) ||
           (fp32 &&
            (c->has_lengths || c->page_size || c->batch_invariant || c->backward || !c->k_len));
}

static bool expect_status(const Case *c, rapt_status status, bool backward) {
    const rapt_status expected = is_refused(c, backward) ? RAPT_UNSUPPORTED : RAPT_OK;
    return EXPECT(status == expected, "%s: status %d, not %d: %s", c->name, status, expected,
                  status ? rapt_last_error() : "it was served") &&
           !status;
}

/* Returns how many of the two passes ran. */
static int32_t run_on_target(const Case *c, Call *call, bool plain, rapt_explanation *explanation) {
    const rapt_attention_args shared = args_on_target(call),
                              expanded = c->expand_heads ? with_expanded_heads(shared) : shared;
    const rapt_attention_args args = plain ? shared : expanded;
    const rapt_gradient_args gradients = gradients_of(call, true);
    uint64_t bytes = 0, bound = 0;
    rapt_status status = rapt_attention_explain(&args, explanation);
    if (!status) status = rapt_attention_workspace(&args, &bytes);
    if (!status) status = rapt_attention_workspace_bound(&args, &bound);
    if (!status) EXPECT(bound >= bytes, "%s: the workspace exceeds its bound", c->name);
    if (!status && c->asks_for_workspace) EXPECT(bytes, "%s: no workspace is asked for", c->name);
    if (!status) status = c->omits_workspace ? rapt_attention(&args) : run_pass(args, NULL);
    if (!expect_status(c, status, false)) return 0;
    const bool has_gradients =
        c->backward && expect_status(c, run_pass(expanded, &gradients), true);
    for (int32_t i = 0; i < TENSORS; i++)
        if (names[i]) download(&call->tensors[i]);
    return 1 + has_gradients;
}

static bool is_close(double actual, double expected, double tolerance) {
    return actual == expected || fabs(actual - expected) <= tolerance ||
           (isnan(actual) && isnan(expected));
}

/* Each element may be off by `unit` times the sum of its own size and `spread`. */
static void compare(const Case *c, const char *what, const Tensor *actual, const Tensor *expected,
                    double unit, double spread) {
    double error = 0, size = 0;
    EACH_ELEMENT (each, actual) {
        const int32_t *at = each.at;
        const double a = value_at(&actual->view, at), e = value_at(&expected->view, at);
        if (!EXPECT(is_close(a, e, e == 0 || isinf(e) ? 0 : unit * (fabs(e) + spread)),
                    "%s: %s[%d, %d, %d, %d] is %.9g, not %.9g", c->name, what, at[0], at[1], at[2],
                    at[3], a, e))
            return;
        if (!isfinite(e)) continue;
        error += (a - e) * (a - e);
        size += e * e;
    }
    EXPECT(element_count(actual) < 1024 || error <= unit * unit * size,
           "%s: %s has a relative error of %.3g", c->name, what, sqrt(error / size));
}

/* These are sums that may cancel, so their error is measured against the largest element, or
 * `least`. */
static void compare_gradient(const Case *c, const char *what, const Tensor *actual,
                             const Tensor *expected, double unit, double least) {
    double largest = least;
    EACH_ELEMENT (each, expected)
        largest = fmax(largest, fabs(value_at(&expected->view, each.at)));
    EACH_ELEMENT (each, actual) {
        const int32_t *at = each.at;
        const double a = value_at(&actual->view, at), e = value_at(&expected->view, at);
        if (!EXPECT(is_close(a, e, unit * largest), "%s: %s[%d, %d, %d, %d] is %.9g, not %.9g",
                    c->name, what, at[0], at[1], at[2], at[3], a, e))
            return;
    }
}

/* The reference differentiates the output that the target gave, rounding and all, unless a precise
 * backward pass has worked it out again. */
static void compare_gradients(const Case *c, const Call *call, const Call *oracle, double unit) {
    rapt_attention_args args = args_on_host(oracle);
    rapt_gradient_args gradients = gradients_of(oracle, false);
    gradients.d_q = gradients.d_k = gradients.d_v = (rapt_tensor){0};
    if (c->expand_heads) args = with_expanded_heads(args);
    args.backend = RAPT_BACKEND_REFERENCE;
    if (!c->precise) args.out = call->tensors[OUT].host;
    EXPECT(!rapt_attention_backward(&args, &gradients), "%s: %s", c->name, rapt_last_error());
    compare_input_gradients(c, call, &args, &gradients,
                            c->precise && c->fp32_out ? fmin(unit, 2e-5) : unit);
    const double terms =
        (double)c->batch * c->heads * c->q_len * (c->v_width ? c->v_width : c->width);
    for (int32_t i = D_BIAS; i < TENSORS; i++)
        if (call->tensors[i].memory)
            compare_gradient(c, names[i], &call->tensors[i], &oracle->tensors[i], 2e-5,
                             1 + sqrt(terms));
}

void compare_bits(const Case *c, const char *what, const Tensor *a, const Tensor *b) {
    EACH_ELEMENT (each, a) {
        const int32_t *at = each.at;
        if (!EXPECT(is_close(value_at(&a->view, at), value_at(&b->view, at), 0),
                    "%s: layout, padding or threads changed %s[%d, %d, %d, %d]", c->name, what,
                    at[0], at[1], at[2], at[3]))
            return;
    }
}

void erase(const Case *c, const Tensor *t) {
    const int32_t size = dtype_bytes(t->view.dtype);
    EACH_ELEMENT (e, t)
        memset((char *)t->view.data + index_at(&t->view, e.at) * size, 0xff, size);
    uint8_t untouched = 0xff;
    for (int64_t i = 0; i < t->slab_bytes; i++)
        untouched &= (uint8_t)t->memory[i];
    EXPECT(untouched == 0xff, "%s: wrote between elements", c->name);
}

/* The reference's forward pass, on the plain call's inputs, which it borrows. */
static Call make_oracle(const Case *c, const Call *plain) {
    Call oracle = *plain;
    for (int32_t i = 0; i < TENSORS; i++) {
        const rapt_tensor *like = &plain->tensors[i].host;
        const int32_t dtype = like->dtype == RAPT_FLOAT64 ? RAPT_FLOAT64 : RAPT_FLOAT32;
        if (is_result(i) && like->dtype)
            oracle.tensors[i] = new_tensor(dtype, like->rank, like->shape, DENSE);
    }
    rapt_attention_args args = args_on_host(&oracle);
    args.backend = RAPT_BACKEND_REFERENCE;
    EXPECT(!rapt_attention(&args), "%s: %s", c->name, rapt_last_error());
    return oracle;
}

static void judge(const Case *c, Call *call, Call *plain, const Call *oracle, bool has_gradients) {
    /* Weights are rounded to the dtype, and V is unit normal. */
    const double unit = c->dtype == RAPT_FLOAT16    ? 0x1p-11
                        : c->dtype == RAPT_BFLOAT16 ? 0x1p-8
                                                    : 4e-6;
    compare(c, "out", &call->tensors[OUT], &oracle->tensors[OUT],
            c->precise && c->fp32_out ? fmin(unit, 2e-5) : unit, 3);
    compare(c, "lse", &call->tensors[LSE], &oracle->tensors[LSE], 4e-6, 4);
    if (has_gradients) compare_gradients(c, call, oracle, unit);
    if (c->tangents) check_tangents(c, call, plain, oracle, unit);
    for (int32_t i = 0; i < (has_gradients ? TENSORS : D_OUT); i++) {
        if (!is_result(i) || !call->tensors[i].memory) continue;
        if (names[i] &&
            (c->deterministic || target.device == RAPT_CPU || (i != D_Q && i != D_BIAS)))
            compare_bits(c, names[i], &call->tensors[i], &plain->tensors[i]);
        erase(c, &call->tensors[i]);
        memset(plain->tensors[i].memory, 0xff, plain->tensors[i].bytes);
    }
}

const char *check_case(const Case *c) {
    target.seed = c->seed;
    static rapt_explanation explanation = {sizeof explanation};
    Call plain = make_call(c, true), call = make_call(c, false), oracle = {0};
    int32_t passes = 0;
    for (int32_t down = target.lower_sets; down >= 0; down--) {
        const int32_t earlier_failures = failure_count;
        target.sets_down = down;
        passes = run_on_target(c, &plain, true, &explanation)
                     ? run_on_target(c, &call, false, &explanation)
                     : 0;
        if (passes && !oracle.args.size) oracle = make_oracle(c, &plain);
        if (passes) judge(c, &call, &plain, &oracle, passes == 2);
        if (failure_count > earlier_failures) printf("    on %s\n", explanation.kernel);
    }
    for (int32_t i = 0; i < TENSORS; i++)
        if (is_result(i)) free_tensor(&oracle.tensors[i]);
    free_call(&plain);
    free_call(&call);
    return passes ? explanation.kernel : NULL;
}
