#include "core/tensor.h"

#include "core/overlap.h"
#include <inttypes.h>

typedef struct Phrase {
    char text[104];
} Phrase;

#define DTYPE_NAME(value, name, bytes) [value] = (name),
const char *const rapt_dtype_names[] = {DTYPES(DTYPE_NAME)};

static Phrase tuple_phrase(const int64_t *values, int32_t count) {
    Phrase phrase;
    Text text = {phrase.text, sizeof phrase.text, 0};
    rapt_append(&text, "(");
    for (int32_t i = 0; i < count; i++)
        rapt_append(&text, "%s%" PRId64, i ? ", " : "", values[i]);
    rapt_append(&text, ")");
    return phrase;
}

static Phrase dtypes_phrase(uint32_t dtypes) {
    Phrase phrase = {""};
    Text text = {phrase.text, sizeof phrase.text, 0};
    for (int32_t dtype = RAPT_FLOAT16; dtype <= RAPT_FLOAT8_E4M3; dtype++) {
        if (!(dtypes & DTYPE_BIT(dtype))) continue;
        const char *separator = dtypes >> (dtype + 1) ? ", " : " or ";
        rapt_append(&text, "%s%s", text.length ? separator : "", rapt_dtype_names[dtype]);
    }
    return phrase;
}

static bool is_empty(const rapt_tensor *tensor) {
    if (!tensor->dtype) return true;
    for (int32_t i = 0; i < tensor->rank; i++)
        if (tensor->shape[i] == 0) return true;
    return false;
}

/* So that no offset, nor the sum of a few, overflows 64 bits. */
static bool has_addressable_span(const rapt_tensor *tensor) {
    double elements = 0;
    for (int32_t i = 0; i < tensor->rank; i++)
        elements += fabs((double)tensor->stride[i]) * (double)(tensor->shape[i] - 1);
    return elements < 0x1p56;
}

rapt_status rapt_read_struct(const char *name, const void *given, void *copy, size_t size,
                             size_t first_size) {
    if (!given) return INVALID("%s is NULL", name);
    uint32_t given_size;
    memcpy(&given_size, given, sizeof given_size);
    if (given_size < first_size || given_size > UINT16_MAX)
        return INVALID("%s->size is %" PRIu32 "; expected the struct's size, %zu", name, given_size,
                       size);
    for (size_t i = size; i < given_size; i++)
        if (((const char *)given)[i])
            return INVALID("%s sets a field at byte %zu, which rapt %d.%d.%d does not know; "
                           "expected zeros from byte %zu on",
                           name, i, RAPT_VERSION_MAJOR, RAPT_VERSION_MINOR, RAPT_VERSION_PATCH,
                           size);
    memset(copy, 0, size);
    memcpy(copy, given, given_size < size ? given_size : size);
    return RAPT_OK;
}

rapt_status rapt_check_tensor(const char *name, const rapt_tensor *tensor, uint32_t dtypes,
                              int32_t rank) {
    if (tensor->dtype < RAPT_FLOAT16 || tensor->dtype > RAPT_FLOAT8_E4M3)
        return INVALID("%s has dtype %d, which is not a rapt_dtype; expected %s", name,
                       tensor->dtype, dtypes_phrase(dtypes).text);
    if (!(dtypes & DTYPE_BIT(tensor->dtype)))
        return INVALID("%s has dtype %s; expected %s", name, rapt_dtype_names[tensor->dtype],
                       dtypes_phrase(dtypes).text);
    if (rank != ANY_RANK && tensor->rank != rank)
        return INVALID("%s has rank %d; expected %d", name, tensor->rank, rank);
    if (tensor->rank < 0 || tensor->rank > 4)
        return INVALID("%s has rank %d; expected 0 to 4", name, tensor->rank);
    for (int32_t i = 0; i < tensor->rank; i++)
        if (tensor->shape[i] < 0 || tensor->shape[i] > INT32_MAX)
            return INVALID("%s has shape %s; expected extents from 0 to 2^31 - 1", name,
                           tuple_phrase(tensor->shape, tensor->rank).text);
    if (is_empty(tensor)) return RAPT_OK;
    if (!has_addressable_span(tensor))
        return INVALID("%s has strides %s; expected them to span fewer than 2^56 elements", name,
                       tuple_phrase(tensor->stride, tensor->rank).text);
    if ((uintptr_t)tensor->data & (uintptr_t)(dtype_bytes(tensor->dtype) - 1))
        return INVALID("%s starts at %p; expected a multiple of its element size, %d", name,
                       tensor->data, dtype_bytes(tensor->dtype));
    return RAPT_OK;
}

