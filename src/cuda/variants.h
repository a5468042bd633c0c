/* The compiled variants of a family of attention kernels. */
#ifndef RAPT_CUDA_VARIANTS_H
#define RAPT_CUDA_VARIANTS_H

#include "cuda/runtime/launch.h"
#include "cuda/runtime/types.h"

typedef struct Variant {
    KernelId kernel;
    int32_t dtype, qk_width, v_width, rows, keys, scores;
    int32_t key_warps;
} Variant;

/* Expands a line of kernel_list.h to entries of a table. */
#define VARIANT_ENTRY(family, element, qk_width, v_width, rows, keys, scores, key_warps)         \
    {KERNEL_ID(VARIANT_NAME(family, element, qk_width, v_width, rows, keys, scores, key_warps)), \
     DTYPE_OF_##element,                                                                         \
     qk_width,                                                                                   \
     v_width,                                                                                    \
     rows,                                                                                       \
     keys,                                                                                       \
     SCORES_##scores,                                                                            \
     key_warps},
#define VARIANT_ENTRIES(family, elements, ...) \
    EACH_OF_##elements(VARIANT_ENTRY, family, __VA_ARGS__)

static inline int32_t scores_needed(const Problem *p) {
    return p->precise ? SCORES_precise : needs_score_mods(p) ? SCORES_score_mods : SCORES_plain;
}

static inline bool can_serve(const Variant *variant, const Problem *p) {
    return variant->dtype == p->q.dtype && variant->qk_width >= p->qk_width &&
           variant->v_width >= p->v_width && variant->scores >= scores_needed(p);
}

static inline Plan plan_for(const Variant *variants, const Variant *chosen) {
    return (Plan){.kernel = rapt_kernel_name(chosen->kernel),
                  .variant = (int32_t)(chosen - variants),
                  .tile_rows = chosen->rows,
                  .tile_keys = chosen->keys,
                  .key_splits = 1};
}

#endif
