/* How a pass that follows the forward one gets its weights from the LSE. */
#pragma once

#include "cuda/common/gradient_params.h"

/* All but minus_delta. */
DEVICE RowStats stats_from_lse(const Problem *p, int32_t batch, int32_t head, int32_t row,
                               float lse, float rest) {
    const bool folds = !(fabsf(lse) > LARGEST_FOLDED_OFFSET * LN_2) || lse == -INFINITY;
    RowStats stats = {0};
    stats.offset = lse == -INFINITY ? INFINITY : (folds ? lse + rest : rest) * LOG2_E;
    stats.excess = folds ? 0 : lse;
    if (p->dropout_threshold) stats.stream = dropout_stream(p, batch, head, row);
    return stats;
}

DEVICE RowStats row_stats(const Problem *p, int32_t batch, int32_t head, int32_t row) {
    return stats_from_lse(p, batch, head, row, row_value(&p->lse, batch, head, row),
                          row_value(&p->lse_rest, batch, head, row));
}

/* A logit is rounded as the forward pass rounded its maximum, so that even huge ones cancel. */
DEVICE float without_excess(float score, float excess, float unit) {
    const float below = rounded_product(score, unit) - excess;
    return excess != 0 ? (below > 1 ? 1 : below) * fast_reciprocal(unit) : score;
}
