/* Host work that the backward families share; see gradient_params.h. */
#pragma once

#include "cuda/common/costs.h"
#include "cuda/common/gradient_params.h"
#include "cuda/support/repack.h"
#include "cuda/support/tiling.h"

/* A family offers its variants for d_k and d_v. Each that is not fused goes with the first for d_q.
 */
typedef struct BackwardFamily {
    Family family;
    RowNeeds needs;
    const BlockCosts *(*costs)(const Request *, const Variant *);
    void (*add_pass)(Plan *, const Request *, const Variant *, GradientParams *, int32_t *counter);
} BackwardFamily;

#define BACKWARD_FEATURES (FEATURE_MASK | FEATURE_DETERMINISTIC)

const char *rapt_backward_refusal(const Request *request);
/* Whether work tiles of several sequences or K/V heads add to the same elements of d_bias. */
bool rapt_blocks_share_d_bias(const Request *request);
int32_t rapt_offer_backward(const Request *request, const Variant *variant, Candidate *offers);
void rapt_lay_out_backward(const Request *request, const Candidate *chosen, Plan *plan);
void rapt_bind_pass(const Run *run, GradientParams *params);
