/* The CUDA driver, loaded on first use so that the library also opens on machines without one. */
#pragma once

#include "core/device.h"
#include <cuda.h>

#define DRIVER_FUNCTIONS(X)     \
    X(cuInit)                   \
    X(cuGetErrorString)         \
    X(cuDeviceGet)              \
    X(cuDeviceGetCount)         \
    X(cuDeviceGetName)          \
    X(cuDeviceGetAttribute)     \
    X(cuDevicePrimaryCtxRetain) \
    X(cuCtxGetCurrent)          \
    X(cuCtxGetDevice)           \
    X(cuCtxGetId)               \
    X(cuCtxPushCurrent)         \
    X(cuCtxPopCurrent)          \
    X(cuPointerGetAttributes)   \
    X(cuLibraryLoadData)        \
    X(cuLibraryGetKernel)       \
    X(cuKernelGetFunction)      \
    X(cuKernelSetAttribute)     \
    X(cuLaunchKernelEx)         \
    X(cuTensorMapEncodeTiled)

enum { MAX_GPUS = 64 };

typedef struct Gpu {
    CUdevice handle;
    int32_t architecture, multiprocessors, cache_bytes;
    int32_t shared_bytes; /* the most that a block may have */
    bool reads_host_memory;
    char name[64];
} Gpu;

typedef struct Driver {
// NOLINTNEXTLINE(bugprone-macro-parentheses): a declarator
#define DECLARE(name) __typeof__(name) *name;
    DRIVER_FUNCTIONS(DECLARE)
#undef DECLARE
    int32_t version; /* 12040 is CUDA 12.4 */
    int32_t gpu_count;
    Gpu gpus[MAX_GPUS];
} Driver;

/* Constant once rapt_open_driver has succeeded. */
extern Driver rapt_driver;

rapt_status rapt_open_driver(void);

/* Turns the result of the driver call `what` into a status and a sentence. */
rapt_status rapt_check_driver(CUresult result, const char *what);
#define DRIVER_CALL(name, ...) rapt_check_driver(rapt_driver.name(__VA_ARGS__), #name)

/* Makes the GPU's primary context current, unless the thread already has one on that GPU. */
rapt_status rapt_enter_gpu(const Device *device, bool *pushed);
void rapt_leave_gpu(bool pushed);
