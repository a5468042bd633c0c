/* This family's kernels; common/variants.h explains the columns. They also read FP8 caches. */
VARIANT(hopper_latent, halves, 576, 512, 64, 64, 1, plain, rounded)
