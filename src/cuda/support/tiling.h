/* Host work that the families with query tiles share: schedules and masks. */
#pragma once

#include "cuda/common/variants.h"

static inline int64_t count_work_tiles(const Problem *p, int32_t tile_rows) {
    return (int64_t)p->batch * p->heads * query_slots(p, tile_rows);
}

static inline Divisor divisor_of(int32_t value) {
    const uint32_t shift = value > 1 ? 63 - __builtin_clz(value - 1) : 31;
    return (Divisor){value, (uint32_t)ceil_div(INT64_C(1) << shift, max_i32(value, 1)), shift};
}

/* NULL if tiles can be counted in 32 bits. */
const char *rapt_size_refusal(const Request *request);

/* Whether all work tiles take as long. */
bool rapt_is_uniform(const Problem *problem);

/* Sets the schedule, without a counter, from the problem. */
void rapt_schedule(TiledParams *params, const Request *request, const Variant *variant);

/* The same, for a forward pass whose q is readable. It packs heads where may_pack_heads allows. */
void rapt_schedule_forward(TiledParams *params, const Request *request, const Variant *variant);

/* Replaces the size of an L2 group that rapt_schedule chose. */
void rapt_cut_into_l2_groups(TiledParams *params, int32_t pairs);

/* With a counter only the last L2 group has to even out the blocks. The others can be one K/V head
 * each, which mixes short work tiles, whose time goes to memory, among the long ones. */
void rapt_shrink_l2_groups(TiledParams *params, int32_t processors);

/* Lays out the CellMasks, the KeptBlocks, and the SeenKeys unless `params` has them, and adds the
 * launch that fills them. That also clears the schedule's counter, if there is one yet. */
void rapt_add_block_masks(Plan *plan, TiledParams *params, const Request *request,
                          const Variant *variant);

void rapt_bind_tiled(const Run *run, TiledParams *params);