rapt_status rapt_check_shape(const char *name, const rapt_tensor *tensor, const int64_t *shape,
                             const char *meaning) {
    for (int32_t i = 0; i < tensor->rank; i++)
        if (tensor->shape[i] != shape[i])
            return INVALID("%s has shape %s; expected %s, as %s", name,
                           tuple_phrase(tensor->shape, tensor->rank).text,
                           tuple_phrase(shape, tensor->rank).text, meaning);
    return RAPT_OK;
}

rapt_status rapt_check_broadcast(const char *name, const rapt_tensor *tensor, int32_t rank,
                                 const int64_t *shape, const char *meaning) {
    bool fits = tensor->rank <= rank;
    for (int32_t i = 0; fits && i < tensor->rank; i++)
        fits = tensor->shape[i] == 1 || tensor->shape[i] == shape[rank - tensor->rank + i];
    if (fits) return RAPT_OK;
    return INVALID("%s has shape %s; expected one that broadcasts to %s, as %s", name,
                   tuple_phrase(tensor->shape, tensor->rank).text, tuple_phrase(shape, rank).text,
                   meaning);
}

rapt_status rapt_read_cache_scale(const char *name, const rapt_tensor *each, double all,
                                  const Problem *p, int32_t cache_dtype, CacheScale *scale) {
    if ((is_given(each) || all != 0) && cache_dtype != RAPT_FLOAT8_E4M3)
        return INVALID("%s is given for a cache of %s; expected one of float8_e4m3fn", name,
                       rapt_dtype_names[cache_dtype]);
    if (all != 0 && !(all > 0 && isnormal((float)all)))
        return INVALID("%s is %g; expected a positive finite float", name, all);
    *scale = (CacheScale){.all = all != 0 ? (float)all : 1};
    if (!is_given(each)) return RAPT_OK;
    TRY(rapt_check_tensor(name, each, DTYPE_BIT(RAPT_FLOAT32), ANY_RANK));
    TRY(rapt_check_broadcast(name, each, 2, (int64_t[]){p->sequences, p->kv_heads},
                             "(sequences, K/V heads)"));
    scale->each = rapt_view_of(each, 2);
    return RAPT_OK;
}

static rapt_status check_unshared(const Argument *output, const Argument *arguments,
                                  int32_t count) {
    const rapt_tensor *tensor = output->tensor;
    if (rapt_overlaps_itself(tensor))
        return INVALID("%s overlaps itself, with shape %s and strides %s; expected a place of its "
                       "own for each element",
                       output->name, tuple_phrase(tensor->shape, tensor->rank).text,
                       tuple_phrase(tensor->stride, tensor->rank).text);
    for (const Argument *other = arguments; other < arguments + count; other++)
        if (other != output && !is_empty(other->tensor) && rapt_overlap(tensor, other->tensor))
            return INVALID("%s at %p overlaps %s at %p; expected separate memory", output->name,
                           tensor->data, other->name, other->tensor->data);
    return RAPT_OK;
}

static bool repeats_pointer(const Argument *argument, const Argument *arguments) {
    for (const Argument *earlier = arguments; earlier < argument; earlier++)
        if (earlier->tensor->data == argument->tensor->data && !is_empty(earlier->tensor))
            return true;
    return false;
}

rapt_status rapt_check_memory(const Device *device, const Argument *arguments, int32_t count) {
    for (const Argument *a = arguments; a < arguments + count; a++) {
        if (is_empty(a->tensor)) continue;
        if (!a->tensor->data)
            return INVALID("%s has a NULL data pointer; expected memory for shape %s", a->name,
                           tuple_phrase(a->tensor->shape, a->tensor->rank).text);
        if (device && device->platform->check_pointer && !repeats_pointer(a, arguments))
            TRY(device->platform->check_pointer(device, a->name, a->tensor->data));
    }
    for (const Argument *a = arguments; a < arguments + count; a++)
        if (a->written && !is_empty(a->tensor)) TRY(check_unshared(a, arguments, count));
    return RAPT_OK;
}

View rapt_view_of(const rapt_tensor *tensor, int32_t rank) {
    View view = {.data = tensor->data, .dtype = tensor->dtype};
    if (is_empty(tensor)) return view;
    for (int32_t i = 0; i < tensor->rank; i++)
        if (tensor->shape[i] > 1) view.stride[rank - tensor->rank + i] = tensor->stride[i];
    return view;
}
