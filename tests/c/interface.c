/* Usage: interface cpu|cuda. Checks what the C interface promises beyond its arithmetic. */
#include "case.h"
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static const Case small = {"small", 1, 2, 2, 20, 20, 16, .dtype = RAPT_FLOAT16, .backward = true};

static void expect_refusal(rapt_status status, const char *words) {
    EXPECT(status == RAPT_INVALID_ARGUMENT && strstr(rapt_last_error(), words),
           "expected an error with \"%s\", but got %d: %s", words, status, rapt_last_error());
}

static Tensor give_workspace(rapt_attention_args *args) {
    Tensor workspace = new_tensor(RAPT_BOOL, 1, &(int64_t){(int64_t)args->workspace_bytes}, DENSE);
    args->workspace = upload(&workspace).data;
    return workspace;
}

#define REFUSED_BY(function, Args, change, words) \
    do {                                          \
        Args a = good;                            \
        change;                                   \
        expect_refusal(function(&a), words);      \
    } while (0)
#define REFUSED(change, words) REFUSED_BY(rapt_attention, rapt_attention_args, change, words)
#define APPEND_REFUSED(change, words) REFUSED_BY(rapt_cache_append, rapt_cache_args, change, words)

static void check_refusals(void) {
    Call call = make_call(&(Case){"masked", 1, 2, 2, 70, 20, 16, .dtype = RAPT_FLOAT16,
                                  .mask = {SCATTERED}, .bias = {SMOOTH}, .backward = true},
                          true);
    rapt_attention_args good = args_on_target(&call);
    if (target.device == RAPT_CUDA)
        good.backend = RAPT_BACKEND_MMA; /* which needs a workspace for a mask with a bias */
    rapt_attention_workspace(&good, &good.workspace_bytes);
    Tensor workspace = give_workspace(&good);
    expect_refusal(rapt_attention(NULL), "args is NULL");
    REFUSED(a.size = 8, "size");
    REFUSED(a.q.dtype = 0, "q ");
    REFUSED(a.k.data = NULL, "k has a NULL");
    REFUSED(a.v.data = (char *)a.v.data + 1, "v ");
    REFUSED(a.q.shape[ROW] = 1L << 31, "q ");
    REFUSED(a.q.shape[ROW] = -1, "q ");
    REFUSED(a.q.stride[ROW] = INT64_MAX / 2, "q ");
    REFUSED(a.out.stride[ROW] = 8, "out ");
    REFUSED(a.workspace_bytes--, "workspace_bytes");
    REFUSED(a.workspace_bytes = 0, "workspace_bytes");
    REFUSED(a.workspace = a.q.data, "overlap");
    REFUSED(a.backend = 99, "backend is 99");
    REFUSED(a.device = 2, "device is 2");
    REFUSED(a.threads = -1, "threads is -1");
    if (target.emulated) REFUSED(a.k = call.tensors[K].host, "k points to host memory");
    rapt_gradient_args gradients = gradients_of(&call, true);
    gradients.d_k.shape[ROW]--;
    expect_refusal(rapt_attention_backward(&good, &gradients), "d_k has shape");
    download(&call.tensors[OUT]);
    for (int64_t i = 0; i < call.tensors[OUT].bytes; i++)
        if (!EXPECT((uint8_t)call.tensors[OUT].memory[i] == 0xff, "a refused call wrote")) break;

    struct {
        rapt_attention_args known;
        uint64_t later;
    } grown = {good, 1};
    grown.known.size = sizeof grown;
    expect_refusal(rapt_attention(&grown.known), "args");
    grown.later = 0;
    EXPECT(!rapt_attention(&grown.known), "a later release's struct: %s", rapt_last_error());
    download(&workspace);
    free_tensor(&workspace);
    free_call(&call);
}

#define TANGENT_REFUSED(change, words)                         \
    do {                                                       \
        rapt_attention_args a = good;                          \
        rapt_tangent_args t = good_tangents;                   \
        change;                                                \
        expect_refusal(rapt_attention_tangent(&a, &t), words); \
    } while (0)

