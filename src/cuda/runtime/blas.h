/* Large projections on a GPU, through a cuBLAS that is loaded on first use. */
#pragma once

#include "core/device.h"

enum { BLAS_WORKSPACE_BYTES = 32 << 20 };

/* Fails for a matrix with no dense dimension, or if cuBLAS is not installed. */
rapt_status rapt_blas_project(const Projection *projection, const Device *device,
                              const Resources *resources);
