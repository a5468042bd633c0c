/* The argument of the tangent kernels; core/tangents.h has the formulas.
 *
 * A step makes X = Q K^T and Y = t_q K^T + Q t_k^T, turns X into the weights P and Y into H, and
 * adds P t_v + H V to its sums. The forward pass's LSE normalises P, so no sum is ever rescaled. */
#pragma once

#include "cuda/common/params.h"

typedef struct TangentParams {
    TiledParams tiled;
    Problem tangents;
    float scale; /* of Y */
} TangentParams;
