/* Runs four typical calls on the best device, and prints each one's kernel, time and error. */
#include "device.h"
#include <stdbool.h>
#include <stdio.h>
#include <time.h>

static int32_t device;

static double seconds(void) {
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static void give_workspace(const rapt_layer_args *layer, rapt_attention_args *args) {
    check(layer ? rapt_layer_workspace(layer, args, &args->workspace_bytes)
                : rapt_attention_workspace(args, &args->workspace_bytes));
    args->workspace = allocate(args->workspace_bytes);
}

static double time_calls(const rapt_layer_args *layer, const rapt_attention_args *args,
                         int32_t count) {
    const double start = seconds();
    for (int32_t i = 0; i < count; i++)
        check(layer ? rapt_layer(layer, args) : rapt_attention(args));
    wait_for_device();
    return (seconds() - start) / count;
}

/* The error is that of the first rows, against the reference backend. */
static bool report(const char *name, const char *kernel, const rapt_layer_args *layer,
                   const rapt_attention_args *args, const rapt_tensor *actual,
                   const rapt_tensor *expected) {
    time_calls(layer, args, 1);
    const double time = time_calls(layer, args, device == RAPT_CUDA ? 20 : 2);
    const double error = relative_error(actual, expected, expected->stride[0]);
    printf("%-14s%-40s%12.1f%10.1e\n", name, kernel, time * 1e6, error);
    release_all();
    return error < 1e-2;
}

static bool attend(const char *name, rapt_attention_args args) {
    const int64_t *q = args.q.shape, checked = q[2] < 16 ? q[2] : 16;
    args.size = sizeof args;
    args.device = device;
    args.out = heads_first(empty_tensor(args.q.dtype, 4, (int64_t[]){q[0], q[2], q[1], q[3]}));
    rapt_attention_args exact = args;
    exact.backend = RAPT_BACKEND_REFERENCE;
    exact.q.shape[2] = checked;
    exact.out = heads_first(empty_tensor(RAPT_FLOAT32, 4, (int64_t[]){q[0], checked, q[1], q[3]}));
    check(rapt_attention(&exact));
    rapt_explanation plan = {sizeof plan};
    check(rapt_attention_explain(&args, &plan));
    give_workspace(NULL, &args);
    return report(name, plan.kernel, NULL, &args, &args.out, &exact.out);
}

static rapt_tensor tokens(int32_t dtype, int64_t batch, int64_t length, int64_t heads,
                          int64_t width) {
    return heads_first(random_tensor(dtype, 4, (int64_t[]){batch, length, heads, width}, 1));
}

/* Q, K and V are views of one projection's output. */
static bool causal_block(void) {
    rapt_tensor q = tokens(RAPT_FLOAT16, 1, 2048, 3 * 8, 64);
    q.shape[1] = 8;
    rapt_tensor k = q, v = q;
    k.data = (uint16_t *)q.data + 512;
    v.data = (uint16_t *)q.data + 1024;
    return attend("causal-block",
                  (rapt_attention_args){.q = q, .k = k, .v = v, .causal = RAPT_CAUSAL_TOP_LEFT});
}

static bool decode(void) {
    return attend("decode", (rapt_attention_args){.q = tokens(RAPT_FLOAT16, 16, 1, 16, 128),
                                                  .k = tokens(RAPT_FLOAT16, 16, 4096, 2, 128),
                                                  .v = tokens(RAPT_FLOAT16, 16, 4096, 2, 128)});
}

/* A diffusion transformer whose last 64 keys are padding. The CPU gets a smaller one. */
static bool dit(void) {
    const int64_t length = device == RAPT_CUDA ? 5759 : 2048, heads = device == RAPT_CUDA ? 30 : 6;
    static bool visible[5759];
    for (int64_t i = 0; i < length; i++)
        visible[i] = i < length - 64;
    const rapt_tensor mask = empty_tensor(RAPT_BOOL, 1, &length);
    copy_to_device(mask.data, visible, length);
    return attend("dit", (rapt_attention_args){.q = tokens(RAPT_BFLOAT16, 1, length, heads, 128),
                                               .k = tokens(RAPT_BFLOAT16, 1, length, heads, 128),
                                               .v = tokens(RAPT_BFLOAT16, 1, length, heads, 128),
                                               .mask = mask});
}

static bool tiny_layer(void) {
    const int64_t shape[] = {2, 8, 16};
    const rapt_tensor x = random_tensor(RAPT_FLOAT32, 3, shape, 1);
    rapt_layer_args layer = {sizeof layer, 4, x, x, x, .out = empty_tensor(RAPT_FLOAT32, 3, shape)};
    rapt_tensor *weights[] = {&layer.q_weight, &layer.k_weight, &layer.v_weight, &layer.out_weight};
    rapt_tensor *biases[] = {&layer.q_bias, &layer.k_bias, &layer.v_bias, &layer.out_bias};
    for (int32_t i = 0; i < 4; i++) {
        *weights[i] = random_tensor(RAPT_FLOAT32, 2, (int64_t[]){16, 16}, 0.25F);
        *biases[i] = random_tensor(RAPT_FLOAT32, 1, (int64_t[]){16}, 0.25F);
    }
    rapt_attention_args args = {sizeof args, device},
                        exact_args = {sizeof args, device, .backend = RAPT_BACKEND_REFERENCE};
    rapt_layer_args exact = layer;
    exact.out = empty_tensor(RAPT_FLOAT32, 3, shape);
    give_workspace(&exact, &exact_args);
    check(rapt_layer(&exact, &exact_args));
    give_workspace(&layer, &args);
    return report("tiny-layer", args.workspace_bytes ? "projections and attention" : "small_layer",
                  &layer, &args, &layer.out, &exact.out);
}

int main(void) {
    device = open_best_device();
    printf("%-14s%-40s%12s%10s\n", "workload", "kernel", "time, us", "error");
    return !(causal_block() && tiny_layer() && decode() && dit());
}
