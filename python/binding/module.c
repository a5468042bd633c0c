/* rapt._binding: the C interface for Python. _binding.pyi has the signatures. */
#include "fields.h"
#include "torch_threads.h"
#include <stdlib.h>

static PyObject *unsupported_error;

static bool check(rapt_status status) {
    if (status == RAPT_OK) return true;
    PyErr_SetString(status == RAPT_INVALID_ARGUMENT ? PyExc_ValueError
                    : status == RAPT_UNSUPPORTED    ? unsupported_error
                    : status == RAPT_OUT_OF_MEMORY  ? PyExc_MemoryError
                                                    : PyExc_RuntimeError,
                    rapt_last_error());
    return false;
}

static bool check_count(Py_ssize_t count, Py_ssize_t expected) {
    if (count != expected) PyErr_Format(PyExc_TypeError, "expected %zd arguments", expected);
    return count == expected;
}

#define SET_PLACE(args, place)                                              \
    ((args)->device = (place).device, (args)->device_index = (place).index, \
     (args)->stream = (place).stream)

static bool read_attention(PyObject *fields, PyObject *token_major, Place *place,
                           rapt_attention_args *args) {
    *args = (rapt_attention_args){.size = sizeof *args};
    if (!fill_fields(&attention_fields, fields, token_major == Py_True, place, args)) return false;
    SET_PLACE(args, *place);
    if (args->device == RAPT_CPU && place->of_torch)
        borrow_torch_threads(&args->threads, &args->parallel_for);
    return true;
}

/* On a GPU the framework allocates, so that the memory is safe to reuse in stream order. */
typedef struct Workspace {
    void *memory;
    PyObject *owner;
} Workspace;

static bool take_workspace(uint64_t bytes, Place *place, PyObject *allocate, Workspace *workspace) {
    if (!bytes) return true;
    if (place->device == RAPT_CPU) {
        workspace->memory = malloc(bytes);
        return workspace->memory || PyErr_NoMemory();
    }
    workspace->owner =
        PyObject_CallFunction(allocate, "Ki", (unsigned long long)bytes, place->index);
    PyObject *address = workspace->owner ? PyTuple_GetItem(workspace->owner, 0) : NULL;
    workspace->memory = address ? PyLong_AsVoidPtr(address) : NULL;
    return !PyErr_Occurred();
}

static PyObject *finish(rapt_status status, Workspace *workspace) {
    if (!workspace->owner) free(workspace->memory);
    Py_XDECREF(workspace->owner);
    return check(status) ? Py_NewRef(Py_None) : NULL;
}

#define WITHOUT_GIL(statement)                      \
    do {                                            \
        PyThreadState *state = PyEval_SaveThread(); \
        statement;                                  \
        PyEval_RestoreThread(state);                \
    } while (0)

static PyObject *attention(PyObject *self, PyObject *const *arguments, Py_ssize_t count) {
    static bool try_without_workspace; /* as the last call needed none; the GIL guards it */
    rapt_attention_args args;
    Place place = {0};
    Workspace workspace = {0};
    if (!check_count(count, 3) || !read_attention(arguments[0], arguments[1], &place, &args))
        return NULL;
    rapt_status status;
    /* This saves planning twice. A call that wants a workspace is refused one of a single byte,
     * before it writes anything. With 0 it could settle for a slower plan. */
    if (try_without_workspace) {
        args.workspace_bytes = 1;
        WITHOUT_GIL(status = rapt_attention(&args));
        if (status != RAPT_INVALID_ARGUMENT) return finish(status, &workspace);
    }
    if (!check(rapt_attention_workspace(&args, &args.workspace_bytes)) ||
        !take_workspace(args.workspace_bytes, &place, arguments[2], &workspace))
        return NULL;
    try_without_workspace = !args.workspace_bytes;
    args.workspace = workspace.memory;
    WITHOUT_GIL(status = rapt_attention(&args));
    return finish(status, &workspace);
}

static PyObject *attention_backward(PyObject *self, PyObject *const *arguments, Py_ssize_t count) {
    rapt_attention_args args;
    rapt_gradient_args gradients = {.size = sizeof gradients};
    Place place = {0};
    Workspace workspace = {0};
    if (!check_count(count, 4) || !read_attention(arguments[0], arguments[2], &place, &args) ||
        !fill_fields(&gradient_fields, arguments[1], arguments[2] == Py_True, &place, &gradients) ||
        !check(rapt_attention_backward_workspace(&args, &gradients, &args.workspace_bytes)) ||
        !take_workspace(args.workspace_bytes, &place, arguments[3], &workspace))
        return NULL;
    args.workspace = workspace.memory;
    rapt_status status;
    WITHOUT_GIL(status = rapt_attention_backward(&args, &gradients));
    return finish(status, &workspace);
}

/* Cuts a weight or bias that was given as Q's, but holds all three, into its parts. */
static void split_packed(rapt_tensor *q, rapt_tensor *k, rapt_tensor *v) {
    if (!q->dtype || k->dtype || q->shape[0] % 3) return;
    const int64_t bytes = q->dtype == RAPT_FLOAT64 ? 8 : q->dtype == RAPT_FLOAT32 ? 4 : 2;
    q->shape[0] /= 3;
    *k = *v = *q;
    k->data = (char *)q->data + q->shape[0] * q->stride[0] * bytes;
    v->data = (char *)k->data + q->shape[0] * q->stride[0] * bytes;
}

