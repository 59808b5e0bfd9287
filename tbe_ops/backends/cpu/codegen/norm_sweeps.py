"""What each sweep of a norm's tile reduces, keeps and fetches, worked out from the graph before any code is written."""

from collections.abc import Sequence

from tbe_ops.backends.cpu.codegen.alignment import Alignment
from tbe_ops.backends.cpu.codegen.builder import LANES, ceil_div
from tbe_ops.backends.cpu.codegen.frame import product
from tbe_ops.backends.cpu.codegen.graph import (
    Tensor,
    TensorKey,
    is_exponential,
    is_float,
    is_placeholder,
    is_reduction,
    key,
    nearest_reductions,
    producers,
    term,
    upstream,
)
from tbe_ops.emulator.apache_tvm import tirx

_SHORT_ROW_VECTORS = 64


class NormSweeps:
    def __init__(
        self,
        alignment: Alignment,
        reduced: list[int],
        reductions: list[Tensor],
        outputs: list[Tensor],
        also_read: Sequence[Tensor] = (),
    ) -> None:
        """`also_read` are the full-size tensors that another schedule takes from the last sweep."""
        self.alignment, self.shape, self.reduced = alignment, alignment.grid, reduced
        self.full_outputs = [output for output in outputs if alignment.is_full(output)]
        self.row_outputs = [output for output in outputs if not alignment.is_full(output)]
        self.sweeps = _sweeps(reductions)
        self.last_read = [*self.full_outputs, *also_read]
        tensors = upstream([*outputs, *also_read])
        self.statistics = self._statistics(tensors)
        shape = self.shape
        self.last = len(shape) - 1
        self.kept = [axis for axis in range(len(shape)) if axis not in self.reduced]

        is_block = isinstance(shape[self.last], tirx.IntImm) and int(shape[self.last]) == LANES
        self.swept = self.reduced[:-1] if is_block and self.reduced[1:][-1:] == [self.last] else self.reduced
        self.slot_axis: int | None = None
        if self.last in self.kept:
            self.slot_axis = self.last
        elif self.last not in self.swept and self.last - 1 in self.kept:
            self.slot_axis = self.last - 1

        # A tile with slots lies in as many pieces as a row has vectors. Many pieces would evict each other.
        lengths = [(shape[axis], self.stride(axis)) for axis in self.reduced]
        self.has_short_rows = all(isinstance(size, tirx.IntImm) for size, _ in lengths) and (
            product([ceil_div(int(size), stride) for size, stride in lengths]) <= _SHORT_ROW_VECTORS
        )
        self.is_scattered = self.slot_axis is not None and not self.has_short_rows

        # A tile keeps dense float32 copies, each made in one sweep for the later ones: of the value that all sweeps
        # start from, unless x is as good as one, and of exponentials, which cost more to compute than to load.
        read_in = [self._full_size([term(each).args[0] for each in sweep]) for sweep in self.sweeps]
        read_in.append(self._full_size(self.last_read))
        source = self._common_source(read_in)
        self.staged = {key(tensor): (tensor, 0) for tensor in source if self.is_scattered or not is_placeholder(tensor)}
        for sweep, read in enumerate(read_in):
            later = {key(tensor) for tensors in read_in[sweep + 1 :] for tensor in tensors}
            for tensor in read:
                if key(tensor) in later and is_exponential(tensor):
                    self.staged.setdefault(key(tensor), (tensor, sweep))
        covered = {key(tensor) for tensor in upstream(source)}
        self.fetched = source + [
            t for t in tensors if is_placeholder(t) and alignment.is_full(t) and key(t) not in covered
        ]

    def _full_size(self, tensors: list[Tensor]) -> list[Tensor]:
        """The full-size floats that a sweep computes on its way to `tensors`."""
        found = upstream(tensors, stop=is_reduction)
        return [
            tensor
            for tensor in found
            if self.alignment.is_full(tensor) and is_float(tensor) and not is_reduction(tensor)
        ]

    @staticmethod
    def _common_source(read_in: list[list[Tensor]]) -> list[Tensor]:
        """The last tensor of the first sweep that all the others read too, if there is one."""
        first, *others = read_in
        later = [set(map(key, read)) for read in others if read]
        return [tensor for tensor in first if later and all(key(tensor) in keys for keys in later)][-1:]

    def _statistics(self, tensors: list[Tensor]) -> list[Tensor]:
        """The floats that follow from a reduction, have one value a row, and are read by a larger tensor."""
        per_row: set[TensorKey] = set()
        read = []
        for tensor in tensors:
            operands = [producer for producer in producers(tensor) if key(producer) in per_row]
            if is_reduction(tensor) or (operands and set(self.alignment.axes(tensor)).isdisjoint(self.reduced)):
                per_row.add(key(tensor))
            else:
                read.extend(operands)
        return list({key(tensor): tensor for tensor in read if is_float(tensor)}.values())

    def stride(self, axis: int | None) -> int:
        """How far one vector advances along `axis`."""
        return LANES if axis == self.last else 1


def _sweeps(reductions: list[Tensor]) -> list[list[Tensor]]:
    """Reductions that do not wait for each other share a sweep. Producers come first in `reductions`."""
    depths: dict[TensorKey, int] = {}
    for reduction in reductions:
        depths[key(reduction)] = max(
            (depths[key(each)] + 1 for each in nearest_reductions(producers(reduction))), default=0
        )
    return [[each for each in reductions if depths[key(each)] == depth] for depth in sorted(set(depths.values()))]
