#include "cuda/support/repack.h"

#include "cuda/runtime/launch.h"
#include "cuda/runtime/tensor_map.h"
#include "cuda/support/params.h"

int32_t rapt_part_width(const Problem *p) {
    return (int32_t)round_up(max_i32(p->qk_width, p->v_width), 64);
}

static bool is_of_keys(int32_t input) { return input == INPUT_K || input == INPUT_V; }
static int32_t width_of(const Problem *p, int32_t input) {
    return input == INPUT_BIAS ? p->k_len : input < INPUT_V ? p->qk_width : p->v_width;
}

static const View *view_of(const Request *r, int32_t input) {
    const View *const views[] = {&r->problem.q, &r->problem.k, &r->problem.v, &r->gradients.d_out,
                                 &r->problem.bias};
    return views[input];
}

static bool is_readable(const Request *r, int32_t input, RowNeeds needs, int32_t dtype) {
    const Problem *p = &r->problem;
    const View *view = view_of(r, input);
    const int32_t rows = is_of_keys(input) ? p->k_rows : p->q_len, width = width_of(p, input);
    if (!rows || (is_of_keys(input) && !p->k_batch) || !width) return true;
    return needs != BF16X3_ROWS && view->dtype == dtype && rapt_is_addressable(view, rows, width) &&
           (needs != WHOLE_VECTORS || width * dtype_bytes(view->dtype) % sizeof(Vector) == 0);
}

static rapt_status repack(void *argument, const Launch *launch, const Run *run) {
    RepackParams *params = argument;
    BIND(run, params->source.data);
    BIND(run, params->destination);
    rapt_bind_problem(run, &params->problem);
    return launch_bound(launch, run, params);
}

View rapt_make_readable(Plan *plan, const Request *r, int32_t input, RowNeeds needs) {
    static const char *const notes[] = {"copied: q", "copied: k", "copied: v", "copied: d_out",
                                        "copied: bias"};
    const Problem *p = &r->problem;
    const View *view = view_of(r, input);
    if (is_readable(r, input, needs, p->q.dtype)) return *view;
    const bool keys = is_of_keys(input), in_parts = needs == BF16X3_ROWS;
    const CopyFormat format = in_parts                     ? AS_PARTS
                              : p->q.dtype == RAPT_FLOAT32 ? AS_FLOATS
                                                           : AS_HALVES;
    const int32_t elements = format == AS_FLOATS ? 4 : 8, parts = in_parts ? FLOAT_PARTS : 1;
    RepackParams params = {
        *view,
        NULL,
        {!view->stride[BATCH] ? 1
         : keys               ? p->k_batch
                              : p->batch,
         !view->stride[HEAD] ? 1
         : keys              ? p->kv_heads
                             : p->heads,
         keys ? p->k_rows : p->q_len, width_of(p, input)},
        (int32_t)ceil_div(in_parts ? rapt_part_width(p) : width_of(p, input), elements),
        format,
        keys && p->features & FEATURE_CACHE,
        *p};
    View copy = {.stride[COLUMN] = 1, .dtype = in_parts ? RAPT_BFLOAT16 : p->q.dtype};
    int64_t vectors = params.row_vectors;
    for (int32_t dimension = ROW; dimension >= BATCH; vectors *= params.extent[dimension--])
        copy.stride[dimension] = params.extent[dimension] > 1 ? vectors * parts * elements : 0;
    copy.data = params.destination =
        arena_take(&plan->arena, vectors * parts * (int64_t)sizeof(Vector));
    const int64_t blocks = min_i64(ceil_div(vectors, REPACK_THREADS), 6L * r->device.processors);
    rapt_add_launch(plan, LAUNCH(repack, repack, blocks, REPACK_THREADS, .note = notes[input]),
                    &params, sizeof params);
    return copy;
}

bool rapt_make_readable_or_gather(Plan *plan, const Request *r, const Variant *v, Problem *p) {
    const int32_t stored = v->needs & FEATURE_FP8_KV ? RAPT_FLOAT8_E4M3 : p->q.dtype;
    p->q = rapt_make_readable(plan, r, INPUT_Q, WHOLE_VECTORS);
    if (p->features & (FEATURE_CACHE | FEATURE_FP8_KV))
        return !is_readable(r, INPUT_K, WHOLE_VECTORS, stored) ||
               !is_readable(r, INPUT_V, WHOLE_VECTORS, stored);
    p->k = rapt_make_readable(plan, r, INPUT_K, WHOLE_VECTORS);
    p->v = rapt_make_readable(plan, r, INPUT_V, WHOLE_VECTORS);
    return false;
}

/* A box must start on a vector, which a packed sequence's keys need not. */
static bool may_stage_bias(const Problem *p) {
    return p->bias.dtype == p->q.dtype && dtype_bytes(p->q.dtype) == 2 && p->k_len &&
           !p->k_offsets.dtype;
}

enum { MOST_BIAS_COPY_BYTES = 256 << 20, FEWEST_SCORES_FOR_A_COPY = 1 << 18 };

int64_t rapt_bias_copy_bound(const Problem *p) {
    const int64_t *stride = p->bias.stride;
    const double bytes = 2.0 * (stride[BATCH] ? p->batch : 1) * (stride[HEAD] ? p->heads : 1) *
                         p->q_len * (double)round_up(p->k_len, 8);
    return may_stage_bias(p) && stride[ROW] ? (int64_t)fmin(bytes, MOST_BIAS_COPY_BYTES) : 0;
}

bool rapt_make_bias_addressable(Plan *plan, const Request *r, View *bias) {
    const Problem *p = &r->problem;
    if (!may_stage_bias(p)) return false;
    /* Rows that overlap or repeat would be expanded. */
    if (r->has_workspace && bias->stride[ROW] >= p->k_len && bias->stride[COLUMN] &&
        rapt_bias_copy_bound(p) < MOST_BIAS_COPY_BYTES &&
        (double)p->batch * p->heads * p->q_len * p->k_len >= FEWEST_SCORES_FOR_A_COPY)
        *bias = rapt_make_readable(plan, r, INPUT_BIAS, ALIGNED_ROWS);
    return rapt_is_addressable(bias, p->q_len, p->k_len);
}
