/* An NVIDIA GPU as a device. */
#include "cuda/runtime/driver.h"
#include "cuda/support/backward.h"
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
    device->shared_bytes = gpu->shared_bytes;
    device->costs = &rapt_hopper_costs; /* no other GPU has been measured */
    return RAPT_OK;
}

static void describe(const Device *device, Text *text) {
    rapt_append(text, "%s, sm_%d, %d multiprocessors, driver for CUDA %d.%d",
                rapt_driver.gpus[device->index].name, device->architecture, device->processors,
                rapt_driver.version / 1000, rapt_driver.version % 1000 / 10);
}

/* Pinned and managed memory are reachable from every GPU. */
static rapt_status check_pointer(const Device *device, const char *name, const void *pointer) {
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

extern const Family rapt_sm80_decode, rapt_sm90_latent, rapt_sm90_prefill, rapt_sm80_prefill;
extern const BackwardFamily rapt_sm90_backward, rapt_sm80_backward;
extern const Family rapt_sm80_direct, rapt_sm80_direct_backward;
extern const Family rapt_sm90_tangent, rapt_sm80_tangent;
extern const LayerBackend rapt_gpu_layers;

/* A batch-invariant call takes the first that serves it. */
static const Family *const families[] = {&rapt_sm80_decode,          &rapt_sm90_latent,
                                         &rapt_sm90_prefill,         &rapt_sm80_prefill,
                                         &rapt_sm80_direct,          &rapt_reference_forward,
                                         &rapt_sm90_backward.family, &rapt_sm80_backward.family,
                                         &rapt_sm80_direct_backward, &rapt_reference_backward,
                                         &rapt_sm90_tangent,         &rapt_sm80_tangent,
                                         &rapt_reference_tangent,    NULL};

const Platform rapt_cuda_platform = {families,       &rapt_gpu_layers,  rapt_launch_task,
                                     open_gpu,       rapt_load_kernels, describe,
                                     rapt_enter_gpu, rapt_leave_gpu,    check_pointer};
