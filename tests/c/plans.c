/* Usage: plans cpu|cuda. Checks the planner's choices, its workspace bound, and stored plans. */
#include "case.h"
#include "core/attention.h"
#include <stdio.h>

enum { CAUSAL = RAPT_CAUSAL_BOTTOM_RIGHT };

/* A call without data. With `lengths` its keys are a cache, and with `packed` its queries are too.
 */
typedef struct Shape {
    int64_t batch, heads, kv_heads, queries, keys, width;
    int32_t dtype, causal;
    bool lengths, packed, invariant, masked, fp8, tree, listed;
} Shape;

static rapt_attention_args args_of(Shape s) {
    const int64_t rows = s.packed ? s.batch * s.queries : s.queries;
    const rapt_tensor q = {NULL,
                           s.dtype,
                           4,
                           {s.packed ? 1 : s.batch, s.heads, rows, s.width},
                           {1 << 30, s.width, s.heads * s.width, 1}};
    const rapt_tensor k = {NULL,
                           s.fp8 ? RAPT_FLOAT8_E4M3 : s.dtype,
                           4,
                           {s.batch, s.kv_heads, s.keys, s.width},
                           {1 << 30, s.width, s.kv_heads * s.width, 1}};
    rapt_attention_args a = {sizeof a,
                             target.device,
                             .q = q,
                             k,
                             k,
                             q,
                             .causal = s.causal,
                             .batch_invariant = s.invariant};
    if (s.width == 576) a.v.shape[COLUMN] = a.out.shape[COLUMN] = 512; /* a view of K */
    if (s.listed) a.indices = (rapt_tensor){NULL, RAPT_INT32, 4, {1, 1, 1, s.keys}, {0, 0, 0, 1}};
    if (s.lengths) a.k_lengths = (rapt_tensor){NULL, RAPT_INT32, 1, {s.batch}, {1}};
    if (s.packed) a.q_offsets = (rapt_tensor){NULL, RAPT_INT32, 1, {s.batch + 1}, {1}};
    if (s.masked) a.mask = (rapt_tensor){NULL, RAPT_BOOL, 2, {rows, s.keys}, {s.keys, 1}};
    const int64_t n = s.packed ? 32 : s.queries;
    if (s.tree) a.tree_mask = (rapt_tensor){NULL, RAPT_BOOL, 2, {n, n}, {n, 1}};
    return a;
}

/* Often the limit itself, and otherwise of any order of magnitude below it. */
static int64_t up_to(int64_t limit, uint32_t bits) {
    return bits % 3 ? lround(pow((double)limit, bits / 0x1p32)) : limit;
}

static void check_bound(Shape largest, bool is_tight) {
    rapt_attention_args a = args_of(largest);
    uint64_t bound = 0, bytes = 0, most = 0;
    rapt_status status = rapt_attention_workspace_bound(&a, &bound);
    for (uint32_t seed = 0; !status && seed < 2000; seed++) {
        Shape s = largest;
        s.batch = up_to(s.batch, mix(seed, 0)), s.queries = up_to(s.queries, mix(seed, 1)),
        s.keys = up_to(s.keys, mix(seed, 2));
        a = args_of(s);
        if (s.packed && !s.masked) /* fewer sequences may hold as many rows */
            a.q.shape[ROW] = a.out.shape[ROW] =
                up_to(largest.batch * largest.queries, mix(seed, 3));
        status = rapt_attention_workspace(&a, &bytes);
        if (bytes > most) most = bytes;
    }
    EXPECT(!status && most <= bound && (!is_tight || bound <= 2 * most),
           "%ld x %ld/%ld x %ld x %ld x %ld, dtype %d, causal %d, lengths %d, packed %d: the bound "
           "is %lu, and the largest need %lu",
           largest.batch, largest.heads, largest.kv_heads, largest.queries, largest.keys,
           largest.width, largest.dtype, largest.causal, largest.lengths, largest.packed, bound,
           most);
}

static void check_bounds(bool is_full_size) {
    for (uint32_t i = 0; i < 120; i++) {
        const int64_t queries[] = {1, 4, 512, 4096}, batch[] = {4, 16, 64};
        check_bound((Shape){batch[mix(i, 0) % 3], 32, 32 >> mix(i, 1) % 4, queries[mix(i, 2) % 4],
                            4096 << mix(i, 3) % 3, 64 << mix(i, 4) % 2, RAPT_FLOAT16 + i % 3,
                            mix(i, 5) % 2 * CAUSAL, mix(i, 6) % 2, mix(i, 7) % 4 == 0, i % 7 == 0,
                            i % 5 == 0},
                    is_full_size);
    }
    check_bound((Shape){64, 32, 8, 4096, 4096, 128, RAPT_BFLOAT16, .lengths = true}, is_full_size);
    check_bound((Shape){2, 2, 2, 65536, 9, 640, RAPT_FLOAT32, .masked = true}, false);
    for (uint32_t i = 0; i < 24; i++)
        check_bound((Shape){64, 32, i % 2 ? 8 : 32, i % 3 ? 16 : 512, 8192, 128, RAPT_BFLOAT16,
                            CAUSAL, true, i / 6 % 2, .fp8 = i < 12, .tree = i >= 12},
                    false);
    for (uint32_t i = 0; i < 24; i++)
        check_bound((Shape){i % 5 ? 64 : 2, i % 7 % 2 ? 16 : 128, 1, i % 3 ? 4 : 512, 2048,
                            i < 16 ? 576 : 128, RAPT_BFLOAT16, CAUSAL, i % 2, i / 2 % 2,
                            .listed = i >= 8},
                    false);
}

