/* The device under test, and tensors that live both there and on the host. */
#pragma once

#include "core/view.h"

enum { EXIT_SKIPPED = 77 };

typedef struct Target {
    int32_t device, backend;
    bool emulated;
    /* check_case runs a CPU's best instruction set and `lower_sets` more, against one reference.
     * `sets_down` is how far below the best it is. */
    int32_t lower_sets, sets_down;
    /* The mma backend has two kinds of kernels. "direct" takes the direct ones where they serve,
     * with prices that `seed` picks, and so in any geometry. "mma" never takes them. */
    bool is_direct;
    uint32_t seed;
} Target;

extern Target target;

/* Takes "cpu" or "cuda", and a backend's name or "direct". Exits with EXIT_SKIPPED if there is no
 * GPU. */
void open_target(const char *device, const char *backend);

/* Between these two, all GPU work runs in a context that is not the primary one. */
void enter_new_context(void);
void destroy_context(void);

__attribute__((format(printf, 1, 2))) void report_failure(const char *format, ...);
#define EXPECT(condition, ...) ((condition) ? true : (report_failure(__VA_ARGS__), false))
extern int32_t failure_count;

typedef enum Layout {
    DENSE,
    TOKEN_MAJOR, /* (batch, row, head, column) in memory */
    SLICED,      /* aligned, with gaps between rows */
    MISALIGNED,  /* odd strides, from an odd address */
    TRANSPOSED,  /* rows are innermost */
    REVERSED,    /* rows have a negative stride */
    FAR_APART,   /* a batch stride of 2^30 */
} Layout;

/* Bytes between elements hold 0xff, which is NaN in every float dtype. */
typedef struct Tensor {
    rapt_tensor host;
    View view;
    char *memory, *device_memory;
    int64_t bytes, slabs, slab_bytes, slab_stride; /* only the slabs are ever touched */
} Tensor;

Tensor new_tensor(int32_t dtype, int32_t rank, const int64_t *shape, Layout layout);
void free_tensor(Tensor *tensor);

int64_t element_count(const Tensor *tensor);

/* An element's number in row-major order, and its coordinates. */
typedef struct Element {
    int64_t number, count;
    int32_t at[4];
} Element;

static inline void step_element(Element *e, const Tensor *tensor) {
    e->number++;
    for (int32_t i = 3; ++e->at[i] == tensor->host.shape[i] && i; i--)
        e->at[i] = 0;
}

#define EACH_ELEMENT(e, tensor) \
    for (Element e = {0, element_count(tensor)}; (e).number < (e).count; step_element(&(e), tensor))

static inline int64_t index_at(const View *view, const int32_t *at) {
    return view_index(view, at[0], at[1], at[2], at[3]);
}

static inline double value_at(const View *view, const int32_t *at) {
    return load_double(view, index_at(view, at));
}

void set_element(const Tensor *tensor, int64_t index, double value);

/* Copies the tensor to the target, and describes it there. */
rapt_tensor upload(Tensor *tensor);
rapt_tensor describe_on_target(const Tensor *tensor);
void download(Tensor *tensor);
