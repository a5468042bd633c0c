/* Exchanges between the lanes of a warp, and between launches. */
#pragma once

#include "cuda/runtime/types.h"

DEVICE int32_t lane_index(void) { return (int32_t)((uint32_t)thread_index() % WARP); }
DEVICE int32_t warp_index(void) { return (int32_t)((uint32_t)thread_index() / WARP); }

DEVICE float shuffle_xor_float(float x, int32_t mask) {
    return float_from_bits(shuffle_xor(bits_of_float(x), mask));
}

/* Of this lane's number and those of the lanes before it. */
DEVICE uint32_t warp_prefix_sum(uint32_t x) {
    UNROLL
    for (int32_t distance = 1; distance < WARP; distance *= 2) {
        const uint32_t earlier = shuffle(x, lane_index() - distance);
        if (lane_index() >= distance) x += earlier;
    }
    return x;
}

/* A launch that needs nothing from the previous one `runs_beside` it. All before that have ended,
 * as it let this one start only then. One block waits at the end, so that the next launch follows
 * both. */
DEVICE void begin_launch(bool runs_beside) {
    if (!runs_beside) pdl_wait();
    pdl_launch_dependents();
}

DEVICE void end_launch(bool runs_beside) {
    if (runs_beside && block_index() == 0) pdl_wait();
}
