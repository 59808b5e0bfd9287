"""An operator's compute graph, as the schedules see it."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tbe_ops.backends.cpu.codegen.builder import Expr, int64
from tbe_ops.core.errors import ToolchainError
from tbe_ops.core.kernel_spec import Dimension, KernelSpec, TensorSpec
from tbe_ops.emulator import emulate, load_impl
from tbe_ops.emulator.apache_tvm import te, tirx, tvm
from tbe_ops.emulator.tbe.graph import describe_shape, same_shape, to_te

Tensor = Any  # a te.Tensor
TensorKey = tuple[Any, int]

FLOATS = ("float16", "bfloat16", "float32")
_CHIP_WITH_EVERY_DTYPE = "Ascend910B1"


@dataclass(frozen=True)
class Graph:
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    sizes: list[Expr]  # the variables whose values come at run time
    scalars: list[Expr]

    def __post_init__(self) -> None:
        """A tensor has one buffer, so an output that is an input, an earlier output or a reduction becomes a copy."""
        taken = {key(tensor) for tensor in self.inputs if tensor is not None}
        outputs = []
        for tensor in self.outputs:
            outputs.append(_copy(tensor) if key(tensor) in taken or is_reduction(tensor) else tensor)
            taken.add(key(tensor))
        object.__setattr__(self, "outputs", outputs)

    @property
    def reductions(self) -> list[Tensor]:
        return [tensor for tensor in upstream(self.outputs) if is_reduction(tensor)]


def _copy(tensor: Tensor) -> Tensor:
    return te.compute(tuple(tensor.shape), lambda *indices: tensor(*indices), name=tensor.op.name)


def key(tensor: Tensor) -> TensorKey:
    """The results of a tuple reduction share their `op`."""
    return tensor.op, tensor.value_index


def element_type(tensor: Tensor) -> str:
    return str(tensor.dtype.dtype)


def is_float(tensor: Tensor) -> bool:
    return element_type(tensor) in FLOATS


def is_constant(expr: Expr, value: int) -> bool:
    return isinstance(expr, tirx.IntImm) and int(expr) == value


def body(tensor: Tensor) -> Expr:
    return tensor.op.body[tensor.value_index]


def term(reduction: Tensor) -> Expr:
    """What a reduction combines."""
    return body(reduction).source[reduction.value_index]


def combiner(reduction: Tensor) -> type:
    """The node that joins two terms, such as `tirx.Add`."""
    reduce, place = body(reduction), reduction.value_index
    result, sides = reduce.combiner.result[place], (reduce.combiner.lhs[place], reduce.combiner.rhs[place])
    kinds = (tirx.Add, tirx.Mul, tirx.Max, tirx.Min)
    is_simple = isinstance(result, kinds) and result.a.same_as(sides[0]) and result.b.same_as(sides[1])
    if not is_simple or len(reduce.init) or not is_constant(reduce.condition, 1):
        raise NotImplementedError(
            f"the CPU backend cannot compute {reduction.op.name}: "
            "a reduction must be a sum, product, maximum or minimum, without a condition or an initial value"
        )
    return type(result)


def is_tensor_read(expr: Expr) -> bool:
    return isinstance(expr, tvm.ir.Call) and expr.op.name == "te.tensor_load"


def parts(expr: Expr) -> Iterator[Expr]:
    """An expression and all those inside it. The tensors that it reads are not entered."""
    yield expr
    if isinstance(expr, tvm.ir.Call):
        inner = list(expr.args)[is_tensor_read(expr) :]
    elif isinstance(expr, tirx.Select):
        inner = [expr.condition, expr.true_value, expr.false_value]
    elif isinstance(expr, tirx.Cast):
        inner = [expr.value]
    else:
        inner = [getattr(expr, side) for side in "ab" if hasattr(expr, side)]
    for each in inner:
        yield from parts(each)


def reads(expr: Expr) -> list[tuple[Tensor, list[Expr]]]:
    """Each tensor that an expression reads, with the indices."""
    return [(part.args[0], list(part.args)[1:]) for part in parts(expr) if is_tensor_read(part)]


def is_placeholder(tensor: Tensor) -> bool:
    return isinstance(tensor.op, te.PlaceholderOp)


def is_reduction(tensor: Tensor) -> bool:
    return not is_placeholder(tensor) and isinstance(tensor.op.body[0], tirx.Reduce)


def is_exponential(tensor: Tensor) -> bool:
    return not is_placeholder(tensor) and isinstance(body(tensor), tvm.ir.Call) and body(tensor).op.name == "tirx.exp"


def producers(tensor: Tensor) -> list[Tensor]:
    return list(tensor.op.input_tensors)


def upstream(tensors: Iterable[Tensor], stop: Callable[[Tensor], bool] = lambda tensor: False) -> list[Tensor]:
    """`tensors` and all they are made from, producers first, not looking behind those that `stop` names."""
    ordered: dict[TensorKey, Tensor] = {}

    def visit(tensor: Tensor) -> None:
        if key(tensor) not in ordered:
            for producer in [] if stop(tensor) else producers(tensor):
                visit(producer)
            ordered[key(tensor)] = tensor

    for tensor in tensors:
        visit(tensor)
    return list(ordered.values())


def nearest_reductions(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The reductions that `tensors` read other than through a reduction."""
    return [tensor for tensor in upstream(tensors, stop=is_reduction) if is_reduction(tensor)]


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
            arguments = [*inputs, *map(_descriptor, spec.outputs), *attributes, spec.stem]
            _check_parameters(spec, compute, arguments)
            try:
                outputs = compute(*arguments)
            except (RuntimeError, TypeError) as error:
                advice = "; if it needs a float attribute as a Python number, name that in known_on_cpu" * bool(scalars)
                raise ToolchainError(f"the compute of {spec.op_type} failed: {error}{advice}") from error
    results = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
    if not all(isinstance(result, tvm.Tensor) for result in results):
        raise ToolchainError(f"the compute of {spec.op_type} must return a tensor or a list of tensors, not {outputs}")
    graph = Graph(
        inputs=[None if tensor is None else to_te(tensor) for tensor in inputs],
        outputs=[to_te(tensor) for tensor in results],
        sizes=[to_te(size) for size in sizes.values()],
        scalars=[to_te(scalar) for scalar in scalars],
    )
    _check_outputs(spec, graph)
    _check_merged_axes(spec, graph)
    return graph


