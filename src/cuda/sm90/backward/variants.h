/* This family's kernels; common/variants.h explains the columns. The second width is that of a
 * column slice of the sums. */
VARIANT(hopper_dq, halves, 64, 64, 128, 128, 1, plain, rounded)
VARIANT(hopper_dkv, halves, 64, 64, 128, 128, 1, plain, rounded)
VARIANT(hopper_dqkv, halves, 64, 64, 128, 128, 1, plain, rounded)
VARIANT(hopper_dq, halves, 64, 64, 128, 64, 1, score_mods, rounded)
VARIANT(hopper_dkv, halves, 64, 64, 128, 64, 1, score_mods, rounded)
VARIANT(hopper_dq, halves, 128, 128, 128, 96, 1, plain, rounded)
VARIANT(hopper_dkv, halves, 128, 128, 128, 64, 1, plain, rounded)
VARIANT(hopper_dqkv, halves, 128, 128, 128, 64, 1, plain, rounded)
VARIANT(hopper_dq, halves, 128, 128, 128, 64, 1, score_mods, rounded)
VARIANT(hopper_dkv, halves, 128, 128, 128, 48, 1, score_mods, rounded)
VARIANT(hopper_dkv, halves, 256, 128, 128, 32, 1, score_mods, rounded)
VARIANT(hopper_dq, halves, 256, 256, 128, 32, 1, score_mods, rounded)
