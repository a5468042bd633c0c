/* Runs a case on the target and judges the result. */
#include "case.h"

static rapt_status run_on_target(Call *call, rapt_explanation *explanation) {
    rapt_attention_args args = args_on_target(call);
    uint64_t bound = 0;
    rapt_status status = rapt_attention_explain(&args, explanation);
    if (!status) status = rapt_attention_workspace(&args, &args.workspace_bytes);
    if (!status) status = rapt_attention_workspace_bound(&args, &bound);
    if (status) return status;
    EXPECT(bound >= args.workspace_bytes, "the workspace exceeds its bound");
    Tensor workspace =
        new_tensor(RAPT_BOOL, 1, &(int64_t){(int64_t)args.workspace_bytes}, MISALIGNED);
    args.workspace = upload(&workspace).data;
    status = rapt_attention(&args);
    download(&call->tensors[OUT]);
    download(&call->tensors[LSE]);
    free_tensor(&workspace);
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
    free_call(&oracle);
}

const char *check_case(const Case *c) {
    static rapt_explanation explanation = {sizeof explanation};
    Call plain = make_call(c, true), call = make_call(c, false);
    rapt_status status = run_on_target(&plain, &explanation);
    if (!status) status = run_on_target(&call, &explanation);
    const bool refused = status == RAPT_UNSUPPORTED && target.backend;
    if (!refused && EXPECT(!status, "%s: %s", c->name, rapt_last_error())) {
        compare_with_reference(c, &call);
        for (int32_t i = OUT; i <= LSE; i++) {
            compare_bits(c, i == OUT ? "out" : "lse", &call.tensors[i], &plain.tensors[i]);
            check_gaps(c, &call.tensors[i]);
        }
    }
    free_call(&plain);
    free_call(&call);
    return refused ? NULL : explanation.kernel;
}
