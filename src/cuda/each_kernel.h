/* Expands EACH_KERNEL(name, architecture) for every kernel, and then undefines it. An architecture
 * of 0 stands for all that rapt supports. */
#define UTILITY(name) EACH_KERNEL(name, 0)
#define HOPPER(...) \
    EACH_KERNEL(HOPPER_NAME(f16, __VA_ARGS__), 90) EACH_KERNEL(HOPPER_NAME(bf16, __VA_ARGS__), 90)
#include "cuda/kernel_list.h"
#undef EACH_KERNEL
