/* The reference backend on a GPU. */
#include "reference/reference.h"
#include "cuda/runtime/launch.h"
#include "reference/definition.h"

static rapt_status attend(void *params, const Launch *launch, const Run *run) {
    rapt_bind_problem(run, params);
    return launch_bound(launch, run, params);
}

static void lay_out(const Request *r, const Candidate *chosen, Plan *plan) {
    const int64_t blocks = count_row_blocks(&r->device, row_numbers(&r->problem));
    rapt_add_launch(plan, LAUNCH(reference, attend, blocks, WARPGROUP, .note = REFERENCE_NOTE),
                    &r->problem, sizeof r->problem);
}

const Family rapt_gpu_reference = {RAPT_BACKEND_REFERENCE, .variants = rapt_reference_variants,
                                   .offer = rapt_offer_reference, lay_out};
