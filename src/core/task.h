/* Simple jobs that are written once for both devices. A task is a number of independent rows, each
 * shared by TASK_LANES lanes: a warp on a GPU, and one thread on the host. */
#pragma once

#include "core/gradients.h"

/* `source` may broadcast. Without it, the view is zeroed. */
typedef struct Fill {
    View view, source;
    int32_t extent[4];
} Fill;

/* y = x weight^T + bias. x and y are (batch, 1, rows, columns); the weight's rows are its ROW. */
typedef struct Projection {
    View x, weight, bias, y;
    int32_t batch, rows, inputs, outputs;
} Projection;

typedef struct Merge {
    View outs[RAPT_MAX_MERGE_PARTS], lses[RAPT_MAX_MERGE_PARTS], out, lse;
    int32_t count, extent[4];
} Merge;

/* `cache` has the new tokens as its queries, and the caches as k and v. */
typedef struct Append {
    Problem cache;
    View k, v, cos, sin, new_lengths;
    int32_t positions, pairs; /* of the rotary tables */
    bool interleaved;
} Append;

SHARED_INLINE int32_t heads_to_append(const Problem *p) {
    return 2 * p->kv_heads + (p->q.dtype ? p->heads : 0);
}

typedef struct Reference {
    Problem problem;
    Gradients gradients;
} Reference;

typedef enum TaskKind {
    TASK_FILL,
    TASK_PROJECT,
    TASK_MERGE,
    TASK_APPEND,
    TASK_ATTEND,
    TASK_QUERY_GRADIENT,
    TASK_KEY_GRADIENT,
    TASK_BIAS_GRADIENT,
    TASK_SINK_GRADIENT,
} TaskKind;

typedef struct Task {
    TaskKind kind;
    int64_t rows;
    union {
        Fill fill;
        Projection projection;
        Merge merge;
        Append append;
        Reference reference;
    };
} Task;

typedef struct RowPlace {
    int32_t batch, head, row;
} RowPlace;

SHARED_INLINE RowPlace place_of_row(int64_t number, int32_t heads, int32_t rows) {
    const RowPlace place = {(int32_t)(number / rows / heads), (int32_t)(number / rows % heads),
                            (int32_t)(number % rows)};
    return place;
}
