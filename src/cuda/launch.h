/* The embedded kernels, each loaded when it is first needed. */
#ifndef RAPT_CUDA_LAUNCH_H
#define RAPT_CUDA_LAUNCH_H

#include "core/backend.h"

#define HOPPER_NAME(element, qk_width, v_width, rows, keys, scores) \
    hopper_##element##_d##qk_width##v##v_width##_##rows##x##keys##_##scores
#define KERNEL_ID_(name) KERNEL_##name
#define KERNEL_ID(name) KERNEL_ID_(name)

typedef enum KernelId {
#define EACH_KERNEL(name, architecture) KERNEL_ID(name),
#include "cuda/each_kernel.h"
    KERNEL_COUNT
} KernelId;

/* A bf16 kernel follows its f16 twin. */
static inline KernelId kernel_for(KernelId f16_kernel, const Problem *problem) {
    return f16_kernel + (problem->k.dtype == RAPT_BFLOAT16);
}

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
