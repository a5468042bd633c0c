/* AVX-512 F, BW, DQ and VL: 32 registers of 16 floats. */
#include <immintrin.h>

#ifdef WITH_AMX
enum { LANES = 16, PANEL_VECTORS = 2 }; /* so that a panel's scores stay in the L1 cache */
#else
enum { LANES = 16, PANEL_VECTORS = 4 };
#endif
#include "cpu/simd/types.h"

SIMD Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
SIMD Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
SIMD bool any_lane(Ints x) { return _mm512_movepi32_mask((__m512i)x); }
SIMD Floats zip_low(Floats a, Floats b) {
    const Ints order = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    return _mm512_permutex2var_ps(a, (__m512i)order, b);
}
SIMD Floats zip_high(Floats a, Floats b) {
    const Ints order = {8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    return _mm512_permutex2var_ps(a, (__m512i)order, b);
}
SIMD Ints widen_bytes(const uint8_t *x) {
    return (Ints)_mm512_cvtepu8_epi32(_mm_loadu_si128((const void *)x));
}
SIMD TwiceHalves widen_signed_bytes(const uint8_t *x) {
    return (TwiceHalves)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const void *)x));
}
SIMD Words widen_halves(const uint16_t *x) {
    return (Words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)x));
}
SIMD Floats load_f16(const uint16_t *x) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)x));
}
SIMD void store_f16(uint16_t *to, Floats x) {
    _mm256_storeu_si256((void *)to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
