/* The entry points of the multi-head layer. Q, K, V and the attention's output lie in the workspace
 * as (batch, length, E), which attention reads and writes in place. */
#include "core/attention.h"

typedef struct LayerCall {
    rapt_layer_args given;
    rapt_plan attention;
    Layer layer;
    bool is_small;
    uint64_t between_bytes, workspace_bytes; /* for the four tensors, and in all */
} LayerCall;

typedef struct Linear {
    Argument x, weight, bias;
} Linear;

static Linear linear_of(const rapt_layer_args *a, int32_t which) {
    const Linear all[] = {
        {{"query", &a->query}, {"q_weight", &a->q_weight}, {"q_bias", &a->q_bias}},
        {{"key", &a->key}, {"k_weight", &a->k_weight}, {"k_bias", &a->k_bias}},
        {{"value", &a->value}, {"v_weight", &a->v_weight}, {"v_bias", &a->v_bias}},
        {{"out", &a->out, true}, {"out_weight", &a->out_weight}, {"out_bias", &a->out_bias}},
    };
    return all[which];
}

static rapt_status check_linear(const rapt_layer_args *a, int32_t which) {
    const Linear l = linear_of(a, which);
    const uint32_t dtypes = which == INTO_Q ? FLOAT_DTYPES : DTYPE_BIT(a->query.dtype);
    TRY(rapt_check_tensor(l.x.name, l.x.tensor, dtypes, 3));
    TRY(rapt_check_tensor(l.weight.name, l.weight.tensor, DTYPE_BIT(a->query.dtype), 2));
    TRY(check_optional(l.bias.name, l.bias.tensor, DTYPE_BIT(a->query.dtype), 1));
    const int64_t embedding = a->q_weight.shape[0], own = l.x.tensor->shape[2];
    const int64_t rows = (which == INTO_K || which == INTO_V ? &a->key : &a->query)->shape[1];
    const int64_t weight[] = {which == INTO_OUT ? own : embedding,
                              which == INTO_OUT ? embedding : own};
    TRY(rapt_check_shape(l.x.name, l.x.tensor, (int64_t[]){a->query.shape[0], rows, own},
                         "(batch, length, features)"));
    TRY(rapt_check_shape(l.weight.name, l.weight.tensor, weight,
                         "(output features, input features)"));
    return l.bias.tensor->dtype
               ? rapt_check_shape(l.bias.name, l.bias.tensor, weight, "(output features)")
               : RAPT_OK;
}

static View features_view(const rapt_tensor *tensor) {
    const View view = rapt_view_of(tensor, 3);
    return (View){view.data, {view.stride[0], 0, view.stride[1], view.stride[2]}, view.dtype};
}

static void place_between(LayerCall *call, void *workspace) {
    const rapt_layer_args *a = &call->given;
    rapt_attention_args *inner = &call->attention.arguments.args;
    rapt_tensor *between[] = {&inner->q, &inner->k, &inner->v, &inner->out};
    const int64_t batch = a->query.shape[0], embedding = a->q_weight.shape[0],
                  width = embedding / a->heads;
    Arena arena = {workspace, 0};
    for (int32_t i = 0; i < PROJECTIONS; i++) {
        const Linear l = linear_of(a, i);
        const int64_t rows = l.x.tensor->shape[1];
        void *data = arena_take(&arena, batch * rows * embedding * dtype_bytes(a->query.dtype));
        *between[i] = (rapt_tensor){data,
                                    a->query.dtype,
                                    4,
                                    {batch, a->heads, rows, width},
                                    {rows * embedding, width, embedding, 1}};
        const View own = features_view(l.x.tensor),
                   middle = {data, {rows * embedding, 0, embedding, 1}, a->query.dtype};
        call->layer.projections[i] = (Projection){i == INTO_OUT ? middle : own,
                                                  rapt_view_of(l.weight.tensor, 4),
                                                  rapt_view_of(l.bias.tensor, 4),
                                                  i == INTO_OUT ? own : middle,
                                                  (int32_t)batch,
                                                  (int32_t)rows,
                                                  (int32_t)l.weight.tensor->shape[1],
                                                  (int32_t)l.weight.tensor->shape[0]};
    }
    call->between_bytes = arena.used;
}

