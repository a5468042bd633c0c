/* Runs a row of any task. The including file defines TASK_LANES. */
#ifndef RAPT_TASKS_RUN_H
#define RAPT_TASKS_RUN_H

#include "reference/gradients.h"
#include "tasks/append.h"
#include "tasks/merge.h"

SHARED_INLINE void zero_row(const Fill *fill, int64_t number, int32_t lane) {
    const RowPlace at = place_of_row(number, fill->extent[HEAD], fill->extent[ROW]);
    for (int64_t i = lane; i < fill->extent[COLUMN]; i += TASK_LANES)
        store_float(&fill->view, view_index(&fill->view, at.batch, at.head, at.row, i), 0);
}

SHARED_INLINE void run_task_row(const Task *task, int64_t number, int32_t lane) {
    const Problem *p = &task->reference.problem;
    const Gradients *g = &task->reference.gradients;
    switch (task->kind) {
    case TASK_ZERO: zero_row(&task->fill, number, lane); break;
    case TASK_MERGE: merge_row(&task->merge, number, lane); break;
    case TASK_APPEND: append_row(&task->append, number, lane); break;
    case TASK_QUERY_GRADIENT: query_gradient(p, g, number, lane); break;
    case TASK_KEY_GRADIENT: key_gradient(p, g, number, lane); break;
    case TASK_BIAS_GRADIENT: bias_gradient(p, g, number, lane); break;
    case TASK_SINK_GRADIENT: sink_gradient(p, g, (int32_t)number, lane); break;
    }
}

#endif
