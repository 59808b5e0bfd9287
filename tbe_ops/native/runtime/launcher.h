/* What the two parts of the launcher share: launcher.c takes NumPy arrays, and tensors.c a framework's tensors. */
#ifndef TBE_OPS_LAUNCHER_H
#define TBE_OPS_LAUNCHER_H

#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL tbe_numpy_api
#include <Python.h>
#include <numpy/arrayobject.h>

#include "runtime.h"

enum { MAX_TENSORS = 16, MAX_SIZES = 64, MAX_SCALARS = 8 };

/* A kernel together with everything about one call except the data. */
typedef struct {
    tbe_kernel kernel;
    int64_t sizes[MAX_SIZES];
    float scalars[MAX_SCALARS];
    PyObject *outputs; /* a tuple of arrays with the results' shapes and dtypes; their data is never read */
    PyArrayObject *counters;
    long long rows;
} prepared;

int64_t tbe_nanoseconds(void);

/* Runs it without the GIL, and counts the time since `start`. -1 with an exception if it fails. */
int tbe_run_prepared(const prepared *call, void *const *tensors, int64_t start);

extern PyMethodDef tbe_tensor_methods[];

#endif
