/* The argument of the Hopper tangent kernel. */
#pragma once

#include "cuda/common/tangent_params.h"

/* Each pair is a tensor's and its tangent's. An absent tangent has its tensor's map, and is read
 * past the last row, which gives zeros. */
typedef struct HopperTangentParams {
    TensorMap q_maps[2], k_maps[2], v_maps[2], bias_maps[2], out_maps[2];
    TangentParams pass;
    bool has_bias_maps[2], has_out_maps;
} HopperTangentParams;
