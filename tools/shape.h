/* A line of the files that measure_costs and fit_costs read. */
#pragma once

#include "core/attention.h"
#include <stdio.h>
#include <stdlib.h>

enum { LINE_BYTES = 16384 };

typedef struct Shape {
    int64_t batch, heads, kv_heads, queries, keys, width, element_bytes, causal, overlay, backward;
} Shape;

enum { KEY_MASK = 1, FULL_BIAS };

/* Returns the rest of the line. */
static inline char *read_shape(char *line, Shape *shape) {
    int64_t numbers[sizeof *shape / sizeof(int64_t)];
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++)
        numbers[i] = strtol(line, &line, 10);
    memcpy(shape, numbers, sizeof numbers);
    return line;
}

/* Without data. Queries and keys are token-major, as models have them. */
static inline Arguments arguments_of(Shape s, int32_t device) {
    const int32_t dtype = s.element_bytes == 4 ? RAPT_FLOAT32 : RAPT_BFLOAT16;
    const int64_t token = s.heads * s.width, key = s.kv_heads * s.width;
    const rapt_tensor q = {NULL,
                           dtype,
                           4,
                           {s.batch, s.heads, s.queries, s.width},
                           {s.queries * token, s.width, token, 1}};
    const rapt_tensor k = {
        NULL, dtype, 4, {s.batch, s.kv_heads, s.keys, s.width}, {s.keys * key, s.width, key, 1}};
    Arguments a = {{sizeof a.args, device, .q = q, k, k, q,
                    .causal = s.causal ? RAPT_CAUSAL_BOTTOM_RIGHT : 0}};
    if (s.overlay == KEY_MASK)
        a.args.mask = (rapt_tensor){NULL, RAPT_BOOL, 4, {s.batch, 1, 1, s.keys}, {s.keys, 0, 0, 1}};
    if (s.overlay == FULL_BIAS)
        a.args.bias = (rapt_tensor){
            NULL, dtype, 3, {s.heads, s.queries, s.keys}, {s.queries * s.keys, s.keys, 1}};
    if (!s.backward) return a;
    a.args.lse = (rapt_tensor){
        NULL, RAPT_FLOAT32, 3, {s.batch, s.heads, s.queries}, {s.heads * s.queries, s.queries, 1}};
    a.gradients = (rapt_gradient_args){sizeof a.gradients, .d_out = q, .d_q = q, k, k};
    return a;
}

/* Tells a variant's candidates apart, whatever number of splits the constants give them. */
static inline int32_t way_of(const Candidate *c) { return 2 * c->geometry + (c->splits != 1); }
