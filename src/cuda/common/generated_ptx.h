/* Further wrappers, for a kernel that NVRTC compiles with a score function. */
#pragma once

typedef struct ScoreArguments {
    int64_t words[ARGUMENT_WORDS];
} ScoreArguments;

/* The function's arguments are a second parameter, so that the built-in kernels' stays as it is. */
#undef KERNEL
#define KERNEL(name, Params, threads, blocks_per_sm)                           \
    extern "C" __global__ __launch_bounds__(threads, blocks_per_sm) void name( \
        const __grid_constant__ Params params, const __grid_constant__ ScoreArguments arguments)

/* Declares a variable with one of them. It reads the parameter by its name in PTX, which any
 * function can that is inlined into the kernel. */
#define ARGUMENT(variable, number)                                 \
    int64_t variable;                                              \
    asm("ld.param.b64 %0, [" STRING(KERNEL_NAME) "_param_1 + %1];" \
        : "=l"(variable)                                           \
        : "n"(number * sizeof variable))

/* Reads global memory that the kernel does not write. */
#define READ_ONLY(pointer) __ldg(pointer)

/* Returns the pointer. The compiler computes it once, and does not take its sum apart. */
DEVICE void *kept_whole(void *pointer) {
    asm("" : "+l"(pointer));
    return pointer;
}
