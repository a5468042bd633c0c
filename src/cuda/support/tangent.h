/* Host work that the tangent families share. Neither offers a time: the first variant that serves
 * a call is the fastest. */
#pragma once

#include "cuda/common/tangent_params.h"
#include "cuda/support/repack.h"
#include "cuda/support/tiling.h"

#define PASS_OF_hopper_tangent PASS_TANGENT
#define PASS_OF_mma_tangent PASS_TANGENT
#define TANGENT_FEATURES(scores) (FEATURE_MASK | BLOCKS_IF(FEATURES_OF_##scores))

/* Adds the launches that come before the kernel's. With `counts`, its schedule has a counter.
 * `has_bias_maps` is NULL, or gets whether TMA can read the bias and its tangent. */
TangentParams rapt_prepare_tangents(Plan *plan, const Request *request, const Variant *variant,
                                    RowNeeds needs, bool counts, bool *has_bias_maps);

void rapt_bind_tangents(const Run *run, TangentParams *params);
