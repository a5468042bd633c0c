/* AVX2 with FMA and F16C: 16 registers of 8 floats. */
#include <immintrin.h>

enum { LANES = 8, PANEL_VECTORS = 2 };
#include "cpu/simd/types.h"

SIMD Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
SIMD Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
SIMD bool any_lane(Ints x) { return _mm256_movemask_ps((Floats)x); }
SIMD Floats zip_low(Floats a, Floats b) {
    return _mm256_permute2f128_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b), 0x20);
}
SIMD Floats zip_high(Floats a, Floats b) {
    return _mm256_permute2f128_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b), 0x31);
}
SIMD Ints widen_bytes(const uint8_t *x) { return (Ints)_mm256_cvtepu8_epi32(_mm_loadu_si64(x)); }
SIMD TwiceHalves widen_signed_bytes(const uint8_t *x) {
    return (TwiceHalves)_mm256_cvtepi8_epi16(_mm_loadu_si128((const void *)x));
}
SIMD Words widen_halves(const uint16_t *x) {
    return (Words)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)x));
}
SIMD Floats load_f16(const uint16_t *x) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)x));
}
SIMD void store_f16(uint16_t *to, Floats x) {
    _mm_storeu_si128((void *)to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
