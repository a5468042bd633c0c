/* Brings inputs into a layout that moves in aligned 16-byte vectors. */
#pragma once

#include "core/plan.h"

/* What a kernel asks of its inputs. With WHOLE_VECTORS, rows must also end on a vector. With
 * BF16X3_ROWS, floats become bfloat16 parts, each rapt_part_width wide. */
typedef enum RowNeeds { ALIGNED_ROWS, WHOLE_VECTORS, BF16X3_ROWS } RowNeeds;

int32_t rapt_part_width(const Problem *problem);

enum { INPUT_Q, INPUT_K, INPUT_V, INPUT_D_OUT, INPUT_BIAS };

/* Returns a view that the kernel can read: the input's own, or that of a copy in q's dtype or in
 * parts, whose launch is added. Broadcast batches and heads stay so. */
View rapt_make_readable(Plan *plan, const Request *request, int32_t input, RowNeeds needs);

/* The same for q, k and v, for a kernel that can also gather a cache element by element, which
 * takes no workspace. Returns whether it must. */
bool rapt_make_readable_or_gather(Plan *plan, const Request *request, const Variant *variant,
                                  Problem *problem);

/* Returns whether TMA can read `*bias`, which may become a copy with padded rows. Kernels can also
 * read a bias element by element, at less than half the speed. */
bool rapt_make_bias_addressable(Plan *plan, const Request *request, View *bias);

/* The most that such a copy takes, for this problem or a smaller one. */
int64_t rapt_bias_copy_bound(const Problem *problem);
