/* A stand-in for libcuda with one GPU, whose kernels run on the calling thread before the launch
 * returns. The EMULATED_ variables below change what it claims to be. */
#include "block.h"
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

static int setting(const char *name, int otherwise) {
    const char *text = getenv(name);
    return text ? (int)strtol(text, NULL, 10) : otherwise;
}

static int shared_limit(void) {
    const int architecture = setting("EMULATED_SM", 90);
    return (architecture == 90 ? 227 : architecture == 80 ? 163 : 99) << 10;
}

static void *symbol_in(void *library, const char *prefix, const char *name, const char *suffix) {
    char symbol[128];
    snprintf(symbol, sizeof symbol, "%s%s%s", prefix, name, suffix);
    return library ? dlsym(library, symbol) : NULL;
}

static void *own_symbol(const char *prefix, const char *name, const char *suffix) {
    return symbol_in(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), prefix, name, suffix);
}

CUresult cuGetProcAddress(const char *name, void **address, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
    *address = own_symbol("", name, "_v2");
    if (!*address) *address = own_symbol("", name, "");
    return *address ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

/* Defines a function whose whole work is one expression. */
#define SIMPLE(name, parameters, work) \
    CUresult name parameters {         \
        (void)(work);                  \
        return CUDA_SUCCESS;           \
    }

static _Thread_local int context_depth;
#define THE_CONTEXT ((CUcontext)&context_depth)

SIMPLE(cuInit, (unsigned flags), 0)
SIMPLE(cuDriverGetVersion, (int *version), *version = setting("EMULATED_DRIVER", CUDA_VERSION))
SIMPLE(cuGetErrorString, (CUresult error, const char **text), *text = "the emulator refused")
SIMPLE(cuDeviceGet, (CUdevice * device, int ordinal), *device = ordinal)
SIMPLE(cuDeviceGetCount, (int *count), *count = 1)
SIMPLE(cuDeviceGetName, (char *name, int size, CUdevice device), snprintf(name, size, "Emulator"))
SIMPLE(cuDevicePrimaryCtxRetain, (CUcontext * context, CUdevice device), *context = THE_CONTEXT)
SIMPLE(cuCtxGetCurrent, (CUcontext * context), *context = context_depth ? THE_CONTEXT : NULL)
SIMPLE(cuStreamSynchronize, (CUstream stream), 0)
SIMPLE(cuCtxGetId, (CUcontext context, unsigned long long *id), *id = 1)
SIMPLE(cuCtxGetDevice, (CUdevice * device), *device = 0)
SIMPLE(cuCtxPushCurrent, (CUcontext context), context_depth++)
SIMPLE(cuCtxPopCurrent, (CUcontext * context), context_depth--)
SIMPLE(cuKernelGetFunction, (CUfunction * function, CUkernel kernel),
       *function = (CUfunction)kernel)
SIMPLE(cuLibraryLoadData,
       (CUlibrary * library, const void *code, CUjit_option *jit_options, void **jit_values,
        unsigned jit_count, CUlibraryOption *options, void **values, unsigned count),
       *library = (CUlibrary)code)
SIMPLE(cuMemcpyHtoD, (CUdeviceptr to, const void *from, size_t size),
       memcpy((void *)to, from, size))
SIMPLE(cuMemcpyDtoH, (void *to, CUdeviceptr from, size_t size), memcpy(to, (void *)from, size))

/* NVRTC asks any driver that it finds for this, to share the driver's cache. */
CUresult cuGetExportTable(const void **table, const CUuuid *id) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
    switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
        *value = setting("EMULATED_SM", 90) / 10;
        break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
        *value = setting("EMULATED_SM", 90) % 10;
        break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
        *value = setting("EMULATED_PROCESSORS", 3);
        break;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE:
        *value = setting("EMULATED_CACHE_BYTES", 1 << 19);
        break;
    case CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS:
        *value = setting("EMULATED_HOST_ACCESS", 0);
        break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = shared_limit(); break;
    default: *value = 0;
    }
    return CUDA_SUCCESS;
}

enum { MAX_ALLOCATIONS = 256 };
static struct { CUdeviceptr start, end; } allocations[MAX_ALLOCATIONS];

