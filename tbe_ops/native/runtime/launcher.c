/* The Python side of the runtime. A one-row norm takes about a microsecond, less than ctypes needs to pass an array. */
#include "launcher.h"

#include <time.h>

#include "memory.h"

enum { CALLS, ROWS, NANOSECONDS }; /* the fields of an operator's counters */

static PyObject *allocator;

static void *numpy_malloc(void *context, size_t bytes) { return tbe_allocate(bytes); }
static void numpy_free(void *context, void *data, size_t bytes) { tbe_release(data); }

static void *numpy_calloc(void *context, size_t count, size_t size) {
    void *data = tbe_allocate(count * size);
    return data ? memset(data, 0, count * size) : NULL;
}

static void *numpy_realloc(void *context, void *old, size_t bytes) {
    void *data = tbe_allocate(bytes);
    if (data && old) {
        memcpy(data, old, bytes < tbe_capacity(old) ? bytes : tbe_capacity(old));
        tbe_release(old);
    }
    return data;
}

static PyDataMem_Handler handler = {"tbe_ops", 1, {NULL, numpy_malloc, numpy_calloc, numpy_realloc, numpy_free}};

/* An ordinary array that owns its data. Switching allocators costs more than a small result gains from it. */
static PyObject *new_result(PyArrayObject *like) {
    PyObject *previous = NULL;
    if (PyArray_NBYTES(like) >= 64 * 1024 && !(previous = PyDataMem_SetHandler(allocator))) return NULL;
    PyArray_Descr *dtype = (PyArray_Descr *)Py_NewRef(PyArray_DESCR(like));
    PyObject *result = PyArray_Empty(PyArray_NDIM(like), PyArray_DIMS(like), dtype, 0);
    if (previous) {
        Py_XDECREF(PyDataMem_SetHandler(previous));
        Py_DECREF(previous);
    }
    return result;
}

int64_t tbe_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

/* signature(tensors, options), two tuples: the tensors' dtypes and shapes as bytes, or None unless each is a dense NumPy
   array or None. It includes the options' types, because 1, 1.0 and True are the same key in a dict. */
static PyObject *signature(PyObject *module, PyObject *const *arguments, Py_ssize_t argument_count) {
    PyObject *tensors = arguments[0], *options = arguments[1];
    npy_intp words[MAX_TENSORS * (NPY_MAXDIMS + 2)];
    size_t count = 0;
    if (PyTuple_GET_SIZE(tensors) + PyTuple_GET_SIZE(options) > MAX_TENSORS) Py_RETURN_NONE;
    for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(options); index++) {
        PyObject *option = PyTuple_GET_ITEM(options, index);
        for (Py_ssize_t member = 0; PyTuple_Check(option) && member < PyTuple_GET_SIZE(option); member++)
            if (!PyLong_CheckExact(PyTuple_GET_ITEM(option, member))) Py_RETURN_NONE;
        words[count++] = (npy_intp)Py_TYPE(option);
    }
    for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(tensors); index++) {
        PyObject *tensor = PyTuple_GET_ITEM(tensors, index);
        if (tensor == Py_None) {
            words[count++] = -1;
            continue;
        }
        PyArrayObject *array = (PyArrayObject *)tensor;
        if (!PyArray_CheckExact(tensor) || !PyArray_ISCARRAY_RO(array)) Py_RETURN_NONE;
        words[count++] = PyArray_TYPE(array);
        words[count++] = PyArray_NDIM(array);
        for (int axis = 0; axis < PyArray_NDIM(array); axis++) words[count++] = PyArray_DIM(array, axis);
    }
    return PyBytes_FromStringAndSize((char *)words, count * sizeof *words);
}

int tbe_run_prepared(const prepared *call, void *const *tensors, int64_t start) {
    int status = TBE_OK;
    if (call->kernel.run) {
        Py_BEGIN_ALLOW_THREADS
        status = tbe_launch(&call->kernel, call->sizes, tensors, call->scalars);
        Py_END_ALLOW_THREADS
    }
    if (status != TBE_OK) {
        if (status == TBE_NO_MEMORY) PyErr_NoMemory();
        else PyErr_SetString(PyExc_IndexError, "an index tensor points outside its table");
        return -1;
    }
    int64_t *counters = PyArray_DATA(call->counters); /* guarded by the GIL */
    counters[CALLS] += 1;
    counters[ROWS] += call->rows;
    counters[NANOSECONDS] += tbe_nanoseconds() - start;
    return 0;
}

