/* The one matrix product of the CPU kernels. Its vectors run along a panel: up to PANEL query rows,
 * stored transposed, so that K and V are read as they lie and a softmax needs no sum across lanes.
 */
#pragma once

#include "cpu/simd/vectors.h"

enum { PANEL = PANEL_VECTORS * LANES, MAX_GROUP = 8, CACHE_LINE = 64 };

/* One element of each row of a panel. */
typedef Floats Line[PANEL_VECTORS];

/* Cache lines to fetch while products run. One at a time, they never fill the queue of misses. */
typedef struct Lookahead {
    const char **next, **end;
} Lookahead;

SIMD void look_ahead(Lookahead *ahead, int32_t lines) {
    for (; lines && ahead->next < ahead->end; lines--)
        __builtin_prefetch(*ahead->next++, 0, 2);
}

/* out[n] = out[n] * decay + the sum over k < depth of scalars[n, k] * lines[k]. Without `decay`
 * the old values are not read. Up to 7 lines past `count` are computed too. */
typedef struct Product {
    Line *out;
    const Line *lines;
    const float *scalars;
    int64_t out_stride, depth_stride; /* of the scalars; one of them is 1 */
    int32_t count, depth, vectors;
    const Floats *decay;
    Lookahead *ahead;
} Product;

SIMD void multiply_step(Floats (*sums)[PANEL_VECTORS], const Line *line, const float *scalars,
                        int64_t out_stride, int32_t group, int32_t vectors) {
    UNROLL
    for (int32_t n = 0; n < group; n++) {
        const Floats scalar = splat(scalars[n * out_stride]);
        UNROLL
        for (int32_t v = 0; v < vectors; v++)
            sums[n][v] = multiply_add(scalar, (*line)[v], sums[n][v]);
    }
}

SIMD void multiply_group(const Product *p, int32_t first, int32_t group, int32_t vectors,
                         bool along_depth) {
    Floats sums[MAX_GROUP][PANEL_VECTORS];
    UNROLL
    for (int32_t n = 0; n < group; n++) {
        UNROLL
        for (int32_t v = 0; v < vectors; v++)
            sums[n][v] = splat(0);
    }
    const int64_t out_stride = along_depth ? p->out_stride : 1,
                  depth_stride = along_depth ? 1 : p->depth_stride;
    const float *scalars = p->scalars + first * out_stride;
    const Line *line = p->lines, *end = line + p->depth;
    if (p->ahead) {
        const char **next = p->ahead->next,
                   **last = next + min_i64(p->ahead->end - next, p->depth / 2);
        for (; next < last; next++, line += 2, scalars += 2 * depth_stride) {
            __builtin_prefetch(*next, 0, 2);
            multiply_step(sums, line, scalars, out_stride, group, vectors);
            multiply_step(sums, line + 1, scalars + depth_stride, out_stride, group, vectors);
        }
        p->ahead->next = next;
    }
    UNROLL_TWICE
    for (; line < end; line++, scalars += depth_stride)
        multiply_step(sums, line, scalars, out_stride, group, vectors);
    Line *out = p->out + first;
    const Floats *decay = p->decay;
    UNROLL
    for (int32_t n = 0; n < group; n++) {
        UNROLL
        for (int32_t v = 0; v < vectors; v++)
            out[n][v] = decay ? multiply_add(out[n][v], decay[v], sums[n][v]) : sums[n][v];
    }
}

SIMD void multiply_vectors(const Product *p, int32_t vectors, bool along_depth) {
    for (int32_t first = 0; first < p->count;) {
        const int32_t left = p->count - first;
        const int32_t group = vectors == 1 ? MAX_GROUP : left <= 4 || left == 8 ? 4 : 6;
        if (group == 4)
            multiply_group(p, first, 4, vectors, along_depth);
        else
            multiply_group(p, first, vectors == 1 ? MAX_GROUP : 6, vectors, along_depth);
        first += group;
    }
}

static __attribute__((noinline, unused)) void multiply(const Product *p) {
    UNROLL
    for (int32_t vectors = 1; vectors <= PANEL_VECTORS; vectors++)
        if (p->vectors == vectors && p->out_stride == 1)
            multiply_vectors(p, vectors, false);
        else if (p->vectors == vectors)
            multiply_vectors(p, vectors, true);
}
