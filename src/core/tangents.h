/* What a tangent pass, of forward mode, reads and writes beside its Problem. */
#pragma once

#include "core/gradients.h"

/* With P the weights, and H = P * t_logits:
 *
 *   t_logits = scale * (t_q K^T + Q t_k^T) + t_bias
 *   t_lse    = H's row sums + exp(sink - lse) * t_sinks
 *   t_out    = P t_v + H V - t_lse * out
 *
 * Dropout multiplies the P and H of t_out. A softcap multiplies the products of t_logits by
 * 1 - tanh^2. A tangent that is absent is zero.
 *
 * A Request has tangents in the place of gradients, t_q as d_q and so on. Backends take them as a
 * second Problem, so that whatever reads or copies a tensor serves its tangent too. */
SHARED_INLINE Problem tangents_of(const Problem *p, const Gradients *g) {
    Problem t = *p;
    t.q = g->d_q, t.k = g->d_k, t.v = g->d_v, t.bias = g->d_bias, t.sinks = g->d_sinks;
    t.out = g->d_out, t.lse = g->d_lse;
    return t;
}
