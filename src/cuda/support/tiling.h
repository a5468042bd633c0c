/* Host work that the backends with query tiles share: schedules and mask block masks. */
#ifndef RAPT_CUDA_SUPPORT_TILING_H
#define RAPT_CUDA_SUPPORT_TILING_H

#include "core/arena.h"
#include "cuda/common/tiled_params.h"

Scaling rapt_scaling(const Problem *problem, bool score_mods);

/* NULL if tiles can be counted in 32 bits. */
const char *rapt_size_refusal(const Problem *problem);

int64_t rapt_count_work_tiles(const Problem *problem, int32_t tile_rows);

/* Estimates how many key tiles the work tiles take: the busiest, and on average. */
typedef struct Load {
    double most, mean;
} Load;

Load rapt_estimate_load(const Problem *problem, int32_t tile_rows, int32_t tile_keys);

/* The batch and heads that a mask or bias may vary over. A transposed problem's own differ. */
typedef struct Overlays {
    int32_t batch, heads;
} Overlays;

/* Fills in all of `params` but its problem and scaling. With `persistent`, the plan's workers share
 * the work tiles out; without, there is a block for each. */
void rapt_lay_out_tiles(TiledParams *params, Overlays overlays, const Device *device,
                        const Plan *plan, bool persistent, Arena *arena);

/* Replaces the size of an L2 group that rapt_lay_out_tiles chose. */
void rapt_cut_into_l2_groups(TiledParams *params, int32_t pairs);

/* Builds the block masks and clears the counter. */
rapt_status rapt_prepare_tiles(const TiledParams *params, const Device *device, const Plan *plan,
                               void *stream);

void rapt_take_partials(Partials *partials, int64_t rows, int32_t width, Arena *arena);

void rapt_describe_tiles(const Problem *problem, const Plan *plan, Text *text);

#endif
