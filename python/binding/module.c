/* rapt._binding: the C interface for Python. _binding.pyi has the signatures. */
#include "core/attention.h"
#include "fields.h"
#include "torch_threads.h"
#include "xla.h"
#include <stdlib.h>

/* From Python 3.12 on these take no reference, which 3.11 needs. */
#undef Py_RETURN_NONE
#undef Py_RETURN_TRUE
#undef Py_RETURN_FALSE
#pragma GCC poison Py_RETURN_NONE Py_RETURN_TRUE Py_RETURN_FALSE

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

static bool read_attention(PyObject *fields, PyObject *token_major, Place *place, Arguments *call) {
    rapt_attention_args *args = &call->args;
    *args = (rapt_attention_args){.size = sizeof *args};
    call->extras = (Extras){0};
    if (!fill_fields(&attention_fields, fields, token_major == Py_True, place, call)) return false;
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

/* The latest plans, newest first. The GIL guards them, so a call takes its own out while it runs.
 */
enum { KEPT_PLANS = 8 };
static rapt_plan *kept_plans[KEPT_PLANS];

static rapt_status take_plan(const Arguments *call, rapt_plan **plan) {
    for (int32_t i = 0; i < KEPT_PLANS; i++) {
        if (!kept_plans[i] || rapt_find_mismatch(kept_plans[i], call, true)) continue;
        *plan = kept_plans[i];
        kept_plans[i] = NULL;
        return RAPT_OK;
    }
    return rapt_new_plan(call, plan);
}

static void keep_plan(rapt_plan *plan) {
    for (int32_t i = 0; plan && i < KEPT_PLANS; i++) {
        rapt_plan *older = kept_plans[i];
        kept_plans[i] = plan;
        plan = older;
    }
    rapt_plan_destroy(plan);
}

/* A forward call's `derivatives` are not read. */
static bool read_call(Mode mode, PyObject *fields, PyObject *derivatives, PyObject *token_major,
                      Place *place, Arguments *call) {
    call->gradients.size = 0;
    call->are_tangents = false;
    if (!read_attention(fields, token_major, place, call)) return false;
    if (mode == MODE_FORWARD) return true;
    if (mode == MODE_TANGENT) {
        rapt_tangent_args tangents = {.size = sizeof tangents};
        return fill_fields(&tangent_fields, derivatives, token_major == Py_True, place,
                           &tangents) &&
               check(rapt_read_tangents(&tangents, call));
    }
    call->gradients = (rapt_gradient_args){.size = sizeof call->gradients};
    return fill_fields(&gradient_fields, derivatives, token_major == Py_True, place,
                       &call->gradients);
}

static PyObject *run_call(Mode mode, PyObject *fields, PyObject *derivatives, PyObject *token_major,
                          PyObject *allocate) {
    Arguments call;
    Place place = {0};
    Workspace workspace = {0};
    rapt_plan *plan;
    if (!read_call(mode, fields, derivatives, token_major, &place, &call) ||
        !check(take_plan(&call, &plan)))
        return NULL;
    call.args.workspace_bytes = with_alignment_room(plan->plan.workspace_bytes);
    const bool ready = take_workspace(call.args.workspace_bytes, &place, allocate, &workspace);
    call.args.workspace = workspace.memory;
    rapt_status status = RAPT_OK;
    if (ready) WITHOUT_GIL(status = rapt_run_plan(plan, &call, false));
    keep_plan(plan);
    return ready ? finish(status, &workspace) : NULL;
}

static PyObject *attention(PyObject *self, PyObject *const *arguments, Py_ssize_t count) {
    return check_count(count, 3)
               ? run_call(MODE_FORWARD, arguments[0], NULL, arguments[1], arguments[2])
               : NULL;
}

static PyObject *attention_backward(PyObject *self, PyObject *const *arguments, Py_ssize_t count) {
    return check_count(count, 4)
               ? run_call(MODE_BACKWARD, arguments[0], arguments[1], arguments[2], arguments[3])
               : NULL;
}

static PyObject *attention_tangent(PyObject *self, PyObject *const *arguments, Py_ssize_t count) {
    return check_count(count, 4)
               ? run_call(MODE_TANGENT, arguments[0], arguments[1], arguments[2], arguments[3])
               : NULL;
}

/* Cuts a weight or bias that was given as Q's, but holds all three, into its parts. */
static void split_packed(rapt_tensor *q, rapt_tensor *k, rapt_tensor *v) {
    if (!q->dtype || k->dtype || q->shape[0] % 3) return;
    const int64_t bytes = dtype_bytes(q->dtype);
    q->shape[0] /= 3;
    *k = *v = *q;
    k->data = (char *)q->data + q->shape[0] * q->stride[0] * bytes;
    v->data = (char *)k->data + q->shape[0] * q->stride[0] * bytes;
}

static PyObject *small_layer(PyObject *self, PyObject *const *arguments, Py_ssize_t count) {
    rapt_layer_args layer = {.size = sizeof layer};
    Arguments call;
    Place place = {0};
    Workspace workspace = {0};
    if (!check_count(count, 2) ||
        !fill_fields(&layer_fields, arguments[0], false, &place, &layer) ||
        !read_attention(arguments[1], Py_False, &place, &call))
        return NULL;
    rapt_attention_args args = call.args;
    split_packed(&layer.q_weight, &layer.k_weight, &layer.v_weight);
    split_packed(&layer.q_bias, &layer.k_bias, &layer.v_bias);
    if (args.device == RAPT_CUDA) { /* where a small layer needs no workspace, nor a second plan */
        const rapt_status status = rapt_layer(&layer, &args);
        if (status != RAPT_INVALID_ARGUMENT) return check(status) ? Py_NewRef(Py_True) : NULL;
    }
    if (!check(rapt_layer_workspace(&layer, &args, &args.workspace_bytes))) return NULL;
    if (args.device == RAPT_CUDA && args.workspace_bytes) return Py_NewRef(Py_False);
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
    if (args.device == RAPT_CPU && place.of_torch)
        borrow_torch_threads(&args.threads, &args.parallel_for);
    rapt_status status;
    WITHOUT_GIL(status = rapt_cache_append(&args));
    return finish(status, &(Workspace){0});
}

static PyObject *explain(PyObject *self, PyObject *const *arguments, Py_ssize_t count) {
    Arguments call;
    rapt_plan *plan;
    rapt_explanation words = {.size = sizeof words};
    PyObject *gradients = count == 3 ? arguments[2] : Py_None;
    if ((count != 2 && !check_count(count, 3)) ||
        !read_call(gradients == Py_None ? MODE_FORWARD : MODE_BACKWARD, arguments[0], gradients,
                   arguments[1], &(Place){0}, &call) ||
        !check(take_plan(&call, &plan)))
        return NULL;
    const unsigned long long bytes = with_alignment_room(plan->plan.workspace_bytes);
    const rapt_status status = rapt_plan_explain(plan, &words);
    keep_plan(plan);
    return check(status) ? Py_BuildValue("ssKs", rapt_backend_name(words.backend), words.kernel,
                                         bytes, words.text)
                         : NULL;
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

static PyObject *xla_handlers(PyObject *self, PyObject *nothing) {
    return Py_BuildValue("{sNsN}", "cpu", PyCapsule_New((void *)xla_on_cpu, NULL, NULL), "CUDA",
                         PyCapsule_New((void *)xla_on_cuda, NULL, NULL));
}

#define FAST(function) \
    { #function, (PyCFunction)(void (*)(void))(function), METH_FASTCALL }

static PyMethodDef functions[] = {
    FAST(attention),
    FAST(attention_backward),
    FAST(attention_tangent),
    FAST(small_layer),
    FAST(merge),
    FAST(cache_append),
    FAST(explain),
    {"describe_device", describe_device, METH_VARARGS},
    {"backend_name", backend_name, METH_O},
    {"xla_handlers", xla_handlers, METH_NOARGS},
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
