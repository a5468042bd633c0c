/* rapt_merge, a query row at a time. */
#pragma once

#include "core/task.h"

SHARED_INLINE void merge_row(const Merge *m, int64_t number, int32_t lane) {
    const RowPlace at = place_of_row(number, m->extent[HEAD], m->extent[ROW]);
    float shares[RAPT_MAX_MERGE_PARTS], top = -INFINITY, sum = 0;
    for (int32_t i = 0; i < m->count; i++) {
        shares[i] = row_value(&m->lses[i], at.batch, at.head, at.row);
        if (shares[i] == INFINITY) shares[i] = -INFINITY; /* flash-attn's mark of an empty row */
        top = fmaxf(top, shares[i]);
    }
    for (int32_t i = 0; i < m->count; i++) {
        shares[i] = shares[i] == -INFINITY ? 0 : expf(shares[i] - top);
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
    if (lane == 0)
        store_float(&m->lse, view_index(&m->lse, at.batch, at.head, at.row, 0), top + logf(sum));
}
