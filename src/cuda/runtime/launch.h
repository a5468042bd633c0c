/* The embedded kernels, each loaded when it is first needed. */
#ifndef RAPT_CUDA_RUNTIME_LAUNCH_H
#define RAPT_CUDA_RUNTIME_LAUNCH_H

#include "core/backend.h"

#define VARIANT_NAME(family, element, qk_width, v_width, rows, keys, scores, key_warps) \
    family##_##element##_d##qk_width##v##v_width##_##rows##x##keys##_##scores
#define EACH_OF_halves(X, family, ...) X(family, f16, __VA_ARGS__) X(family, bf16, __VA_ARGS__)
#define EACH_OF_bfloats(X, family, ...) X(family, bf16, __VA_ARGS__)
#define EACH_OF_floats(X, family, ...) X(family, f32, __VA_ARGS__)
#define KERNEL_ID_(name) KERNEL_##name
#define KERNEL_ID(name) KERNEL_ID_(name)

typedef enum KernelId {
#define EACH_KERNEL(name, architecture) KERNEL_ID(name),
#include "cuda/each_kernel.h"
    KERNEL_COUNT
} KernelId;

typedef struct Launch {
    KernelId kernel;
    int32_t blocks, threads, shared_bytes;
    const void *params;
} Launch;

const char *rapt_kernel_name(KernelId kernel);

/* Loads every kernel that can run on the device. */
rapt_status rapt_load_kernels(const Device *device);

rapt_status rapt_launch(const Device *device, void *stream, const Launch *launch);

#endif
