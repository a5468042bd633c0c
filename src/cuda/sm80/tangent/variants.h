/* This family's kernels; common/variants.h explains the columns. */
VARIANT(mma_tangent, halves, 64, 64, 64, 64, 1, score_mods, precise)
VARIANT(mma_tangent, halves, 128, 128, 64, 32, 1, score_mods, precise)
VARIANT(mma_tangent, halves, 256, 256, 64, 16, 1, score_mods, precise)
VARIANT(mma_tangent, floats, 64, 64, 64, 32, 1, score_mods, rounded)
VARIANT(mma_tangent, floats, 128, 128, 64, 16, 1, score_mods, rounded)