def _check_parameters(spec: KernelSpec, compute: Callable[..., Any], arguments: list[Any]) -> None:
    try:
        inspect.signature(compute).bind(*arguments)
    except TypeError as error:
        raise ToolchainError(
            f"the compute of {spec.op_type} must take the declared {len(spec.inputs)} input(s), {len(spec.outputs)} "
            f"output(s) and {len(spec.attributes)} attribute(s), then kernel_name: {error}"
        ) from None


def _check_outputs(spec: KernelSpec, graph: Graph) -> None:
    """The caller allocates what the declaration says, so a kernel for anything else would write past it."""
    if len(graph.outputs) != len(spec.outputs):
        raise ToolchainError(
            f"{spec.op_type} declares {len(spec.outputs)} output(s), but its compute returns {len(graph.outputs)}"
        )
    sizes = dict(zip(spec.size_names, graph.sizes, strict=True))
    for place, (declared, output) in enumerate(zip(spec.outputs, graph.outputs, strict=True)):
        shape: Sequence[Expr] = [sizes[size] if isinstance(size, str) else int64(size) for size in declared.shape]
        if element_type(output) != declared.dtype or not same_shape(shape, output.shape):
            raise ToolchainError(
                f"{spec.op_type} declares output {place} as {declared.dtype} {describe_shape(shape)}, "
                f"but its compute returns {element_type(output)} {describe_shape(output.shape)}"
            )


def _check_merged_axes(spec: KernelSpec, graph: Graph) -> None:
    """A tensor that is all `...` arrives as one axis. What reduces its "last axis" would reduce the whole of it."""
    merged = [
        output for output, declared in zip(graph.outputs, spec.outputs, strict=True) if declared.shape == ("...",)
    ]
    for reduction in filter(is_reduction, upstream(merged)):
        if any(same_shape([axis.dom.extent], merged[0].shape) for axis in reduction.op.reduce_axis):
            raise ToolchainError(
                f"the compute of {spec.op_type} reduces `...`, in which all axes are merged; "
                'declare the axis, as in "..., width", or name it by an attribute with axes_of'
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
