/* Runs a row of any task. The including file defines TASK_LANES and value_in_lane. */
#pragma once

typedef double Real;

#include "reference/tangents.h"
#include "tasks/append.h"
#include "tasks/merge.h"

SHARED_INLINE void fill_row(const Fill *fill, int64_t number, int32_t lane) {
    const RowPlace at = place_of_row(number, fill->extent[HEAD], fill->extent[ROW]);
    const View *source = &fill->source;
    for (int64_t i = lane; i < fill->extent[COLUMN]; i += TASK_LANES)
        store_double(&fill->view, view_index(&fill->view, at.batch, at.head, at.row, i),
                     source->dtype
                         ? load_double(source, view_index(source, at.batch, at.head, at.row, i))
                         : 0);
}

SHARED_INLINE void project_row(const Projection *p, int64_t number, int32_t lane) {
    const RowPlace at = place_of_row(number, 1, p->rows);
    for (int64_t output = lane; output < p->outputs; output += TASK_LANES) {
        double sum = p->bias.dtype ? load_double(&p->bias, output * p->bias.stride[COLUMN]) : 0;
        for (int32_t i = 0; i < p->inputs; i++)
            sum += load_double(&p->x, view_index(&p->x, at.batch, 0, at.row, i)) *
                   load_double(&p->weight, view_index(&p->weight, 0, 0, output, i));
        store_double(&p->y, view_index(&p->y, at.batch, 0, at.row, output), sum);
    }
}

SHARED_INLINE void run_task_row(const Task *task, int64_t number, int32_t lane) {
    const Problem *p = &task->reference.problem;
    const Gradients *g = &task->reference.gradients;
    switch (task->kind) {
    case TASK_FILL: fill_row(&task->fill, number, lane); break;
    case TASK_PROJECT: project_row(&task->projection, number, lane); break;
    case TASK_MERGE: merge_row(&task->merge, number, lane); break;
    case TASK_APPEND: append_row(&task->append, number, lane); break;
    case TASK_ATTEND: attend_row(p, number, lane); break;
    case TASK_QUERY_GRADIENT: query_gradient(p, g, number, lane); break;
    case TASK_KEY_GRADIENT: key_gradient(p, g, number, lane); break;
    case TASK_BIAS_GRADIENT: bias_gradient(p, g, number, lane); break;
    case TASK_SINK_GRADIENT: sink_gradient(p, g, (int32_t)number, lane); break;
    case TASK_TANGENT: row_tangent(p, g, number, lane); break;
    }
}
