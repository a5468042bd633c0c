/* This family's kernels; common/variants.h explains the columns. The second width is that of a
 * column slice of the sums. */
VARIANT(mma_dq, halves, 64, 64, 64, 64, 1, score_mods, precise)
VARIANT(mma_dkv, halves, 64, 64, 64, 64, 1, score_mods, precise)
VARIANT(mma_dq, halves, 128, 128, 64, 64, 1, score_mods, precise)
VARIANT(mma_dkv, halves, 128, 128, 64, 32, 1, score_mods, precise)
VARIANT(mma_dq, floats, 64, 64, 64, 32, 1, score_mods, rounded)
VARIANT(mma_dkv, floats, 64, 64, 64, 32, 1, score_mods, rounded)
VARIANT(mma_dq, floats, 128, 128, 64, 32, 1, score_mods, rounded)
VARIANT(mma_dkv, floats, 128, 128, 64, 16, 1, score_mods, rounded)
