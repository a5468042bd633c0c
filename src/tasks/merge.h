/* rapt_merge, a query row at a time. */
#pragma once

#include "core/task.h"

/* +inf is flash-attn's mark of an empty row. */
SHARED_INLINE float part_lse(const Merge *m, int32_t part, RowPlace at) {
    const float lse = row_value(&m->lses[part], at.batch, at.head, at.row);
    return lse == INFINITY ? -INFINITY : lse;
}

SHARED_INLINE float part_share(float lse, float top) {
    return lse == -INFINITY ? 0 : expf(lse - top);
}

SHARED_INLINE void store_merged_lse(const Merge *m, RowPlace at, float top, float sum) {
    store_float(&m->lse, view_index(&m->lse, at.batch, at.head, at.row, 0), top + logf(sum));
}

SHARED_INLINE void merge_row(const Merge *m, int64_t number, int32_t lane) {
    const RowPlace at = place_of_row(number, m->extent[HEAD], m->extent[ROW]);
    float shares[RAPT_MAX_MERGE_PARTS], top = -INFINITY, sum = 0;
    for (int32_t i = 0; i < m->count; i++)
        top = fmaxf(top, part_lse(m, i, at));
    for (int32_t i = 0; i < m->count; i++) {
        shares[i] = part_share(part_lse(m, i, at), top);
        sum += shares[i];
    }
    for (int32_t column = lane; column < m->extent[COLUMN]; column += TASK_LANES) {
        double whole = 0;
        for (int32_t i = 0; i < m->count; i++)
            if (shares[i] != 0)
                whole += shares[i] / sum *
                         load_double(&m->outs[i],
                                     view_index(&m->outs[i], at.batch, at.head, at.row, column));
        store_double(&m->out, view_index(&m->out, at.batch, at.head, at.row, column), whole);
    }
    if (lane == 0) store_merged_lse(m, at, top, sum);
}
