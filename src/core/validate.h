/* From a caller's arguments to the problem form. */
#ifndef RAPT_CORE_VALIDATE_H
#define RAPT_CORE_VALIDATE_H

#include "core/problem.h"

/* Checks all that can be checked without data pointers, and fills in the problem. */
rapt_status rapt_make_problem(const rapt_attention_args *args, Problem *problem);

/* Checks the values of offsets, lengths and page numbers, which must be in host memory. */
rapt_status rapt_check_indices(const Problem *problem);

#endif
