"""Reading and writing `.npy` files as people have them."""

import math
import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import ml_dtypes
import numpy as np
from numpy.lib import format as npy

from tbe_ops.core.errors import ArgumentError
from tbe_ops.core.files import replacing, writable

# The format has no name for bfloat16: `numpy.save` writes it as two opaque bytes.
_SAVED_BFLOAT16 = np.dtype("V2")


def load(path: Path) -> np.ndarray:
    """The array in native byte order. Nothing is unpickled, and a header's size is checked before it is allocated."""
    try:
        if path.exists() and not path.is_file():
            raise ValueError("it is not a regular file")
        with path.open("rb") as file:
            _check_header(file)
            file.seek(0)
            array = npy.read_array(file, allow_pickle=False)
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, OverflowError) as error:
        raise ArgumentError(f"cannot read {path}: {error}") from error
    if array.dtype == _SAVED_BFLOAT16:
        return array.view(ml_dtypes.bfloat16)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _check_header(file: BinaryIO) -> None:
    start = file.read(len(npy.MAGIC_PREFIX))
    if start != npy.MAGIC_PREFIX:
        kind = (
            "an archive" if start.startswith(b"PK") else "pickled" if start.startswith(b"\x80") else "not a .npy file"
        )
        raise ValueError(f"it is {kind if start else 'empty'}; write one array with numpy.save")
    file.seek(0)
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
    except Exception as error:  # NumPy lets the errors of Python's tokenizer and parser through.
        raise ValueError("its header is truncated or damaged") from error
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which are never loaded; write an array of numbers with numpy.save")
    needed, present = math.prod(shape) * dtype.itemsize, os.fstat(file.fileno()).st_size - file.tell()
    if present < needed:
        raise ValueError(f"it is truncated: shape {shape} of {dtype} needs {needed} bytes, and it has {present}")


def save(arrays: Mapping[Path, np.ndarray]) -> None:
    """No file is replaced until all have been written."""
    with ExitStack() as drafts:
        for path, array in arrays.items():
            with drafts.enter_context(replacing(writable(path))).open("wb") as file:
                np.save(file, array, allow_pickle=False)