static void expect_words(const rapt_attention_args *args, const rapt_gradient_args *gradients,
                         const char *words) {
    rapt_plan *plan = NULL;
    rapt_explanation said = {sizeof said};
    EXPECT(!rapt_plan_create(args, gradients, &plan, &(uint64_t){0}) &&
               !rapt_plan_explain(plan, &said) && strstr(said.text, words),
           "expected \"%s\" in: %s%s", words, said.text, rapt_last_error());
    rapt_plan_destroy(plan);
}

static void check_choices(void) {
    rapt_attention_args a = args_of((Shape){1, 1, 1, 4096, 4096, 128, RAPT_BFLOAT16, CAUSAL});
    expect_words(&a, NULL, "backend: hopper");
    a = args_of((Shape){128, 32, 8, 9, 8192, 128, RAPT_BFLOAT16, CAUSAL, true, true});
    a.q.shape[ROW] = a.out.shape[ROW] = 1151;
    expect_words(&a, NULL, "launch: hopper_");
    expect_words(&a, NULL, "launch: decode_");
    expect_words(&a, NULL, "launch: share_processors");
    a.k.dtype = a.v.dtype = RAPT_FLOAT8_E4M3;
    expect_words(&a, NULL, "launch: decode_e4m3_d128v128_64x");
    expect_words(&a, NULL, "launch: decode_e4m3_d128v128_16x");
    a = args_of((Shape){127, 32, 8, 1, 131072, 128, RAPT_BFLOAT16, CAUSAL, true, true, true});
    uint64_t bytes = 0;
    EXPECT(!rapt_attention_workspace(&a, &bytes) && bytes < 1024,
           "an invariant call takes %lu bytes", bytes);
    a = args_of((Shape){4, 32, 8, 1, 8192, 128, RAPT_BFLOAT16});
    expect_words(&a, NULL, "launch: combine");
    a = args_of((Shape){64, 16, 2, 1, 1024, 128, RAPT_FLOAT16});
    expect_words(&a, NULL, "backend: decode");
    a = args_of((Shape){4, 16, 16, 4096, 4096, 128, RAPT_BFLOAT16});
    a.lse = (rapt_tensor){NULL, RAPT_FLOAT32, 3, {4, 16, 4096}, {16 << 12, 4096, 1}};
    const rapt_gradient_args gradients = {sizeof gradients, true, a.out, .d_q = a.q, a.k, a.v};
    expect_words(&a, &gradients, "launch: backward_preprocess");
    expect_words(&a, &gradients, "launch: hopper_dq_");
    expect_words(&a, &gradients, "launch: hopper_dkv_");
    a = args_of((Shape){1, 32, 1, 4096, 77, 128, RAPT_BFLOAT16});
    a.lse = (rapt_tensor){NULL, RAPT_FLOAT32, 3, {1, 32, 4096}, {32 << 12, 4096, 1}};
    const rapt_gradient_args few_keys = {sizeof few_keys, true, a.out, .d_q = a.q, a.k, a.v};
    expect_words(&a, &few_keys, "launch: backward_postprocess");
    a.bias = (rapt_tensor){NULL, RAPT_BFLOAT16, 2, {4096, 77}, {77, 1}};
    expect_words(&a, &few_keys, "copied: bias");
}

/* Of 2 million random calls, this one had the most. */
static void check_room_for_candidates(void) {
    rapt_attention_args a = args_of((Shape){3, 4, 2, 712, 470, 64, RAPT_BFLOAT16, CAUSAL});
    a.lse = (rapt_tensor){NULL, RAPT_FLOAT32, 3, {3, 4, 712}, {4L * 712, 712, 1}};
    a.bias = (rapt_tensor){NULL, RAPT_BFLOAT16, 3, {4, 712, 470}, {712L * 470, 470, 1}};
    const rapt_gradient_args gradients = {sizeof gradients, false, a.out, .d_q = a.q, a.k, a.v};
    rapt_plan *plan = NULL;
    Candidate candidates[MOST_CANDIDATES];
    EXPECT(!rapt_plan_create(&a, &gradients, &plan, &(uint64_t){0}) &&
               rapt_find_candidates(&plan->request, candidates) + MOST_OFFERS <= MOST_CANDIDATES,
           "no room is left for another variant's offers%s", rapt_last_error());
    rapt_plan_destroy(plan);
}

