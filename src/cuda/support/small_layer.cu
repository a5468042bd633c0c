/* A whole multi-head layer in shared memory, in fp32, with a block for each batch entry. Its time
 * is latency, so a warp reads each input, all at once, and a thread makes each result. */
#include "cuda/common/lanes.h"
#include "cuda/common/row_total.h"
#include "cuda/support/params.h"

enum { IN_FLIGHT = 8 };

/* Exact for the counts that fit in shared memory. */
DEVICE int32_t small_quotient(int32_t number, int32_t divisor) {
    return (int32_t)(((float)number + 0.5F) * fast_reciprocal((float)divisor));
}

DEVICE void stage(const Staged *staged, float *shared) {
    const View *view = &staged->view;
    const int32_t count = staged->rows * staged->columns;
    for (int32_t first = lane_index(); first < count; first += IN_FLIGHT * WARP) {
        uint32_t bits[IN_FLIGHT];
        int32_t places[IN_FLIGHT];
        UNROLL
        for (int32_t i = 0; i < IN_FLIGHT; i++) {
            const int32_t number = min_i32(first + i * WARP, count - 1),
                          row = small_quotient(number, staged->columns);
            const int32_t column = number - row * staged->columns;
            const int64_t index = view_index(view, block_index(), 0, row, column);
            places[i] = staged->offset + row * (staged->columns | 1) + column;
            bits[i] = 0;
            if (view->dtype == RAPT_FLOAT32) bits[i] = ((const uint32_t *)view->data)[index];
            if (view->dtype == RAPT_FLOAT16 || view->dtype == RAPT_BFLOAT16)
                bits[i] = ((const uint16_t *)view->data)[index];
        }
        UNROLL
        for (int32_t i = 0; i < IN_FLIGHT; i++)
            shared[places[i]] =
                view->dtype == RAPT_FLOAT16
                    ? widen_f16((uint16_t)bits[i])
                    : float_from_bits(bits[i] << (view->dtype == RAPT_BFLOAT16 ? 16 : 0));
    }
}

DEVICE float dot(const float *a, const float *b, int32_t count, float sum) {
    UNROLL_BY(4)
    for (int32_t i = 0; i < count; i++)
        sum = fmaf(a[i], b[i], sum);
    return sum;
}

DEVICE float projected(const SmallLayerParams *params, const float *shared, int32_t which,
                       const float *x, int32_t column) {
    const Staged *weight = &params->staged[STAGED_WEIGHTS + which];
    return dot(x, shared + weight->offset + column * (weight->columns | 1), weight->columns,
               shared[params->staged[STAGED_BIASES + which].offset + column]);
}

DEVICE float logit(const SmallLayerParams *params, const float *q, const float *k, int32_t head,
                   int32_t query, int32_t key) {
    const int32_t ahead = key - query - params->shift;
    const View *mask = &params->mask, *bias = &params->bias;
    if (ahead > params->right || -ahead > params->left) return -INFINITY;
    if (mask->dtype && !load_bool(mask, view_index(mask, block_index(), head, query, key)))
        return -INFINITY;
    const float added =
        bias->dtype ? load_float(bias, view_index(bias, block_index(), head, query, key)) : 0;
    return added == -INFINITY ? added : fmaf(dot(q, k, params->width, 0), params->scale, added);
}

/* A hidden key's value may be NaN. */
DEVICE float attended(const float *logits, int32_t keys, const float *values, int32_t pitch) {
    float top = -INFINITY, sum = 0, total = 0;
    UNROLL_BY(4)
    for (int32_t key = 0; key < keys; key++)
        top = fmaxf(top, logits[key]);
    UNROLL_BY(4)
    for (int32_t key = 0; key < keys; key++) {
        const float weight = fast_exp2((logits[key] - top) * LOG2_E), value = values[key * pitch];
        sum += logits[key] == -INFINITY ? 0 : weight;
        total += logits[key] == -INFINITY ? 0 : weight * value;
    }
    return sum == 0 ? 0 : total * fast_reciprocal(sum);
}

KERNEL(KERNEL_NAME, SmallLayerParams, SMALL_LAYER_THREADS, 1) {
    enum { THIRD = SMALL_LAYER_THREADS / 3 };
    float *shared = (float *)shared_memory();
    const int32_t queries = params.staged[STAGED_INPUTS].rows,
                  keys = params.staged[STAGED_INPUTS + 1].rows;
    const int32_t embedding = params.heads * params.width, pitch = embedding | 1;
    float *q = shared + params.projected[0], *logits = shared + params.scores;
    pdl_launch_dependents();
    pdl_wait();
    if (warp_index() < STAGED_COUNT) stage(&params.staged[warp_index()], shared);
    sync_block();

    const int32_t which = thread_index() / THIRD;
    const Staged *x = &params.staged[STAGED_INPUTS + which];
    for (int32_t i = thread_index() % THIRD; i < x->rows * embedding; i += THIRD) {
        const int32_t row = small_quotient(i, embedding), column = i - row * embedding;
        shared[params.projected[which] + row * pitch + column] =
            projected(&params, shared, which, shared + x->offset + row * (x->columns | 1), column);
    }
    sync_block();

    for (int32_t i = thread_index(); i < params.heads * queries * keys; i += SMALL_LAYER_THREADS) {
        const int32_t row = small_quotient(i, keys), key = i - row * keys,
                      head = small_quotient(row, queries), query = row - head * queries;
        logits[row * (keys | 1) + key] = logit(
            &params, q + query * pitch + head * params.width,
            shared + params.projected[1] + key * pitch + head * params.width, head, query, key);
    }
    sync_block();

    for (int32_t i = thread_index(); i < queries * embedding; i += SMALL_LAYER_THREADS) {
        const int32_t query = small_quotient(i, embedding), column = i - query * embedding;
        q[query * pitch + column] =
            attended(logits + (small_quotient(column, params.width) * queries + query) * (keys | 1),
                     keys, shared + params.projected[2] + column, pitch);
    }
    sync_block();

    const int32_t outputs = params.staged[STAGED_WEIGHTS + 3].rows;
    for (int32_t i = thread_index(); i < queries * outputs; i += SMALL_LAYER_THREADS) {
        const int32_t query = small_quotient(i, outputs), column = i - query * outputs;
        store_rounded(&params.out, view_index(&params.out, block_index(), 0, query, column),
                      projected(&params, shared, 3, q + query * pitch, column));
    }
}
