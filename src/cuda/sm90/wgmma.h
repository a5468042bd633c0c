/* The operand lists of wgmma, which inline PTX needs spelled out for each width n. */
#pragma once

// clang-format off
#define EIGHT(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3]), \
                 "+f"(d[(i) + 4]), "+f"(d[(i) + 5]), "+f"(d[(i) + 6]), "+f"(d[(i) + 7])

#define SUMS_16 EIGHT(0)
#define SUMS_32 SUMS_16, EIGHT(8)
#define SUMS_48 SUMS_32, EIGHT(16)
#define SUMS_64 SUMS_48, EIGHT(24)
#define SUMS_80 SUMS_64, EIGHT(32)
#define SUMS_96 SUMS_80, EIGHT(40)
#define SUMS_112 SUMS_96, EIGHT(48)
#define SUMS_128 SUMS_112, EIGHT(56)
#define SUMS_144 SUMS_128, EIGHT(64)
#define SUMS_160 SUMS_144, EIGHT(72)
#define SUMS_176 SUMS_160, EIGHT(80)
#define SUMS_192 SUMS_176, EIGHT(88)
#define SUMS_208 SUMS_192, EIGHT(96)
#define SUMS_224 SUMS_208, EIGHT(104)
#define SUMS_240 SUMS_224, EIGHT(112)
#define SUMS_256 SUMS_240, EIGHT(120)

#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_32 NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_48 NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define NAMES_64 NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_80 NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_96 NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_112 NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define NAMES_128 NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_144 NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define NAMES_160 NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define NAMES_176 NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define NAMES_192 NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_208 NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define NAMES_224 NAMES_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define NAMES_240 NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define NAMES_256 NAMES_240 ", %120, %121, %122, %123, %124, %125, %126, %127"

#define WGMMA(n, flag) \
    "{ .reg .pred p; setp.ne.b32 p, %" #flag ", 0; wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." \
    STRING(ELEMENT) "." STRING(ELEMENT) " {" NAMES_##n "}, "

/* i0 to i5 number the operands that follow the n / 2 accumulators. */
#define WGMMA_SHAPE(n, i0, i1, i2, i3, i4, i5) \
    DEVICE void wgmma_shared_##n(float *d, uint64_t a, uint64_t b, int32_t accumulate) { \
        asm volatile(WGMMA(n, i0) "%" #i1 ", %" #i2 ", p, 1, 1, 0, 0; }" \
                     : SUMS_##n : "r"(accumulate), "l"(a), "l"(b)); \
    } \
    DEVICE void wgmma_transposed_##n(float *d, uint64_t a, uint64_t b, int32_t accumulate) { \
        asm volatile(WGMMA(n, i0) "%" #i1 ", %" #i2 ", p, 1, 1, 1, 1; }" \
                     : SUMS_##n : "r"(accumulate), "l"(a), "l"(b)); \
    } \
    DEVICE void wgmma_mixed_##n(float *d, uint64_t a, uint64_t b, int32_t accumulate) { \
        asm volatile(WGMMA(n, i0) "%" #i1 ", %" #i2 ", p, 1, 1, 0, 1; }" \
                     : SUMS_##n : "r"(accumulate), "l"(a), "l"(b)); \
    } \
    DEVICE void wgmma_registers_##n(float *d, const uint32_t *a, uint64_t b, int32_t accumulate) { \
        asm volatile(WGMMA(n, i0) "{%" #i1 ", %" #i2 ", %" #i3 ", %" #i4 "}, %" #i5 ", p, 1, 1, 1; }" \
                     : SUMS_##n \
                     : "r"(accumulate), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)); \
    } \
    DEVICE void wgmma_held_##n(float *d, const uint32_t *a, uint64_t b, int32_t accumulate) { \
        asm volatile(WGMMA(n, i0) "{%" #i1 ", %" #i2 ", %" #i3 ", %" #i4 "}, %" #i5 ", p, 1, 1, 0; }" \
                     : SUMS_##n \
                     : "r"(accumulate), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)); \
    }

WGMMA_SHAPE(32, 16, 17, 18, 19, 20, 21)
WGMMA_SHAPE(48, 24, 25, 26, 27, 28, 29)
WGMMA_SHAPE(64, 32, 33, 34, 35, 36, 37)
WGMMA_SHAPE(80, 40, 41, 42, 43, 44, 45)
WGMMA_SHAPE(96, 48, 49, 50, 51, 52, 53)
WGMMA_SHAPE(128, 64, 65, 66, 67, 68, 69)
WGMMA_SHAPE(192, 96, 97, 98, 99, 100, 101)
WGMMA_SHAPE(256, 128, 129, 130, 131, 132, 133)
// clang-format on
