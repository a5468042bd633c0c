/* What the CPU backend hands to the kernels of an instruction set. */
#ifndef RAPT_CPU_JOB_H
#define RAPT_CPU_JOB_H

#include "core/backend.h"
#include <stdatomic.h>

enum { MAX_TILE_ROWS = 256, SPLIT_UNIT = 384 /* a multiple of every key tile */ };

/* An item is one split of the keys of one tile. A tile's rows are `positions` queries of `pack`
 * heads that share a K/V head, with the heads innermost. */
typedef struct Tiling {
    int32_t positions, pack;
    int32_t packs; /* in a group */
    int32_t splits, split_keys;
    int64_t slots, tiles;
} Tiling;

typedef struct Job {
    const Problem *problem;
    Tiling tiling;
    char *scratch; /* for each worker */
    int64_t scratch_bytes;
    /* With splits, (tiles, splits, rows, v_width + 2): summed values, the maximum and the sum. */
    float *partials;
    _Atomic int32_t *finished_splits; /* for each tile; whoever finishes the last one merges */
    _Atomic int64_t next_item;
} Job;

typedef struct CpuKernels {
    const char *name;
    bool bf16_only;
    int32_t tile_keys;
    int64_t (*scratch_bytes)(const Problem *, int32_t tile_rows);
    rapt_task attend; /* takes items of a Job until none is left */
} CpuKernels;

extern const CpuKernels rapt_scalar_kernels, rapt_avx2_kernels, rapt_avx512_kernels,
    rapt_amx_kernels, rapt_neon_kernels;

#endif