/* An input may be its own tangent. */
static void check_tangent_refusals(void) {
    Call call = make_call(&small, true);
    rapt_attention_args good = args_on_target(&call);
    const rapt_gradient_args spare = gradients_of(&call, true);
    const rapt_tangent_args good_tangents = {sizeof good_tangents, good.q, good.k, good.v,
                                             .t_out = spare.d_q};
    const rapt_tensor listed = {good.q.data, RAPT_INT32, 4, {1, 1, 20, 1}, {0, 0, 1, 0}};
    expect_refusal(rapt_attention_tangent_workspace(&good, &good_tangents, NULL), "bytes is NULL");
    EXPECT(!rapt_attention_tangent_workspace(&good, &good_tangents, &good.workspace_bytes), "%s",
           rapt_last_error());
    Tensor workspace = give_workspace(&good);
    expect_refusal(rapt_attention_tangent(NULL, &good_tangents), "args is NULL");
    expect_refusal(rapt_attention_tangent(&good, NULL), "tangents is NULL");
    TANGENT_REFUSED(t.size = 8, "size");
    TANGENT_REFUSED(t.t_out = (rapt_tensor){0}, "t_out is absent");
    TANGENT_REFUSED(a.lse = (rapt_tensor){0}, "lse is absent");
    TANGENT_REFUSED(t.t_k.shape[ROW]--, "t_k has shape");
    TANGENT_REFUSED(t.t_q.dtype = RAPT_BFLOAT16, "t_q has dtype bfloat16");
    TANGENT_REFUSED(t.t_v.data = NULL, "t_v has a NULL");
    TANGENT_REFUSED(t.t_bias = a.q, "t_bias is given; expected bias too");
    TANGENT_REFUSED(t.t_out.stride[ROW] = 8, "t_out ");
    TANGENT_REFUSED(t.t_out = a.out, "overlap");
    TANGENT_REFUSED(t.t_v = t.t_out, "overlap");
    TANGENT_REFUSED(t.t_lse = a.lse, "overlap");
    TANGENT_REFUSED(a.indices = listed, "indices is given; expected a mask, for tangents");
    TANGENT_REFUSED(a.k.dtype = a.v.dtype = RAPT_FLOAT8_E4M3, "or more, for tangents");
    download(&call.tensors[D_Q]);
    for (int64_t i = 0; i < call.tensors[D_Q].bytes; i++)
        if (!EXPECT((uint8_t)call.tensors[D_Q].memory[i] == 0xff, "a refused call wrote")) break;
    EXPECT(!rapt_attention(&good) && !rapt_attention_tangent(&good, &good_tangents), "%s",
           rapt_last_error());
    download(&workspace);
    free_tensor(&workspace);
    free_call(&call);
}

static void check_serving_refusals(void) {
    Call call = make_call(&(Case){"serving", 2, 4, 2, 3, 20, 16, .dtype = RAPT_FLOAT16,
                                  .cache_dtype = RAPT_FLOAT8_E4M3, .tree_size = 3},
                          true);
    const rapt_attention_args good = args_on_target(&call);
    const rapt_tensor scales = {good.q.data, RAPT_FLOAT32, 2, {2, 2}, {2, 1}};
    REFUSED(a.q.dtype = RAPT_FLOAT8_E4M3, "q has dtype float8_e4m3fn");
    REFUSED(a.q.dtype = RAPT_FLOAT32, "k has dtype float8_e4m3fn");
    REFUSED(a.v.dtype = RAPT_FLOAT16, "v has dtype float16");
    REFUSED(a.k.dtype = RAPT_FLOAT8_E4M3 + 1, "not a rapt_dtype");
    REFUSED(a.k_scale_value = -1, "k_scale is -1");
    REFUSED(a.v_scale_value = NAN, "v_scale is nan");
    REFUSED((a.k_scale = scales, a.k_scale.shape[1] = 4), "k_scale has shape");
    REFUSED((a.v_scale = scales, a.v_scale.dtype = RAPT_FLOAT16), "v_scale has dtype");
    REFUSED((a.k_scale = scales, a.k.dtype = a.v.dtype = RAPT_FLOAT16), "k_scale is given for");
    REFUSED(a.tree_mask.shape[2] = 2, "tree_mask has shape");
    REFUSED(a.tree_mask.rank = 1, "tree_mask has rank 1");
    REFUSED(a.tree_mask.dtype = RAPT_INT32, "tree_mask has dtype");

    const rapt_gradient_args gradients = {sizeof gradients, .d_out = good.out};
    expect_refusal(rapt_attention_backward(&good, &gradients), "k has dtype float8_e4m3fn");
    rapt_attention_args halves = good;
    halves.k = halves.v = good.q;
    halves.k_scale = halves.v_scale = (rapt_tensor){0};
    halves.k_scale_value = halves.v_scale_value = 0;
    expect_refusal(rapt_attention_backward(&halves, &gradients), "tree_mask is given");
    free_call(&call);
}

