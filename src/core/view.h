/* Strided tensors and their elements, for host and device code alike. */
#pragma once

#include "rapt.h"
#include <math.h>
#include <stdbool.h>
#include <string.h>

#ifdef __CUDACC__
#define SHARED_INLINE static __device__ __forceinline__
#else
#define SHARED_INLINE static inline
#endif

enum { BATCH, HEAD, ROW, COLUMN };

/* Extents live in the problem. A dimension that broadcasts or has extent 1 has stride 0. */
typedef struct View {
    void *data;
    int64_t stride[4]; /* in elements */
    int32_t dtype;     /* 0 if the tensor is absent */
} View;

SHARED_INLINE int32_t min_i32(int32_t a, int32_t b) { return a < b ? a : b; }
SHARED_INLINE int32_t max_i32(int32_t a, int32_t b) { return a > b ? a : b; }
SHARED_INLINE int64_t min_i64(int64_t a, int64_t b) { return a < b ? a : b; }
SHARED_INLINE int64_t max_i64(int64_t a, int64_t b) { return a > b ? a : b; }
SHARED_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
SHARED_INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

SHARED_INLINE int32_t clamp_to_i32(int64_t x, int32_t low, int32_t high) {
    return (int32_t)min_i64(max_i64(x, low), high);
}

#define DTYPES(X)                   \
    X(RAPT_FLOAT16, "float16", 2)   \
    X(RAPT_BFLOAT16, "bfloat16", 2) \
    X(RAPT_FLOAT32, "float32", 4)   \
    X(RAPT_FLOAT64, "float64", 8)   \
    X(RAPT_BOOL, "bool", 1)         \
    X(RAPT_INT32, "int32", 4)       \
    X(RAPT_INT64, "int64", 8)       \
    X(RAPT_FLOAT8_E4M3, "float8_e4m3fn", 1)
#define DTYPE_BIT(dtype) (1U << (dtype))

/* 0 for an absent tensor. With no default case, a dtype that DTYPES lacks does not compile. */
SHARED_INLINE int32_t dtype_bytes(int32_t dtype) {
#define BYTES_CASE(value, name, bytes) \
    case value: return bytes;
    switch ((rapt_dtype)dtype) { DTYPES(BYTES_CASE) }
    return 0;
}

SHARED_INLINE int64_t view_index(const View *view, int64_t batch, int64_t head, int64_t row,
                                 int64_t column) {
    return batch * view->stride[BATCH] + head * view->stride[HEAD] + row * view->stride[ROW] +
           column * view->stride[COLUMN];
}

SHARED_INLINE float float_from_bits(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

SHARED_INLINE uint32_t bits_of_float(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

SHARED_INLINE float float_from_bf16(uint16_t x) { return float_from_bits((uint32_t)x << 16); }

SHARED_INLINE float float_from_f16(uint16_t x) {
    uint32_t sign = (uint32_t)(x & 0x8000) << 16, magnitude = x & 0x7fff;
    if (magnitude >= 0x7c00) return float_from_bits(sign | 0x7f800000 | magnitude << 13);
    if (magnitude >= 0x0400) return float_from_bits(sign | ((magnitude << 13) + (112U << 23)));
    return float_from_bits(sign | bits_of_float((float)magnitude * 0x1p-24F));
}

SHARED_INLINE float float_from_e4m3(uint8_t x) {
    const uint32_t sign = (uint32_t)(x & 0x80) << 24, magnitude = x & 0x7f;
    if (magnitude == 0x7f) return NAN;
    if (magnitude >= 8) return float_from_bits(sign | ((magnitude << 20) + (120U << 23)));
    return float_from_bits(sign | bits_of_float((float)magnitude * 0x1p-9F));
}

/* All narrowings round to nearest, ties to even. */
SHARED_INLINE uint16_t bf16_from_float(float x) {
    uint32_t bits = bits_of_float(x);
    if ((bits & 0x7fffffff) > 0x7f800000) return 0x7fff;
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

SHARED_INLINE uint16_t f16_from_float(float x) {
    uint32_t sign = bits_of_float(x) >> 16 & 0x8000, magnitude = bits_of_float(x) & 0x7fffffff;
    if (magnitude > 0x7f800000) return 0x7fff;
    if (magnitude >= 0x47800000) return (uint16_t)(sign | 0x7c00);
    if (magnitude < 0x38800000) /* adding 1/2 leaves multiples of 2^-24 in the low bits */
        return (uint16_t)(sign | (bits_of_float(fabsf(x) + 0.5F) - 0x3f000000));
    return (uint16_t)(sign | (magnitude - (112U << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13);
}

/* Saturates, as the format has no infinity. It has no branch, so that loops over it become vectors.
 * Adding 2^20 times the number's power of two leaves the count of FP8's steps in the low bits. */
SHARED_INLINE uint8_t e4m3_from_float(float x) {
    const int32_t magnitude = (int32_t)(bits_of_float(x) & 0x7fffffff), least_normal = 0x3c800000;
    const int32_t is_nan = magnitude > 0x7f800000,
                  power = max_i32(magnitude & 0x7f800000, least_normal);
    const uint32_t steps =
        bits_of_float(fabsf(x) + float_from_bits((uint32_t)power + (20U << 23))) & 0x1f;
    const int32_t code = min_i32(((power - least_normal) >> 20) + (int32_t)steps, 0x7e);
    const int32_t sign = (int32_t)(bits_of_float(x) >> 31) & ~is_nan;
    return (uint8_t)(sign << 7 | (code + is_nan));
}

/* Of 16 bits or more. Only load_double and store_double take FP8, so that kernels stay small. */
SHARED_INLINE float load_float(const View *view, int64_t index) {
    if (view->dtype == RAPT_FLOAT32) return ((const float *)view->data)[index];
    if (view->dtype == RAPT_FLOAT64) return (float)((const double *)view->data)[index];
    uint16_t bits = ((const uint16_t *)view->data)[index];
    return view->dtype == RAPT_FLOAT16 ? float_from_f16(bits) : float_from_bf16(bits);
}

SHARED_INLINE double load_double(const View *view, int64_t index) {
    if (view->dtype == RAPT_FLOAT64) return ((const double *)view->data)[index];
    if (view->dtype == RAPT_FLOAT8_E4M3)
        return float_from_e4m3(((const uint8_t *)view->data)[index]);
    return load_float(view, index);
}

SHARED_INLINE int64_t load_integer(const View *view, int64_t index) {
    if (view->dtype == RAPT_INT64) return ((const int64_t *)view->data)[index];
    return ((const int32_t *)view->data)[index];
}

SHARED_INLINE bool load_bool(const View *view, int64_t index) {
    return ((const uint8_t *)view->data)[index] != 0;
}

SHARED_INLINE void store_float(const View *view, int64_t index, float x) {
    if (view->dtype == RAPT_FLOAT32) ((float *)view->data)[index] = x;
    if (view->dtype == RAPT_FLOAT64) ((double *)view->data)[index] = x;
    if (view->dtype == RAPT_FLOAT16) ((uint16_t *)view->data)[index] = f16_from_float(x);
    if (view->dtype == RAPT_BFLOAT16) ((uint16_t *)view->data)[index] = bf16_from_float(x);
}

SHARED_INLINE void store_double(const View *view, int64_t index, double x) {
    if (view->dtype == RAPT_FLOAT64)
        ((double *)view->data)[index] = x;
    else if (view->dtype == RAPT_FLOAT8_E4M3)
        ((uint8_t *)view->data)[index] = e4m3_from_float((float)x);
    else
        store_float(view, index, (float)x);
}
