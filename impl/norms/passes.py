"""The Vector unit's passes over a tile of rows in UB: element by element, along each row, and back across it."""

from __future__ import annotations

from typing import Iterator, NamedTuple, Sequence

from tbe.common import platform

from ..idioms.program import (
    FLOAT32_LANES,
    FLOAT32_PER_BLOCK,
    Integer,
    Program,
    Tensor,
    ceil_div,
    lane_groups,
    per_block,
    round_up,
)
from .tiling import SHORT_ROW

_HALVES = 16  # 16-bit halves in a block, and blocks in a transposition
_EVEN_LANES = 0x5555555555555555


class Operand(NamedTuple):
    """How a pass walks a buffer. A group is 64 columns of a row, and the steps count elements."""

    buffer: Tensor
    row_step: int  # 0 gives every row the same values
    group_step: int = FLOAT32_LANES
    block_stride: int = 1  # 0 gives every block of a group the same values

    def at(self, row: Integer, group: int) -> Tensor:
        return self.buffer[row * self.row_step + group * self.group_step]


class Extent(NamedTuple):
    rows: Integer
    columns: int


class Instruction(NamedTuple):
    mask: int
    starts: list[Tensor]
    repeats: Integer
    strides: list[int]  # between repeats, in blocks


class Passes:
    """For tiles up to `rows` by `columns`. A statistic is a float32 buffer with a value for each row."""

    def __init__(self, program: Program, rows: int, columns: int) -> None:
        self._program, self._tik, self._rows = program, program.tik, rows
        self._folds_blocks = platform.intrinsic_check_support("Intrinsic_vcgadd", "float32")
        self._has_vbcb = platform.intrinsic_check_support("Intrinsic_vbrcb", "f32f32")
        self._has_short_rows = columns <= SHORT_ROW

        self._partial_sums: list[Operand] = []
        while columns > FLOAT32_LANES:
            columns = ceil_div(columns, FLOAT32_PER_BLOCK) if self._folds_blocks else FLOAT32_LANES
            pitch = round_up(columns, FLOAT32_PER_BLOCK)
            buffer = program.ieee_buffer(f"partial_sums_{len(self._partial_sums)}", rows * pitch)
            self._partial_sums.append(Operand(buffer, pitch, FLOAT32_PER_BLOCK if self._folds_blocks else 0))
        if self._has_short_rows:
            self._eights = max(2, ceil_div(rows, FLOAT32_PER_BLOCK))  # vnchwconv treats a single repeat specially
            self._row_blocks = program.buffer("row_blocks", "float32", self._eights * FLOAT32_LANES)
            if not self._has_vbcb:
                self._row_halves = program.buffer("row_halves", "uint16", self._eights * _HALVES * _HALVES)

    def statistic(self, name: str) -> Tensor:
        """It starts as ones, so that arithmetic on the lanes of absent rows is harmless."""
        repeats = ceil_div(self._rows, FLOAT32_LANES)
        buffer = self._program.ieee_buffer(name, repeats * FLOAT32_LANES)
        self._tik.vector_dup(FLOAT32_LANES, buffer, 1.0, repeats, 1, 8)
        return buffer

    def on_statistics(self, name: str, *operands: Tensor, number: float | None = None) -> None:
        strides = [1] * len(operands) + [8] * len(operands)
        arguments = [*operands] if number is None else [*operands, number]
        getattr(self._tik, name)(FLOAT32_LANES, *arguments, ceil_div(self._rows, FLOAT32_LANES), *strides)

    def convert(self, target: Operand, source: Operand, extent: Extent) -> None:
        for mask, starts, repeats, strides in self._cover(extent, [target, source]):
            if target.buffer.dtype == source.buffer.dtype:
                self._tik.vmuls(mask, *starts, 1.0, repeats, 1, 1, *strides)
            else:
                rounding = "round" if target.buffer.dtype == "bfloat16" else ""
                self._tik.vconv(mask, rounding, *starts, repeats, 1, 1, *strides)

    def combine(self, name: str, target: Operand, left: Operand, right: Operand, extent: Extent) -> None:
        """`name` is vadd or vmul."""
        for mask, starts, repeats, strides in self._cover(extent, [target, left, right]):
            getattr(self._tik, name)(mask, *starts, repeats, 1, 1, right.block_stride, *strides)

    def combine_with_rows(self, name: str, values: Operand, statistic: Tensor, extent: Extent) -> None:
        """As `combine`, in place, with each row's own value of `statistic`."""
        if self._has_short_rows:
            self._spread(statistic)
            self.combine(name, values, values, Operand(self._row_blocks, FLOAT32_PER_BLOCK, 0, 0), extent)
            return
        with self._program.loop(0, extent.rows) as row:
            number = self._tik.Scalar("float32")
            number.set_as(statistic[row])
            for mask, starts, repeats, strides in _along_row(row, extent.columns, [values, values]):
                getattr(self._tik, f"{name}s")(mask, *starts, number, repeats, 1, 1, *strides)

    def sum_rows(self, statistic: Tensor, source: Operand, extent: Extent) -> None:
        """vcadd is slow, so it gets only the last 64 partial sums of a row."""
        rows, columns = extent
        for partial in self._partial_sums:
            if columns <= FLOAT32_LANES:
                break
            if self._folds_blocks:
                for mask, starts, repeats, (to, stride) in self._cover(Extent(rows, columns), [partial, source]):
                    self._tik.vcgadd(mask, *starts, repeats, to, 1, stride)
                source, columns = Operand(partial.buffer, partial.row_step), ceil_div(columns, FLOAT32_PER_BLOCK)
            else:
                self._tik.vector_dup(FLOAT32_LANES, partial.buffer, 0.0, rows, 1, 8)
                self.combine("vadd", partial, source, partial, extent)  # only the second source may accumulate
                source, columns = partial, FLOAT32_LANES
        self._tik.vcadd(columns, statistic, source.buffer, rows, 1, 1, source.row_step // FLOAT32_PER_BLOCK)

    def _spread(self, statistic: Tensor) -> None:
        """Fill a block with each row's value."""
        if self._has_vbcb:
            self._tik.vbcb(self._row_blocks, statistic, self._eights, 1, 8)
            return
        # Transposing 16 copies of a block fills a block with each half of each value. Masks then interleave the halves.
        source, halves = statistic.reinterpret_cast_to("uint16"), self._row_halves
        targets = [halves[index * _HALVES] for index in range(_HALVES)]
        self._tik.vnchwconv(False, False, targets, [source[0]] * _HALVES, self._eights, _HALVES, 1)
        blocks = self._row_blocks.reinterpret_cast_to("uint16")
        for half in (0, 1):
            mask, start = [_EVEN_LANES << half] * 2, halves[half * _HALVES]
            self._tik.vor(mask, blocks, start, start, self._eights, 1, 2, 2, 8, _HALVES, _HALVES)

    def _cover(self, extent: Extent, operands: Sequence[Operand]) -> Iterator[Instruction]:
        """The instructions of one pass: one in all, or one for each group of columns, or one or two for each row."""
        groups, rest = divmod(extent.columns, FLOAT32_LANES)
        if not rest and all(each.row_step == groups * each.group_step for each in operands):
            strides = [_blocks(each, each.group_step) for each in operands]
            yield Instruction(FLOAT32_LANES, [each.buffer for each in operands], extent.rows * groups, strides)
        elif max(each.row_step for each in operands) <= SHORT_ROW and extent.columns <= SHORT_ROW:
            strides = [_blocks(each, each.row_step) for each in operands]
            for group, (_, mask) in enumerate(lane_groups(extent.columns)):
                yield Instruction(mask, [each.at(0, group) for each in operands], extent.rows, strides)
        else:
            with self._program.loop(0, extent.rows) as row:
                yield from _along_row(row, extent.columns, operands)


def _along_row(row: Integer, columns: int, operands: Sequence[Operand]) -> Iterator[Instruction]:
    groups, rest = divmod(columns, FLOAT32_LANES)
    strides = [_blocks(each, each.group_step) for each in operands]
    if groups:
        yield Instruction(FLOAT32_LANES, [each.at(row, 0) for each in operands], groups, strides)
    if rest:
        yield Instruction(rest, [each.at(row, groups) for each in operands], 1, strides)


def _blocks(operand: Operand, elements: int) -> int:
    return elements // per_block(operand.buffer.dtype)
