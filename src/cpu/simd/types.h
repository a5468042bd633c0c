/* Vectors of LANES elements, on which C's operators work lane by lane. A comparison gives -1 or 0.
 *
 * An instruction set's header defines LANES and PANEL_VECTORS (6 times as many sums must fit its
 * registers), includes this file, and then defines:
 *
 *   multiply_add(a, b, c)       a * b + c
 *   larger(a, b)                a > b ? a : b, so b if either is NaN
 *   any_lane(comparison)
 *   zip_low(a, b), zip_high     the lanes of the low or high halves, in turns
 *   widen_bytes, widen_halves   loads, extended with zeros
 *   widen_signed_bytes          a load of 2 * LANES, extended with signs
 *   load_f16, store_f16 */
#include "core/view.h"

#define SIMD static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define UNROLL_TWICE _Pragma("GCC unroll 2")

typedef float Floats __attribute__((vector_size(4 * LANES), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), may_alias));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
typedef uint16_t TwiceHalves __attribute__((vector_size(4 * LANES), may_alias));

SIMD Floats choose(Ints condition, Floats yes, Floats no) {
    return (Floats)((condition & (Ints)yes) | (~condition & (Ints)no));
}
