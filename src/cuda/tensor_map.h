/* Describes a 16-bit tensor to TMA. */
#ifndef RAPT_CUDA_TENSOR_MAP_H
#define RAPT_CUDA_TENSOR_MAP_H

#include "core/backend.h"
#include "cuda/kernels/types.h"

/* The view is addressable and not empty. Boxes have 64 columns, under the 128-byte swizzle. */
rapt_status rapt_encode_tensor_map(TensorMap *map, const View *view, const int32_t extent[4],
                                   int32_t box_rows);

/* The same, but the L2 cache reads 256 bytes of a row at once. */
rapt_status rapt_encode_wide_map(TensorMap *map, const View *view, const int32_t extent[4],
                                 int32_t box_rows);

/* For a warp's stores, if the view allows them. */
rapt_status rapt_encode_output_map(TensorMap *map, const View *view, const int32_t extent[4],
                                   bool *encoded);

#endif
