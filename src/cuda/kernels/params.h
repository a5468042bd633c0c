/* The arguments and block sizes of the utility kernels. */
#ifndef RAPT_KERNELS_PARAMS_H
#define RAPT_KERNELS_PARAMS_H

#include "core/problem.h"
#include "cuda/kernels/types.h"

enum { REFERENCE_THREADS = 128 };

#endif
