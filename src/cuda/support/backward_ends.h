/* The launches before and after the kernels of a backward pass. */
#pragma once

#include "core/plan.h"
#include "cuda/common/gradient_params.h"

/* Lays out the RowStats. `d_out` may be a copy of the request's. */
PreprocessParams rapt_take_support(Plan *plan, const Request *request, View d_out);

/* Lays out the SplitSums of d_q, d_k or d_v, which `gradient` counts from 0, if that is wanted.
 * Each batch entry has its splits one after another. */
View rapt_take_split_sums(Plan *plan, PreprocessParams *params, int32_t gradient, int32_t splits);

void rapt_add_preprocess(Plan *plan, const PreprocessParams *params);

/* Adds nothing if there are no sums to round. */
void rapt_add_postprocess(Plan *plan, const PreprocessParams *params);
