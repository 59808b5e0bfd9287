/* Launching on a framework's CPU tensors and on its threads. DLPack stands between, so none of its headers is needed. */
#define NO_IMPORT_ARRAY
#include "launcher.h"

#include <dlpack/dlpack.h>
#include <stdbool.h>

#include "memory.h"

static const char UNUSED[] = "dltensor"; /* whoever takes a capsule's tensor renames the capsule */

static struct {
    PyObject *to_dlpack, *from_dlpack, *thread_count;
    tbe_team team;
} framework;

/* adopt(to_dlpack, from_dlpack, thread_count, parallel, thread_number): the last two are addresses, or 0. */
static PyObject *adopt(PyObject *module, PyObject *arguments) {
    unsigned long long parallel, thread_number;
    if (!PyArg_ParseTuple(arguments, "OOOKK", &framework.to_dlpack, &framework.from_dlpack, &framework.thread_count,
                          &parallel, &thread_number))
        return NULL;
    Py_INCREF(arguments); /* keeps the three functions */
    framework.team = (tbe_team){(void *)(uintptr_t)parallel, (void *)(uintptr_t)thread_number};
    Py_RETURN_NONE;
}

typedef struct {
    DLManagedTensor managed;
    int64_t shape[];
} result;

static void release_result(DLManagedTensor *managed) {
    tbe_release(managed->dl_tensor.data);
    free(managed);
}

static void discard_result(PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, UNUSED)) release_result(PyCapsule_GetPointer(capsule, UNUSED));
}

static PyObject *new_result(PyArrayObject *like, void **data) {
    int rank = PyArray_NDIM(like);
    int64_t bytes = PyArray_ITEMSIZE(like), type = PyArray_TYPE(like);
    DLDataType dtype = {PyTypeNum_ISFLOAT(type) ? kDLFloat : PyTypeNum_ISSIGNED(type) ? kDLInt : kDLBfloat, 8 * bytes, 1};
    result *made = malloc(sizeof *made + rank * sizeof *made->shape);
    for (int axis = 0; made && axis < rank; axis++) bytes *= made->shape[axis] = PyArray_DIM(like, axis);
    if (!made || !(*data = tbe_allocate(bytes))) {
        free(made);
        return PyErr_NoMemory();
    }
    made->managed = (DLManagedTensor){{*data, {kDLCPU, 0}, rank, dtype, made->shape}, .deleter = release_result};
    PyObject *capsule = PyCapsule_New(made, UNUSED, discard_result);
    if (!capsule) release_result(&made->managed);
    PyObject *tensor = capsule ? PyObject_CallOneArg(framework.from_dlpack, capsule) : NULL;
    Py_XDECREF(capsule);
    return tensor;
}

/* Whether its elements lie in row-major order, in memory that has not been freed. */
static bool is_dense(const DLTensor *tensor) {
    int64_t count = 1;
    bool is_ordered = true;
    for (int axis = tensor->ndim - 1; axis >= 0; count *= tensor->shape[axis--])
        is_ordered &= !tensor->strides || tensor->shape[axis] == 1 || tensor->strides[axis] == count;
    return count == 0 || (is_ordered && tensor->data);
}

/* The inputs' dtypes and shapes as bytes, or None unless all are dense. Also finds their data. */
static PyObject *describe(PyObject *inputs, void **data) {
    int64_t words[MAX_TENSORS * (NPY_MAXDIMS + 2)], count = 0;
    for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(inputs); index++) {
        data[index] = NULL;
        if (PyTuple_GET_ITEM(inputs, index) == Py_None) {
            words[count++] = -1;
            continue;
        }
        PyObject *capsule = PyObject_CallOneArg(framework.to_dlpack, PyTuple_GET_ITEM(inputs, index));
        if (!capsule) return NULL;
        const DLTensor *tensor = PyCapsule_GetPointer(capsule, UNUSED);
        bool is_usable = tensor->device.device_type == kDLCPU && tensor->ndim <= NPY_MAXDIMS && is_dense(tensor);
        if (is_usable) {
            data[index] = (char *)tensor->data + tensor->byte_offset;
            words[count++] = tensor->dtype.code << 8 | tensor->dtype.bits;
            words[count++] = tensor->ndim;
            for (int axis = 0; axis < tensor->ndim; axis++) words[count++] = tensor->shape[axis];
        }
        Py_DECREF(capsule);
        if (!is_usable) Py_RETURN_NONE;
    }
    return PyBytes_FromStringAndSize((char *)words, count * sizeof *words);
}

