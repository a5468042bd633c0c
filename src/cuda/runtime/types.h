/* Types that kernels, their launch code and the emulator share. */
#pragma once

#include "core/view.h"
#include <assert.h>
#include <stdalign.h>

#define STRING_(x) #x
#define STRING(x) STRING_(x)
#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)

#define DTYPE_OF_f16 RAPT_FLOAT16
#define DTYPE_OF_bf16 RAPT_BFLOAT16
#define DTYPE_OF_f32 RAPT_FLOAT32
#define BYTES_OF_f16 2
#define BYTES_OF_bf16 2
#define BYTES_OF_f32 4
#define ELEMENT_BYTES JOIN(BYTES_OF_, ELEMENT)
#define ELEMENT_DTYPE JOIN(DTYPE_OF_, ELEMENT)

/* Under BF16X3, a float is the sum of so many bfloat16 numbers, from the largest to the smallest.
 */
enum { FLOAT_PARTS = 3 };

#define LOG2_E 1.44269504F
#define LN_2 0.693147181F

/* Beyond this, rounding a row's offset, in powers of two, would shift the weights by more than
 * 2^-15. */
#define LARGEST_FOLDED_OFFSET 512.0F

enum { WARP = 32, WARPGROUP = 128, WARP_ROWS = 16, HOPPER_SHARED_BYTES = 227 * 1024 };

/* What one thread moves in one access. */
typedef struct Vector {
    alignas(16) uint32_t word[4];
} Vector;

typedef struct FloatPair {
    alignas(8) float value[2];
} FloatPair;

typedef struct FloatQuad {
    alignas(16) float value[4];
} FloatQuad;

typedef struct FourElements {
    alignas(8) uint32_t pair[2];
} FourElements;

/* Whether a view's rows of `width` are made of FourElements. */
SHARED_INLINE bool takes_four_elements(const View *view, int32_t width) {
    const int64_t *stride = view->stride;
    return view->dtype != RAPT_FLOAT32 && stride[COLUMN] == 1 &&
           ((uintptr_t)view->data / 2 | stride[BATCH] | stride[HEAD] | stride[ROW] | width) % 4 ==
               0;
}

/* An mbarrier, in shared memory. */
typedef struct Barrier {
    alignas(8) uint64_t state;
} Barrier;

/* A CUtensorMap. */
typedef struct TensorMap {
    alignas(128) uint64_t opaque[16];
} TensorMap;
