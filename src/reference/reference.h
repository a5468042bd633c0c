/* The reference backend on the host, and the parts that its GPU twin shares. */
#ifndef RAPT_REFERENCE_REFERENCE_H
#define RAPT_REFERENCE_REFERENCE_H

#include "core/backend.h"

extern const Backend rapt_host_reference;
extern const BackwardBackend rapt_reference_backward; /* for either device */

/* Computes d_sinks, if it is wanted. */
rapt_status rapt_reference_sink_gradient(const Backward *call);

const char *rapt_reference_refusal(const Problem *problem, const Device *device);
void rapt_reference_plan(const Problem *problem, const Device *device, Plan *plan);
uint64_t rapt_reference_workspace_bound(const Problem *problem, const Device *device);
void rapt_reference_describe(const Problem *problem, const Device *device, const Plan *plan,
                             Text *text);

#endif