/* On the CPU, which can read the indices. */
static void check_append_refusals(void) {
    float tokens[2][2] = {{1, 2}, {3, 4}};
    uint8_t caches[2][4][2] = {0};
    int32_t indices[] = {3, 1, 4, -2};
    const rapt_tensor new = {tokens, RAPT_FLOAT32, 4, {1, 1, 2, 2}, {0, 0, 2, 1}};
    const rapt_tensor table = {tokens, RAPT_FLOAT32, 2, {3, 1}, {1, 1}};
    const rapt_tensor slots = {indices, RAPT_INT32, 1, {2}, {1}};
    rapt_cache_args good = {sizeof good, .k = new, .v = new, .slots = slots, .k_scale_value = 2};
    good.k_cache = good.v_cache =
        (rapt_tensor){caches[0], RAPT_FLOAT8_E4M3, 4, {2, 1, 2, 2}, {4, 0, 2, 1}};
    good.v_cache.data = caches[1];
    APPEND_REFUSED(a.slots.data = indices + 1, "slots holds 4");
    APPEND_REFUSED(a.slots.stride[0] = 3, "slots holds -2");
    APPEND_REFUSED(a.slots.shape[0] = 3, "slots has shape");
    APPEND_REFUSED(a.k_lengths = slots, "slots is given with k_lengths");
    APPEND_REFUSED(a.positions = slots, "positions is given");
    APPEND_REFUSED(a.cos = a.sin = table, "expected positions too");
    APPEND_REFUSED((a.cos = a.sin = table, a.positions = slots), "positions holds 3");
    APPEND_REFUSED(a.v_scale_value = -1, "v_scale is -1");
    APPEND_REFUSED(a.k.dtype = RAPT_FLOAT8_E4M3, "k has dtype float8_e4m3fn");
    EXPECT(!memcmp(caches, (uint8_t[sizeof caches]){0}, sizeof caches), "a refused append wrote");
    EXPECT(!rapt_cache_append(&good) && float_from_e4m3(caches[0][1][0]) == 1.5F &&
               float_from_e4m3(caches[1][3][1]) == 2,
           "an append to slots: %s", rapt_last_error());
}

