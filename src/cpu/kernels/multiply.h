/* The one matrix product of the CPU kernels. Its vectors run along a panel: up to PANEL query rows,
 * stored transposed, so that K and V are read as they lie and a softmax needs no sum across lanes.
 */
#ifndef RAPT_CPU_KERNELS_MULTIPLY_H
#define RAPT_CPU_KERNELS_MULTIPLY_H

#include "cpu/simd/vectors.h"

enum { PANEL = PANEL_VECTORS * LANES, MAX_GROUP = 8, CACHE_LINE = 64 };

/* One element of each row of a panel. */
typedef Floats Line[PANEL_VECTORS];

/* Rows of memory to fetch bit by bit while a product runs. */
typedef struct Lookahead {
    const char **rows;
    int32_t count, row_bytes;
    int32_t rows_per_call;
} Lookahead;

SIMD void look_ahead(Lookahead *ahead) {
    for (int32_t i = 0; ahead && i < ahead->rows_per_call && ahead->count; i++, ahead->count--) {
        const char *row = *ahead->rows++;
        for (int32_t byte = 0; byte < ahead->row_bytes; byte += CACHE_LINE)
            __builtin_prefetch(row + byte, 0, 2);
    }
}

/* out[n] = out[n] * decay + the sum over k < depth of scalars[n, k] * lines[k]. Without `decay`
 * the old values are not read. Up to 7 lines past `count` are computed too. */
typedef struct Product {
    Line *out;
    const Line *lines;
    const float *scalars;
    int64_t out_stride, depth_stride; /* of the scalars */
    int32_t count, depth, vectors;
    const Floats *decay;
    Lookahead *ahead;
} Product;

SIMD void multiply_group(const Product *p, int32_t first, int32_t group, int32_t vectors) {
    Floats sums[MAX_GROUP][PANEL_VECTORS];
    UNROLL
    for (int32_t n = 0; n < group; n++) {
        UNROLL
        for (int32_t v = 0; v < vectors; v++)
            sums[n][v] = splat(0);
    }
    const int64_t out_stride = p->out_stride, depth_stride = p->depth_stride;
    const float *scalars = p->scalars + first * out_stride;
    UNROLL_TWICE
    for (const Line *line = p->lines, *end = line + p->depth; line < end; line++) {
        UNROLL
        for (int32_t n = 0; n < group; n++) {
            const Floats scalar = splat(scalars[n * out_stride]);
            UNROLL
            for (int32_t v = 0; v < vectors; v++)
                sums[n][v] = multiply_add(scalar, (*line)[v], sums[n][v]);
        }
        scalars += depth_stride;
    }
    Line *out = p->out + first;
    const Floats *decay = p->decay;
    UNROLL
    for (int32_t n = 0; n < group; n++) {
        UNROLL
        for (int32_t v = 0; v < vectors; v++)
            out[n][v] = decay ? multiply_add(out[n][v], decay[v], sums[n][v]) : sums[n][v];
    }
}

SIMD void multiply_vectors(const Product *p, int32_t vectors) {
    for (int32_t first = 0; first < p->count;) {
        const int32_t left = p->count - first;
        const int32_t group = vectors == 1 ? MAX_GROUP : left <= 4 || left == 8 ? 4 : 6;
        look_ahead(p->ahead);
        if (group == 4)
            multiply_group(p, first, 4, vectors);
        else
            multiply_group(p, first, vectors == 1 ? MAX_GROUP : 6, vectors);
        first += group;
    }
}

static __attribute__((noinline, unused)) void multiply(const Product *p) {
    UNROLL
    for (int32_t vectors = 1; vectors <= PANEL_VECTORS; vectors++)
        if (p->vectors == vectors) multiply_vectors(p, vectors);
}

#endif
