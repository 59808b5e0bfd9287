"""An operator's compute graph, as the schedules see it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from tbe_ops.backends.cpu.codegen.builder import Expr
from tbe_ops.core.kernel_spec import Dimension, KernelSpec, TensorSpec
from tbe_ops.emulator import emulate, load_impl
from tbe_ops.emulator.apache_tvm import te, tirx
from tbe_ops.emulator.tbe.graph import to_te

Tensor = Any  # a te.Tensor

_CHIP_WITH_EVERY_DTYPE = "Ascend910B1"


@dataclass(frozen=True)
class Graph:
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    sizes: list[Expr]  # the variables whose values come at run time
    scalars: list[Expr]

    @property
    def reductions(self) -> list[Tensor]:
        return [tensor for tensor in upstream(self.outputs) if is_reduction(tensor)]


def is_placeholder(tensor: Tensor) -> bool:
    return isinstance(tensor.op, te.PlaceholderOp)


def is_reduction(tensor: Tensor) -> bool:
    return not is_placeholder(tensor) and isinstance(tensor.op.body[0], tirx.Reduce)


def producers(tensor: Tensor) -> list[Tensor]:
    return list(tensor.op.input_tensors)


def upstream(tensors: Iterable[Tensor], stop: Callable[[Tensor], bool] = lambda tensor: False) -> list[Tensor]:
    """`tensors` and all they are made from, producers first, not looking behind those that `stop` names."""
    ordered: dict[Any, Tensor] = {}

    def visit(tensor: Tensor) -> None:
        if tensor.op not in ordered:
            for producer in [] if stop(tensor) else producers(tensor):
                visit(producer)
            ordered[tensor.op] = tensor

    for tensor in tensors:
        visit(tensor)
    return list(ordered.values())


def trace(spec: KernelSpec) -> Graph:
    """Run the compute that impl/ registers for the operator, on placeholders."""
    with emulate(_CHIP_WITH_EVERY_DTYPE):
        from tbe import tvm
        from tbe.common.context.op_context import OpContext
        from tbe.common.register import get_op_compute

        load_impl(spec.stem)
        with OpContext("dynamic"):
            sizes: dict[Dimension, Expr] = {name: tvm.var(name, "int64") for name in spec.size_names}
            scalars = [tvm.var(f"scalar{index}", "float32") for index in range(spec.attributes.count(float))]
            inputs = [
                tvm.placeholder([sizes.get(size, size) for size in tensor.shape], tensor.dtype) if tensor else None
                for tensor in spec.inputs
            ]
            unused_scalars = iter(scalars)
            attributes = [next(unused_scalars) if value is float else _as_cann(value) for value in spec.attributes]
            compute = get_op_compute(spec.op_type).get_func()
            outputs = compute(*inputs, *map(_descriptor, spec.outputs), *attributes, spec.stem)
    return Graph(
        inputs=[None if tensor is None else to_te(tensor) for tensor in inputs],
        outputs=[to_te(tensor) for tensor in (outputs if isinstance(outputs, list | tuple) else [outputs])],
        sizes=[to_te(size) for size in sizes.values()],
        scalars=[to_te(scalar) for scalar in scalars],
    )


def _as_cann(attribute: object) -> object:
    return list(attribute) if isinstance(attribute, tuple) else attribute


def _descriptor(tensor: TensorSpec) -> dict[str, object]:
    def with_unknowns(shape: tuple[Dimension, ...]) -> list[int]:
        return [size if isinstance(size, int) else -1 for size in shape]

    return {
        "shape": with_unknowns(tensor.shape),
        "ori_shape": with_unknowns(tensor.ori_shape or tensor.shape),
        "format": tensor.format,
        "ori_format": tensor.ori_format,
        "dtype": tensor.dtype,
    }