/* On Hopper these run without a workspace, though all but the two smallest ask for one. */
static void check_omitted_workspace(void) {
    char device[256];
    if (rapt_describe_device(target.device, 0, device, sizeof device) || !strstr(device, "sm_90"))
        return;
    const int32_t heads = target.emulated ? 1 : 40; /* in proportion to the multiprocessors */
    Case cases[] = {
        {"fp32 parts", 1, heads, heads, 330, target.emulated ? 330 : 1100, 64,
         .dtype = RAPT_FLOAT32},
        {"a short prefill", 1, 2, 2, 40, 90, 16, .dtype = RAPT_FLOAT16, .mask = {SCATTERED}},
        {"one small tile", 1, 2, 2, 40, 40, 16, .dtype = RAPT_FLOAT16, .mask = {SCATTERED}},
        {"a masked prefill", 1, heads, heads, 330, 330, 16, .dtype = RAPT_FLOAT16,
         .mask = {SCATTERED}},
        {"split keys", 1, heads, heads, 65, 6000, 16, .dtype = RAPT_BFLOAT16},
        {"a split decode", 1, 4, 1, 1, 6000, 16, .dtype = RAPT_BFLOAT16},
        {"a counter", 12, heads, heads, 400, 400, 64, .dtype = RAPT_FLOAT16,
         .causal = RAPT_CAUSAL_TOP_LEFT}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        cases[i].omits_workspace = true;
        cases[i].asks_for_workspace = cases[i].q_len != 40;
        check_case(&cases[i]);
    }
}

/* A GPU cannot refuse these. Under a sanitizer, any access outside a tensor fails the test. */
static void check_wild_indices(uint32_t seed) {
    const int32_t queries = seed % 2 ? 9 : 150, keys = seed % 2 ? 1200 : 160;
    Call call = make_call(
        &(Case){"wild", 1, 2, 1, queries, keys, 16, .dtype = RAPT_FLOAT16, .sequences = 5,
                .has_lengths = true, .page_size = seed % 4 < 2 ? 16 : 0,
                .mask = {seed % 3 ? ABSENT : SCATTERED}, .batch_invariant = seed % 5 == 0},
        true);
    for (int32_t i = Q_OFFSETS; i <= PAGES; i++) {
        const double values[] = {0, queries, keys, 0, keys, 3, -7, INT32_MAX, INT32_MIN};
        for (int64_t n = 0; n < element_count(&call.tensors[i]); n++)
            set_element(&call.tensors[i], n, values[mix(seed + 100 * i, (uint32_t)n) % 9]);
    }
    rapt_attention_args args = args_on_target(&call);
    rapt_attention_workspace(&args, &args.workspace_bytes);
    Tensor workspace = give_workspace(&args);
    EXPECT(!rapt_attention(&args), "wild indices %u: %s", seed, rapt_last_error());
    download(&workspace);
    free_tensor(&workspace);
    free_call(&call);
}

static void fill_randomly(const Tensor *t, uint32_t seed, double spread) {
    EACH_ELEMENT (e, t)
        set_element(t, index_at(&t->view, e.at),
                    spread * (mix(seed, (uint32_t)e.number) / 0x1p31 - 1));
}

static void check_layer(int32_t dtype, int64_t queries, int64_t embedding) {
    enum { PARTS = 13, RESULT = 11 };
    const int64_t e = embedding,
                  shapes[PARTS][3] = {
                      {2, queries, e}, {2, 9, 20}, {2, 9, 7}, {e, e}, {e, 20}, {e, 7},
                      {30, e},         {e},        {e},       {e},    {30},    {2, queries, 30},
                      {2, queries, 30}};
    Tensor t[PARTS];
    rapt_layer_args layers[2] = {{sizeof *layers, 4}, {sizeof *layers, 4}};
    for (int32_t i = 0; i < PARTS; i++) {
        t[i] = new_tensor(dtype, shapes[i][2] ? 3 : shapes[i][1] ? 2 : 1, shapes[i], DENSE);
        if (i < RESULT) fill_randomly(&t[i], i, i == 3 || i == 6 ? 2 / sqrt((double)e) : 0.7);
        const rapt_tensor there = upload(&t[i]);
        if (i <= RESULT) memcpy((char *)&layers[0].query + i * sizeof there, &there, sizeof there);
        memcpy((char *)&layers[1].query + min_i32(i, RESULT) * sizeof there, &t[i].host,
               sizeof there);
    }
    for (int32_t i = 0; i < 2; i++) {
        rapt_attention_args a = {sizeof a, i ? RAPT_CPU : target.device,
                                 .backend = i ? RAPT_BACKEND_REFERENCE : 0,
                                 .causal = RAPT_CAUSAL_BOTTOM_RIGHT};
        rapt_layer_workspace(&layers[i], &a, &a.workspace_bytes);
        Tensor workspace = give_workspace(&a);
        if (i) a.workspace = workspace.memory;
        EXPECT(!rapt_layer(&layers[i], &a), "the layer: %s", rapt_last_error());
        download(&t[RESULT]);
        layers[i].heads = 7;
        expect_refusal(rapt_layer(&layers[i], &a), "heads is 7");
        free_tensor(&workspace);
    }
    for (int64_t n = 0; n < element_count(&t[RESULT]); n++)
        if (!EXPECT(fabs(load_double(&t[RESULT].view, n) - load_double(&t[RESULT + 1].view, n)) <
                        (dtype == RAPT_FLOAT32 ? 1e-5 : 8e-3),
                    "a layer of %ld features is wrong at %ld", embedding, n))
            break;
    for (int32_t i = 0; i < PARTS; i++)
        free_tensor(&t[i]);
}

