"""Whether a graph is aligned: each tensor lies along some axes of one grid, and is read only at the current point.

The DSL's element-wise calls, broadcasts and reductions give such graphs. A shift, a slice or a transposition does not.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from tbe_ops.backends.cpu.codegen.builder import Expr
from tbe_ops.backends.cpu.codegen.evaluator import Bindings, Evaluator
from tbe_ops.backends.cpu.codegen.frame import TaskFrame
from tbe_ops.backends.cpu.codegen.graph import (
    Graph,
    Tensor,
    TensorKey,
    body,
    combiner,
    is_constant,
    is_float,
    is_placeholder,
    is_reduction,
    is_tensor_read,
    key,
    reads,
    term,
)
from tbe_ops.backends.cpu.codegen.index import Index
from tbe_ops.emulator.apache_tvm import tirx
from tbe_ops.emulator.tbe.graph import same_dim, same_shape

GridAxes = tuple[int | None, ...]  # for each axis of a tensor, that of the grid, or None for a length of 1


class Alignment:
    """Each `place` method records where tensors lie, and says whether that agrees with all that is known."""

    def __init__(self, grid: Sequence[Expr]) -> None:
        self.grid = list(grid)
        self._axes: dict[TensorKey, GridAxes] = {}

    @classmethod
    def of_reductions(cls, graph: Graph) -> "Alignment | None":
        """For reductions of floats over whole axes, whose operands all have one shape. That is the grid."""
        if not graph.reductions or not all(is_float(each) and is_tensor_read(term(each)) for each in graph.reductions):
            return None
        alignment = cls(term(graph.reductions[0]).args[0].shape)
        return alignment if all(map(alignment._place_reduction, graph.reductions)) else None

    def axes(self, tensor: Tensor) -> GridAxes:
        return self._axes[key(tensor)]

    def is_full(self, tensor: Tensor) -> bool:
        return self.axes(tensor) == self._without_ones(self.grid, range(len(self.grid)))

    def place(self, tensor: Tensor, axes: Sequence[int | None]) -> bool:
        """Put a tensor on `axes`, and with it all that it is made from, up to the reductions."""
        if len(axes) != len(tensor.shape):
            return False
        if not all(
            is_constant(size, 1) if axis is None else same_dim(size, self.grid[axis])
            for size, axis in zip(tensor.shape, axes, strict=True)
        ):
            return False
        axes = self._without_ones(tensor.shape, axes)
        if key(tensor) in self._axes:
            return self.axes(tensor) == axes
        used, last = [axis for axis in axes if axis is not None], len(self.grid) - 1
        if used != sorted(set(used)) or last in axes[:-1]:  # vectors lie along the last axis
            return False
        self._axes[key(tensor)] = axes
        if is_placeholder(tensor) or is_reduction(tensor):
            return True
        return self.place_reads(body(tensor), {own.var: axis for own, axis in zip(tensor.op.axis, axes, strict=True)})

    def place_reads(self, expr: Expr, variables: Mapping[Any, int | None]) -> bool:
        return all(
            all(is_constant(index, 0) or (isinstance(index, tirx.Var) and index in variables) for index in indices)
            and self.place(tensor, [variables.get(index) for index in indices])
            for tensor, indices in reads(expr)
        )

    def place_output(self, output: Tensor, *choices: Sequence[int]) -> bool:
        """Each choice lists the axes that the output may lack, or have with a length of 1."""
        every = range(len(self.grid))
        for lacking in choices:
            dropped: list[int | None] = [axis for axis in every if axis not in lacking]
            for axes in ([None if axis in lacking else axis for axis in every], dropped or [None]):
                before = dict(self._axes)
                if self.place(output, axes):
                    return True
                self._axes = before
        return False

    def indices(self, tensor: Tensor, point: Sequence[Expr]) -> list[Index]:
        """Of the vector of `tensor` that starts at a point of the grid."""
        at = [*map(Index.of, point[:-1]), Index.ramp(point[-1])]
        return [Index.of(0) if axis is None else at[axis] for axis in self.axes(tensor)]

    def write(
        self, frame: TaskFrame, evaluator: Evaluator, outputs: Sequence[Tensor], point: Sequence[Expr], count: Expr
    ) -> None:
        """Outputs of a reduced shape. All are computed before one is written, since it may be an input."""
        results = [evaluator.stored(output, self.indices(output, point)) for output in outputs]
        for output, stored in zip(outputs, results, strict=True):
            offset = frame.offset(output, [0 if axis is None else point[axis] for axis in self.axes(output)])
            frame.b.store(frame.buffer(output), offset, stored, count)

    def _place_reduction(self, reduction: Tensor) -> bool:
        combiner(reduction)  # refuses the unknown ones
        operand, *indices = term(reduction).args
        if not same_shape(operand.shape, self.grid) or not all(isinstance(index, tirx.Var) for index in indices):
            return False
        positions = {index: axis for axis, index in enumerate(indices)}
        own = [*reduction.op.axis, *reduction.op.reduce_axis]
        return (
            len(positions) == len(indices)
            and positions.keys() <= {axis.var for axis in own}
            and all(
                axis.var in positions
                and is_constant(axis.dom.min, 0)
                and same_dim(axis.dom.extent, self.grid[positions[axis.var]])
                for axis in reduction.op.reduce_axis
            )
            and self.place(operand, range(len(indices)))
            and self.place(reduction, [positions.get(axis.var) for axis in reduction.op.axis])
        )

    @staticmethod
    def _without_ones(shape: Sequence[Expr], axes: Sequence[int | None]) -> GridAxes:
        return tuple(None if is_constant(size, 1) else axis for size, axis in zip(shape, axes, strict=True))


def reduced_axes(reduction: Tensor) -> list[int]:
    """Of a reduction that an `Alignment` has placed."""
    variables = {axis.var for axis in reduction.op.reduce_axis}
    return [axis for axis, index in enumerate(list(term(reduction).args)[1:]) if index in variables]


def bind(reduction: Tensor, indices: Sequence[Index]) -> Bindings:
    """The values of a placed reduction's variables at a point of the grid."""
    return dict(zip(list(term(reduction).args)[1:], indices, strict=True))
