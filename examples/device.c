#include "device.h"

#include <dlfcn.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void *driver; /* NULL on the CPU */
static void *allocations[64];
static size_t allocation_count;

static void require(int succeeded, const char *message) {
    if (succeeded) return;
    fprintf(stderr, "%s\n", message);
    exit(EXIT_FAILURE);
}

void check(rapt_status status) { require(status == RAPT_OK, rapt_last_error()); }

#define CUDA(name, types, ...) \
    require(((int(*) types)dlsym(driver, name))(__VA_ARGS__) == 0, name " failed")

int32_t open_best_device(void) {
    char text[256];
    if (rapt_describe_device(RAPT_CUDA, 0, text, sizeof text) == RAPT_OK) {
        void *context;
        driver = dlopen("libcuda.so.1", RTLD_NOW);
        CUDA("cuDevicePrimaryCtxRetain", (void **, int), &context, 0);
        CUDA("cuCtxPushCurrent_v2", (void *), context);
    } else {
        printf("Using the CPU: %s\n", rapt_last_error());
        check(rapt_describe_device(RAPT_CPU, 0, text, sizeof text));
    }
    puts(text);
    return driver ? RAPT_CUDA : RAPT_CPU;
}

void *allocate(size_t bytes) {
    void *memory = driver ? NULL : malloc(bytes + 1);
    if (driver) CUDA("cuMemAlloc_v2", (void **, size_t), &memory, bytes + 1);
    require(memory && allocation_count < sizeof allocations / sizeof(void *), "out of memory");
    return allocations[allocation_count++] = memory;
}

void release_all(void) {
    while (allocation_count)
        if (driver)
            CUDA("cuMemFree_v2", (void *), allocations[--allocation_count]);
        else
            free(allocations[--allocation_count]);
}

void copy_to_device(void *to, const void *from, size_t bytes) {
    if (driver)
        CUDA("cuMemcpyHtoD_v2", (void *, const void *, size_t), to, from, bytes);
    else
        memcpy(to, from, bytes);
}

void wait_for_device(void) {
    if (driver) CUDA("cuStreamSynchronize", (void *), NULL);
}

static size_t element_bytes(int32_t dtype) {
    return dtype == RAPT_BOOL ? 1 : dtype < RAPT_FLOAT32 ? 2 : 4;
}

rapt_tensor empty_tensor(int32_t dtype, int32_t rank, const int64_t *shape) {
    rapt_tensor tensor = {NULL, dtype, rank};
    int64_t count = 1;
    for (int32_t i = rank - 1; i >= 0; count *= shape[i--]) {
        tensor.shape[i] = shape[i];
        tensor.stride[i] = count;
    }
    tensor.data = allocate(count * element_bytes(dtype));
    return tensor;
}

/* Near enough to normal: the sum of four bytes. */
static float random_normal(void) {
    static uint64_t state;
    state = state * 6364136223846793005U + 1;
    return (float)((int)((state >> 56) + (state >> 48 & 255) + (state >> 40 & 255) +
                         (state >> 32 & 255)) -
                   510) /
           147.8F;
}

/* Truncates, and takes tiny numbers as 0. */
static uint16_t narrow(int32_t dtype, float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    if (dtype == RAPT_BFLOAT16) return (uint16_t)(bits >> 16);
    return fabsf(x) < 0x1p-14F
               ? 0
               : (uint16_t)((bits >> 16 & 0x8000) | (((bits >> 13) - (112 << 10)) & 0x7fff));
}

static float widen(int32_t dtype, uint16_t half) {
    const uint32_t bits = dtype == RAPT_BFLOAT16 ? (uint32_t)half << 16
                                                 : (half & 0x8000U) << 16 | (half & 0x7fffU) << 13;
    float x;
    memcpy(&x, &bits, sizeof x);
    return dtype == RAPT_BFLOAT16 ? x : x * 0x1p112F;
}

rapt_tensor random_tensor(int32_t dtype, int32_t rank, const int64_t *shape, float spread) {
    const rapt_tensor tensor = empty_tensor(dtype, rank, shape);
    const size_t count = shape[0] * tensor.stride[0];
    void *host = malloc(count * sizeof(float));
    require(host != NULL, "out of memory");
    for (size_t i = 0; i < count; i++)
        if (dtype == RAPT_FLOAT32)
            ((float *)host)[i] = spread * random_normal();
        else
            ((uint16_t *)host)[i] = narrow(dtype, spread * random_normal());
    copy_to_device(tensor.data, host, count * element_bytes(dtype));
    free(host);
    return tensor;
}

rapt_tensor heads_first(rapt_tensor t) {
    return (rapt_tensor){t.data,
                         t.dtype,
                         4,
                         {t.shape[0], t.shape[2], t.shape[1], t.shape[3]},
                         {t.stride[0], t.stride[2], t.stride[1], t.stride[3]}};
}

static float *read_floats(const rapt_tensor *tensor, size_t count) {
    const size_t bytes = count * element_bytes(tensor->dtype);
    float *floats = calloc(2 * count, sizeof *floats);
    require(floats != NULL, "out of memory");
    void *raw = tensor->dtype == RAPT_FLOAT32 ? floats : floats + count;
    if (driver)
        CUDA("cuMemcpyDtoH_v2", (void *, const void *, size_t), raw, tensor->data, bytes);
    else
        memcpy(raw, tensor->data, bytes);
    for (size_t i = 0; raw != floats && i < count; i++)
        floats[i] = widen(tensor->dtype, ((const uint16_t *)raw)[i]);
    return floats;
}

double relative_error(const rapt_tensor *actual, const rapt_tensor *expected, size_t count) {
    float *a = read_floats(actual, count), *e = read_floats(expected, count);
    double error = 0, size = 0;
    for (size_t i = 0; i < count; i++) {
        error += (a[i] - e[i]) * (a[i] - e[i]);
        size += e[i] * e[i];
    }
    free(a);
    free(e);
    return sqrt(error / size);
}