/* launch(inputs, results=None): the caller vouches that they are dense and are what `prepare` was told of. */
static PyObject *launch(PyObject *capsule, PyObject *const *arguments, Py_ssize_t argument_count) {
    int64_t start = tbe_nanoseconds();
    prepared *call = PyCapsule_GetPointer(capsule, NULL);
    PyObject *inputs = arguments[0], *given = argument_count > 1 ? arguments[1] : NULL;
    Py_ssize_t input_count = PyTuple_GET_SIZE(inputs), output_count = PyTuple_GET_SIZE(call->outputs);
    void *tensors[input_count + output_count];

    for (Py_ssize_t index = 0; index < input_count; index++) {
        PyObject *input = PyTuple_GET_ITEM(inputs, index);
        tensors[index] = input == Py_None ? NULL : PyArray_DATA((PyArrayObject *)input);
    }
    PyObject *results = PyTuple_New(output_count);
    if (!results) return NULL;
    for (Py_ssize_t index = 0; index < output_count; index++) {
        PyObject *result = given ? PyTuple_GET_ITEM(given, index) : Py_None;
        if (result != Py_None) Py_INCREF(result);
        else result = new_result((PyArrayObject *)PyTuple_GET_ITEM(call->outputs, index));
        if (!result) {
            Py_DECREF(results);
            return NULL;
        }
        PyTuple_SET_ITEM(results, index, result);
        tensors[input_count + index] = PyArray_DATA((PyArrayObject *)result);
    }

    if (tbe_run_prepared(call, tensors, start)) Py_CLEAR(results);
    return results;
}

static PyMethodDef launch_method = {"launch", (PyCFunction)(void (*)(void))launch, METH_FASTCALL, NULL};

static void discard(PyObject *capsule) {
    prepared *call = PyCapsule_GetPointer(capsule, NULL);
    Py_DECREF(call->outputs);
    Py_DECREF(call->counters);
    PyMem_Free(call);
}

/* prepare(plan, run, sizes, scalars, outputs, counters, rows) -> launch. With null addresses, launch only allocates. */
static PyObject *prepare(PyObject *module, PyObject *arguments) {
    prepared call;
    unsigned long long plan, run;
    const char *sizes, *scalars;
    Py_ssize_t size_bytes, scalar_bytes;
    if (!PyArg_ParseTuple(arguments, "KKy#y#O!O!L", &plan, &run, &sizes, &size_bytes, &scalars, &scalar_bytes,
                          &PyTuple_Type, &call.outputs, &PyArray_Type, &call.counters, &call.rows))
        return NULL;
    if ((size_t)size_bytes > sizeof call.sizes || (size_t)scalar_bytes > sizeof call.scalars)
        return PyErr_Format(PyExc_ValueError, "a kernel takes at most %d sizes and %d scalars", MAX_SIZES, MAX_SCALARS);
    call.kernel = (tbe_kernel){(void *)(uintptr_t)plan, (void *)(uintptr_t)run};
    memcpy(call.sizes, sizes, size_bytes);
    memcpy(call.scalars, scalars, scalar_bytes);

    prepared *kept = PyMem_Malloc(sizeof call);
    if (!kept) return PyErr_NoMemory();
    *kept = call;
    PyObject *capsule = PyCapsule_New(kept, NULL, discard);
    if (!capsule) {
        PyMem_Free(kept);
        return NULL;
    }
    Py_INCREF(call.outputs);
    Py_INCREF(call.counters);
    PyObject *function = PyCFunction_New(&launch_method, capsule);
    Py_DECREF(capsule);
    return function;
}

static PyObject *set_threads(PyObject *module, PyObject *arguments) {
    int threads;
    if (!PyArg_ParseTuple(arguments, "i", &threads)) return NULL;
    tbe_set_threads(threads);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"signature", (PyCFunction)(void (*)(void))signature, METH_FASTCALL, NULL},
    {"prepare", prepare, METH_VARARGS, NULL},
    {"set_threads", set_threads, METH_VARARGS, NULL},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "tbe_ops_launcher", NULL, -1, methods};

PyMODINIT_FUNC PyInit_tbe_ops_launcher(void) {
    import_array();
    allocator = PyCapsule_New(&handler, "mem_handler", NULL);
    PyObject *module = allocator ? PyModule_Create(&definition) : NULL;
    if (module && PyModule_AddFunctions(module, tbe_tensor_methods)) Py_CLEAR(module);
    return module;
}
