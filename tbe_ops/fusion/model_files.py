"""Telling what kind of model a path holds, without importing a framework."""

import os
import stat
import zipfile
from pathlib import Path

from tbe_ops.core.errors import ArgumentError

_SAVED_MODEL = "saved_model.pb"
_EXPECTED = "give an ONNX model, a .keras file, a SavedModel folder or a frozen binary TensorFlow GraphDef"
_LFS_POINTER = b"version https://git-lfs"
_HDF5 = b"\x89HDF"


def framework_of(model: Path) -> str:
    """From protobuf's first tag. Field 1 is a number in a ModelProto (ir_version) and a message in a GraphDef."""
    if folder := saved_model_folder(model):
        model = folder / _SAVED_MODEL
    try:
        if not stat.S_ISREG(model.stat().st_mode):  # a pipe can be read only once
            kind = f"a folder without {_SAVED_MODEL}" if model.is_dir() else "not a regular file"
            raise ArgumentError(f"{model} is {kind}; {_EXPECTED}")
        with model.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise ArgumentError(f"{model}: cannot read it: {error.strerror}") from None
    if start == _LFS_POINTER:
        raise ArgumentError(f"{model} is a Git LFS pointer, not the model; fetch that with `git lfs pull`")
    if start.startswith(_HDF5):
        raise ArgumentError(f"{model} is an HDF5 file, which can hold code; load it in Keras and save it as .keras")
    if folder or (is_keras_file(model) and start.startswith(b"PK")):
        return "tensorflow"
    if is_keras_file(model) or start[:1] not in (b"\x08", b"\x0a"):
        kind = "a zip archive, not a model" if zipfile.is_zipfile(model) else "not a model"
        raise ArgumentError(f"{model} is {f'{kind} that can be fused' if start else 'empty'}; {_EXPECTED}")
    return "onnx" if start[:1] == b"\x08" else "tensorflow"


def saved_model_folder(model: Path) -> Path | None:
    """A SavedModel is named by its folder, or by the saved_model.pb in it."""
    if model.name == _SAVED_MODEL:
        return model.parent
    return model if os.path.lexists(model / _SAVED_MODEL) else None


def is_keras_file(model: Path) -> bool:
    return model.suffix == ".keras"  # Keras goes by that too


def is_part_of(output: Path, model: Path) -> bool:
    """Whether writing `output` would destroy the model."""
    if not output.exists():
        return False
    folder = saved_model_folder(model)
    parts = [model] if folder is None else [folder / _SAVED_MODEL, *folder.glob("variables/*")]
    return any(part.exists() and output.samefile(part) for part in parts)
