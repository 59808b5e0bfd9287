"""From a binding to a function that runs its kernel."""

import struct
from collections.abc import Callable

import numpy as np

from tbe_ops.backends.cpu import kernels
from tbe_ops.core.binding import Arrays, Binding
from tbe_ops.core.declarations import Attribute, Declaration
from tbe_ops.core.kernel_spec import KernelSpec

Launch = Callable[..., Arrays]  # launch(inputs, results=None) -> results; a result that is None gets allocated


def kernel_spec(declaration: Declaration, binding: Binding) -> KernelSpec:
    """Float attributes stay out of the kernel, so that a new epsilon compiles nothing."""
    values = {**binding.attributes, **binding.view.attributes}
    attributes = tuple(
        float if _is_scalar(declaration, attribute) else values[attribute.name] for attribute in declaration.attributes
    )
    return KernelSpec(declaration.stem, declaration.op_type, binding.view.inputs, binding.view.outputs, attributes)


def scalars_of(declaration: Declaration, binding: Binding) -> list[object]:
    return [
        binding.attributes[attribute.name] for attribute in declaration.attributes if _is_scalar(declaration, attribute)
    ]


def _is_scalar(declaration: Declaration, attribute: Attribute) -> bool:
    return attribute.type == "float" and attribute.name not in declaration.known_on_cpu


def prepare(declaration: Declaration, binding: Binding, counters: np.ndarray) -> Launch:
    spec = kernel_spec(declaration, binding)
    kernel = (
        kernels.kernel_for(spec) if any(output.size for output in binding.outputs) else kernels.Kernel(plan=0, run=0)
    )
    sizes = [binding.view.sizes[name] for name in spec.size_names]
    scalars = scalars_of(declaration, binding)
    return kernels.launcher().prepare(
        kernel.plan,
        kernel.run,
        struct.pack(f"{len(sizes)}q", *sizes),
        struct.pack(f"{len(scalars)}f", *scalars),
        tuple(_shaped_like(output.storage_shape, output.dtype) for output in binding.outputs),
        counters,
        binding.rows,
    )


def _shaped_like(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """An array that takes no memory."""
    return np.ndarray(shape, dtype, buffer=bytes(8), strides=(0,) * len(shape))
