/* Reads Python objects as tensors. */
#pragma once

#include <Python.h>

#include "rapt.h"
#include <stdbool.h>

/* Where a call's tensors live. The first one decides. */
typedef struct Place {
    const char *first_name; /* NULL until a tensor has been read */
    int32_t device, index;
    void *stream;
    bool of_torch;
} Place;

/* Takes an object with DLPack's exchange table, or a tuple of (address, dtype, shape, strides,
 * device, index, stream). Returns false with an exception set. */
bool read_tensor(PyObject *object, const char *name, Place *place, rapt_tensor *tensor);
