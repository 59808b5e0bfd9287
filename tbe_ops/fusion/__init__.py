"""Putting this pack's operators into ONNX models and frozen TensorFlow graphs."""

import os
import stat
from importlib import import_module
from pathlib import Path
from types import ModuleType

from tbe_ops.core.chips import find_chip
from tbe_ops.core.errors import ArgumentError, ToolchainError
from tbe_ops.core.files import file_path, writable
from tbe_ops.fusion.report import NearMiss, Report, Verification

__all__ = ["NearMiss", "Report", "Verification", "fuse"]

_FRAMEWORKS = {"atc": ("onnx", "tensorflow"), "onnxruntime": ("onnx",), "tensorflow": ("tensorflow",)}
_KINDS = {"onnx": "an ONNX model", "tensorflow": "a TensorFlow GraphDef"}
_PACKAGES = {"onnx": "onnx onnxruntime onnxscript sympy", "tensorflow": "tensorflow"}
_LFS_POINTER = b"version https://git-lfs"
TARGETS = tuple(_FRAMEWORKS)


def fuse(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    target: str = "atc",
    soc: str | None = None,
    verify: bool = False,
) -> Report:
    """Write `model`, an ONNX file or a frozen GraphDef, to `output` with our operators in place of their patterns.

    `target` is what will read the result: "atc", "onnxruntime" or "tensorflow". With `soc`, only what that chip runs
    is fused. With `verify`, both models are run; if they differ, `report.verification.passed` is false and nothing
    is written.
    """
    model, output = Path(model), file_path(output)
    if target not in TARGETS:
        raise ArgumentError(f"target is {target!r}; it must be {' or '.join(map(repr, TARGETS))}")
    soc = None if soc is None else find_chip(soc).name
    framework = _framework_of(model)
    if framework not in _FRAMEWORKS[target]:
        fitting = " or ".join(name for name, frameworks in _FRAMEWORKS.items() if framework in frameworks)
        raise ArgumentError(f"{model} is {_KINDS[framework]}, so it can be fused for {fitting}, not for {target}")
    destination = writable(output)
    if output.exists() and output.samefile(model):
        raise ArgumentError(f"{output} is the model itself; fusing cannot be undone, so name another output")
    module = _load(framework)
    rewrite = module.fuse_model if framework == "onnx" else module.fuse_graph_def
    return rewrite(model, destination, target=target, soc=soc, verify=verify)


def _framework_of(model: Path) -> str:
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


def _load(framework: str) -> ModuleType:
    try:
        return import_module(f"{__name__}.{framework}")
    except ModuleNotFoundError as error:
        raise ToolchainError(
            f"fusing {_KINDS[framework]} needs {error.name}: pip install {_PACKAGES[framework]}"
        ) from error
