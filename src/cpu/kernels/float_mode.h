/* Tiny weights give subnormal products, which cost some x86 cores a hundred times as much. */
#pragma once

#include <stdint.h>

#ifdef __x86_64__
#include <xmmintrin.h>

static inline uint32_t flush_subnormals(void) {
    const uint32_t mode = _mm_getcsr();
    _mm_setcsr(mode | _MM_FLUSH_ZERO_ON | _MM_MASK_MASK);
    return mode;
}
static inline void restore_float_mode(uint32_t mode) { _mm_setcsr(mode); }
#else
static inline uint32_t flush_subnormals(void) { return 0; }
static inline void restore_float_mode(uint32_t mode) {}
#endif
