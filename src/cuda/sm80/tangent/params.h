/* What the mma tangent kernel and its plan share. */
#pragma once

#include "cuda/common/tangent_params.h"

/* A kernel of this width takes any other, in column slices. */
enum { SLICED_WIDTH = 128 };

SHARED_INLINE int32_t count_column_slices(const Problem *p) {
    return max_i32((p->v_width + SLICED_WIDTH - 1) / SLICED_WIDTH, 1);
}

/* Q, K and V, their tangents, and a WorkTile. */
#define TANGENT_SHARED_BYTES(element_bytes, width, rows, keys) \
    (2 * (element_bytes) * (width) * ((rows) + 2 * (keys)) + sizeof(Vector) * 4)
