#include "tensors.h"

/* The parts of DLPack 1.x that are used. */
enum { DLPACK_CPU = 1, DLPACK_CUDA = 2, DLPACK_PINNED = 3 };
enum { DLPACK_INT = 0, DLPACK_FLOAT = 2, DLPACK_BFLOAT = 4, DLPACK_BOOL = 6 };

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

static const DlpackExchange *exchange_of(PyObject *object, const char *name) {
    static PyObject *known_type; /* owned, so that its address is not reused */
    static const DlpackExchange *known_exchange;
    PyObject *type = (PyObject *)Py_TYPE(object);
    if (type == known_type) return known_exchange;
    PyObject *capsule = PyObject_GetAttrString(type, "__dlpack_c_exchange_api__");
    const DlpackExchange *exchange =
        capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    Py_XDECREF(capsule);
    if (!exchange || exchange->major != 1 || !exchange->view) {
        PyErr_Clear();
        PyErr_Format(PyExc_TypeError, "%s is of %R; expected a tensor of PyTorch 2.11 or later",
                     name, type);
        return NULL;
    }
    Py_XDECREF(known_type);
    known_type = Py_NewRef(type);
    return known_exchange = exchange;
}

static int32_t dtype_of(const DlpackTensor *t) {
    if (t->kind == DLPACK_FLOAT && t->bits == 16) return RAPT_FLOAT16;
    if (t->kind == DLPACK_FLOAT) return t->bits == 32 ? RAPT_FLOAT32 : RAPT_FLOAT64;
    if (t->kind == DLPACK_INT && t->bits >= 32) return t->bits == 32 ? RAPT_INT32 : RAPT_INT64;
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

static bool read_exchanged(PyObject *object, const char *name, bool first, Place *own,
                           rapt_tensor *tensor) {
    const DlpackExchange *exchange = exchange_of(object, name);
    DlpackTensor view;
    if (!exchange || exchange->view(object, &view) || !check_rank(name, view.rank)) return false;
    if (view.device > DLPACK_PINNED) return refuse_attribute(object, name, "device", "cpu or cuda");
    *tensor = (rapt_tensor){view.data ? view.data + view.offset : NULL, dtype_of(&view), view.rank};
    if (!tensor->dtype)
        return refuse_attribute(object, name, "dtype",
                                "bool, int32, int64 or a float of 16 bits or more");
    for (int32_t i = 0; i < view.rank; i++) {
        tensor->shape[i] = view.shape[i];
        tensor->stride[i] = view.strides[i];
    }
    if (view.device != DLPACK_CUDA) return true;
    own->device = RAPT_CUDA;
    own->index = view.index;
    return !first || !exchange->current_stream(view.device, view.index, &own->stream);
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
