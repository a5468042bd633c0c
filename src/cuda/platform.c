/* An NVIDIA GPU as a device. */
#include "cuda/backends.h"
#include "cuda/runtime/driver.h"
#include "cuda/runtime/launch.h"
#include "cuda/support/repack.h"
#include "reference/reference.h"

enum { OLDEST_ARCHITECTURE = 80 };

static rapt_status open_gpu(Device *device) {
    TRY(rapt_open_driver());
    if (device->index >= rapt_driver.gpu_count)
        return FAIL(RAPT_NO_DEVICE, "device_index is %d, but the GPU count is %d", device->index,
                    rapt_driver.gpu_count);
    const Gpu *gpu = &rapt_driver.gpus[device->index];
    if (gpu->architecture < OLDEST_ARCHITECTURE)
        return FAIL(RAPT_NO_DEVICE, "%s is sm_%d; rapt needs sm_%d (Ampere) or later", gpu->name,
                    gpu->architecture, OLDEST_ARCHITECTURE);
    device->architecture = gpu->architecture;
    device->processors = gpu->multiprocessors;
    device->cache_bytes = gpu->cache_bytes;
    return RAPT_OK;
}

static void describe(const Device *device, Text *text) {
    rapt_append(text, "%s, sm_%d, %d multiprocessors, driver for CUDA %d.%d",
                rapt_driver.gpus[device->index].name, device->architecture, device->processors,
                rapt_driver.version / 1000, rapt_driver.version % 1000 / 10);
}

/* Pinned and managed memory are reachable from every GPU. */
static rapt_status check_pointer(const Device *device, void *stream, const char *name,
                                 const void *pointer) {
    CUpointer_attribute questions[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                       CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                                       CU_POINTER_ATTRIBUTE_IS_MANAGED};
    int32_t type = 0, owner = 0, managed = 0;
    void *answers[] = {&type, &owner, &managed};
    if (rapt_driver.cuPointerGetAttributes(3, questions, answers, (CUdeviceptr)pointer))
        return RAPT_OK;
    if (!type && !rapt_driver.gpus[device->index].reads_host_memory)
        return INVALID("%s points to host memory; expected memory on GPU %d", name, device->index);
    if (type == CU_MEMORYTYPE_DEVICE && !managed && owner != device->index)
        return INVALID("%s is on GPU %d; expected GPU %d", name, owner, device->index);
    return RAPT_OK;
}

static const Backend *const backends[] = {&rapt_decode_backend, &rapt_hopper_backend,
                                          &rapt_mma_backend, &rapt_gpu_reference, NULL};

static const BackwardBackend *const backward_backends[] = {
    &rapt_hopper_backward, &rapt_mma_backward, &rapt_reference_backward, NULL};

const Platform rapt_cuda_platform = {
    backends,       backward_backends,       &rapt_gpu_layers, rapt_launch_task,
    open_gpu,       rapt_load_kernels,       describe,         rapt_enter_gpu,
    rapt_leave_gpu, rapt_check_cache_layout, check_pointer};