/* 48 long sequences on 108 multiprocessors: two splits each fill one wave of single blocks. */
static void check_decoding_waves(void) {
    const rapt_attention_args a = args_of((Shape){48, 8, 1, 1, 65536, 128, RAPT_BFLOAT16});
    expect_words(&a, NULL, "key splits: 2\n");
}

static void expect_mismatch(const rapt_plan *plan, rapt_attention_args args,
                            const rapt_gradient_args *gradients, const char *name) {
    EXPECT(rapt_plan_run(plan, &args, gradients) == RAPT_INVALID_ARGUMENT &&
               strstr(rapt_last_error(), name) == rapt_last_error(),
           "a plan ran with another %s: %s", name, rapt_last_error());
}

static rapt_plan *stored[2]; /* for each pass */

/* Plans without pointers, once. */
static rapt_status run_stored(rapt_attention_args args, const rapt_gradient_args *gradients) {
    static uint64_t bytes[2];
    const bool pass = gradients;
    rapt_attention_args other = args;
    other.q.data = other.k.data = other.v.data = other.out.data = NULL;
    other.seed++;
    args.threads = other.threads = 2;
    if (!stored[pass] && rapt_plan_create(&other, gradients, &stored[pass], &bytes[pass]))
        return RAPT_INVALID_ARGUMENT;
    Tensor workspace = new_tensor(RAPT_BOOL, 1, &(int64_t){(int64_t)bytes[pass]}, MISALIGNED);
    args.workspace = upload(&workspace).data;
    args.workspace_bytes = bytes[pass];
#define MISMATCH(change, name) \
    (other = args, (change), expect_mismatch(stored[pass], other, gradients, name))
    MISMATCH(other.k.data = (char *)other.k.data + 2, "k ");
    MISMATCH(other.v.stride[ROW]++, "v ");
    MISMATCH(other.q.shape[ROW]--, "q ");
    MISMATCH(other.sinks = other.q, "sinks ");
    MISMATCH(other.causal ^= 1, "causal ");
    MISMATCH(other.dropout /= 2, "dropout ");
    MISMATCH(other.workspace_bytes--, "workspace_bytes ");
    MISMATCH(other.out.data = NULL, "out has a NULL");
    if (gradients) expect_mismatch(stored[pass], args, NULL, "gradients ");
    const rapt_status status = rapt_plan_run(stored[pass], &args, gradients);
    download(&workspace);
    free_tensor(&workspace);
    return status;
}

static void check_stored_plans(void) {
    run_pass = run_stored;
    target.backend = target.device == RAPT_CUDA
                         ? RAPT_BACKEND_MMA
                         : RAPT_BACKEND_CPU; /* so that both passes need a workspace */
    for (uint32_t seed = 1; seed < 3; seed++)
        check_case(&(Case){"a stored plan", 2, 2, 1, 70, 150, 32, .dtype = RAPT_BFLOAT16,
                           .dropout = 0.25, .mask = {SCATTERED}, .backward = true, .seed = seed});
    run_pass = run_with_workspace;
    target.backend = RAPT_BACKEND_AUTO;
    rapt_plan_destroy(stored[0]);
    rapt_plan_destroy(stored[1]);
    rapt_plan_destroy(NULL);
}

/* Chunks among decodes, empty sequences and rows outside any. */
static void check_mixed_steps(void) {
    for (uint32_t seed = 0; seed < 3; seed++)
        check_case(&(Case){
            "a mixed step", 1, 4, 2, 230, 320, 32, .dtype = RAPT_FLOAT16 + seed, .causal = CAUSAL,
            .batch_invariant = seed == 1, .mask = {seed == 2 ? UNSEEN : ABSENT}, .sequences = 7,
            .q_offsets = {2, 3, 143, 143, 159, 176, 177, 200}, .has_lengths = true,
            .k_lengths = {300, 320, 9, 150, 17, 0, 99}, .page_size = 16, .seed = seed});
}

int main(int count, char **words) {
    if (count < 2) return 2;
    open_target(words[1], "auto");
    char device[256];
    rapt_describe_device(target.device, 0, device, sizeof device);
    const bool is_h100 = strstr(device, "sm_90, 132 ");
    check_bounds(is_h100 || target.device == RAPT_CPU);
    if (is_h100) check_choices(), check_room_for_candidates();
    if (strstr(device, "sm_80, 108 ")) return check_decoding_waves(), failure_count != 0;
    check_stored_plans();
    check_mixed_steps();
    printf("%d failures\n", failure_count);
    return failure_count != 0;
}
