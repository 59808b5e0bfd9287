"""Building an operator for a chip as CANN would: through `check_supported` and the entry function."""

import functools
import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tbe_ops.core.binding import Binding, Layout
from tbe_ops.core.chips import Chip
from tbe_ops.core.declarations import Declaration, packaged_declarations, refusing
from tbe_ops.core.errors import ArgumentError, ToolchainError
from tbe_ops.core.interruptions import undisturbed
from tbe_ops.emulator import emulate, load_impl

Descriptor = dict[str, Any]


@dataclass(frozen=True)
class Launchable:
    program: Any  # a TIK program, or the kernel that the DSL built
    flowtable: list[int] | None
    tensor_bytes: list[int]  # of the inputs that are given, then of the outputs


@undisturbed()
def build(
    declaration: Declaration, layouts: Sequence[Layout | None], binding: Binding, chip: Chip, *, dynamic: bool = True
) -> Launchable:
    """Without `dynamic`, the binary is for these very shapes. With it, it may be that of the chip's form."""
    arguments = cann_arguments(declaration, layouts, binding, chip, dynamic=dynamic)
    declaration, arguments = chip_form(declaration, arguments, chip)
    program = _build(declaration, chip.name, json.dumps(arguments), _tuning_state())
    tiling = getattr(program, "compile_info", {}).get("tiling")
    flowtable = None
    if tiling:
        with emulate(chip):
            host_tiling = load_impl("idioms.program").HostTiling(tiling["sizes"], tiling["table"])
        flowtable = host_tiling.flowtable([layout.storage_shape if layout else () for layout in layouts])
    tensors = [layout for layout in (*layouts, *binding.outputs) if layout]
    return Launchable(program, flowtable, [math.prod(t.storage_shape) * np.dtype(t.dtype).itemsize for t in tensors])


def cann_arguments(
    declaration: Declaration, layouts: Sequence[Layout | None], binding: Binding, chip: Chip, *, dynamic: bool
) -> list[Any]:
    """What CANN would pass to the entry function. If the operator refuses it, ArgumentError gives the reason."""
    open_axes = [*binding.open_axes]
    open_axes += [[axis for axis, dim in enumerate(dims) if dim] for dims in binding.open_output_dims()]
    attributes = [binding.attributes[attribute.name] for attribute in declaration.attributes]
    reasons = []
    for inputs in filter(None, (layouts, binding.alternative_inputs)):
        tensors = zip((*inputs, *binding.outputs), open_axes, strict=True)
        arguments: list[Any] = [layout and describe(layout, axes if dynamic else ()) for layout, axes in tensors]
        arguments += [list(value) if isinstance(value, tuple) else value for value in attributes]
        reasons.append(chip_refusal(declaration, arguments, chip))
        if not reasons[-1]:
            return arguments
    raise ArgumentError(reasons[0])


@undisturbed()
def chip_refusal(declaration: Declaration, arguments: Sequence[Any], chip: Chip) -> str | None:
    """What `check_supported` has against the tensors' descriptors and the attributes, if anything."""
    if chip.short_name in declaration.lacking_families:
        return f"{declaration.op_type} has no kernel for {chip.name}"
    with emulate(chip):
        select_cores(declaration, chip)
        module = load_impl(declaration.stem)
        if not hasattr(module, "check_supported"):
            raise ToolchainError(f"impl/{declaration.stem}.py has no check_supported, which CANN calls")
        is_supported, reason = module.check_supported(*arguments)
    return None if is_supported else f"on {chip.name}, {reason}"


def chip_form(declaration: Declaration, arguments: list[Any], chip: Chip) -> tuple[Declaration, list[Any]]:
    """The type that is to serve these arguments on the chip, and its own arguments. See `Declaration.form_of`."""

    def names(declaration: Declaration) -> list[str]:
        return [each.name for each in declaration.tensors] + [each.name for each in declaration.attributes]

    for form in packaged_declarations().values():
        if declaration.name in form.form_of and _has_open_sizes(arguments):
            given = dict(zip(names(declaration), arguments, strict=True)) | dict(form.form_of[declaration.name])
            if not chip_refusal(form, own := [given.get(name) for name in names(form)], chip):
                return form, own
    return declaration, arguments


def _has_open_sizes(arguments: Sequence[Any]) -> bool:
    return any(isinstance(argument, dict) and -1 in argument["shape"] for argument in arguments)


def describe(layout: Layout, open_axes: Sequence[int] = ()) -> Descriptor:
    """CANN's dict for a tensor, with -1 for the sizes that depend on `open_axes`."""
    grown = tuple(size + 16 * (axis in open_axes) for axis, size in enumerate(layout.shape))
    stored = zip(
        layout.storage_shape, Layout(layout.dtype, grown, layout.format, layout.ori_format).storage_shape, strict=True
    )
    shape = [size if size == other else -1 for size, other in stored]
    return {
        "shape": shape,
        "ori_shape": [-1 if axis in open_axes else size for axis, size in enumerate(layout.shape)],
        "range": [(1, None) if size == -1 else (size, size) for size in shape],
        "format": layout.format,
        "ori_format": layout.ori_format,
        "dtype": layout.dtype,
    }


@functools.lru_cache(64)
def _build(declaration: Declaration, soc: str, arguments_json: str, tuning_state: object) -> Any:
    stem = declaration.stem
    arguments = json.loads(arguments_json)
    with emulate(soc) as emulation:
        from tbe.common.context.op_context import OpContext

        select_cores(declaration, emulation.chip)
        with OpContext("dynamic" if _has_open_sizes(arguments) else "static"), refusing(f"on {soc}, "):
            getattr(load_impl(stem), stem)(*arguments, stem)
    return emulation.kernels[stem]


def select_cores(declaration: Declaration, chip: Chip) -> None:
    """On a split chip, CANN compiles an operator that does not ask for the Cube for the Vector cores."""
    from tbe.common import platform

    if chip.cube_vector_split and not declaration.uses_cube:
        platform.set_current_compile_soc_info(chip.name, "VectorCore")


def _tuning_state() -> object:
    """A binary depends on the tuning file too, and on the choice of Vector cores."""
    path = os.environ.get("TBE_OPS_TUNING", "")
    return path, os.path.exists(path) and os.stat(path).st_mtime_ns, os.environ.get("TBE_OPS_VECTOR_CORES")
