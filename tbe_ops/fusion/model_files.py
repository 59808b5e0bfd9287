"""Telling what kind of model a path holds, without importing a framework."""

import stat
from pathlib import Path

from tbe_ops.core.errors import ArgumentError

_LFS_POINTER = b"version https://git-lfs"


def framework_of(model: Path) -> str:
    """From protobuf's first tag. Field 1 is a number in a ModelProto (ir_version) and a message in a GraphDef."""
    expected = "give an ONNX model or a frozen binary TensorFlow GraphDef"
    try:
        if not stat.S_ISREG(model.stat().st_mode):  # a pipe can be read only once
            raise ArgumentError(f"{model} is {'a folder' if model.is_dir() else 'not a regular file'}; {expected}")
        with model.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise ArgumentError(f"{model}: cannot read it: {error.strerror}") from None
    if model.name == "saved_model.pb":
        raise ArgumentError(f"{model} is part of a SavedModel; freeze it with convert_variables_to_constants_v2")
    if start == _LFS_POINTER:
        raise ArgumentError(f"{model} is a Git LFS pointer, not the model; fetch that with `git lfs pull`")
    if (tag := start[:1]) not in (b"\x08", b"\x0a"):
        raise ArgumentError(f"{model} is {'not a model that can be fused' if tag else 'empty'}; {expected}")
    return "onnx" if tag == b"\x08" else "tensorflow"
