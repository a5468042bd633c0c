/* Describes a 16-bit tensor to TMA. */
#ifndef RAPT_CUDA_RUNTIME_TENSOR_MAP_H
#define RAPT_CUDA_RUNTIME_TENSOR_MAP_H

#include "core/backend.h"
#include "cuda/runtime/types.h"

/* The bytes of a row that the L2 cache reads at once. */
typedef enum RowReads { PLAIN_READS = 128, WIDE_READS = 256 } RowReads;

/* The view is addressable and not empty. Boxes have 64 columns, under the 128-byte swizzle. */
rapt_status rapt_encode_tensor_map(TensorMap *map, const View *view, const int32_t extent[4],
                                   int32_t box_rows, RowReads reads);

/* For a warp's stores, if the view allows them. */
rapt_status rapt_encode_output_map(TensorMap *map, const View *view, const int32_t extent[4],
                                   bool *encoded);

#endif
