/* The reference backend on the host, and the parts that its GPU twin shares. */
#ifndef RAPT_REFERENCE_REFERENCE_H
#define RAPT_REFERENCE_REFERENCE_H

#include "core/plan.h"

extern const Family rapt_host_reference;
extern const Family rapt_reference_backward; /* for either device */

/* One, which serves everything, as a last resort. */
extern const Variant rapt_reference_variants[];
int32_t rapt_offer_reference(const Request *request, const Variant *variant, Candidate *offers);
#define REFERENCE_NOTE "plain loops in double, far slower than any other backend"

/* Computes d_sinks, if it is wanted. */
void rapt_add_sink_gradient(Plan *plan, const Request *request);

#endif
