/* The wrappers of src/cuda/common/generated_ptx.h, for a C compiler. */
#pragma once

__attribute__((visibility("default"))) const int64_t *emulated_arguments; /* set by the driver */

#define ARGUMENT(variable, number) const int64_t variable = emulated_arguments[number]
#define READ_ONLY(pointer) (*(pointer))
DEVICE void *kept_whole(void *pointer) { return pointer; }
