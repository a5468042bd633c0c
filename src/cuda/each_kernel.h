/* Expands EACH_KERNEL(name, architecture) for every kernel, and then undefines it. An architecture
 * of 0 stands for all that rapt supports. */
#define ON_HOPPER(...) EACH_KERNEL(VARIANT_NAME(__VA_ARGS__), 90)
#define ANYWHERE(...) EACH_KERNEL(VARIANT_NAME(__VA_ARGS__), 0)
#define UTILITY(name) EACH_KERNEL(name, 0)
#define HOPPER(elements, ...) EACH_OF_##elements(ON_HOPPER, hopper, __VA_ARGS__)
#define DECODE(elements, ...) EACH_OF_##elements(ANYWHERE, decode, __VA_ARGS__)
#define MMA(elements, ...) EACH_OF_##elements(ANYWHERE, mma, __VA_ARGS__)
#define HOPPER_DQ(elements, ...) EACH_OF_##elements(ON_HOPPER, hopper_dq, __VA_ARGS__)
#define HOPPER_DKV(elements, ...) EACH_OF_##elements(ON_HOPPER, hopper_dkv, __VA_ARGS__)
#define HOPPER_DQKV(elements, ...) EACH_OF_##elements(ON_HOPPER, hopper_dqkv, __VA_ARGS__)
#define MMA_DQ(elements, ...) EACH_OF_##elements(ANYWHERE, mma_dq, __VA_ARGS__)
#define MMA_DKV(elements, ...) EACH_OF_##elements(ANYWHERE, mma_dkv, __VA_ARGS__)
#include "cuda/kernel_list.h"
#undef EACH_KERNEL
