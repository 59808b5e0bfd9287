"""Putting this pack's operators into ONNX models and frozen TensorFlow graphs."""

import os
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType

from tbe_ops.core.chips import find_chip
from tbe_ops.core.errors import ArgumentError, ToolchainError
from tbe_ops.core.files import file_path, writable
from tbe_ops.core.input_shapes import parse_shapes
from tbe_ops.fusion.model_files import framework_of, is_part_of
from tbe_ops.fusion.options import Options, operator_names
from tbe_ops.fusion.report import NearMiss, Report
from tbe_ops.fusion.verification import Verification

__all__ = ["NearMiss", "Report", "Verification", "fuse"]

_FRAMEWORKS = {"atc": ("onnx", "tensorflow"), "onnxruntime": ("onnx",), "tensorflow": ("tensorflow",)}
_KINDS = {"onnx": "an ONNX model", "tensorflow": "a TensorFlow model"}
_PACKAGES = {"onnx": "onnx onnxruntime onnxscript sympy", "tensorflow": "sympy tensorflow"}
TARGETS = tuple(_FRAMEWORKS)


def fuse(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    target: str = "atc",
    soc: str | None = None,
    verify: bool = False,
    only: str | Iterable[str] | None = None,
    skip: str | Iterable[str] | None = None,
    force: bool = False,
    dtype: str | None = None,
    input_shape: str | Sequence[str] | Mapping[str, Sequence[int | str]] | None = None,
    inputs: str | os.PathLike[str] | None = None,
) -> Report:
    """Write `model`, an ONNX or TensorFlow model, to `output` with our operators in place of their patterns.

    `target` is what will read the result: "atc", "onnxruntime" or "tensorflow". `only` and `skip` name operators by
    their functions. With `soc`, only what that chip runs is fused, and nothing that is modelled to lose, unless
    `force`. `dtype="float16"` runs a float32 model's fused products in float16. `input_shape`, such as
    `{"ids": (1, 128)}` or "ids:1,128", gives the sizes to decide and verify at; the output keeps its open sizes.

    With `verify`, both models are run, on the arrays of the .npz file `inputs` if it is given. If they differ,
    `report.verification.passed` is false and nothing is written.
    """
    if not isinstance(inputs, str | os.PathLike | None):
        raise ArgumentError(f"inputs is a {type(inputs).__name__}; give the path of a file that numpy.savez wrote")
    options = Options(
        target=target,
        soc=None if soc is None else find_chip(soc).name,
        verify=verify,
        only=operator_names(only),
        skip=operator_names(skip),
        force=force,
        dtype=dtype,
        input_shape=parse_shapes(input_shape or ()),
        inputs=None if inputs is None else Path(inputs),
    )
    return fuse_with(Path(model), file_path(output), options)


def fuse_with(model: Path, output: Path, options: Options) -> Report:
    """`fuse`, for the commands, which have a few options more."""
    if (target := options.target) not in TARGETS:
        raise ArgumentError(f"target is {target!r}; it must be {' or '.join(map(repr, TARGETS))}")
    framework = framework_of(model)
    if framework not in _FRAMEWORKS[target]:
        fitting = " or ".join(name for name, frameworks in _FRAMEWORKS.items() if framework in frameworks)
        raise ArgumentError(f"{model} is {_KINDS[framework]}, so it can be fused for {fitting}, not for {target}")
    destination = writable(output)
    if is_part_of(output, model):
        raise ArgumentError(f"{output} is the model itself; fusing cannot be undone, so name another output")
    module = _load(framework)
    rewrite = module.fuse_model if framework == "onnx" else module.fuse_graph_def
    return rewrite(model, destination, options)


def _load(framework: str) -> ModuleType:
    try:
        return import_module(f"{__name__}.{framework}")
    except ModuleNotFoundError as error:
        raise ToolchainError(
            f"fusing {_KINDS[framework]} needs {error.name}: pip install {_PACKAGES[framework]}"
        ) from error
