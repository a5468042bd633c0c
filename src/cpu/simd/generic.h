/* Any CPU: the compiler lowers these vectors to what the baseline has, or to scalars. */
enum { LANES = 4, PANEL_VECTORS = 2 };
#include "cpu/simd/types.h"

SIMD Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
SIMD Floats larger(Floats a, Floats b) { return choose(a > b, a, b); }
SIMD bool any_lane(Ints x) { return x[0] | x[1] | x[2] | x[3]; }
SIMD Floats zip_low(Floats a, Floats b) { return (Floats){a[0], b[0], a[1], b[1]}; }
SIMD Floats zip_high(Floats a, Floats b) { return (Floats){a[2], b[2], a[3], b[3]}; }
SIMD Ints widen_bytes(const uint8_t *x) { return (Ints){x[0], x[1], x[2], x[3]}; }
SIMD TwiceHalves widen_signed_bytes(const uint8_t *x) {
    const int8_t *s = (const int8_t *)x;
    return (TwiceHalves){s[0], s[1], s[2], s[3], s[4], s[5], s[6], s[7]};
}
SIMD Words widen_halves(const uint16_t *x) { return (Words){x[0], x[1], x[2], x[3]}; }

SIMD Floats load_f16(const uint16_t *x) {
    const Words bits = widen_halves(x);
    const Ints size = (Ints)(bits & 0x7fff), normal = (size << 13) + (112 << 23);
    const Floats value = choose(size < 0x0400, __builtin_convertvector(size, Floats) * 0x1p-24F,
                                (Floats)(normal | ((size >= 0x7c00) & 0x7f800000)));
    return (Floats)((Words)value | (bits & 0x8000) << 16);
}

SIMD void store_f16(uint16_t *to, Floats x) {
    for (int32_t i = 0; i < LANES; i++)
        to[i] = f16_from_float(x[i]);
}
