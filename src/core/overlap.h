/* Whether non-empty strided tensors share bytes. Interleaved views that share none do not. A
 * layout too tangled to decide quickly counts as overlapping. */
#pragma once

#include "core/view.h"

bool rapt_overlap(const rapt_tensor *a, const rapt_tensor *b);
bool rapt_overlaps_itself(const rapt_tensor *tensor);
