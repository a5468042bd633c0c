#include "tensors.h"

#include <string.h>

/* The parts of DLPack 1.x that are used. */
enum { DLPACK_CPU = 1, DLPACK_CUDA = 2, DLPACK_PINNED = 3 };
enum { DLPACK_INT = 0, DLPACK_FLOAT = 2, DLPACK_BFLOAT = 4, DLPACK_BOOL = 6, DLPACK_E4M3 = 10 };

typedef struct DlpackTensor {
    char *data;
    int32_t device, index, rank;
    uint8_t kind, bits;
    uint16_t lanes;
    const int64_t *shape, *strides;
    uint64_t offset;
} DlpackTensor;

typedef struct DlpackExchange {
    uint32_t major, minor;
    const void *unused[4];
    int (*view)(void *object, DlpackTensor *tensor);
    int (*current_stream)(int32_t device, int32_t index, void **stream);
} DlpackExchange;

/* NULL if the object's type has none. A layer's call alternates between two types. */
static const DlpackExchange *exchange_of(PyObject *object) {
    static struct {
        PyObject *type; /* owned, so that its address is not reused */
        const DlpackExchange *exchange;
    } known[2];
    PyObject *type = (PyObject *)Py_TYPE(object);
    for (int32_t i = 0; i < 2; i++)
        if (type == known[i].type) return known[i].exchange;
    PyObject *capsule = PyObject_GetAttrString(type, "__dlpack_c_exchange_api__");
    const DlpackExchange *exchange =
        capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    Py_XDECREF(capsule);
    PyErr_Clear();
    if (exchange && (exchange->major != 1 || !exchange->view)) exchange = NULL;
    PyObject *forgotten = known[1].type;
    known[1] = known[0];
    known[0].type = Py_NewRef(type);
    known[0].exchange = exchange;
    Py_XDECREF(forgotten);
    return exchange;
}

static int32_t dtype_of(const DlpackTensor *t) {
    if (t->kind == DLPACK_FLOAT && t->bits == 16) return RAPT_FLOAT16;
    if (t->kind == DLPACK_FLOAT) return t->bits == 32 ? RAPT_FLOAT32 : RAPT_FLOAT64;
    if (t->kind == DLPACK_INT && t->bits >= 32) return t->bits == 32 ? RAPT_INT32 : RAPT_INT64;
    if (t->kind == DLPACK_E4M3) return RAPT_FLOAT8_E4M3;
    return t->kind == DLPACK_BFLOAT ? RAPT_BFLOAT16 : t->kind == DLPACK_BOOL ? RAPT_BOOL : 0;
}

static bool check_rank(const char *name, Py_ssize_t rank) {
    if (rank > 4) PyErr_Format(PyExc_ValueError, "%s has rank %zd; expected at most 4", name, rank);
    return rank <= 4;
}

static bool refuse_attribute(PyObject *object, const char *name, const char *attribute,
                             const char *expected) {
    PyObject *value = PyObject_GetAttrString(object, attribute);
    if (value)
        PyErr_Format(PyExc_ValueError, "%s has %s %S; expected %s", name, attribute, value,
                     expected);
    Py_XDECREF(value);
    return false;
}

static bool refuse_dtype(PyObject *object, const char *name) {
    return refuse_attribute(object, name, "dtype",
                            "bool, int32, int64, float8_e4m3fn or a float of 16 bits or more");
}

static bool read_view(PyObject *object, const char *name, const DlpackTensor *view, Place *own,
                      rapt_tensor *tensor) {
    if (!check_rank(name, view->rank)) return false;
    if (view->device > DLPACK_PINNED)
        return refuse_attribute(object, name, "device", "cpu or cuda");
    *tensor =
        (rapt_tensor){view->data ? view->data + view->offset : NULL, dtype_of(view), view->rank};
    if (!tensor->dtype) return refuse_dtype(object, name);
    for (int32_t i = 0; i < view->rank; i++) {
        tensor->shape[i] = view->shape[i];
        tensor->stride[i] = view->strides[i];
    }
    if (view->device == DLPACK_CUDA) own->device = RAPT_CUDA, own->index = view->index;
    return true;
}

