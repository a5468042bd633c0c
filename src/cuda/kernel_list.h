/* Every kernel that is built, one line to a variant. CMakeLists.txt reads this file too, and has
 * the same rule for names as launch.h. The including file defines the families that it wants.
 *
 *   FAMILY(elements, Q and K width, V width, tile rows, keys of a warp's tile, scores, key warps)
 *
 * Elements are `bfloats`, `floats` or `halves`, which is one kernel for fp16 and one for bf16.
 * Plain kernels apply bounds and boolean masks. Those with score_mods also take a bias, ALiBi, a
 * softcap, dropout and any scale. Precise ones can also split the weights in two, and bf16x3 ones
 * serve fp32 in three parts. Key warps share the keys of the same rows.
 */
#ifndef UTILITY
#define UTILITY(name)
#endif
#ifndef HOPPER
#define HOPPER(...)
#endif
#ifndef DECODE
#define DECODE(...)
#endif
#ifndef MMA
#define MMA(...)
#endif
#ifndef HOPPER_DQ
#define HOPPER_DQ(...)
#endif
#ifndef HOPPER_DKV
#define HOPPER_DKV(...)
#endif
#ifndef HOPPER_DQKV
#define HOPPER_DQKV(...)
#endif
#ifndef MMA_DQ
#define MMA_DQ(...)
#endif
#ifndef MMA_DKV
#define MMA_DKV(...)
#endif

UTILITY(combine)
UTILITY(backward_preprocess)
UTILITY(reference)
UTILITY(repack)
UTILITY(sink_gradient)
UTILITY(small_layer)
UTILITY(backward_postprocess)
UTILITY(block_mask)
UTILITY(task)

HOPPER(halves, 64, 64, 64, 128, plain, 2)
HOPPER(halves, 64, 64, 128, 128, plain, 1)
HOPPER(halves, 64, 64, 192, 80, plain, 1)
HOPPER(halves, 64, 64, 192, 128, plain, 1)
HOPPER(halves, 64, 64, 256, 64, plain, 1)
HOPPER(halves, 80, 80, 128, 128, plain, 1)
HOPPER(halves, 80, 80, 192, 96, plain, 1)
HOPPER(halves, 96, 96, 128, 128, plain, 1)
HOPPER(halves, 96, 96, 192, 96, plain, 1)
HOPPER(halves, 128, 128, 64, 64, plain, 2)
HOPPER(halves, 128, 128, 128, 128, plain, 1)
HOPPER(halves, 128, 128, 192, 80, plain, 1)
HOPPER(halves, 192, 128, 128, 128, plain, 1)
HOPPER(halves, 192, 192, 128, 96, plain, 1)
HOPPER(halves, 256, 256, 128, 64, plain, 1)
HOPPER(halves, 64, 64, 128, 128, score_mods, 1)
HOPPER(halves, 128, 128, 128, 128, score_mods, 1)
HOPPER(halves, 256, 256, 128, 64, score_mods, 1)
HOPPER(halves, 64, 64, 128, 128, precise, 1)
HOPPER(halves, 128, 128, 128, 96, precise, 1)
HOPPER(bfloats, 64, 64, 128, 64, bf16x3, 1)
HOPPER(bfloats, 128, 128, 128, 32, bf16x3, 1)

/* From here on, the order is that of preference. */
DECODE(halves, 64, 64, 16, 32, plain, 4)
DECODE(halves, 64, 64, 16, 32, precise, 4)
DECODE(halves, 128, 128, 16, 16, plain, 4)
DECODE(halves, 128, 128, 16, 16, precise, 4)
DECODE(halves, 256, 256, 16, 16, plain, 2)
DECODE(halves, 256, 256, 16, 16, precise, 2)
DECODE(halves, 64, 64, 64, 64, precise, 1)
DECODE(halves, 128, 128, 64, 64, precise, 1)
DECODE(halves, 256, 256, 64, 32, precise, 1)
DECODE(floats, 64, 64, 16, 16, score_mods, 4)
DECODE(floats, 128, 128, 16, 16, score_mods, 2)

MMA(halves, 64, 64, 128, 64, plain, 1)
MMA(halves, 64, 64, 64, 64, plain, 1)
MMA(halves, 64, 64, 64, 64, precise, 1)
MMA(halves, 128, 128, 128, 64, plain, 1)
MMA(halves, 128, 128, 64, 64, plain, 1)
MMA(halves, 128, 128, 64, 64, precise, 1)
MMA(halves, 256, 256, 64, 64, plain, 1)
MMA(halves, 256, 256, 64, 32, precise, 1)
MMA(halves, 512, 256, 64, 16, precise, 1)
MMA(floats, 32, 32, 64, 32, score_mods, 1)
MMA(floats, 64, 64, 128, 32, score_mods, 1)
MMA(floats, 64, 64, 64, 32, score_mods, 1)
MMA(floats, 128, 128, 64, 32, score_mods, 1)
MMA(floats, 256, 256, 64, 16, score_mods, 1)

/* The backward passes. The second width is that of a piece of the sums. */
HOPPER_DQ(halves, 64, 64, 128, 128, plain, 1)
HOPPER_DQ(halves, 64, 64, 128, 64, score_mods, 1)
HOPPER_DQ(halves, 128, 128, 128, 96, plain, 1)
HOPPER_DQ(halves, 128, 128, 128, 64, score_mods, 1)
HOPPER_DQ(halves, 256, 256, 128, 32, score_mods, 1)
HOPPER_DKV(halves, 64, 64, 128, 128, plain, 1)
HOPPER_DKV(halves, 64, 64, 128, 64, score_mods, 1)
HOPPER_DKV(halves, 128, 128, 128, 64, plain, 1)
HOPPER_DKV(halves, 128, 128, 128, 48, score_mods, 1)
HOPPER_DKV(halves, 256, 128, 128, 32, score_mods, 1)
HOPPER_DQKV(halves, 64, 64, 128, 128, plain, 1)
HOPPER_DQKV(halves, 128, 128, 128, 64, plain, 1)

MMA_DQ(halves, 64, 64, 64, 64, score_mods, 1)
MMA_DQ(halves, 128, 128, 64, 64, score_mods, 1)
MMA_DQ(floats, 64, 64, 64, 32, score_mods, 1)
MMA_DKV(halves, 64, 64, 64, 64, score_mods, 1)
MMA_DKV(halves, 128, 128, 64, 32, score_mods, 1)
MMA_DKV(floats, 64, 64, 64, 32, score_mods, 1)

#undef UTILITY
#undef HOPPER
#undef DECODE
#undef MMA
#undef HOPPER_DQ
#undef HOPPER_DKV
#undef HOPPER_DQKV
#undef MMA_DQ
#undef MMA_DKV
