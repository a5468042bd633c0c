/* Turns the lines of a family's variants.h into a table. CMakeLists.txt compiles the same lines.
 *
 *   VARIANT(kernel, input, Q and K width, V width, tile rows, keys of a warp's tile, key warps,
 *           scores, weights)
 *
 *   input      `halves` is one kernel for fp16 and one for bf16. `floats` multiplies in three TF32
 *              products, and `bf16x3` takes each float as the sum of three bfloat16 numbers.
 *              `e4m3` reads an FP8 cache, and multiplies in fp16 for queries of either 16-bit type.
 *   key warps  share the keys of the same rows.
 *   scores     `plain` applies bounds and masks. `blocks` is the same for calls with a block
 *              mask. `score_mods` takes that or not, and also SCORE_MOD_FEATURES. `listed` is the
 *              same for calls with indices. `bias` is for calls with a bias and no other score mod.
 *              In the decode family, a loop that jumps over more code misses the instruction cache.
 *              So `blocks_mods` alone takes block masks there, and `trees` is `plain` with a tree.
 *   weights    `rounded` to the input's type, or `precise`, which can add what that left out.
 *
 * Lines go from the narrowest and the plainest. The family defines SERVED(scores) as its
 * further features, and MOST_WIDTHS(element, qk_width, v_width). */
#pragma once

#include "cuda/common/params.h"
#include "cuda/runtime/launch.h"

enum {
    COMMON_FEATURES = FEATURE_BOUNDS | FEATURE_SINKS | FEATURE_OFFSETS,
    FEATURES_OF_plain = 0,
    FEATURES_OF_blocks = 0,
    FEATURES_OF_trees = 0,
    FEATURES_OF_bias = FEATURE_BIAS | FEATURE_ANY_SCALE,
    FEATURES_OF_score_mods = SCORE_MOD_FEATURES & ~FEATURE_BATCH_INVARIANT,
    FEATURES_OF_blocks_mods = FEATURES_OF_score_mods,
    FEATURES_OF_listed = FEATURES_OF_score_mods,
    FEATURES_OF_rounded = 0,
    FEATURES_OF_precise = FEATURE_PRECISE,
    /* Parts are copies, so they take no cache. Nor can they precede a backward pass, where huge
     * scores cancel only if both passes round them alike. */
    FEATURES_OF_bf16x3 = FEATURE_NARROW_KV,
    FEATURES_OF_f16 = FEATURE_CACHE | FEATURE_LSE_REST | FEATURE_NO_KEYS,
    FEATURES_OF_bf16 = FEATURES_OF_f16,
    FEATURES_OF_e4m3 = FEATURES_OF_f16 | FEATURE_FP8_KV,
    FEATURES_OF_f32 = FEATURES_OF_f16 | FEATURE_NARROW_KV,
};

/* Such a variant serves only calls that have these. */
enum {
    NEEDS_OF_plain = 0,
    NEEDS_OF_score_mods = 0,
    NEEDS_OF_bias = FEATURE_BIAS,
    NEEDS_OF_blocks = FEATURE_BLOCK_MASK,
    NEEDS_OF_blocks_mods = FEATURE_BLOCK_MASK,
    NEEDS_OF_trees = FEATURE_TREE_MASK,
    NEEDS_OF_listed = FEATURE_INDICES,
};

/* The mere code for a block mask would cost a plain kernel 2 to 5%. */
#define BLOCKS_IF(features) ((features)&FEATURE_SOFTCAP ? FEATURE_BLOCK_MASK : 0)

enum {
    DTYPES_OF_f16 = DTYPE_BIT(RAPT_FLOAT16),
    DTYPES_OF_bf16 = DTYPE_BIT(RAPT_BFLOAT16),
    DTYPES_OF_e4m3 = DTYPES_OF_f16 | DTYPES_OF_bf16,
    DTYPES_OF_f32 = DTYPE_BIT(RAPT_FLOAT32),
    DTYPES_OF_bf16x3 = DTYPES_OF_f32,
};

#define PASS_OF_hopper PASS_FORWARD
#define PASS_OF_decode PASS_FORWARD
#define PASS_OF_mma PASS_FORWARD
#define PASS_OF_direct PASS_FORWARD
#define PASS_OF_hopper_dq PASS_DQ
#define PASS_OF_mma_dq PASS_DQ
#define PASS_OF_hopper_dkv PASS_DKV
#define PASS_OF_mma_dkv PASS_DKV
#define PASS_OF_hopper_dqkv PASS_DQKV
#define PASS_OF_direct_backward PASS_DQKV

#define EACH_OF_halves(...) VARIANT_OF(f16, __VA_ARGS__) VARIANT_OF(bf16, __VA_ARGS__)
#define EACH_OF_floats(...) VARIANT_OF(f32, __VA_ARGS__)
#define EACH_OF_bf16x3(...) VARIANT_OF(bf16x3, __VA_ARGS__)
#define EACH_OF_e4m3(...) VARIANT_OF(e4m3, __VA_ARGS__)
#define VARIANT(kernel, input, ...) EACH_OF_##input(kernel, __VA_ARGS__)
#define VARIANT_OF(element, kernel, qk_width, v_width, rows, keys, key_warps, scores, weights)   \
    {DTYPES_OF_##element,                                                                        \
     COMMON_FEATURES | FEATURES_OF_##element | FEATURES_OF_##scores | FEATURES_OF_##weights |    \
         (FEATURES_OF_##scores & FEATURE_SOFTCAP && FEATURES_OF_##element & FEATURE_CACHE        \
              ? FEATURE_BATCH_INVARIANT                                                          \
              : 0) |                                                                             \
         NEEDS_OF_##scores | SERVED(scores),                                                     \
     MOST_WIDTHS(element, qk_width, v_width),                                                    \
     NAME_AND_ID(                                                                                \
         kernel##_##element##_d##qk_width##v##v_width##_##rows##x##keys##_##scores##_##weights), \
     PASS_OF_##kernel,                                                                           \
     qk_width,                                                                                   \
     v_width,                                                                                    \
     rows,                                                                                       \
     keys,                                                                                       \
     key_warps,                                                                                  \
     (FEATURES_OF_##element & FEATURE_FP8_KV) | NEEDS_OF_##scores},
#define NAME_AND_ID(name) #name, KERNEL_##name

static inline bool has_score_mods(const Variant *variant) {
    return variant->features & FEATURE_BIAS;
}

/* With `scales_scores` the kernel makes logits; without, the softmax takes the scale. */
static inline Scaling scaling_of(const Problem *p, bool scales_scores) {
    if (!scales_scores && !(p->features & FEATURE_OWN_SCORES))
        return (Scaling){(float)p->scale, (float)(p->scale * M_LOG2E)};
    return (Scaling){1, LOG2_E, (float)(p->softcap != 0 ? p->scale / p->softcap : p->scale),
                     (float)p->softcap};
}

static inline Launch launch_of(const Variant *variant,
                               rapt_status (*run)(void *, const Launch *, const Run *),
                               int64_t blocks, int32_t threads, int32_t shared_bytes) {
    return (Launch){variant->name, run,          variant->kernel, (int32_t)blocks,
                    threads,       shared_bytes, variant};
}
