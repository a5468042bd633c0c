/* The vector arithmetic that kernels use, over the instruction set that SIMD_HEADER names. */
#pragma once

#include SIMD_HEADER

SIMD Floats splat(float x) { return x - (Floats){0}; }

SIMD Floats load(const void *from) {
    Floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

SIMD void store(float *to, Floats x) { memcpy(to, &x, sizeof x); }

SIMD Ints lane_numbers(void) {
    Ints numbers;
    for (int32_t i = 0; i < LANES; i++)
        numbers[i] = i;
    return numbers;
}

SIMD Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7fffffff); }

SIMD Floats load_bf16(const uint16_t *from) { return (Floats)(widen_halves(from) << 16); }

/* FP8 is read in units of this, as its bits then make an fp16 number, subnormals included. */
enum { E4M3_UNIT = 256 };

SIMD TwiceHalves f16_from_e4m3(const uint8_t *from) {
    const TwiceHalves shifted = widen_signed_bytes(from) << 7;
    /* The exponent's top bit holds a copy of the sign. Only NaN carries into it, and so sets it. */
    return shifted ^ ((shifted + 0x80) & 0x4000);
}

SIMD void load_e4m3(Floats *two, const uint8_t *from) {
    const TwiceHalves halves = f16_from_e4m3(from);
    uint16_t bits[2 * LANES];
    memcpy(bits, &halves, sizeof bits);
    two[0] = load_f16(bits);
    two[1] = load_f16(bits + LANES);
}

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

/* Lane i of the result is the sum of the lanes of x[i]. It overwrites x. */
SIMD Floats sums_of_lanes(Floats *x) {
#if defined(__AVX2__) && !defined(__AVX512F__) /* where a zip takes two shuffles */
    const Floats low = _mm256_hadd_ps(_mm256_hadd_ps(x[0], x[1]), _mm256_hadd_ps(x[2], x[3]));
    const Floats high = _mm256_hadd_ps(_mm256_hadd_ps(x[4], x[5]), _mm256_hadd_ps(x[6], x[7]));
    return _mm256_permute2f128_ps(low, high, 0x20) + _mm256_permute2f128_ps(low, high, 0x31);
#else
    UNROLL
    for (int32_t i = LANES - 1; i > 0; i--) {
        const int32_t half = 1 << (31 - __builtin_clz(i));
        const Floats a = x[i - half], b = x[i];
        x[i - half] = zip_low(a, b) + zip_high(a, b);
    }
    return x[0];
#endif
}

/* Keeps the compiler from loading x again for each of its uses. */
SIMD Floats in_register(Floats x) {
#ifdef __x86_64__
    __asm__("" : "+v"(x));
#endif
    return x;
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

/* 2^x within 2e-7, for x from -1/2 to 1/2. */
SIMD Floats power_of_fraction(Floats x) {
    Floats sum = multiply_add(splat(0.00132647274F), x, splat(0.00967151297F));
    sum = multiply_add(sum, x, splat(0.0555073375F));
    sum = multiply_add(sum, x, splat(0.240222421F));
    sum = multiply_add(sum, x, splat(0.693146978F));
    return multiply_add(sum, x, splat(1));
}

/* For x below 127. With subnormals flushed it is exactly 0 from -127 down. It keeps NaN. */
SIMD Floats power_of_two(Floats x) {
#ifdef __AVX512F__
    const Floats rest = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    return _mm512_scalef_ps(power_of_fraction(rest), x - rest);
#else
    x = larger(splat(-127), x);
    const Floats rounded = x + (0x1.8p23F + 127); /* the biased exponent is in the low bits */
    return power_of_fraction(x - (rounded - (0x1.8p23F + 127))) * (Floats)((Words)rounded << 23);
#endif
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
