/* The reference backend, which serves everything as a last resort. */
#pragma once

#include "core/plan.h"

extern const Family rapt_reference_forward, rapt_reference_backward, rapt_reference_tangent;

/* Computes d_sinks, if it is wanted. */
void rapt_add_sink_gradient(Plan *plan, const Request *request);
