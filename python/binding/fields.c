#include "fields.h"

#include "core/validate.h"

#define FIELD(name, kind) \
    { #name, kind, offsetof(STRUCT, name), 0 }
#define OPTIONAL(name, kind) \
    { #name, kind, offsetof(STRUCT, name), offsetof(STRUCT, has_##name) }
/* These lie past the struct, which must be that of an Arguments. */
#define EXTRA(name, kind) \
    { #name, kind, offsetof(Arguments, extras.name), 0 }

#define STRUCT rapt_attention_args
FieldTable attention_fields = {(const Field[]){
    FIELD(backend, INT32),
    FIELD(q, HEADS_TENSOR),
    FIELD(k, HEADS_TENSOR),
    FIELD(v, HEADS_TENSOR),
    FIELD(out, HEADS_TENSOR),
    FIELD(lse, TENSOR),
    FIELD(mask, TENSOR),
    FIELD(bias, TENSOR),
    FIELD(alibi, TENSOR),
    FIELD(sinks, TENSOR),
    FIELD(q_offsets, TENSOR),
    FIELD(k_offsets, TENSOR),
    FIELD(k_lengths, TENSOR),
    FIELD(pages, TENSOR),
    OPTIONAL(scale, DOUBLE),
    FIELD(softcap, DOUBLE),
    OPTIONAL(window_left, INT64),
    OPTIONAL(window_right, INT64),
    FIELD(causal, BYTE),
    FIELD(precise, BYTE),
    FIELD(batch_invariant, BYTE),
    FIELD(dropout, DOUBLE),
    FIELD(seed, INT64),
    FIELD(seed_offset, TENSOR),
    FIELD(lse_rest, TENSOR),
    FIELD(k_scale, TENSOR),
    FIELD(v_scale, TENSOR),
    FIELD(k_scale_value, DOUBLE),
    FIELD(v_scale_value, DOUBLE),
    FIELD(tree_mask, TENSOR),
    FIELD(indices, TENSOR),
    FIELD(block_mask, TENSOR),
    FIELD(block_rows, INT32),
    FIELD(block_keys, INT32),
    EXTRA(partial_blocks, TENSOR),
    EXTRA(partial_bits, TENSOR),
    EXTRA(score_function, INT64),
    {"deterministic", UNUSED},
    {0},
}};
#undef STRUCT

#define STRUCT rapt_gradient_args
FieldTable gradient_fields = {(const Field[]){
    FIELD(deterministic, BYTE),
    FIELD(d_out, HEADS_TENSOR),
    FIELD(d_q, HEADS_TENSOR),
    FIELD(d_k, HEADS_TENSOR),
    FIELD(d_v, HEADS_TENSOR),
    FIELD(d_lse, TENSOR),
    FIELD(d_bias, TENSOR),
    FIELD(d_sinks, TENSOR),
    {0},
}};
#undef STRUCT

#define STRUCT rapt_tangent_args
FieldTable tangent_fields = {(const Field[]){
    FIELD(t_q, HEADS_TENSOR),
    FIELD(t_k, HEADS_TENSOR),
    FIELD(t_v, HEADS_TENSOR),
    FIELD(t_bias, TENSOR),
    FIELD(t_sinks, TENSOR),
    FIELD(t_out, HEADS_TENSOR),
    FIELD(t_lse, TENSOR),
    {0},
}};
#undef STRUCT

#define STRUCT rapt_merge_args
FieldTable merge_fields = {(const Field[]){
    FIELD(out, HEADS_TENSOR),
    FIELD(lse, TENSOR),
    {0},
}};
#undef STRUCT

#define STRUCT rapt_cache_args
FieldTable cache_fields = {(const Field[]){
    FIELD(k, HEADS_TENSOR),       FIELD(v, HEADS_TENSOR),
    FIELD(k_cache, HEADS_TENSOR), FIELD(v_cache, HEADS_TENSOR),
    FIELD(q, HEADS_TENSOR),       FIELD(q_out, HEADS_TENSOR),
    FIELD(k_lengths, TENSOR),     FIELD(pages, TENSOR),
    FIELD(offsets, TENSOR),       FIELD(new_lengths, TENSOR),
    FIELD(cos, TENSOR),           FIELD(sin, TENSOR),
    FIELD(interleaved, BYTE),     FIELD(slots, TENSOR),
    FIELD(positions, TENSOR),     FIELD(k_scale, TENSOR),
    FIELD(v_scale, TENSOR),       FIELD(k_scale_value, DOUBLE),
    FIELD(v_scale_value, DOUBLE), {0},
}};
#undef STRUCT

#define STRUCT rapt_layer_args
FieldTable layer_fields = {(const Field[]){
    FIELD(heads, INT32),
    FIELD(query, TENSOR),
    FIELD(key, TENSOR),
    FIELD(value, TENSOR),
    FIELD(q_weight, TENSOR),
    FIELD(k_weight, TENSOR),
    FIELD(v_weight, TENSOR),
    FIELD(out_weight, TENSOR),
    FIELD(q_bias, TENSOR),
    FIELD(k_bias, TENSOR),
    FIELD(v_bias, TENSOR),
    FIELD(out_bias, TENSOR),
    FIELD(out, TENSOR),
    {0},
}};
#undef STRUCT

static const Field *find_field(FieldTable *table, PyObject *name) {
    if (!table->numbers) {
        table->numbers = PyDict_New();
        for (long i = 0; table->numbers && table->fields[i].name; i++) {
            PyObject *number = PyLong_FromLong(i); /* small, so it cannot fail */
            PyDict_SetItemString(table->numbers, table->fields[i].name, number);
            Py_DECREF(number);
        }
    }
    PyObject *number = table->numbers ? PyDict_GetItem(table->numbers, name) : NULL;
    if (!number) PyErr_SetObject(PyExc_KeyError, name);
    return number ? &table->fields[PyLong_AsLong(number)] : NULL;
}

void swap_heads_and_rows(rapt_tensor *t) {
    const rapt_tensor given = *t;
    t->shape[1] = given.shape[2], t->shape[2] = given.shape[1];
    t->stride[1] = given.stride[2], t->stride[2] = given.stride[1];
}

static bool fill_number(const Field *field, PyObject *value, void *slot) {
    if (field->kind == DOUBLE) *(double *)slot = PyFloat_AsDouble(value);
    if (field->kind == INT64) *(int64_t *)slot = PyLong_AsLongLong(value);
    if (field->kind == INT32) (void)PyArg_Parse(value, "i", slot);
    if (field->kind == BYTE) *(uint8_t *)slot = (uint8_t)PyLong_AsLong(value);
    if (!PyErr_Occurred()) return true;
    PyErr_Clear();
    PyErr_Format(PyExc_TypeError, "%s is %R; expected %s", field->name, value,
                 field->kind == DOUBLE  ? "a number"
                 : field->kind == INT32 ? "an integer below 2^31"
                                        : "an integer below 2^63");
    return false;
}

bool fill_fields(FieldTable *table, PyObject *values, bool token_major, Place *place, void *args) {
    PyObject *name, *value;
    if (!PyDict_Check(values)) return PyErr_BadArgument();
    for (Py_ssize_t cursor = 0; PyDict_Next(values, &cursor, &name, &value);) {
        if (value == Py_None) continue;
        const Field *field = find_field(table, name);
        if (!field) return false;
        void *slot = (char *)args + field->offset;
        if (field->kind > HEADS_TENSOR ? !fill_number(field, value, slot)
                                       : !read_tensor(value, field->name, place, slot))
            return false;
        if (field->kind == HEADS_TENSOR && token_major) swap_heads_and_rows(slot);
        if (field->presence_offset) ((uint8_t *)args)[field->presence_offset] = 1;
    }
    return true;
}