/* `function` is a result of `prepare`. Gives a tensor, or a tuple of several. */
static PyObject *launch(PyObject *function, void **data, Py_ssize_t input_count) {
    const prepared *call = PyCapsule_GetPointer(PyCFunction_GET_SELF(function), NULL);
    int64_t start = tbe_nanoseconds();
    PyObject *threads = PyObject_CallNoArgs(framework.thread_count);
    if (!threads) return NULL;
    tbe_team team = framework.team;
    team.size = team.parallel ? PyLong_AsLong(threads) : 0;
    Py_DECREF(threads);

    PyObject *results = PyTuple_New(PyTuple_GET_SIZE(call->outputs));
    for (Py_ssize_t index = 0; results && index < PyTuple_GET_SIZE(results); index++) {
        PyObject *tensor = new_result((PyArrayObject *)PyTuple_GET_ITEM(call->outputs, index), &data[input_count + index]);
        if (tensor) PyTuple_SET_ITEM(results, index, tensor);
        else Py_CLEAR(results);
    }
    tbe_borrow_team(team);
    if (results && tbe_run_prepared(call, data, start)) Py_CLEAR(results);
    tbe_borrow_team((tbe_team){0});
    if (results && PyTuple_GET_SIZE(results) == 1) Py_SETREF(results, Py_NewRef(PyTuple_GET_ITEM(results, 0)));
    return results;
}

/* launch_tensors(function, inputs): the caller vouches that they are dense and are what `prepare` was told of. */
static PyObject *launch_tensors(PyObject *module, PyObject *const *arguments, Py_ssize_t argument_count) {
    void *data[2 * MAX_TENSORS];
    PyObject *signature = describe(arguments[1], data);
    if (!signature) return NULL;
    Py_DECREF(signature);
    return launch(arguments[0], data, PyTuple_GET_SIZE(arguments[1]));
}

/* run_tensors(known, on_miss, inputs, values): `known` has results of `prepare` by (signature, values). If none is for
   this call, on_miss(inputs, values, signature) answers instead. */
static PyObject *run_tensors(PyObject *module, PyObject *const *arguments, Py_ssize_t argument_count) {
    PyObject *known = arguments[0], *on_miss = arguments[1], *inputs = arguments[2], *values = arguments[3];
    void *data[2 * MAX_TENSORS];
    if (PyTuple_GET_SIZE(inputs) > MAX_TENSORS) return PyErr_Format(PyExc_ValueError, "over %d inputs", MAX_TENSORS);
    PyObject *signature = describe(inputs, data), *key = signature ? PyTuple_Pack(2, signature, values) : NULL;
    if (!signature) signature = Py_NewRef(Py_None);
    PyObject *found = key ? Py_XNewRef(PyDict_GetItemWithError(known, key)) : NULL;
    PyErr_Clear(); /* on_miss says better what is wrong with a tensor or a value */
    PyObject *results = found ? launch(found, data, PyTuple_GET_SIZE(inputs))
                              : PyObject_CallFunctionObjArgs(on_miss, inputs, values, signature, NULL);
    Py_XDECREF(found);
    Py_XDECREF(key);
    Py_DECREF(signature);
    return results;
}

PyMethodDef tbe_tensor_methods[] = {
    {"adopt", adopt, METH_VARARGS, NULL},
    {"launch_tensors", (PyCFunction)(void (*)(void))launch_tensors, METH_FASTCALL, NULL},
    {"run_tensors", (PyCFunction)(void (*)(void))run_tensors, METH_FASTCALL, NULL},
    {NULL},
};
