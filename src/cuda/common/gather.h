/* Reads a row in any layout into vectors. */
#pragma once

#include "cuda/runtime/types.h"

/* From the element at `first` on, of which `count` exist; the rest are 0. Unless `as_floats`, the
 * view has 16-bit elements, which keep their bits. */
DEVICE Vector gather_vector(const View *view, int64_t first, int32_t count, bool as_floats) {
    const int64_t step = opaque(view->stride[COLUMN]);
    const bool wide = as_floats && view->dtype == RAPT_FLOAT32;
    Vector vector = {{0}};
    UNROLL
    for (int32_t i = 0; i < (as_floats ? 4 : 8); i++, first += step) {
        const uint32_t bits = i >= count ? 0
                              : wide     ? ((const uint32_t *)view->data)[first]
                                         : ((const uint16_t *)view->data)[first];
        if (!as_floats)
            vector.word[i / 2] |= bits << i % 2 * 16;
        else
            vector.word[i] = wide ? bits
                             : view->dtype == RAPT_FLOAT16
                                 ? bits_of_float(widen_f16((uint16_t)bits))
                                 : bits << 16;
    }
    return vector;
}
