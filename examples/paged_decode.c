/* Decodes token by token from a paged fp16 cache, as a server would, and checks the last token. */
#include "device.h"
#include <stdio.h>

enum {
    SEQUENCES = 2,
    HEADS = 8,
    KV_HEADS = 2,
    WIDTH = 64,
    PAGE_SIZE = 16,
    PAGES_EACH = 3,
    TOKENS = 40
};

static rapt_tensor token_of(rapt_tensor all, int64_t token) {
    all.data = (uint16_t *)all.data + token * all.stride[2];
    all.shape[2] = 1;
    return all;
}

static rapt_tensor integers(int32_t rank, const int64_t *shape, const int32_t *values) {
    const rapt_tensor tensor = empty_tensor(RAPT_INT32, rank, shape);
    copy_to_device(tensor.data, values, shape[0] * tensor.stride[0] * sizeof *values);
    return tensor;
}

int main(void) {
    const int32_t device = open_best_device();
    const int64_t page_shape[] = {SEQUENCES * PAGES_EACH, PAGE_SIZE, KV_HEADS, WIDTH},
                  one_token[] = {SEQUENCES, HEADS, 1, WIDTH};
    /* These stand for what a model's projections would give. */
    const rapt_tensor q =
        random_tensor(RAPT_FLOAT16, 4, (int64_t[]){SEQUENCES, HEADS, TOKENS, WIDTH}, 1);
    const rapt_tensor k =
        random_tensor(RAPT_FLOAT16, 4, (int64_t[]){SEQUENCES, KV_HEADS, TOKENS, WIDTH}, 1);
    const rapt_tensor v = random_tensor(RAPT_FLOAT16, 4, k.shape, 1);

    rapt_cache_args cache = {
        sizeof cache,
        device,
        .k_cache = heads_first(empty_tensor(RAPT_FLOAT16, 4, page_shape)),
        .v_cache = heads_first(empty_tensor(RAPT_FLOAT16, 4, page_shape)),
        .pages = integers(2, (int64_t[]){SEQUENCES, PAGES_EACH}, (int32_t[]){4, 0, 3, 1, 5, 2}),
        .k_lengths = integers(1, (int64_t[]){SEQUENCES}, (int32_t[SEQUENCES]){0}),
        .new_lengths = empty_tensor(RAPT_INT32, 1, (int64_t[]){SEQUENCES})};
    rapt_attention_args step = {sizeof step,
                                device,
                                .q = token_of(q, 0),
                                .k = cache.k_cache,
                                .v = cache.v_cache,
                                .out = empty_tensor(RAPT_FLOAT16, 4, one_token),
                                .k_lengths = cache.k_lengths,
                                .pages = cache.pages};
    check(rapt_attention_workspace_bound(&step, &step.workspace_bytes));
    step.workspace = allocate(step.workspace_bytes);

    for (int64_t token = 0; token < TOKENS; token++) {
        cache.k = token_of(k, token);
        cache.v = token_of(v, token);
        check(rapt_cache_append(&cache));
        step.q = token_of(q, token);
        step.k_lengths = cache.new_lengths;
        check(rapt_attention(&step));
        cache.new_lengths = cache.k_lengths;
        cache.k_lengths = step.k_lengths;
    }

    const rapt_attention_args exact = {sizeof exact,
                                       device,
                                       .backend = RAPT_BACKEND_REFERENCE,
                                       .q = step.q,
                                       .k = k,
                                       .v = v,
                                       .out = empty_tensor(RAPT_FLOAT32, 4, one_token)};
    check(rapt_attention(&exact));
    const double error = relative_error(&step.out, &exact.out, SEQUENCES * HEADS * WIDTH);
    printf("after %d tokens the error is %.1e\n", TOKENS, error);
    release_all();
    return !(error < 1e-3);
}