static PyObject *small_layer(PyObject *self, PyObject *const *arguments, Py_ssize_t count) {
    rapt_layer_args layer = {.size = sizeof layer};
    rapt_attention_args args;
    Place place = {0};
    Workspace workspace = {0};
    if (!check_count(count, 2) ||
        !fill_fields(&layer_fields, arguments[0], false, &place, &layer) ||
        !read_attention(arguments[1], Py_False, &place, &args))
        return NULL;
    split_packed(&layer.q_weight, &layer.k_weight, &layer.v_weight);
    split_packed(&layer.q_bias, &layer.k_bias, &layer.v_bias);
    if (args.device == RAPT_CUDA) { /* where a small layer needs no workspace, nor a second plan */
        const rapt_status status = rapt_layer(&layer, &args);
        if (status != RAPT_INVALID_ARGUMENT) return check(status) ? Py_NewRef(Py_True) : NULL;
    }
    if (!check(rapt_layer_workspace(&layer, &args, &args.workspace_bytes))) return NULL;
    if (args.device == RAPT_CUDA && args.workspace_bytes) Py_RETURN_FALSE;
    if (!take_workspace(args.workspace_bytes, &place, NULL, &workspace)) return NULL;
    args.workspace = workspace.memory;
    const rapt_status status = rapt_layer(&layer, &args);
    free(workspace.memory);
    return check(status) ? Py_NewRef(Py_True) : NULL;
}

static PyObject *merge(PyObject *self, PyObject *const *arguments, Py_ssize_t count) {
    rapt_tensor outs[RAPT_MAX_MERGE_PARTS] = {0}, lses[RAPT_MAX_MERGE_PARTS] = {0};
    rapt_merge_args args = {.size = sizeof args, .outs = outs, .lses = lses};
    Place place = {0};
    if (!check_count(count, 4) ||
        !check_count(PyList_Size(arguments[1]), PyList_Size(arguments[0])) ||
        !fill_fields(&merge_fields, arguments[2], arguments[3] == Py_True, &place, &args))
        return NULL;
    args.count = (int32_t)PyList_Size(arguments[0]);
    for (int32_t i = 0; i < args.count && i < RAPT_MAX_MERGE_PARTS; i++) {
        if (!read_tensor(PyList_GetItem(arguments[0], i), "outs", &place, &outs[i]) ||
            !read_tensor(PyList_GetItem(arguments[1], i), "lses", &place, &lses[i]))
            return NULL;
        if (arguments[3] == Py_True) swap_heads_and_rows(&outs[i]);
    }
    SET_PLACE(&args, place);
    rapt_status status;
    WITHOUT_GIL(status = rapt_merge(&args));
    return finish(status, &(Workspace){0});
}

static PyObject *cache_append(PyObject *self, PyObject *const *arguments, Py_ssize_t count) {
    rapt_cache_args args = {.size = sizeof args};
    Place place = {0};
    if (!check_count(count, 2) ||
        !fill_fields(&cache_fields, arguments[0], arguments[1] == Py_True, &place, &args))
        return NULL;
    SET_PLACE(&args, place);
    rapt_status status;
    WITHOUT_GIL(status = rapt_cache_append(&args));
    return finish(status, &(Workspace){0});
}

static PyObject *explain(PyObject *self, PyObject *const *arguments, Py_ssize_t count) {
    rapt_attention_args args;
    rapt_explanation plan = {.size = sizeof plan};
    if (!check_count(count, 2) || !read_attention(arguments[0], arguments[1], &(Place){0}, &args) ||
        !check(rapt_attention_workspace(&args, &args.workspace_bytes)) ||
        !check(rapt_attention_explain(&args, &plan)))
        return NULL;
    return Py_BuildValue("ssKs", rapt_backend_name(plan.backend), plan.kernel,
                         (unsigned long long)args.workspace_bytes, plan.text);
}

static PyObject *describe_device(PyObject *self, PyObject *arguments) {
    int32_t device, index;
    char text[256];
    if (!PyArg_ParseTuple(arguments, "ii", &device, &index) ||
        !check(rapt_describe_device(device, index, text, sizeof text)))
        return NULL;
    return PyUnicode_FromString(text);
}

static PyObject *backend_name(PyObject *self, PyObject *number) {
    const long backend = PyLong_AsLong(number);
    return PyErr_Occurred() ? NULL : Py_BuildValue("z", rapt_backend_name((int32_t)backend));
}

#define FAST(function) \
    { #function, (PyCFunction)(void (*)(void))(function), METH_FASTCALL }

static PyMethodDef functions[] = {
    FAST(attention),
    FAST(attention_backward),
    FAST(small_layer),
    FAST(merge),
    FAST(cache_append),
    FAST(explain),
    {"describe_device", describe_device, METH_VARARGS},
    {"backend_name", backend_name, METH_O},
    {0},
};

PyMODINIT_FUNC PyInit__binding(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "rapt._binding", NULL, -1, functions};
    PyObject *module = PyModule_Create(&definition);
    unsupported_error = PyErr_NewExceptionWithDoc(
        "rapt.UnsupportedError", "The call is valid, but the forced backend cannot serve it.",
        PyExc_RuntimeError, NULL);
    if (module && (PyModule_AddObjectRef(module, "UnsupportedError", unsupported_error) ||
                   PyModule_AddIntConstant(module, "version", rapt_version())))
        Py_CLEAR(module);
    return module;
}
