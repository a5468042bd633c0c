/* This family's kernels. The columns are as in direct/variants.h. */
VARIANT(direct_backward, halves, 512, 64, 192, 16, 1, plain, rounded)
VARIANT(direct_backward, halves, 512, 64, 256, 16, 1, plain, rounded)
VARIANT(direct_backward, floats, 512, 64, 192, 16, 1, plain, rounded)
VARIANT(direct_backward, floats, 512, 128, 128, 16, 1, plain, rounded)
