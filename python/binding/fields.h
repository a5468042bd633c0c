/* Fills rapt's argument structs from dictionaries whose keys are the names of their fields. */
#pragma once

#include "tensors.h"

typedef enum FieldKind {
    TENSOR,
    HEADS_TENSOR, /* its dimensions 1 and 2 are swapped if the call is token-major */
    INT32,
    INT64,
    DOUBLE,
    BYTE,
    UNUSED, /* an option that only the backward pass reads */
} FieldKind;

typedef struct Field {
    const char *name;
    FieldKind kind;
    size_t offset, presence_offset; /* of a flag to set, or 0 */
} Field;

typedef struct FieldTable {
    const Field *fields; /* ended by one without a name */
    PyObject *numbers;   /* by name; made on first use */
} FieldTable;

/* Fields that are None stay zero. Returns false with an exception set. */
bool fill_fields(FieldTable *table, PyObject *values, bool token_major, Place *place, void *args);

void swap_heads_and_rows(rapt_tensor *tensor);

extern FieldTable attention_fields, gradient_fields, tangent_fields, merge_fields, cache_fields,
    layer_fields;
