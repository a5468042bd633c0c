/* AArch64's NEON: 32 registers of 4 floats. */
#include <arm_neon.h>

enum { LANES = 4, PANEL_VECTORS = 4 };
#include "cpu/simd/types.h"

SIMD Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
SIMD Floats larger(Floats a, Floats b) { return choose(a > b, a, b); }
SIMD bool any_lane(Ints x) { return vmaxvq_u32((uint32x4_t)x); }
SIMD Floats zip_low(Floats a, Floats b) { return vzip1q_f32(a, b); }
SIMD Floats zip_high(Floats a, Floats b) { return vzip2q_f32(a, b); }
SIMD Ints widen_bytes(const uint8_t *x) { return (Ints){x[0], x[1], x[2], x[3]}; }
SIMD TwiceHalves widen_signed_bytes(const uint8_t *x) {
    return (TwiceHalves)vmovl_s8(vld1_s8((const int8_t *)x));
}
SIMD Words widen_halves(const uint16_t *x) { return (Words)vmovl_u16(vld1_u16(x)); }
SIMD Floats load_f16(const uint16_t *x) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(x))); }
SIMD void store_f16(uint16_t *to, Floats x) { vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(x))); }