static void *attend_repeatedly(void *unused) {
    Call call = make_call(&(Case){"threads", 1, 4, 2, 3, 2000, 32, .dtype = RAPT_FLOAT32}, false);
    rapt_attention_args args = args_on_host(&call);
    rapt_attention_workspace(&args, &args.workspace_bytes);
    Tensor workspace = give_workspace(&args),
           first = new_tensor(RAPT_FLOAT32, 4, args.out.shape, DENSE);
    for (int32_t i = 0; i < 20; i++) {
        EXPECT(!rapt_attention(&args), "%s", rapt_last_error());
        if (!i) memcpy(first.memory, args.out.data, first.bytes);
        EXPECT(!memcmp(first.memory, args.out.data, first.bytes), "calls at once gave other bits");
    }
    free_tensor(&first);
    free_tensor(&workspace);
    free_call(&call);
    return NULL;
}

static void check_threads(bool forks) {
    pthread_t threads[3];
    for (int32_t i = 0; i < 3; i++)
        pthread_create(&threads[i], NULL, attend_repeatedly, NULL);
    for (int32_t i = 0; i < 3; i++)
        pthread_join(threads[i], NULL);
    check_case(&(Case){"shared gradients", 1, 1, 1, 800, 100, 16, .dtype = RAPT_FLOAT32,
                       .backward = true});
    if (!forks) return;
    const pid_t child = fork();
    if (child == 0) {
        alarm(60);
        attend_repeatedly(NULL);
        _exit(failure_count);
    }
    int status = 1;
    EXPECT(waitpid(child, &status, 0) == child && status == 0, "a forked child failed");
}

int main(int count, char **words) {
    if (count < 2) return 2;
    open_target(words[1], "auto");
    EXPECT(rapt_version() == RAPT_VERSION && !rapt_prepare(target.device, 0),
           "rapt_prepare failed");
    check_case(&small);
    check_refusals();
    check_tangent_refusals();
    check_serving_refusals();
    check_append_refusals();
    check_omitted_workspace();
    for (uint32_t seed = 0; target.device == RAPT_CUDA && seed < 40; seed++)
        check_wild_indices(seed);
    for (int32_t dtype = RAPT_FLOAT16; dtype <= RAPT_FLOAT32; dtype += 2) {
        check_layer(dtype, 8, 16);
        if (!target.emulated) check_layer(dtype, 210, 200); /* the emulator has no cuBLAS */
    }
    for (int32_t i = 0; target.device == RAPT_CUDA && !target.emulated && i < 2; i++) {
        enter_new_context(); /* cuBLAS's handle must not outlive its own */
        check_layer(RAPT_FLOAT16, 210, 200);
        destroy_context();
    }
    /* ThreadSanitizer and qemu cannot start threads after a fork. */
    if (target.device == RAPT_CPU) check_threads(count < 3 || strcmp(words[2], "no-fork") != 0);
    printf("%d failures\n", failure_count);
    return failure_count != 0;
}
