/* A call together with its plan, and the steps that the entry points are made of. */
#pragma once

#include "core/validate.h"

struct rapt_plan {
    Arguments arguments; /* as it was planned; its pointers count for their alignment alone */
    Request request;
    Plan plan;
};

/* Validates `plan->arguments`, and gives its request addresses for pointers. The plan is left
 * empty. */
rapt_status rapt_open_plan(rapt_plan *plan);

/* rapt_open_plan, and then the planner. */
rapt_status rapt_make_plan(rapt_plan *plan, bool has_workspace);

/* The same into new memory, for rapt_plan_destroy. */
rapt_status rapt_new_plan(const Arguments *call, rapt_plan **plan);

/* The name of an argument in which the call differs from the plan's, or NULL if it suits the plan.
 * With `exactly`, better aligned pointers differ too, as they might have a faster plan. */
const char *rapt_find_mismatch(const rapt_plan *plan, const Arguments *call, bool exactly);

/* For a call that suits the plan. A caller that knows where its tensors are need not ask the
 * driver. */
rapt_status rapt_run_plan(const rapt_plan *plan, const Arguments *call, bool checks_places);
