#include "cuda/runtime/blas.h"

#include "cuda/runtime/driver.h"
#include "cuda/runtime/launch.h"
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>

/* The few declarations that are needed, so that building needs no cuBLAS. */
enum { AS_STORED, TRANSPOSE };
enum { TYPE_FLOAT32 = 0, TYPE_FLOAT16 = 2, TYPE_BFLOAT16 = 14 };
enum { SUM_IN_FLOAT32 = 68, ANY_ALGORITHM = -1, NO_NARROW_SUMS = 16 };

/* A handle belongs to the context that made it. Unlike its address, a context's id is never reused.
 */
typedef struct Handle {
    unsigned long long context;
    void *blas;
    struct Handle *next;
} Handle;

static struct {
    int (*create)(void **handle);
    int (*set_math)(void *handle, int mode);
    int (*set_stream)(void *handle, void *stream);
    int (*set_workspace)(void *handle, void *memory, size_t bytes);
    int (*multiply)(void *handle, int a_form, int b_form, int m, int n, int k, const float *alpha,
                    const void *a, int a_type, int a_pitch, int64_t a_step, const void *b,
                    int b_type, int b_pitch, int64_t b_step, const float *beta, void *c, int c_type,
                    int c_pitch, int64_t c_step, int count, int sums, int algorithm);
    Handle *handles;
} blas;

static rapt_status check(int status, const char *what) {
    return status ? FAIL(RAPT_DEVICE_ERROR, "cuBLAS failed to %s, with status %d", what, status)
                  : RAPT_OK;
}

static rapt_status open_handle(void **handle) {
    if (!blas.multiply) {
        void *library = dlopen("libcublas.so.13", RTLD_NOW);
        if (!library) library = dlopen("libcublas.so.12", RTLD_NOW);
        if (!library)
            return FAIL(RAPT_NO_DEVICE, "a layer of this size needs cuBLAS 12 or 13: %s",
                        dlerror());
        blas.create = dlsym(library, "cublasCreate_v2");
        blas.set_math = dlsym(library, "cublasSetMathMode");
        blas.set_stream = dlsym(library, "cublasSetStream_v2");
        blas.set_workspace = dlsym(library, "cublasSetWorkspace_v2");
        blas.multiply = dlsym(library, "cublasGemmStridedBatchedEx");
    }
    Handle own = {.next = blas.handles};
    TRY(DRIVER_CALL(cuCtxGetId, NULL, &own.context));
    for (const Handle *known = blas.handles; known; known = known->next)
        if (known->context == own.context) return *handle = known->blas, RAPT_OK;
    TRY(check(blas.create(&own.blas), "start"));
    TRY(check(blas.set_math(own.blas, NO_NARROW_SUMS), "start"));
    Handle *kept = malloc(sizeof *kept);
    if (!kept) return FAIL(RAPT_OUT_OF_MEMORY, "there is no memory for a cuBLAS handle");
    blas.handles = memcpy(kept, &own, sizeof own);
    *handle = own.blas;
    return RAPT_OK;
}

/* The distance between a matrix's dense rows, or 0 if they are not dense or overlap. */
static int32_t pitch_of(int64_t row_stride, int64_t column_stride, int64_t rows, int32_t columns) {
    if (columns > 1 && column_stride != 1) return 0;
    if (rows == 1) return columns;
    return row_stride >= columns && row_stride <= INT32_MAX ? (int32_t)row_stride : 0;
}

static bool batch_joins_rows(const Projection *p, const View *view) {
    return view->stride[BATCH] == p->rows * view->stride[ROW];
}

/* cuBLAS's matrices are column-major, so it computes y^T = weight x^T. */
static rapt_status multiply_locked(const Projection *p, const Device *device,
                                   const Resources *resources) {
    const int64_t *x = p->x.stride, *y = p->y.stride, *weight = p->weight.stride;
    const bool joined = batch_joins_rows(p, &p->x) && batch_joins_rows(p, &p->y) &&
                        (int64_t)p->batch * p->rows <= INT32_MAX;
    const int32_t rows = joined ? p->batch * p->rows : p->rows;
    const int32_t x_pitch = pitch_of(x[ROW], x[COLUMN], rows, p->inputs),
                  y_pitch = pitch_of(y[ROW], y[COLUMN], rows, p->outputs);
    const int32_t by_rows = pitch_of(weight[ROW], weight[COLUMN], p->outputs, p->inputs);
    const int32_t by_columns = pitch_of(weight[COLUMN], weight[ROW], p->inputs, p->outputs);
    if (!x_pitch || !y_pitch || !(by_rows || by_columns))
        return FAIL(RAPT_UNSUPPORTED, "a large layer on a GPU needs features of stride 1, and "
                                      "weights with a dense dimension");
    void *handle;
    TRY(open_handle(&handle));
    TRY(check(blas.set_stream(handle, resources->stream), "take the stream"));
    TRY(check(blas.set_workspace(handle, resources->workspace, BLAS_WORKSPACE_BYTES),
              "take the workspace"));
    const Task fill = {TASK_FILL, (int64_t)p->batch * p->rows,
                       .fill = {p->y, p->bias, {p->batch, 1, p->rows, p->outputs}}};
    if (p->bias.dtype) TRY(rapt_launch_task(device, resources->stream, &fill));
    const int type = p->x.dtype == RAPT_FLOAT32   ? TYPE_FLOAT32
                     : p->x.dtype == RAPT_FLOAT16 ? TYPE_FLOAT16
                                                  : TYPE_BFLOAT16;
    const float one = 1, kept = p->bias.dtype ? 1 : 0;
    return check(blas.multiply(handle, by_rows ? TRANSPOSE : AS_STORED, AS_STORED, p->outputs, rows,
                               p->inputs, &one, p->weight.data, type,
                               by_rows ? by_rows : by_columns, 0, p->x.data, type, x_pitch,
                               x[BATCH], &kept, p->y.data, type, y_pitch, y[BATCH],
                               joined ? 1 : p->batch, SUM_IN_FLOAT32, ANY_ALGORITHM),
                 "multiply");
}

rapt_status rapt_blas_project(const Projection *projection, const Device *device,
                              const Resources *resources) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    const rapt_status status = multiply_locked(projection, device, resources);
    pthread_mutex_unlock(&lock);
    return status;
}
