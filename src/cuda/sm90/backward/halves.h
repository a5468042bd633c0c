/* What a block mask leaves of each consumer's half of a step. Blocks of 64 and partial blocks often
 * hide all of a half, or none of it. The producer works that out, and drops a step with no half. */
#pragma once

#include "cuda/common/mask.h"

/* Further flags of a step, shifted by the consumer's index. */
enum { STEP_HALF_HIDDEN = 1 << 14, STEP_HALF_WHOLE = 1 << 16 };

/* A lane reads two rows of each half. */
DEVICE uint32_t classify_halves(const Problem *p, Step step) {
    uint32_t shown[2] = {0, 0}, hidden[2] = {0, 0}, flags = 0;
    UNROLL
    for (int32_t i = 0; step.flags & STEP_BY_PATTERN && i < TILE_ROWS / WARP; i++) {
        const uint32_t *bits = pattern_row(p, step, i * WARP + lane_index());
        UNROLL
        for (int32_t word = 0; word < VISIBILITY_WORDS; word++)
            shown[i / 2] |= bits[word], hidden[i / 2] |= ~bits[word];
    }
    UNROLL
    for (int32_t half = 0; half < 2; half++) {
        if (step.flags & STEP_BY_QUARTERS) {
            hidden[half] = hidden_quarters(step, 64 * half + lane_index() % 2 * 63);
            shown[half] = hidden[half] ^ 3;
        }
        if (!warp_any(shown[half])) flags |= STEP_HALF_HIDDEN << half;
        if (!warp_any(hidden[half])) flags |= STEP_HALF_WHOLE << half;
    }
    return flags;
}

/* has_next_step, which also classifies that step's halves. */
DEVICE bool has_next_halves(Walk *walk, const TiledParams *params, const WorkTile *work) {
    while (has_next_step(walk, params, work)) {
        if (!BLOCKS) return true;
        const int32_t lane = highest_bit(walk->unvisited);
        const Step step = {0, shuffle(walk->own.flags, lane), shuffle(walk->own.detail, lane)};
        if (!(step.flags & (STEP_BY_PATTERN | STEP_BY_QUARTERS))) return true;
        const uint32_t halves = classify_halves(&params->problem, step);
        if (lane_index() == lane) walk->own.flags |= halves;
        if (halves != 3 * STEP_HALF_HIDDEN) return true;
        walk->unvisited ^= 1U << lane;
    }
    return false;
}

/* A first step must start the sums, and a fused kernel's d_q needs both consumers. */
DEVICE bool sits_out(Step step, int32_t consumer) {
    return BLOCKS && !FUSED && step.flags & STEP_HALF_HIDDEN << consumer &&
           !(step.flags & STEP_FIRST);
}

/* Spares a consumer the masking that only the other half needs. */
DEVICE Step step_of_half(Step step, int32_t consumer) {
    if (BLOCKS && step.flags & STEP_HALF_WHOLE << consumer && !(step.flags & STEP_BY_CELLS))
        step.flags &= ~(STEP_MASK_BITS | STEP_BY_PATTERN | STEP_BY_QUARTERS);
    return step;
}
