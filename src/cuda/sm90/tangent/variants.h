/* This family's kernels; common/variants.h explains the columns. */
VARIANT(hopper_tangent, halves, 64, 64, 128, 128, 1, plain, rounded)
VARIANT(hopper_tangent, halves, 64, 64, 128, 64, 1, score_mods, rounded)
VARIANT(hopper_tangent, halves, 128, 128, 128, 64, 1, plain, rounded)
VARIANT(hopper_tangent, halves, 128, 128, 128, 64, 1, score_mods, rounded)
