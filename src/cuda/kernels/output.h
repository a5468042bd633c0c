/* Writes a thread's two finished rows straight from its registers. */
#ifndef RAPT_KERNELS_OUTPUT_H
#define RAPT_KERNELS_OUTPUT_H

#include "cuda/kernels/row_total.h"
#include "cuda/kernels/softmax.h"

typedef struct FourElements {
    alignas(8) uint32_t pair[2];
} FourElements;

DEVICE bool takes_four_elements(const Problem *p) {
    const int64_t *stride = p->out.stride;
    return p->out.dtype == ELEMENT_DTYPE && stride[COLUMN] == 1 &&
           ((uintptr_t)p->out.data / 2 | stride[BATCH] | stride[HEAD] | stride[ROW] | p->v_width) %
                   4 ==
               0;
}

/* Neighbouring lanes swap pairs, so that a quad's stores fill a 32-byte sector. */
DEVICE void store_row_in_fours(uint16_t *out, int32_t width, const float *values, int32_t row,
                               float factor, bool empty) {
    const bool odd = thread_index() % 2;
    const int32_t first = odd * 8 + (thread_index() & 2) * 2;
    UNROLL
    for (int32_t column = 0; column < V_WIDTH; column += 16) {
        const float *own = values + column / 2 + 2 * row;
        const uint32_t left = empty ? 0 : pack_elements(own[0] * factor, own[1] * factor);
        const uint32_t right = empty ? 0 : pack_elements(own[4] * factor, own[5] * factor);
        const uint32_t swapped = shuffle_xor(odd ? left : right, 1);
        const FourElements four = {{odd ? swapped : left, odd ? right : swapped}};
        if (column < width - first) *(FourElements *)(out + first + column) = four;
    }
}

DEVICE void store_row_anyhow(const View *out, int64_t index, int32_t width, const float *values,
                             int32_t row, float factor, bool empty) {
    index += quad_column() * out->stride[COLUMN];
    UNROLL
    for (int32_t i = 2 * row; i < VALUE_COUNT; i += i % 2 * 2 + 1) {
        if (column_of(i) >= width - quad_column()) break;
        const float x = empty ? 0 : values[i] * factor;
        if (out->dtype == RAPT_FLOAT32)
            ((float *)out->data)[index] = x;
        else
            ((uint16_t *)out->data)[index] = (uint16_t)pack_elements(x, 0);
        index += (i % 2 ? 7 : 1) * out->stride[COLUMN];
    }
}

/* An empty row's values may hold anything, even NaN. */
DEVICE void store_row(const Problem *p, const Sequence *sequence, Row query, const float *values,
                      int32_t row, const Totals *totals, float unit) {
    const float sum = quad_sum(totals->sum[row]);
    const Normaliser normaliser = normalise(p, query.head, totals->maximum[row] * unit, sum);
    const int32_t batch = sequence->q_batch, position = sequence->q_start + query.position;
    const int64_t index = view_index(&p->out, batch, query.head, position, 0);
    const int32_t width = query.real ? p->v_width : 0;
    if (takes_four_elements(p))
        store_row_in_fours((uint16_t *)p->out.data + index, width, values, row, normaliser.factor,
                           sum == 0);
    else
        store_row_anyhow(&p->out, index, width, values, row, normaliser.factor, sum == 0);
    if (p->lse.dtype && query.real && quad_column() == 0)
        ((float *)p->lse.data)[view_index(&p->lse, batch, query.head, position, 0)] =
            normaliser.lse;
}

#endif
