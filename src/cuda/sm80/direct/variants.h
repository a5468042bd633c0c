/* This family's kernels; common/variants.h explains the columns. The first width is the most that
 * a kernel takes, and the second a column slice's. A block has at most a warp for each 16 rows. */
VARIANT(direct, halves, 512, 64, 256, 32, 1, plain, rounded)
VARIANT(direct, halves, 512, 128, 192, 32, 1, plain, rounded)
VARIANT(direct, floats, 512, 64, 256, 16, 1, plain, rounded)
VARIANT(direct, floats, 512, 128, 192, 16, 1, plain, rounded)
VARIANT(direct, floats, 512, 64, 192, 32, 1, plain, rounded)