static rapt_status plan_call(const rapt_layer_args *layer, const rapt_attention_args *attention,
                             LayerCall *call) {
    const rapt_layer_args *a = &call->given;
    rapt_attention_args *inner = &call->attention.arguments.args;
    TRY(rapt_read_struct("layer", layer, &call->given, sizeof *a, END_OF(rapt_layer_args, out)));
    TRY(rapt_read_struct("attention", attention, inner, sizeof *inner,
                         END_OF(rapt_attention_args, pool)));
    call->attention.arguments.gradients.size = 0;
    call->attention.arguments.extras = (Extras){0};
    if (is_given(&inner->q) || is_given(&inner->k) || is_given(&inner->v) || is_given(&inner->out))
        return INVALID("attention has q, k, v or out; expected none, as the layer makes them");
    for (int32_t i = 0; i < PROJECTIONS; i++)
        TRY(check_linear(a, i));
    if (a->heads < 1 || a->q_weight.shape[0] % a->heads)
        return INVALID("heads is %d; expected a divisor of q_weight's %ld rows", a->heads,
                       a->q_weight.shape[0]);
    if ((double)a->query.shape[0] * (double)(a->query.shape[1] + a->key.shape[1]) *
            (double)a->q_weight.shape[0] >
        0x1p56)
        return INVALID("query and key have more than 2^56 projected elements; expected fewer");
    place_between(call, NULL);
    TRY(rapt_validate(&call->attention.arguments, &call->attention.request));
    call->layer.problem = call->attention.request.problem;
    const Device *device = &call->attention.request.device;
    const LayerBackend *layers = device->platform->layers;
    call->is_small = layers->is_small && !inner->backend && layers->is_small(&call->layer);
    call->workspace_bytes = 0;
    if (call->is_small) return RAPT_OK;
    TRY(rapt_make_plan(&call->attention, true));
    const uint64_t scratch =
        max_i64((int64_t)with_alignment_room(call->attention.plan.workspace_bytes),
                (int64_t)layers->projection_workspace(device));
    call->workspace_bytes = with_alignment_room(call->between_bytes + scratch);
    return RAPT_OK;
}

rapt_status rapt_layer_workspace(const rapt_layer_args *layer, const rapt_attention_args *attention,
                                 uint64_t *bytes) {
    if (!bytes) return INVALID("bytes is NULL; expected a place for the size");
    LayerCall call;
    TRY(plan_call(layer, attention, &call));
    *bytes = call.workspace_bytes;
    return RAPT_OK;
}

static rapt_status check_memory(const LayerCall *call) {
    Arguments options = call->attention.arguments;
    options.args.q = options.args.k = options.args.v = options.args.out = (rapt_tensor){0};
    Linear linears[PROJECTIONS];
    Argument arguments[3 * PROJECTIONS];
    for (int32_t i = 0; i < PROJECTIONS; i++)
        linears[i] = linear_of(&call->given, i);
    memcpy(arguments, linears, sizeof arguments);
    return rapt_check_call_memory(&options, &call->attention.request.device, true,
                                  call->workspace_bytes, arguments, 3 * PROJECTIONS);
}

static rapt_status project(const Request *r, const Projection *p, const Resources *resources) {
    const Task plain = {TASK_PROJECT, p->outputs ? (int64_t)p->batch * p->rows : 0,
                        .projection = *p};
    if (p->x.dtype == RAPT_FLOAT64 || r->backend == RAPT_BACKEND_REFERENCE || !plain.rows ||
        !p->inputs)
        return rapt_run_task(&r->device, resources->stream, &plain);
    return r->device.platform->layers->project(p, &r->device, resources);
}

static rapt_status run(LayerCall *call) {
    const Request *r = &call->attention.request;
    rapt_attention_args *inner = &call->attention.arguments.args;
    if (call->is_small)
        return r->device.platform->layers->run_whole(&call->layer, &r->device, inner->stream);
    Resources resources = rapt_resources_of(inner, call->workspace_bytes);
    place_between(call, resources.workspace);
    inner->workspace = resources.workspace = (char *)resources.workspace + call->between_bytes;
    inner->workspace_bytes =
        call->workspace_bytes - call->between_bytes - (WORKSPACE_ALIGNMENT - 1);
    for (int32_t i = INTO_Q; i <= INTO_V; i++)
        TRY(project(r, &call->layer.projections[i], &resources));
    TRY(rapt_run_plan(&call->attention, &call->attention.arguments, false));
    return project(r, &call->layer.projections[INTO_OUT], &resources);
}

rapt_status rapt_layer(const rapt_layer_args *layer, const rapt_attention_args *attention) {
    LayerCall call;
    TRY(plan_call(layer, attention, &call));
    TRY(check_memory(&call));
    RETURN_ON_DEVICE(&call.attention.request.device, run(&call));
}
