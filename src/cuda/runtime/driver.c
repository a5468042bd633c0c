#include "cuda/runtime/driver.h"

#include "cuda/runtime/types.h"
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

/* The declarations in cuda.h of all DRIVER_FUNCTIONS match this version's. */
enum { DRIVER_INTERFACE = 12000 };

Driver rapt_driver;

static rapt_status open_status;
static char open_error[256];

rapt_status rapt_check_driver(CUresult result, const char *what) {
    if (result == CUDA_SUCCESS) return RAPT_OK;
    const char *reason = NULL;
    rapt_driver.cuGetErrorString(result, &reason);
    return FAIL(result == CUDA_ERROR_OUT_OF_MEMORY ? RAPT_OUT_OF_MEMORY : RAPT_DEVICE_ERROR,
                "%s failed with CUDA error %d: %s", what, result, reason ? reason : "unknown");
}

/* Kernels run on any driver of their toolkit's major version or later. */
static rapt_status check_version(void *library) {
    __typeof__(cuDriverGetVersion) *get_version = dlsym(library, "cuDriverGetVersion");
    if (get_version) get_version(&rapt_driver.version);
    const int32_t version = rapt_driver.version;
    if (version / 1000 >= CUDA_VERSION / 1000) return RAPT_OK;
    return FAIL(RAPT_NO_DEVICE,
                "the NVIDIA driver supports CUDA %d.%d, but rapt was built with CUDA %d; update "
                "the driver, or rebuild rapt with an older nvcc",
                version / 1000, version % 1000 / 10, CUDA_VERSION / 1000);
}

static rapt_status find_functions(void *library) {
    static const struct {
        const char *name;
        void *slot;
    } functions[] = {
#define ENTRY(name) {#name, &rapt_driver.name},
        DRIVER_FUNCTIONS(ENTRY)
#undef ENTRY
    };
    __typeof__(cuGetProcAddress) *find = dlsym(library, "cuGetProcAddress_v2");
    for (size_t i = 0; i < sizeof functions / sizeof *functions; i++) {
        void *address = NULL;
        if (find)
            find(functions[i].name, &address, DRIVER_INTERFACE, CU_GET_PROC_ADDRESS_LEGACY_STREAM,
                 NULL);
        if (!address)
            return FAIL(RAPT_NO_DEVICE, "the NVIDIA driver lacks %s; update it", functions[i].name);
        memcpy(functions[i].slot, &address, sizeof address);
    }
    return RAPT_OK;
}

static int32_t attribute(const Gpu *gpu, CUdevice_attribute which) {
    int32_t value = 0;
    rapt_driver.cuDeviceGetAttribute(&value, which, gpu->handle);
    return value;
}

static rapt_status read_gpu(int32_t index, Gpu *gpu) {
    TRY(DRIVER_CALL(cuDeviceGet, &gpu->handle, index));
    TRY(DRIVER_CALL(cuDeviceGetName, gpu->name, sizeof gpu->name, gpu->handle));
    gpu->architecture = 10 * attribute(gpu, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                        attribute(gpu, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    gpu->multiprocessors = attribute(gpu, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    gpu->cache_bytes = attribute(gpu, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
    gpu->shared_bytes = attribute(gpu, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
    gpu->reads_host_memory = attribute(gpu, CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS);
    return RAPT_OK;
}

static rapt_status load(void) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library) return FAIL(RAPT_NO_DEVICE, "no NVIDIA driver was found: %s", dlerror());
    TRY(check_version(library));
    TRY(find_functions(library));
    if (DRIVER_CALL(cuInit, 0) != RAPT_OK) return RAPT_NO_DEVICE;
    TRY(DRIVER_CALL(cuDeviceGetCount, &rapt_driver.gpu_count));
    rapt_driver.gpu_count = min_i32(rapt_driver.gpu_count, MAX_GPUS);
    for (int32_t i = 0; i < rapt_driver.gpu_count; i++)
        TRY(read_gpu(i, &rapt_driver.gpus[i]));
    return RAPT_OK;
}

static void load_and_keep_error(void) {
    open_status = load();
    if (open_status)
        rapt_append(&(Text){open_error, sizeof open_error, 0}, "%s", rapt_last_error());
}

rapt_status rapt_open_driver(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_and_keep_error);
    return open_status ? FAIL(open_status, "%s", open_error) : RAPT_OK;
}

rapt_status rapt_enter_gpu(const Device *device, bool *pushed) {
    const int32_t index = device->index;
    static _Atomic(CUcontext) primary_contexts[MAX_GPUS];
    const CUdevice wanted = rapt_driver.gpus[index].handle;
    CUcontext context = NULL;
    CUdevice current;
    *pushed = false;
    TRY(DRIVER_CALL(cuCtxGetCurrent, &context));
    if (context && !rapt_driver.cuCtxGetDevice(&current) && current == wanted) return RAPT_OK;
    context = primary_contexts[index];
    if (!context) { /* a race only retains it twice */
        TRY(DRIVER_CALL(cuDevicePrimaryCtxRetain, &context, wanted));
        primary_contexts[index] = context;
    }
    TRY(DRIVER_CALL(cuCtxPushCurrent, context));
    *pushed = true;
    return RAPT_OK;
}

void rapt_leave_gpu(bool pushed) {
    CUcontext context;
    if (pushed) rapt_driver.cuCtxPopCurrent(&context);
}
