/* Describes a 16-bit tensor to TMA. */
#pragma once

#include "core/device.h"
#include "cuda/runtime/types.h"

/* Whether TMA and cp.async can read the view, which has `rows` rows of `width` elements. */
bool rapt_is_addressable(const View *view, int32_t rows, int32_t width);

/* Whether it also has 16-bit elements, and rows that end on a vector. */
bool rapt_is_in_vectors(const View *view, int32_t rows, int32_t width);

/* The view is addressable and not empty. Boxes have 64 columns, under the 128-byte swizzle. With
 * `wide_reads` the L2 cache reads 256 bytes of a row at once, rather than 128. */
rapt_status rapt_encode_tensor_map(TensorMap *map, const View *view, const int32_t extent[4],
                                   int32_t box_rows, bool wide_reads);

/* For a warp's stores, if the view allows them. */
rapt_status rapt_encode_output_map(TensorMap *map, const View *view, const int32_t extent[4],
                                   bool *encoded);

rapt_status rapt_encode_bias_map(TensorMap *map, const Problem *problem, int32_t box_rows);
