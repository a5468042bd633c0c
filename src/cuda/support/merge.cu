/* rapt_merge in fp32. A row has count_merge_lanes threads, whose columns interleave. */
#include "cuda/common/lanes.h"
#include "cuda/common/row_total.h"

#define TASK_LANES 1
#include "tasks/merge.h"

/* The dtype is tested outside the loops, so that all the loads are in flight at once. */
DEVICE void load_columns(float *x, const View *view, RowPlace at, const int32_t *columns) {
    const int64_t row = view_index(view, at.batch, at.head, at.row, 0);
    if (view->dtype == RAPT_FLOAT32) {
        UNROLL
        for (int32_t i = 0; i < MERGED_COLUMNS; i++)
            x[i] = ((const float *)view->data)[row + columns[i] * view->stride[COLUMN]];
        return;
    }
    UNROLL
    for (int32_t i = 0; i < MERGED_COLUMNS; i++) {
        const uint16_t bits =
            ((const uint16_t *)view->data)[row + columns[i] * view->stride[COLUMN]];
        x[i] = view->dtype == RAPT_FLOAT16 ? widen_f16(bits) : float_from_bf16(bits);
    }
}

KERNEL(KERNEL_NAME, Merge, WARPGROUP, 8) {
    const Merge *m = &params;
    const int32_t width = m->extent[COLUMN], lanes = count_merge_lanes(m);
    const uint32_t own = (uint32_t)block_index() * WARPGROUP + thread_index(), row = own / lanes,
                   pair = row / m->extent[ROW];
    const int32_t lane = (int32_t)(own % lanes);
    const RowPlace at = {(int32_t)(pair / m->extent[HEAD]), (int32_t)(pair % m->extent[HEAD]),
                         (int32_t)(row % m->extent[ROW])};
    int32_t columns[MERGED_COLUMNS]; /* those past the end repeat the last */
    UNROLL
    for (int32_t i = 0; i < MERGED_COLUMNS; i++)
        columns[i] = min_i32(lane + i * lanes, width - 1);
    pdl_wait();
    pdl_launch_dependents();
    if (at.batch >= m->extent[BATCH]) return;
    float top = -INFINITY, sum = 0, whole[MERGED_COLUMNS] = {0};
    UNROLL_BY(2)
    for (int32_t part = 0; part < m->count; part++)
        top = fmaxf(top, part_lse(m, part, at));
    NO_UNROLL
    for (int32_t part = 0; part < m->count; part++) {
        float x[MERGED_COLUMNS];
        load_columns(x, &m->outs[part], at, columns);
        const float share = part_share(part_lse(m, part, at), top);
        sum += share;
        UNROLL
        for (int32_t i = 0; i < MERGED_COLUMNS; i++)
            if (share != 0) whole[i] = fmaf(x[i], share, whole[i]);
    }
    UNROLL
    for (int32_t i = 0; i < MERGED_COLUMNS; i++)
        if (lane + i * lanes < width)
            store_rounded(&m->out, view_index(&m->out, at.batch, at.head, at.row, columns[i]),
                          sum == 0 ? 0 : whole[i] / sum);
    if (lane == 0) store_merged_lse(m, at, top, sum);
}
