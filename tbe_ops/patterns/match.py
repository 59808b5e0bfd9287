"""What a pattern reports, and the operands that it can ask a rewrite to build."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tbe_ops.patterns.graph import NEW, REACH, Shape, Step, Tensor, is_lossless, widens


@dataclass(frozen=True)
class Match:
    """One of our operators would give `outputs` from `inputs`. The search sees to what else reads the steps between."""

    op_type: str
    step: Step  # names the place
    outputs: Sequence[Tensor] = ()
    inputs: Sequence[Tensor] = ()  # in their declared order
    attributes: Mapping[str, Any] = field(default_factory=dict)  # those left out have their defaults
    fault: str | None = None  # why this is only a look-alike

    def but(self, **changes: Any) -> "Match":
        return replace(self, **changes)


def build(kind: str, inputs: Sequence[Tensor], output: Tensor, **attributes: Any) -> Tensor:
    """A tensor that the model lacks, for a rewrite to write.

    The kinds are "cast", "concat", "unit_axes", "full" of a `value`, and "repeat", a reshaping `step` on another input.
    """
    output.step = Step(kind, inputs, output, NEW, attributes)
    output.place = max((each.place for each in inputs), default=-1)
    output.is_fixed = all(each.is_fixed for each in inputs)
    return output


def cast(tensor: Tensor, dtype: str | None) -> Tensor:
    return tensor if tensor.dtype == dtype else build("cast", [tensor], Tensor(dtype, tensor.shape))


def widened(tensor: Tensor, dtype: str | None) -> Tensor:
    """In that dtype, if that loses nothing. Otherwise the operator's declaration will refuse it."""
    return cast(tensor, dtype) if widens(tensor.dtype, dtype) else tensor


def beside(tensor: Tensor, dtype: str | None) -> Tensor:
    """A parameter or table for data of that dtype: it has the same, or float32."""
    return tensor if tensor.dtype == dtype else widened(tensor, "float32")


def aliases(tensor: Tensor) -> list[Tensor]:
    """The tensor, and those from which it differs only by a widening cast or by axes of size 1, nearest first."""
    found = [tensor]
    while len(found) < REACH and (step := found[-1].step) and (is_lossless(step) or _moves_unit_axes(step)):
        found.append(step.inputs[0])
    return found


def _moves_unit_axes(step: Step) -> bool:
    if step.kind != "reshape" or step.inputs[0].shape is None or step.output.shape is None:
        return False
    return [size for size in step.inputs[0].shape if size != 1] == [size for size in step.output.shape if size != 1]


def with_shape(tensor: Tensor, shape: Shape) -> Tensor:
    """`shape` differs from the tensor's only in axes of size 1."""
    found = aliases(tensor)
    fitting = next((each for each in found if each.shape == shape), None)
    return fitting or build("unit_axes", found[-1:], Tensor(found[-1].dtype, shape))


def unit_axes(shape: Shape, wanted: Shape) -> tuple[list[int], list[int]]:
    """The axes of size 1 to drop from `shape`, then those to insert, to get `wanted`."""
    dropped, missing = [], []
    i = j = 0
    while i < len(shape) or j < len(wanted):
        if shape[i : i + 1] == wanted[j : j + 1]:
            i, j = i + 1, j + 1
        elif shape[i : i + 1] == (1,):
            dropped.append(i)
            i += 1
        else:
            assert wanted[j] == 1
            missing.append(j)
            j += 1
    return dropped, missing


def aligned(tensor: Tensor, rank: int) -> Shape | None:
    """The shape as broadcasting sees it beside a tensor of that rank. None if it would raise the rank."""
    shape = tensor.shape
    return None if shape is None or len(shape) > rank else (1,) * (rank - len(shape)) + shape


def parameter(tensor: Tensor, shape: Shape | None, axes: Sequence[int]) -> Tensor | None:
    """The tensor as a gamma, beta or bias, if it spans exactly these axes of that shape. They count from the end."""
    if not shape:
        return None
    spread = tuple(size if axis in axes else 1 for axis, size in enumerate(shape, -len(shape)))
    return with_shape(tensor, tuple(shape[axis] for axis in axes)) if aligned(tensor, len(shape)) == spread else None


def broadcasts(first: Tensor, second: Tensor) -> bool:
    """Whether the two plainly differ in shape, so that nobody would expect them to be taken for alike."""
    if first.shape is None or second.shape is None:
        return False
    return first.rank != second.rank or any(
        (a == 1) != (b == 1) for a, b in zip(first.shape, second.shape, strict=True)
    )


def shown(tensor: Tensor) -> str:
    """Its shape, for a reason."""
    if tensor.shape is None:
        return "of unknown rank"
    return f"[{', '.join(str(size) if isinstance(size, int) else '?' for size in tensor.shape)}]"
