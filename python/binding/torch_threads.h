/* Lends PyTorch's CPU threads to rapt, so that two pools do not compete for the cores. */
#pragma once

#include "rapt.h"

/* Changes nothing if PyTorch is not loaded. Needs the GIL. */
void borrow_torch_threads(int32_t *threads, rapt_parallel_for *parallel_for);
