#include "cuda/runtime/launch.h"

#include "cuda/runtime/driver.h"
#include "cuda/runtime/types.h"
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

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

static rapt_status launch_kernel(Kernel *kernel, const Device *device, void *stream,
                                 const Launch *launch, void **arguments) {
    TRY(load(kernel, device->index));
    /* Every kernel calls pdl_wait before it reads or writes global memory. */
    CUlaunchAttribute early = {.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                               .value.programmaticStreamSerializationAllowed = 1};
    const CUlaunchConfig config = {
        launch->blocks,       1,      1,      launch->threads,           1, 1,
        launch->shared_bytes, stream, &early, device->architecture >= 90};
    return DRIVER_CALL(cuLaunchKernelEx, &config, (CUfunction)kernel->handle, arguments, NULL);
}

rapt_status rapt_launch(const Device *device, void *stream, const Launch *launch,
                        const void *params) {
    return launch_kernel(&kernels[launch->kernel], device, stream, launch,
                         (void *[]){(void *)params});
}

/* They are never unloaded, as a CUDA graph may hold them. NULL if there is no memory. */
static Kernel *find_generated(const char *name, const char *image) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static struct Generated {
        Kernel kernel;
        struct Generated *older;
    } * newest;
    pthread_mutex_lock(&lock);
    struct Generated *found = newest;
    while (found && found->kernel.image != image)
        found = found->older;
    if (!found && (found = malloc(sizeof *found))) {
        *found = (struct Generated){{name, image}, newest};
        newest = found;
    }
    pthread_mutex_unlock(&lock);
    return found ? &found->kernel : NULL;
}

rapt_status rapt_launch_generated(const Launch *launch, const Run *run, const void *params) {
    const ScoreFunction *function = run->score_function;
    const char *name = kernels[launch->kernel].name;
    for (int32_t i = 0; i < MOST_GENERATED_KERNELS && function->names[i]; i++) {
        if (strcmp(function->names[i], name) != 0) continue;
        Kernel *kernel = find_generated(name, function->images[i]);
        if (!kernel) return FAIL(RAPT_OUT_OF_MEMORY, "there is no memory for a kernel");
        return launch_kernel(kernel, run->device, run->resources.stream, launch,
                             (void *[]){(void *)params, (void *)function->arguments});
    }
    return INVALID("the score function lacks the kernel %s", name);
}

/* 0 if the merge kernel does not serve the task. */
static int64_t count_merge_blocks(const Task *task) {
    const Merge *m = &task->merge;
    if (task->kind != TASK_MERGE || m->out.dtype == RAPT_FLOAT64) return 0;
    for (int32_t i = 0; i < m->count; i++)
        if (m->outs[i].dtype == RAPT_FLOAT64) return 0;
    const int64_t threads = min_i64(task->rows, INT32_MAX) * count_merge_lanes(m);
    return threads < INT32_MAX ? ceil_div(threads, WARPGROUP) : 0;
}

rapt_status rapt_launch_task(const Device *device, void *stream, const Task *task) {
    const int64_t merge_blocks = count_merge_blocks(task);
    if (merge_blocks)
        return rapt_launch(device, stream, &LAUNCH(merge, NULL, merge_blocks, WARPGROUP),
                           &task->merge);
    if (task->kind == TASK_APPEND && task->rows <= INT32_MAX && !has_doubles(&task->append))
        return rapt_launch(device, stream, &LAUNCH(append, NULL, task->rows, WARPGROUP),
                           &task->append);
    return rapt_launch(device, stream,
                       &LAUNCH(task, NULL, count_row_blocks(device, task->rows), WARPGROUP), task);
}
