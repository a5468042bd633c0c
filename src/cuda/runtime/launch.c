#include "cuda/runtime/launch.h"

#include "cuda/runtime/driver.h"
#include "cuda/runtime/types.h"
#include <pthread.h>
#include <stdatomic.h>

#define EACH_KERNEL(name, needs_hopper)                                              \
    extern const char JOIN(image_of_, name)[] __attribute__((visibility("hidden"))); \
    __asm__(".pushsection .rodata\n.balign 16\nimage_of_" STRING(                    \
        name) ":\n"                                                                  \
              ".incbin \"" KERNEL_FOLDER "/" STRING(name) ".fatbin\"\n.popsection");
#include "kernel_list.h"

typedef struct Kernel {
    const char *name, *image;
    bool needs_hopper;
    CUkernel handle;
    _Atomic uint64_t ready; /* a bit for each GPU; publishes the handle */
} Kernel;

static Kernel kernels[] = {
#define EACH_KERNEL(name, needs_hopper) {STRING(name), JOIN(image_of_, name), needs_hopper},
#include "kernel_list.h"
};

static rapt_status load_locked(Kernel *kernel, int32_t index) {
    const Gpu *gpu = &rapt_driver.gpus[index];
    if (!kernel->handle) {
        CUlibrary library;
        TRY(DRIVER_CALL(cuLibraryLoadData, &library, kernel->image, NULL, NULL, 0, NULL, NULL, 0));
        TRY(DRIVER_CALL(cuLibraryGetKernel, &kernel->handle, library, kernel->name));
    }
    TRY(DRIVER_CALL(cuKernelSetAttribute, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                    gpu->shared_bytes, kernel->handle, gpu->handle));
    CUfunction function; /* asking for it puts the code on the GPU */
    TRY(DRIVER_CALL(cuKernelGetFunction, &function, kernel->handle));
    kernel->ready |= UINT64_C(1) << index;
    return RAPT_OK;
}

static rapt_status load(Kernel *kernel, int32_t index) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    if (kernel->ready >> index & 1) return RAPT_OK;
    pthread_mutex_lock(&lock);
    rapt_status status = load_locked(kernel, index);
    pthread_mutex_unlock(&lock);
    return status;
}

rapt_status rapt_load_kernels(const Device *device) {
    for (Kernel *kernel = kernels; kernel < kernels + KERNEL_COUNT; kernel++)
        if (!kernel->needs_hopper || device->architecture == 90) TRY(load(kernel, device->index));
    return RAPT_OK;
}

rapt_status rapt_launch(const Device *device, void *stream, const Launch *launch,
                        const void *params) {
    Kernel *kernel = &kernels[launch->kernel];
    TRY(load(kernel, device->index));
    /* Every kernel calls pdl_wait before it reads or writes global memory. */
    CUlaunchAttribute early = {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                               .value.programmaticStreamSerializationAllowed = 1};
    const CUlaunchConfig config = {
        launch->blocks,       1,      1,      launch->threads,           1, 1,
        launch->shared_bytes, stream, &early, device->architecture >= 90};
    void *arguments[] = {(void *)params};
    return DRIVER_CALL(cuLaunchKernelEx, &config, (CUfunction)kernel->handle, arguments, NULL);
}

rapt_status rapt_launch_task(const Device *device, void *stream, const Task *task) {
    if (task->kind == TASK_APPEND && task->rows <= INT32_MAX && !has_doubles(&task->append))
        return rapt_launch(device, stream, &LAUNCH(append, NULL, task->rows, WARPGROUP),
                           &task->append);
    return rapt_launch(device, stream,
                       &LAUNCH(task, NULL, count_row_blocks(device, task->rows), WARPGROUP), task);
}
