/* What a backward pass reads and writes beside its Problem. */
#pragma once

#include "core/dropout.h"

/* With P the weights, and delta = d_out . out - d_lse for each row:
 *
 *   d_logits = P * (d_out V^T - delta)      d_bias  = d_logits
 *   d_q      = scale * d_logits K           d_k     = scale * d_logits^T Q
 *   d_v      = P^T d_out                    d_sinks = -sum of exp(sink - lse) * delta
 *
 * Dropout multiplies d_out V^T, and the P of d_v. A softcap multiplies the d_logits of d_q and d_k
 * by 1 - tanh^2. Backends find d_bias zeroed, and d_k and d_v too if some keys are in no sequence.
 */
typedef struct Gradients {
    View d_out, d_lse, d_q, d_k, d_v, d_bias, d_sinks;
    bool deterministic;
    bool are_tangents; /* see tangents.h */
} Gradients;

/* The value of an optional (batch, heads, queries) tensor; 0 if it is absent. */
SHARED_INLINE float row_value(const View *view, int32_t batch, int32_t head, int32_t row) {
    return view->dtype ? ((const float *)view->data)[view_index(view, batch, head, row, 0)] : 0;
}
