/* Runs a case on the target and judges the result. */
#include "case.h"

static const char *const names[TENSORS] = {[OUT] = "out", "lse",    [D_Q] = "d_q", "d_k",
                                           "d_v",         "d_bias", "d_sinks"};

static rapt_status run_with_workspace(rapt_attention_args args,
                                      const rapt_gradient_args *gradients) {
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

static rapt_status run_on_target(const Case *c, Call *call, rapt_explanation *explanation) {
    const rapt_attention_args args = args_on_target(call);
    const rapt_gradient_args gradients = gradients_of(call, true);
    uint64_t bytes = 0, bound = 0;
    rapt_status status = rapt_attention_explain(&args, explanation);
    if (!status) status = rapt_attention_workspace(&args, &bytes);
    if (!status) status = rapt_attention_workspace_bound(&args, &bound);
    if (!status) EXPECT(bound >= bytes, "the workspace exceeds its bound");
    if (!status && c->omits_workspace) EXPECT(bytes, "%s: no workspace is asked for", c->name);
    if (!status)
        status = c->omits_workspace ? rapt_attention(&args) : run_with_workspace(args, NULL);
    if (!status && gradients.d_out.dtype) status = run_with_workspace(args, &gradients);
    for (int32_t i = 0; i < TENSORS; i++)
        if (names[i]) download(&call->tensors[i]);
    return status;
}

static double element(const Tensor *t, int64_t number, int32_t *at) {
    return load_double(&t->view, locate(t, number, at));
}

static bool is_close(double actual, double expected, double tolerance) {
    return actual == expected || fabs(actual - expected) <= tolerance ||
           (isnan(actual) && isnan(expected));
}

/* Each element may be off by `unit` times the sum of its own size and `spread`. */
static void compare(const Case *c, const char *what, const Tensor *actual, const Tensor *expected,
                    double unit, double spread) {
    double error = 0, size = 0;
    for (int64_t n = 0; n < element_count(actual); n++) {
        int32_t at[4];
        const double a = element(actual, n, at), e = element(expected, n, at);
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

/* A gradient is a sum that may cancel, so its error is measured against its terms: the largest
 * element, or `least`. */
static void compare_gradient(const Case *c, const char *what, const Tensor *actual,
                             const Tensor *expected, double unit, double least) {
    double largest = least;
    int32_t at[4];
    for (int64_t n = 0; n < element_count(expected); n++)
        largest = fmax(largest, fabs(element(expected, n, at)));
    for (int64_t n = 0; n < element_count(actual); n++) {
        const double a = element(actual, n, at), e = element(expected, n, at);
        if (!EXPECT(is_close(a, e, unit * largest), "%s: %s[%d, %d, %d, %d] is %.9g, not %.9g",
                    c->name, what, at[0], at[1], at[2], at[3], a, e))
            return;
    }
}

/* The reference differentiates the output that the target gave, rounding and all. */
static void compare_gradients(const Case *c, const Call *call, const Call *oracle, double unit) {
    rapt_attention_args args = args_on_host(oracle);
    const rapt_gradient_args gradients = gradients_of(oracle, false);
    args.backend = RAPT_BACKEND_REFERENCE;
    args.out = call->tensors[OUT].host;
    EXPECT(!rapt_attention_backward(&args, &gradients), "%s: %s", c->name, rapt_last_error());
    const double terms =
        (double)c->batch * c->heads * c->q_len * (c->v_width ? c->v_width : c->width);
    for (int32_t i = D_Q; i < TENSORS; i++)
        if (call->tensors[i].memory)
            compare_gradient(c, names[i], &call->tensors[i], &oracle->tensors[i],
                             i < D_BIAS ? 3 * unit : 2e-5, i < D_BIAS ? 1 : 1 + sqrt(terms));
}

static void compare_bits(const Case *c, const char *what, const Tensor *a, const Tensor *b) {
    for (int64_t n = 0; n < element_count(a); n++) {
        int32_t at[4];
        if (!EXPECT(is_close(element(a, n, at), element(b, n, at), 0),
                    "%s: layout, padding or threads changed %s[%d, %d, %d, %d]", c->name, what,
                    at[0], at[1], at[2], at[3]))
            return;
    }
}

/* Destroys the tensor's values. */
static void check_gaps(const Case *c, const Tensor *t) {
    const int32_t size = dtype_bytes(t->view.dtype);
    int32_t at[4];
    for (int64_t n = 0; n < element_count(t); n++)
        memset((char *)t->view.data + locate(t, n, at) * size, 0xff, size);
    for (int64_t i = 0; i < t->slab_bytes; i++)
        if (!EXPECT((uint8_t)t->memory[i] == 0xff, "%s: wrote between elements", c->name)) return;
}

static void compare_with_reference(const Case *c, const Call *call) {
    Case exact = *c;
    exact.fp32_out = c->dtype != RAPT_FLOAT64;
    Call oracle = make_call(&exact, true);
    rapt_attention_args args = args_on_host(&oracle);
    args.backend = RAPT_BACKEND_REFERENCE;
    EXPECT(!rapt_attention(&args), "%s: %s", c->name, rapt_last_error());
    /* Weights are rounded to the dtype, and V is unit normal. */
    const double unit = c->dtype == RAPT_FLOAT16    ? 0x1p-11
                        : c->dtype == RAPT_BFLOAT16 ? 0x1p-8
                                                    : 4e-6;
    compare(c, "out", &call->tensors[OUT], &oracle.tensors[OUT],
            c->precise && c->fp32_out ? fmin(unit, 2e-5) : unit, 3);
    compare(c, "lse", &call->tensors[LSE], &oracle.tensors[LSE], 4e-6, 4);
    if (c->backward) compare_gradients(c, call, &oracle, unit);
    free_call(&oracle);
}

const char *check_case(const Case *c) {
    static rapt_explanation explanation = {sizeof explanation};
    Call plain = make_call(c, true), call = make_call(c, false);
    rapt_status status = run_on_target(c, &plain, &explanation);
    if (!status) status = run_on_target(c, &call, &explanation);
    const bool refused = status == RAPT_UNSUPPORTED && target.backend;
    if (!refused && EXPECT(!status, "%s: %s", c->name, rapt_last_error())) {
        compare_with_reference(c, &call);
        for (int32_t i = 0; i < TENSORS; i++) {
            if (!names[i] || !call.tensors[i].memory) continue;
            if (c->deterministic || target.device == RAPT_CPU || (i != D_Q && i != D_BIAS))
                compare_bits(c, names[i], &call.tensors[i], &plain.tensors[i]);
            check_gaps(c, &call.tensors[i]);
        }
    }
    free_call(&plain);
    free_call(&call);
    return refused ? NULL : explanation.kernel;
}
