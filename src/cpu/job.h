/* What the CPU backend hands to the kernels of an instruction set. */
#pragma once

#include "core/device.h"
#include <stdatomic.h>

enum { MAX_TILE_ROWS = 256, MOST_TOGETHER = 4, MOST_NARROW_ROWS = 16 };

/* An item is one split of the keys of one tile. A tile's rows are `positions` queries of `pack`
 * heads that share a K/V head, with the heads innermost. */
typedef struct Tiling {
    int32_t positions, pack;
    int32_t packs; /* in a group */
    int32_t splits;
    /* K/V heads, of one panel each, that an item takes side by side, as their keys interleave. */
    int32_t together;
    int64_t slots, tiles;
} Tiling;

/* Heads may keep different blocks, so each has its own tiles once it can fill them. */
static inline int32_t heads_per_tile(const Problem *p, int32_t tile_rows) {
    return p->block_mask.dtype && p->q_len >= 64 ? 1 : min_i32(p->group, tile_rows);
}

static inline int32_t rows_held(const Tiling *tiling, int32_t panel_rows) {
    return tiling->together > 1 ? tiling->together * panel_rows : tiling->positions * tiling->pack;
}

/* A row's maximum and sum, and then its summed values as whole vectors. */
static inline int64_t partial_floats(const Problem *p) { return 2 + round_up(p->v_width, 16); }

typedef struct Job {
    const Problem *problem;
    Tiling tiling;
    char *scratch; /* for each worker */
    int64_t scratch_bytes;
    float *partials; /* with splits: (tiles, splits, rows, partial_floats) */
    _Atomic int64_t next_item;
} Job;

/* An item is one of `parts` shares of the queries of a run of sequences and K/V heads. Only runs
 * of 1 are shared. */
typedef struct GradientJob {
    const Problem *problem;
    const Gradients *gradients;
    int32_t sequence_run, head_run, parts, workers;
    int64_t items;
    char *scratch; /* for each worker */
    int64_t scratch_bytes;
    void *joined_sums;             /* of d_k and d_v, for each run that has parts */
    _Atomic int32_t *joined_parts; /* for each run */
    _Atomic int64_t next_item;
} GradientJob;

typedef struct GradientKernels {
    int32_t tile_rows;
    int64_t (*scratch_bytes)(const Problem *);
    int64_t (*key_sum_bytes)(const Problem *);
    rapt_task differentiate; /* takes items of a GradientJob until none is left */
} GradientKernels;

/* Its tiles are never split. */
typedef struct TangentJob {
    Problem problem, tangents;
    Tiling tiling;
    char *scratch; /* for each worker */
    int64_t scratch_bytes;
    _Atomic int64_t next_tile;
} TangentJob;

typedef struct TangentKernels {
    int64_t (*scratch_bytes)(const Problem *, int32_t tile_rows);
    rapt_task push_forward; /* takes tiles of a TangentJob until none is left */
} TangentKernels;

enum { PROJECTION_ROWS = 192, PROJECTION_OUTPUTS = 96, PROJECTION_SCRATCH_BYTES = 320 << 10 };

/* An item is PROJECTION_ROWS by PROJECTION_OUTPUTS of the result. */
typedef struct ProjectionJob {
    const Projection *projection;
    char *scratch; /* for each worker */
    int64_t items;
    _Atomic int64_t next_item;
} ProjectionJob;

/* Each worker takes an equal share of the tokens. */
typedef struct AppendJob {
    const Append *append;
    int32_t workers;
} AppendJob;

/* In a file that is compiled for each instruction set, names one of its tables. */
#define KERNELS__(set, table) rapt_##set##_##table
#define KERNELS_(set, table) KERNELS__(set, table)
#define KERNELS(table) KERNELS_(INSTRUCTION_SET, table)

typedef struct CpuKernels {
    const char *name;
    bool bf16_only;
    int32_t panel_rows, tile_keys;
    int64_t (*scratch_bytes)(const Problem *, int32_t tile_rows);
    rapt_task attend;                 /* takes items of a Job until none is left */
    rapt_task merge;                  /* likewise takes the rows of its partials */
    const GradientKernels *gradients; /* NULL if bf16_only, like the rest */
    rapt_task project;                /* takes items of a ProjectionJob */
    rapt_task append;                 /* takes its share of an AppendJob */
    const TangentKernels *tangents;
} CpuKernels;

extern const CpuKernels rapt_scalar_kernels, rapt_avx2_kernels, rapt_avx512_kernels,
    rapt_amx_kernels, rapt_neon_kernels;
