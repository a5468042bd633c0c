/* The vector arithmetic that kernels use, over the instruction set that SIMD_HEADER names. */
#ifndef RAPT_CPU_SIMD_VECTORS_H
#define RAPT_CPU_SIMD_VECTORS_H

#include SIMD_HEADER

SIMD Floats splat(float x) { return x - (Floats){0}; }

SIMD Floats load(const float *from) {
    Floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

SIMD void store(float *to, Floats x) { memcpy(to, &x, sizeof x); }

SIMD Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7fffffff); }

SIMD Floats load_bf16(const uint16_t *from) { return (Floats)(widen_halves(from) << 16); }

SIMD void store_bf16(uint16_t *to, Floats x) {
    const Words bits = (Words)x, rounded = bits + 0x7fff + (bits >> 16 & 1);
    const Words top = (Words)choose((Ints)magnitude(x) > 0x7f800000, splat(NAN), (Floats)rounded);
    const Halves halves = __builtin_convertvector(top >> 16, Halves);
    memcpy(to, &halves, sizeof halves);
}

SIMD float sum_of_lanes(Floats x) {
    UNROLL
    for (int32_t width = LANES; width > 1; width /= 2)
        x = zip_low(x, x) + zip_high(x, x);
    return x[0];
}

SIMD void transpose_square(Floats *rows) {
    UNROLL
    for (int32_t width = LANES; width > 1; width /= 2) {
        Floats zipped[LANES];
        UNROLL
        for (int32_t i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = zip_low(rows[i], rows[i + LANES / 2]);
            zipped[2 * i + 1] = zip_high(rows[i], rows[i + LANES / 2]);
        }
        UNROLL
        for (int32_t i = 0; i < LANES; i++)
            rows[i] = zipped[i];
    }
}

/* 2^x within 2e-7, for x below 127. It is exactly 0 from -127 down, and keeps NaN. Adding the
 * constant rounds x, and leaves the biased exponent in the low bits. */
SIMD Floats power_of_two(Floats x) {
    x = larger(splat(-127), x);
    const Floats rounded = x + (0x1.8p23F + 127), rest = x - (rounded - (0x1.8p23F + 127));
    Floats sum = multiply_add(splat(0.00132647274F), rest, splat(0.00967151297F));
    sum = multiply_add(sum, rest, splat(0.0555073375F));
    sum = multiply_add(sum, rest, splat(0.240222421F));
    sum = multiply_add(sum, rest, splat(0.693146978F));
    return multiply_add(sum, rest, splat(1)) * (Floats)((Words)rounded << 23);
}

/* The Taylor series near 0, where the quotient would lose its leading digits. */
SIMD Floats hyperbolic_tangent(Floats x) {
    const Floats square = x * x, decay = power_of_two(magnitude(x) * (float)(-2 * M_LOG2E));
    const Floats far = (Floats)((Words)((1 - decay) / (1 + decay)) | ((Words)x & 0x80000000));
    Floats sum = multiply_add(square, splat(-1382.0F / 155925), splat(62.0F / 2835));
    sum = multiply_add(sum, square, splat(-17.0F / 315));
    sum = multiply_add(sum, square, splat(2.0F / 15));
    sum = multiply_add(sum, square, splat(-1.0F / 3));
    return choose(square < 0.16F, multiply_add(sum * square, x, x), far);
}

#endif
