/* Writes a thread's two finished rows straight from its registers. */
#pragma once

#include "cuda/common/row_total.h"
#include "cuda/common/softmax.h"

/* Where warps share the keys of the same rows, one merges what the others leave in shared memory.
 * `totals` has each row's maximum and sum. A thread's SUM_PAIRS lie `stride` apart. */
DEVICE void leave_sums(FloatPair *own, int32_t stride, const float *values,
                       const FloatPair *totals) {
    UNROLL
    for (int32_t i = 0; i < VALUE_COUNT; i += 2) {
        const FloatPair pair = {{values[i], values[i + 1]}};
        own[(2 + i / 2) * stride] = pair;
    }
    own[0] = totals[0];
    own[stride] = totals[1];
}

DEVICE void merge_sums(float *values, FloatPair *totals, const FloatPair *left, int32_t stride,
                       float log2_unit) {
    float own_share[2], left_share[2];
    UNROLL
    for (int32_t row = 0; row < 2; row++) {
        const FloatPair other = left[row * stride];
        float *total = totals[row].value;
        const float maximum = fmaxf(total[0], other.value[0]);
        own_share[row] = share_of(total[0], maximum, log2_unit);
        left_share[row] = share_of(other.value[0], maximum, log2_unit);
        total[0] = maximum;
        total[1] = fmaf(other.value[1], left_share[row], total[1] * own_share[row]);
    }
    UNROLL
    for (int32_t i = 0; i < VALUE_COUNT; i++)
        values[i] = fmaf(left[(2 + i / 2) * stride].value[i % 2], left_share[row_of(i)],
                         values[i] * own_share[row_of(i)]);
}

/* Where a thread's row goes. Its values are multiplied by `factor`, or are zeros if it is `empty`:
 * they may then hold anything, even NaN. */
typedef struct Destination {
    const View *view;
    int64_t index;
    int32_t width; /* 0 if the row is not real */
    float factor;
    bool empty;
} Destination;

#if ELEMENT_BYTES == 2
/* Neighbouring lanes swap pairs, so that a quad's stores fill a 32-byte sector. */
DEVICE void store_in_fours(Destination to, const float *values, int32_t count, int32_t row) {
    const bool odd = thread_index() % 2;
    const int32_t first = odd * 8 + (thread_index() & 2) * 2;
    Element *out = (Element *)to.view->data + to.index + first;
    UNROLL
    for (int32_t column = 0; column < 2 * count; column += 16) {
        const float *own = values + column / 2 + 2 * row;
        const uint32_t left = to.empty ? 0 : pack_elements(own[0] * to.factor, own[1] * to.factor);
        const uint32_t right = to.empty ? 0 : pack_elements(own[4] * to.factor, own[5] * to.factor);
        const uint32_t swapped = shuffle_xor(odd ? left : right, 1);
        const FourElements four = {{odd ? swapped : left, odd ? right : swapped}};
        if (column < to.width - first) *(FourElements *)(out + column) = four;
    }
}
#endif

DEVICE bool takes_float_pairs(const View *view, int32_t width) {
    const int64_t *stride = view->stride;
    return view->dtype == RAPT_FLOAT32 && stride[COLUMN] == 1 &&
           ((uintptr_t)view->data / 4 | stride[BATCH] | stride[HEAD] | stride[ROW] | width) % 2 ==
               0;
}

DEVICE void store_in_pairs(Destination to, const float *values, int32_t count, int32_t row) {
    float *out = (float *)to.view->data + to.index + quad_column();
    UNROLL
    for (int32_t i = 2 * row; i < count; i += 4) {
        const FloatPair pair = {
            {to.empty ? 0 : values[i] * to.factor, to.empty ? 0 : values[i + 1] * to.factor}};
        if (column_of(i) < to.width - quad_column()) *(FloatPair *)(out + column_of(i)) = pair;
    }
}

/* `width` is the same for the whole warp. */
DEVICE void store_values(Destination to, int32_t width, const float *values, int32_t count,
                         int32_t row) {
#if ELEMENT_BYTES == 2
    if (takes_four_elements(to.view, width)) {
        store_in_fours(to, values, count, row);
        return;
    }
#else
    if (takes_float_pairs(to.view, width)) {
        store_in_pairs(to, values, count, row);
        return;
    }
#endif
    const int64_t stride = opaque(to.view->stride[COLUMN]);
    int64_t index = to.index + quad_column() * stride;
    UNROLL
    for (int32_t i = 2 * row; i < count; i += i % 2 * 2 + 1) {
        if (column_of(i) >= to.width - quad_column()) break;
        const float x = to.empty ? 0 : values[i] * to.factor;
        if (to.view->dtype == RAPT_FLOAT32)
            ((float *)to.view->data)[index] = x;
        else
            ((Element *)to.view->data)[index] = element_from_float(x);
        index += (i % 2 ? 7 : 1) * stride;
    }
}

/* The same for gradients, which go to floats in any kernel that is split. */
DEVICE void store_gradient(Destination to, int32_t width, const float *values, int32_t count,
                           int32_t row) {
    if (ELEMENT_BYTES == 2 && takes_float_pairs(to.view, width))
        store_in_pairs(to, values, count, row);
    else
        store_values(to, width, values, count, row);
}

/* The values are the row's from `first_column` on. */
DEVICE void store_row(const Problem *p, const Sequence *sequence, Row query, int32_t first_column,
                      const float *values, int32_t row, FloatPair maximum_and_sum, float unit) {
    const float maximum = maximum_and_sum.value[0], sum = maximum_and_sum.value[1];
    const Normaliser total = normalise(p, query.head, rounded_product(maximum, unit), sum);
    const int64_t index = view_index(&p->out, sequence->q_batch, query.head,
                                     sequence->q_start + query.position, first_column);
    const Destination to = {&p->out, index, query.real ? p->v_width - first_column : 0,
                            total.factor, sum == 0};
    store_values(to, p->v_width, values, VALUE_COUNT, row);
    if (query.real && quad_column() == 0 && first_column == 0)
        store_lse(p, sequence, query.head, query.position, total);
}