/* Older PyTorch refuses to export FP8, so it goes as bytes. Any other refusal stays. */
static PyObject *capsule_of_fp8(PyObject *torch, PyObject *object, const char *name) {
    PyObject *error[3];
    PyErr_Fetch(&error[0], &error[1], &error[2]);
    PyObject *dtype = PyObject_GetAttrString(object, "dtype");
    PyObject *words = dtype ? PyObject_Str(dtype) : NULL;
    const char *text = words ? PyUnicode_AsUTF8AndSize(words, NULL) : NULL;
    const bool is_fp8 = text && strstr(text, "float8");
    const bool is_e4m3 = is_fp8 && !strcmp(text, "torch.float8_e4m3fn");
    Py_XDECREF(words);
    Py_XDECREF(dtype);
    PyErr_Restore(error[0], error[1], error[2]);
    if (!is_fp8) return NULL;
    PyErr_Clear();
    if (!is_e4m3) return refuse_dtype(object, name), NULL;
    PyObject *package = PyImport_ImportModule("torch");
    PyObject *bytes =
        package ? PyObject_CallMethod(object, "view", "N", PyObject_GetAttrString(package, "uint8"))
                : NULL;
    PyObject *capsule = bytes ? PyObject_CallMethod(torch, "_to_dlpack", "O", bytes) : NULL;
    Py_XDECREF(bytes);
    Py_XDECREF(package);
    DlpackTensor *view = capsule ? PyCapsule_GetPointer(capsule, "dltensor") : NULL;
    if (view) view->kind = DLPACK_E4M3;
    return capsule;
}

/* PyTorch before 2.11 has no exchange table, but makes a capsule that starts with the same view. */
static bool read_capsule(PyObject *object, const char *name, bool first, Place *own,
                         rapt_tensor *tensor) {
    PyObject *torch = PyDict_GetItemString(PyImport_GetModuleDict(), "torch._C");
    PyObject *type = torch ? PyObject_GetAttrString(torch, "TensorBase") : NULL;
    const bool is_tensor = type && PyObject_IsInstance(object, type) == 1;
    Py_XDECREF(type);
    if (!is_tensor) {
        PyErr_Format(PyExc_TypeError, "%s is of %R; expected a PyTorch tensor", name,
                     Py_TYPE(object));
        return false;
    }
    PyObject *capsule = PyObject_CallMethod(torch, "_to_dlpack", "O", object);
    if (!capsule) capsule = capsule_of_fp8(torch, object, name);
    const DlpackTensor *view = capsule ? PyCapsule_GetPointer(capsule, "dltensor") : NULL;
    const bool is_read = view && read_view(object, name, view, own, tensor);
    Py_XDECREF(capsule);
    if (!is_read || !first || own->device != RAPT_CUDA) return is_read;
    PyObject *stream = PyObject_CallMethod(torch, "_cuda_getCurrentRawStream", "i", own->index);
    own->stream = stream ? PyLong_AsVoidPtr(stream) : NULL;
    Py_XDECREF(stream);
    return !PyErr_Occurred();
}

static bool read_exchanged(PyObject *object, const char *name, bool first, Place *own,
                           rapt_tensor *tensor) {
    const DlpackExchange *exchange = exchange_of(object);
    if (!exchange) return read_capsule(object, name, first, own, tensor);
    DlpackTensor view;
    if (exchange->view(object, &view) || !read_view(object, name, &view, own, tensor)) return false;
    return !first || own->device != RAPT_CUDA ||
           !exchange->current_stream(view.device, view.index, &own->stream);
}

static bool read_described(PyObject *tuple, const char *name, Place *own, rapt_tensor *tensor) {
    PyObject *address, *shape, *strides, *stream;
    if (!PyArg_ParseTuple(tuple, "OiO!O!iiO", &address, &tensor->dtype, &PyTuple_Type, &shape,
                          &PyTuple_Type, &strides, &own->device, &own->index, &stream) ||
        !check_rank(name, PyTuple_Size(shape)))
        return false;
    tensor->data = PyLong_AsVoidPtr(address);
    own->stream = PyLong_AsVoidPtr(stream);
    tensor->rank = (int32_t)PyTuple_Size(shape);
    for (int32_t i = 0; i < tensor->rank; i++) {
        tensor->shape[i] = PyLong_AsLongLong(PyTuple_GetItem(shape, i));
        tensor->stride[i] = PyLong_AsLongLong(PyTuple_GetItem(strides, i));
    }
    return !PyErr_Occurred();
}

static const char *place_name(const Place *place, char (*name)[24]) {
    PyOS_snprintf(*name, sizeof *name, place->device == RAPT_CPU ? "the CPU" : "GPU %d",
                  place->index);
    return *name;
}

bool read_tensor(PyObject *object, const char *name, Place *place, rapt_tensor *tensor) {
    Place own = {name, RAPT_CPU, .of_torch = !PyTuple_CheckExact(object)};
    if (PyTuple_CheckExact(object)
            ? !read_described(object, name, &own, tensor)
            : !read_exchanged(object, name, !place->first_name, &own, tensor))
        return false;
    if (!place->first_name) *place = own;
    if (own.device == place->device && own.index == place->index) return true;
    char names[2][24];
    PyErr_Format(PyExc_ValueError, "%s is on %s; expected %s, where %s is", name,
                 place_name(&own, &names[0]), place_name(place, &names[1]), place->first_name);
    return false;
}
