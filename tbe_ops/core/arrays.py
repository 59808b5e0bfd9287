"""Getting a NumPy array from whatever a caller passes."""

import ctypes
import functools
from contextlib import suppress
from typing import Any

import numpy as np

from tbe_ops.core.errors import ArgumentError
from tbe_ops.core.interruptions import undisturbed

FLOAT_DTYPES = ("float16", "bfloat16", "float32")

_DLPACK_CPU, _DLPACK_PINNED = 1, 3
_DLPACK_UINT, _DLPACK_BFLOAT = 1, 4
_DLPACK_TYPE_CODE_OFFSET = 20  # in DLTensor: data pointer, device, ndim, then the type code

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def as_array(value: Any, name: str) -> np.ndarray:
    """A view of `value`. Only a tensor whose memory does not hold its values is copied."""
    if isinstance(value, np.ma.MaskedArray):
        raise ArgumentError(f"{name} is a masked array, whose mask would be ignored; pass {name}.filled(...)")
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if not hasattr(value, "__dlpack__"):
        raise ArgumentError(
            f"{name} is {'None' if value is None else f'a {type(value).__name__}'}; "
            "it must be a NumPy array, an ops.Tensor or an object with __dlpack__"
        )
    if is_lazy(value):
        value = value.resolve_conj().resolve_neg()
    try:
        if value.__dlpack_device__()[0] not in (_DLPACK_CPU, _DLPACK_PINNED):
            raise BufferError("it is not in host memory; copy it to the CPU first")
        try:
            return np.from_dlpack(value)
        except (BufferError, RuntimeError):
            return _bfloat16_from_dlpack(value)
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"{name} cannot be read through DLPack: {error}") from error


def is_lazy(value: Any) -> bool:
    """Whether it is a PyTorch view that is negated or conjugated only by a flag, of which DLPack says nothing."""
    return hasattr(value, "resolve_neg") and (value.is_neg() or value.is_conj())


def overlaps_itself(array: np.ndarray) -> bool:
    """Two elements that share memory first differ on some axis, and can be shifted to 0 on it and on those before."""
    if array.flags.forc:
        return False
    parts = (array[(0,) * axis] for axis in range(array.ndim))
    return any(np.shares_memory(part[:1], part[1:]) for part in parts)


def dense(array: np.ndarray) -> np.ndarray:
    """Row-major, aligned and in this machine's byte order. Copies only if it must."""
    if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
        return array
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def aligned(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A copy that starts on a cache line, as a framework's tensors do. NumPy promises only 16 bytes."""
    size = array.size * dtype.itemsize
    block = np.empty(size + 64, np.uint8)
    start = -block.ctypes.data % 64
    copy = block[start : start + size].view(dtype).reshape(array.shape)
    copy[...] = array
    return copy


def float_dtype(dtype: Any, name: str) -> np.dtype:
    """From a name, a NumPy dtype or a scalar type."""
    with suppress(TypeError, ValueError):
        found = bfloat16() if isinstance(dtype, str) and dtype == "bfloat16" else np.dtype(dtype)
        if found.name in FLOAT_DTYPES:
            return np.dtype(found.name)
    raise ArgumentError(f"{name} is {dtype!r}; it must be one of {', '.join(FLOAT_DTYPES)}")


@functools.cache
@undisturbed()
def bfloat16() -> np.dtype:
    import ml_dtypes  # takes longer than all the rest of `import tbe_ops`

    return np.dtype(ml_dtypes.bfloat16)


class _Exported:
    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: object) -> Any:
        return self._capsule


def _bfloat16_from_dlpack(value: Any) -> np.ndarray:
    """NumPy refuses DLPack's bfloat16, so relabel our own export of it as uint16."""
    capsule = value.__dlpack__()
    code = ctypes.c_uint8.from_address(_capsule_pointer(capsule, b"dltensor") + _DLPACK_TYPE_CODE_OFFSET)
    if code.value != _DLPACK_BFLOAT:
        return np.from_dlpack(_Exported(capsule))
    code.value = _DLPACK_UINT
    return np.from_dlpack(_Exported(capsule)).view(bfloat16())
