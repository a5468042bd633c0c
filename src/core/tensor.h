/* Checks on a caller's structs and tensors that every entry point shares. */
#pragma once

#include "core/device.h"

#define END_OF(type, field) (offsetof(type, field) + sizeof(((type *)0)->field))

enum {
    HALF_DTYPES = DTYPE_BIT(RAPT_FLOAT16) | DTYPE_BIT(RAPT_BFLOAT16),
    FLOAT_DTYPES = HALF_DTYPES | DTYPE_BIT(RAPT_FLOAT32) | DTYPE_BIT(RAPT_FLOAT64),
    CACHE_DTYPES = FLOAT_DTYPES | DTYPE_BIT(RAPT_FLOAT8_E4M3),
    INTEGER_DTYPES = DTYPE_BIT(RAPT_INT32) | DTYPE_BIT(RAPT_INT64),
    ANY_RANK = -1
};

extern const char *const rapt_dtype_names[];

typedef struct Argument {
    const char *name;
    const rapt_tensor *tensor;
    bool written;
} Argument;

/* Copies a size-prefixed struct of any release into this release's, which has `size` bytes and
 * first had `first_size`. */
rapt_status rapt_read_struct(const char *name, const void *given, void *copy, size_t size,
                             size_t first_size);

static inline bool is_given(const rapt_tensor *tensor) { return tensor->dtype || tensor->data; }

/* Checks the dtype, rank, extents and alignment. The other checks rely on this one. */
rapt_status rapt_check_tensor(const char *name, const rapt_tensor *tensor, uint32_t dtypes,
                              int32_t rank);

static inline rapt_status check_optional(const char *name, const rapt_tensor *tensor,
                                         uint32_t dtypes, int32_t rank) {
    return is_given(tensor) ? rapt_check_tensor(name, tensor, dtypes, rank) : RAPT_OK;
}

/* `meaning` names the dimensions, as in "(batch, heads)". */
rapt_status rapt_check_shape(const char *name, const rapt_tensor *tensor, const int64_t *shape,
                             const char *meaning);

rapt_status rapt_check_broadcast(const char *name, const rapt_tensor *tensor, int32_t rank,
                                 const int64_t *shape, const char *meaning);

/* For a problem whose sequences and K/V heads are known. */
rapt_status rapt_read_cache_scale(const char *name, const rapt_tensor *each, double all,
                                  const Problem *problem, int32_t cache_dtype, CacheScale *scale);

/* Checks that data is present, that nothing written overlaps anything and, given a device, that
 * all is on it. */
rapt_status rapt_check_memory(const Device *device, const Argument *arguments, int32_t count);

/* The tensor as the first `rank` dimensions of a view, matched from the right. */
View rapt_view_of(const rapt_tensor *tensor, int32_t rank);
