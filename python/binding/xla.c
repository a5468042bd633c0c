#include "fields.h" /* first, as it holds Python.h */

#include "core/attention.h"
#include "xla.h"
#include <stdlib.h>

static const Field *field_named(const FieldTable *table, const XlaName *name) {
    for (const Field *field = table->fields; field->name; field++)
        if (field->kind != UNUSED && strlen(field->name) == name->length &&
            !memcmp(field->name, name->text, name->length))
            return field;
    return NULL;
}

static int32_t dtype_of(const XlaBuffer *buffer) {
    switch (buffer->dtype) {
    case XLA_FLOAT16: return RAPT_FLOAT16;
    case XLA_BFLOAT16: return RAPT_BFLOAT16;
    case XLA_FLOAT32: return RAPT_FLOAT32;
    case XLA_FLOAT64: return RAPT_FLOAT64;
    case XLA_BOOL: return RAPT_BOOL;
    case XLA_INT32: return RAPT_INT32;
    default: return 0;
    }
}

static bool read_buffer(const XlaCall *call, const XlaArray *pair, rapt_tensor *tensor) {
    if (pair->dtype != XLA_INT64 || pair->count != 2) return false;
    const int64_t *values = pair->values, number = values[0], inputs = call->inputs.count;
    if (number < 0 || number >= inputs + call->results.count) return false;
    const XlaBuffer *buffer =
        number < inputs ? call->inputs.each[number] : call->results.each[number - inputs];
    if (buffer->rank < 1 || buffer->rank > 4) return false;
    *tensor = (rapt_tensor){buffer->data, dtype_of(buffer), (int32_t)buffer->rank};
    for (int64_t i = buffer->rank - 1, stride = 1; i >= 0; stride *= buffer->shape[i--])
        tensor->shape[i] = buffer->shape[i], tensor->stride[i] = stride;
    if (tensor->shape[0] == 1 && values[1] != 1)
        tensor->shape[0] = values[1], tensor->stride[0] = 0;
    if (buffer->dtype == XLA_UINT32) /* a seed, in halves, as JAX has no int64 by default */
        *tensor = (rapt_tensor){buffer->data, RAPT_INT64, 1, {buffer->shape[0] / 2}, {1}};
    return tensor->dtype;
}

static bool read_option(const XlaScalar *scalar, FieldKind kind, void *slot) {
    if (scalar->dtype != (kind == DOUBLE ? XLA_FLOAT64 : XLA_INT64)) return false;
    if (kind == DOUBLE || kind == INT64) memcpy(slot, scalar->value, sizeof(int64_t));
    if (kind == INT32) *(int32_t *)slot = (int32_t) * (const int64_t *)scalar->value;
    if (kind == BYTE) *(uint8_t *)slot = (uint8_t) * (const int64_t *)scalar->value;
    return true;
}

static bool read_attribute(const XlaCall *call, int64_t index, Arguments *arguments) {
    const XlaAttributes *all = &call->attributes;
    const Field *of_gradients = field_named(&gradient_fields, all->names[index]);
    const Field *field =
        of_gradients ? of_gradients : field_named(&attention_fields, all->names[index]);
    if (!field || all->kinds[index] != (field->kind > HEADS_TENSOR ? XLA_SCALAR : XLA_ARRAY))
        return false;
    char *owner = of_gradients ? (char *)&arguments->gradients : (char *)&arguments->args;
    void *slot = owner + field->offset;
    if (field->presence_offset) owner[field->presence_offset] = 1;
    if (field->kind > HEADS_TENSOR) return read_option(all->values[index], field->kind, slot);
    if (!read_buffer(call, all->values[index], slot)) return false;
    if (field->kind == HEADS_TENSOR) swap_heads_and_rows(slot);
    return true;
}

static rapt_status run(const XlaCall *call, int32_t device, int32_t index, void *stream) {
    rapt_plan plan;
    Arguments *arguments = &plan.arguments;
    rapt_attention_args *args = &arguments->args;
    *arguments = (Arguments){{sizeof *args, device, index, .stream = stream}};
    for (int64_t i = 0; i < call->attributes.count; i++)
        if (!read_attribute(call, i, arguments))
            return INVALID("the attribute %.*s is unknown or malformed; expected a program that "
                           "this release of rapt.jax traced",
                           (int)call->attributes.names[i]->length, call->attributes.names[i]->text);
    if (arguments->gradients.d_out.dtype) arguments->gradients.size = sizeof arguments->gradients;
    TRY(rapt_make_plan(&plan, true));

    if (device == RAPT_CUDA) {
        const XlaBuffer *workspace = call->results.each[call->results.count - 1];
        args->workspace = workspace->data, args->workspace_bytes = workspace->shape[0];
        return rapt_run_plan(&plan, arguments, false);
    }
    /* The CPU's follows its threads, which tracing cannot know. */
    args->workspace_bytes = with_alignment_room(plan.plan.workspace_bytes);
    if (!(args->workspace = malloc(args->workspace_bytes + 1)))
        return FAIL(RAPT_OUT_OF_MEMORY, "there is no memory for the workspace");
    const rapt_status status = rapt_run_plan(&plan, arguments, false);
    free(args->workspace);
    return status;
}

static XlaError *answer(const XlaCall *call, rapt_status status) {
    XlaFailure failure = {{sizeof failure},
                          rapt_last_error(),
                          status == RAPT_INVALID_ARGUMENT ? XLA_INVALID_ARGUMENT
                          : status == RAPT_UNSUPPORTED    ? XLA_UNIMPLEMENTED
                          : status == RAPT_OUT_OF_MEMORY  ? XLA_OUT_OF_MEMORY
                                                          : XLA_INTERNAL};
    return status ? call->runtime->make_error(&failure) : NULL;
}

/* XLA first calls a handler to ask what it is. It refuses minor versions that are old or newer than
 * its own. They all lay out these structs alike, so the handlers claim the one that is running. */
static bool describes_itself(const XlaCall *call, uint32_t traits) {
    const XlaExtension *extension = call->head.extension;
    if (!extension || extension->kind != XLA_ASKS_FOR_METADATA) return false;
    const int32_t minor = call->runtime ? call->runtime->version.minor : 1; /* 0.1 does not say */
    extension->metadata->version = (XlaVersion){{sizeof(XlaVersion)}, 0, minor};
    extension->metadata->traits = traits;
    return true;
}

XlaError *xla_on_cpu(const XlaCall *call) {
    return describes_itself(call, 0) ? NULL : answer(call, run(call, RAPT_CPU, 0, NULL));
}

XlaError *xla_on_cuda(const XlaCall *call) {
    if (describes_itself(call, XLA_MAY_CAPTURE)) return NULL;
    XlaQuestion stream = {{sizeof stream}, call->context}, device = stream;
    XlaError *error = call->runtime->ask_stream(&stream);
    if (!error) error = call->runtime->ask_device_index(&device);
    return error ? error : answer(call, run(call, RAPT_CUDA, device.device_index, stream.stream));
}
