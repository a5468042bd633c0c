#include "target.h"

#include "cuda/common/costs.h"
#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

Target target;
int32_t failure_count;

/* Few enough of the driver's functions to declare here, so that the tests build without CUDA. */
static struct {
    int (*retain)(void **context, int device);
    int (*create)(void **context, unsigned flags, int device);
    int (*destroy)(void *context);
    int (*push)(void *context);
    int (*pop)(void **context);
    int (*allocate)(char **pointer, size_t bytes);
    int (*release)(char *pointer);
    int (*to_device)(char *to, const char *from, size_t bytes);
    int (*to_host)(char *to, const char *from, size_t bytes);
    void *context;
} driver;

static void require(bool condition, const char *what) {
    if (condition) return;
    fprintf(stderr, "failed: %s\n", what);
    exit(EXIT_FAILURE);
}

/* rapt is called with no current context, as from a new thread. */
#define ON_GPU(call)                 \
    do {                             \
        driver.push(driver.context); \
        require((call) == 0, #call); \
        driver.pop(&(void *){NULL}); \
    } while (0)

static void skew_prices(DirectCosts *costs) {
    double *prices = (double *)costs;
    for (size_t i = 0; i < sizeof *costs / sizeof *prices; i++)
        prices[i] = 1e-12 * (double)(scramble(target.seed * 64 + i + 1) % 200) - 1e-10;
    costs->crowding = costs->overlap = 1;
    costs->start = target.is_direct ? 1 : 1e15;
}

/* The linker sends the library's calls through open_skewed, which bends its choices. */
__typeof__(rapt_open_device) open_real __asm__("__real_rapt_open_device");
__typeof__(rapt_open_device) open_skewed __asm__("__wrap_rapt_open_device");

rapt_status open_skewed(int32_t kind, int32_t index, Device *device) {
    static Costs skewed;
    TRY(open_real(kind, index, device));
    device->architecture -= target.sets_down;
    if (kind != RAPT_CUDA || target.backend != RAPT_BACKEND_MMA) return RAPT_OK;
    skewed = *device->costs;
    for (int32_t i = 0; i < 2; i++)
        skew_prices(&skewed.direct[i]), skew_prices(&skewed.direct_backward[i]);
    device->costs = &skewed;
    return RAPT_OK;
}

void open_target(const char *device, const char *backend) {
    target.is_direct = !strcmp(backend, "direct");
    if (target.is_direct) backend = "mma";
    target.device = strcmp(device, "cuda") ? RAPT_CPU : RAPT_CUDA;
    while (rapt_backend_name(target.backend) &&
           strcmp(rapt_backend_name(target.backend), backend) != 0)
        target.backend++;
    require(rapt_backend_name(target.backend), "there is no such backend");
    char description[256];
    if (rapt_describe_device(target.device, 0, description, sizeof description)) {
        printf("skipped: %s\n", rapt_last_error());
        exit(EXIT_SKIPPED);
    }
    puts(description);
    target.emulated = strstr(description, "Emulator");
    if (target.device == RAPT_CPU) return;
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    driver.retain = dlsym(library, "cuDevicePrimaryCtxRetain");
    driver.create = dlsym(library, "cuCtxCreate_v2");
    driver.destroy = dlsym(library, "cuCtxDestroy_v2");
    driver.push = dlsym(library, "cuCtxPushCurrent_v2");
    driver.pop = dlsym(library, "cuCtxPopCurrent_v2");
    driver.allocate = dlsym(library, "cuMemAlloc_v2");
    driver.release = dlsym(library, "cuMemFree_v2");
    driver.to_device = dlsym(library, "cuMemcpyHtoD_v2");
    driver.to_host = dlsym(library, "cuMemcpyDtoH_v2");
    require(driver.retain(&driver.context, 0) == 0, "opening a context");
}

void enter_new_context(void) {
    require(driver.create(&driver.context, 0, 0) == 0, "creating a context");
}

void destroy_context(void) {
    require(driver.destroy(driver.context) == 0 && driver.retain(&driver.context, 0) == 0,
            "destroying a context");
}

void report_failure(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("FAILED: ", stdout);
    vprintf(format, arguments);
    va_end(arguments);
    putchar('\n');
    fflush(stdout);
    failure_count++;
}

/* Returns the elements that one slab spans. */
static int64_t set_strides(const int64_t *shape, Layout layout, int64_t *stride) {
    static const int32_t plain[] = {COLUMN, ROW, HEAD, BATCH};
    static const int32_t token_major[] = {COLUMN, HEAD, ROW, BATCH};
    static const int32_t transposed[] = {ROW, COLUMN, HEAD, BATCH};
    const int32_t *order = layout == TOKEN_MAJOR  ? token_major
                           : layout == TRANSPOSED ? transposed
                                                  : plain;
    int64_t span = 1;
    for (int32_t i = 0; i < 4; i++) {
        stride[order[i]] = span;
        span *= max_i64(shape[order[i]], 1);
        if (i == 0 && layout == SLICED) span = round_up(span, 16) + 16;
        if (i == 0 && layout == MISALIGNED) span |= 1;
    }
    if (layout != FAR_APART) return span;
    span = stride[BATCH];
    stride[BATCH] = 1 << 30;
    return span;
}

Tensor new_tensor(int32_t dtype, int32_t rank, const int64_t *shape, Layout layout) {
    Tensor t = {{NULL, dtype, rank, {1, 1, 1, 1}}, .slabs = 1};
    int64_t *stride = t.host.stride;
    memcpy(t.host.shape, shape, rank * sizeof *shape);
    const int64_t size = dtype_bytes(dtype), lead = layout == MISALIGNED ? 1 + dtype % 3 : 0;
    t.slab_bytes = (set_strides(t.host.shape, layout, stride) + lead) * size;
    if (layout == FAR_APART) t.slabs = shape[BATCH];
    t.slab_stride = stride[BATCH] * size;
    t.bytes = (t.slabs - 1) * t.slab_stride + t.slab_bytes;
    t.memory = t.slabs == 1 ? malloc(t.bytes)
                            : mmap(NULL, t.bytes, PROT_READ | PROT_WRITE,
                                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    require(t.memory && t.memory != MAP_FAILED, "allocating a tensor");
    for (int64_t i = 0; i < t.slabs; i++)
        memset(t.memory + i * t.slab_stride, 0xff, t.slab_bytes);
    t.host.data = t.memory + lead * size;
    if (layout == REVERSED && t.host.shape[ROW]) {
        t.host.data = t.memory + (t.host.shape[ROW] - 1) * stride[ROW] * size;
        stride[ROW] = -stride[ROW];
    }
    t.view = (View){t.host.data, {stride[0], stride[1], stride[2], stride[3]}, dtype};
    return t;
}

void free_tensor(Tensor *t) {
    if (t->device_memory) ON_GPU(driver.release(t->device_memory));
    if (t->slabs > 1)
        munmap(t->memory, t->bytes);
    else
        free(t->memory);
    *t = (Tensor){0};
}

int64_t element_count(const Tensor *t) {
    return t->host.shape[0] * t->host.shape[1] * t->host.shape[2] * t->host.shape[3];
}

void set_element(const Tensor *t, int64_t index, double value) {
    if (t->view.dtype == RAPT_BOOL) ((uint8_t *)t->view.data)[index] = (uint8_t)value;
    if (t->view.dtype == RAPT_INT32) ((int32_t *)t->view.data)[index] = (int32_t)value;
    if (t->view.dtype == RAPT_INT64) ((int64_t *)t->view.data)[index] = (int64_t)value;
    store_double(&t->view, index, value);
}

rapt_tensor upload(Tensor *t) {
    if (target.device == RAPT_CPU || !t->memory) return t->host;
    if (!t->device_memory) ON_GPU(driver.allocate(&t->device_memory, t->bytes));
    for (int64_t i = 0, at = 0; i < t->slabs; i++, at += t->slab_stride)
        ON_GPU(driver.to_device(t->device_memory + at, t->memory + at, t->slab_bytes));
    return describe_on_target(t);
}

rapt_tensor describe_on_target(const Tensor *t) {
    rapt_tensor there = t->host;
    if (t->device_memory) there.data = t->device_memory + ((char *)t->host.data - t->memory);
    return there;
}

void download(Tensor *t) {
    for (int64_t i = 0, at = 0; t->device_memory && i < t->slabs; i++, at += t->slab_stride)
        ON_GPU(driver.to_host(t->memory + at, t->device_memory + at, t->slab_bytes));
}
