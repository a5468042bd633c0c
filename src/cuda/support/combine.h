/* The partial results of KV splits, and the launch that combines them. */
#pragma once

#include "core/plan.h"
#include "cuda/common/decode_params.h"

/* For `count` DecodeTiles of `rows` rows. */
Partials rapt_take_partials(Arena *arena, int64_t count, int32_t rows, int32_t width,
                            bool stores_tiles);
void rapt_bind_partials(const Run *run, Partials *partials);

/* The `run` function of the decode and combine kernels. */
rapt_status rapt_run_decode_tiles(void *params, const Launch *launch, const Run *run);

void rapt_add_combine(Plan *plan, const DecodeParams *params, int64_t count);