CUresult cuMemAlloc(CUdeviceptr *pointer, size_t size) {
    for (int i = 0; i < MAX_ALLOCATIONS; i++) {
        if (allocations[i].start) continue;
        void *memory;
        if (posix_memalign(&memory, 256, size)) break;
        *pointer = allocations[i].start = (CUdeviceptr)memory;
        allocations[i].end = *pointer + size;
        return CUDA_SUCCESS;
    }
    return CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemFree(CUdeviceptr pointer) {
    for (int i = 0; i < MAX_ALLOCATIONS; i++)
        if (allocations[i].start == pointer) allocations[i].start = allocations[i].end = 0;
    free((void *)pointer);
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *questions, void **answers,
                                CUdeviceptr pointer) {
    bool on_device = false;
    for (int i = 0; i < MAX_ALLOCATIONS; i++)
        on_device |= pointer >= allocations[i].start && pointer < allocations[i].end;
    for (unsigned i = 0; i < count; i++)
        *(int *)answers[i] = on_device && questions[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE
                                 ? CU_MEMORYTYPE_DEVICE
                                 : 0;
    return CUDA_SUCCESS;
}

struct CUkern_st {
    const char *name;
    const EmulatedKernel *code;
    int shared_limit;
    const void **arguments; /* only a generated kernel has that second parameter */
};

/* The image of a generated kernel is the path of a shared library. */
CUresult cuLibraryGetKernel(CUkernel *kernel, CUlibrary library, const char *name) {
    const char *image = (const char *)library;
    void *generated = image[0] == '/' ? dlopen(image, RTLD_NOW) : NULL;
    const EmulatedKernel *code = image[0] == '/' ? symbol_in(generated, "emulated_", name, "")
                                                 : own_symbol("emulated_", name, "");
    if (!code || !(*kernel = malloc(sizeof **kernel))) return CUDA_ERROR_NOT_FOUND;
    **kernel = (struct CUkern_st){name, code, 48 << 10,
                                  generated ? dlsym(generated, "emulated_arguments") : NULL};
    return CUDA_SUCCESS;
}

SIMPLE(cuKernelSetAttribute,
       (CUfunction_attribute which, int value, CUkernel kernel, CUdevice device),
       kernel->shared_limit = value)

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments,
                          void **extra) {
    const struct CUkern_st *kernel = (CUkernel)function;
    if (!context_depth) return CUDA_ERROR_INVALID_CONTEXT;
    const EmulatedKernel code = {kernel->code->body, (int)config->blockDimX};
    /* Only the direct kernels take their number of warps as an argument. */
    const int fewest = strstr(kernel->name, "direct") ? WARP : kernel->code->threads;
    if ((int)config->gridDimX <= 0 || code.threads < fewest || code.threads % WARP ||
        code.threads > kernel->code->threads ||
        (int)config->sharedMemBytes > min_i32(kernel->shared_limit, shared_limit()))
        return CUDA_ERROR_INVALID_VALUE;
    if (kernel->arguments) *kernel->arguments = arguments[1];
    run_grid(kernel->name, &code, (int)config->gridDimX, (int)config->sharedMemBytes, arguments[0]);
    return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank,
                                void *data, const cuuint64_t *extents, const cuuint64_t *strides,
                                const cuuint32_t *box, const cuuint32_t *steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    if (!context_depth) return CUDA_ERROR_INVALID_CONTEXT;
    bool valid = rank == 4 && (uintptr_t)map % 64 == 0 && data && (uintptr_t)data % 16 == 0 &&
                 swizzle == CU_TENSOR_MAP_SWIZZLE_128B && box[0] == 64 && box[1] - 1 < 256;
    MapFields fields = {data, .box_rows = (int32_t)box[1]};
    for (int i = 0; valid && i < 4; i++) {
        fields.extents[i] = extents[i];
        if (i < 3) fields.strides[i] = strides[i];
        valid = !((extents[i] - 1) >> 32) && (i == 3 || !(strides[i] % 16 || strides[i] >> 40));
    }
    memcpy(map, &fields, sizeof fields);
    return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
