/* What the mma tangent kernel and its plan share. */
#pragma once

#include "cuda/common/tangent_params.h"

/* A kernel whose rows have this many bytes takes any width, in column slices. */
enum { SLICED_ROW_BYTES = 512 };

SHARED_INLINE int32_t count_column_slices(const Problem *p, int32_t slice_width) {
    return max_i32((p->v_width + slice_width - 1) / slice_width, 1);
}

/* Q, K and V, their tangents, and a WorkTile. */
#define TANGENT_SHARED_BYTES(element_bytes, width, rows, keys) \
    (2 * (element_bytes) * (width) * ((rows) + 2 * (keys)) + sizeof(Vector) * 4)
