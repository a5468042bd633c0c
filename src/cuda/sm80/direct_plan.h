/* Host work that the two direct families share. Each offers the geometries that fit. */
#pragma once

#include "cuda/common/costs.h"
#include "cuda/sm80/direct_params.h"
#include "cuda/support/repack.h"
#include "cuda/support/tiling.h"

#define DIRECT_FEATURES (FEATURE_MASK | FEATURE_BIAS | FEATURE_DROPOUT | FEATURE_ANY_SCALE)

const char *rapt_direct_refusal(const Request *request);

/* Has the fields that follow from the widths. */
Geometry rapt_start_geometry(const Problem *problem, const Variant *variant);

/* Copies the inputs up to `last_input` that the kernels cannot read. */
DirectParams rapt_direct_params(Plan *plan, const Request *request, const Geometry *geometry,
                                int32_t last_input);
void rapt_bind_direct(const Run *run, DirectParams *params);

/* What the mean block does: in all its warps, and one thing after another. */
typedef struct BlockEffort {
    Effort all, serial;
    double longest; /* the longest block takes so many times as long */
    int32_t shared_bytes;
} BlockEffort;

double rapt_direct_time(const DirectCosts *costs, const Request *request, const Variant *variant,
                        const Geometry *geometry, const BlockEffort *effort);

/* Other families then win any long call, which is not worth costing here. */
static inline bool has_fast_tiles(const Problem *p) {
    return p->q.dtype != RAPT_FLOAT32 && max_i32(p->qk_width, p->v_width) <= 256;
}

static inline int32_t most_warps(const Variant *variant) { return variant->rows / WARP_ROWS; }
static inline int32_t count_pair_rows(const Problem *p) { return p->q_len * p->group; }

/* The fewest of at most `most` that share out the work as well. */
static inline int32_t count_even_shares(int64_t work, int32_t most) {
    return (int32_t)ceil_div(work, ceil_div(work, most));
}

/* On one multiprocessor. The system takes 1 KB of shared memory for each. */
static inline int32_t count_resident_blocks(const Device *device, const Variant *v,
                                            const Geometry *g, int32_t shared_bytes) {
    return min_i32(most_warps(v) / g->warps, (device->shared_bytes + 1024) / (shared_bytes + 1024));
}

static inline int64_t count_blocks(const Problem *p, const Geometry *g) {
    return (int64_t)p->batch * p->kv_heads * g->row_splits * g->key_splits;
}

/* Of 16 columns, in the products over so many. */
static inline double count_column_blocks(int32_t width) {
    return (double)round_up(width, COLUMN_GRAIN) / 16;
}
