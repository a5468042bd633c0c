/* Plans the tangent pass of the mma backend. */
#include "cuda/sm80/params.h"
#include "cuda/sm80/tangent/params.h"
#include "cuda/support/tangent.h"

#define SERVED(scores) (TANGENT_FEATURES(scores) | FEATURE_EMPTY_QK | FEATURE_EMPTY_V)
#define MOST_WIDTH(element, width) \
    (BYTES_OF_##element * (width) == SLICED_ROW_BYTES ? MAX_WIDTH : (width))
#define MOST_WIDTHS(element, qk_width, v_width) \
    MOST_WIDTH(element, qk_width), MOST_WIDTH(element, v_width)
static const Variant variants[] = {
#include "cuda/sm80/tangent/variants.h"
    {0}};

static rapt_status run_pass(void *params, const Launch *launch, const Run *run) {
    rapt_bind_tangents(run, params);
    return launch_bound(launch, run, params);
}

static void lay_out(const Request *r, const Candidate *chosen, Plan *plan) {
    const Problem *p = &r->problem;
    const Variant *v = chosen->variant;
    const TangentParams params = rapt_prepare_tangents(plan, r, v, WHOLE_VECTORS, false, NULL);
    const int64_t blocks =
        (int64_t)params.tiled.schedule.work_tiles * count_column_slices(p, v->v_width);
    const int32_t shared_bytes =
        TANGENT_SHARED_BYTES(dtype_bytes(p->q.dtype), v->v_width, v->rows, v->keys);
    rapt_add_launch(plan, launch_of(v, run_pass, blocks, MMA_THREADS, shared_bytes), &params,
                    sizeof params);
}

const Family rapt_sm80_tangent = {RAPT_BACKEND_MMA, MODE_TANGENT,      0,
                                  variants,         rapt_size_refusal, .lay_out = lay_out};
