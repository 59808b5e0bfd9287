"""The process that answers bridge.cc: it checks a call as the public function would, and finds or compiles its kernel.

Standard input is a socket. A question is a line of JSON: [operator type, attributes, [dtype, sizes...], ...]. An answer
ends with a zero byte, and is "!" and a message, or a recipe, a newline and the kernel's path.
"""

import json
import os
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tbe_ops.backends.cpu import kernels
from tbe_ops.backends.cpu.launch import kernel_spec, scalars_of
from tbe_ops.core.binding import Dim, Layout
from tbe_ops.core.declarations import attributes_from_node
from tbe_ops.core.errors import ArgumentError, ToolchainError
from tbe_ops.operators.registry import operator_of


def answer(question: bytes, kept: Path) -> str:
    op_type, attributes, *inputs = json.loads(question)
    operator = operator_of(op_type)
    declaration = operator.declaration
    layouts = [Layout(dtype, tuple(shape)) if dtype else None for dtype, *shape in inputs]
    layouts += [None] * (len(declaration.inputs) - len(layouts))
    try:
        binding = operator.bind(layouts, attributes_from_node(declaration, attributes))
    except ArgumentError as error:
        raise ArgumentError(f"{operator.name}: {error}") from None

    spec = kernel_spec(declaration, binding)
    output_shapes = [
        [_term(1, [dim]) if dim else _term(size) for dim, size in zip(dims, output.shape, strict=True)]
        for dims, output in zip(binding.open_output_dims(), binding.outputs, strict=True)
    ]
    is_always_empty = all(_term(0) in shape for shape in output_shapes)
    # A copy, because the cache may be unusable, or be emptied before the bridge has loaded the kernel.
    library = "" if is_always_empty else kernels.fetch_kernel(spec, lambda path: _copy_once(path, kept))
    factors = binding.view.factors
    recipe = [
        [_with_open_axes(layout, axes) for layout, axes in zip(layouts, binding.open_axes, strict=True)],
        [[*left, int(relation), *right] for left, relation, right in binding.conditions],
        [_term(1, factors[name]) if name in factors else _term(binding.view.sizes[name]) for name in spec.size_names],
        scalars_of(declaration, binding),
        [output.dtype for output in binding.outputs],
        output_shapes,
    ]
    return f"{' '.join(map(_encode, recipe))}\n{library}"


def _copy_once(library: Path, folder: Path) -> Path:
    copy = folder / library.name
    return copy if copy.exists() else Path(shutil.copy(library, copy))


def _with_open_axes(layout: Layout | None, axes: Sequence[int]) -> list[int]:
    return [-1 if axis in axes else size for axis, size in enumerate(layout.shape if layout else ())]


def _term(constant: int, dims: Sequence[Dim] = ()) -> list[int]:
    return [constant, *(number for dim in dims for number in dim)]


def _encode(value: Any) -> str:
    return " ".join([str(len(value)), *map(_encode, value)]) if isinstance(value, list) else str(value)


def serve() -> None:
    """Until the framework's process closes the socket."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for that process to handle
    with socket.socket(fileno=sys.stdin.fileno()) as bridge, tempfile.TemporaryDirectory(prefix="tbe-ops-") as kept:
        for question in bridge.makefile("rb"):
            try:
                reply = answer(question, Path(kept))
            except (ArgumentError, ToolchainError) as error:
                reply = f"!{error}"
            except (TypeError, ValueError) as error:
                reply = f"!tbe-ops cannot read the call {question.decode(errors='replace').strip()}: {error}"
            bridge.sendall(os.fsencode(reply) + b"\0")
