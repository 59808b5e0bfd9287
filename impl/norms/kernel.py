"""The schedule of the norms in TIK, for rows along the last axis.

A tile arrives in one buffer, is worked on in float32 in a second, and leaves from a third. So the next tile loads, and
the last one is stored, while the Vector unit works.
"""

from __future__ import annotations

from typing import Iterator

from ..idioms.program import FLOAT32_LANES, Integer, Program, Tensor, ceil_div, per_block, round_up
from ..idioms.rows import Rows
from ..idioms.shuffle import Run, Shuffle
from .passes import Extent, Operand, Passes
from .tiling import PACKED_ROWS, Problem, Tiles, host_tiling, is_packed


def build_kernel(problem: Problem, tiles: Tiles, kernel_name: str) -> None:
    program = Program(host_tiling(problem), None if min(problem.x_shape) < 0 else [problem.x_shape])
    count = 2 if problem.has_residual else 1
    inputs = [program.argument(name, problem.dtype) for name in ("x", "residual")[:count]]
    dtypes = {"gamma": problem.gamma_dtype, "beta": problem.beta_dtype}
    parameters = [program.argument(name, dtype) for name, dtype in dtypes.items() if dtype]
    outputs = [program.argument(name, problem.dtype) for name in ("y", "sum")[:count]]

    with program.on_each_core() as core:
        (rows,), (cores,), unit = program.sizes, program.choices, problem.rows_to_a_block
        first_unit, units = program.share(ceil_div(rows, unit), core, cores)
        first = program.let(first_unit * unit)
        end = program.minimum(rows, first + units * unit)
        with program.tik.if_scope(first < end):
            tile = (PackedTile if is_packed(problem) else Tile)(program, problem, tiles, inputs, parameters, outputs)
            run = _run_whole_rows if tiles.columns == problem.width else _run_pieces
            run(program, problem, tiles, tile, first, end)
    program.build(kernel_name, [*inputs, *parameters], outputs)


def _run_whole_rows(program: Program, problem: Problem, tiles: Tiles, tile: Tile, first: Integer, end: Integer) -> None:
    width, count = problem.width, program.let(ceil_div(end - first, tiles.rows))
    step = program.let(round_up(ceil_div(end - first, count), tile.row_unit))  # tiles of nearly one size
    tile.load(first * width, program.minimum(step, end - first), width)
    tile.load_parameters(0, width)
    with program.loop(0, count) as index:
        row = program.let(first + index * step)
        extent = Extent(program.minimum(step, end - row), width)
        tile.widen(extent)
        with program.tik.if_scope(row + step < end):
            tile.load((row + step) * width, program.minimum(step, end - row - step), width)
        tile.store_sum(row * width, extent)
        tile.unpack()
        if problem.centre:
            tile.estimate_mean(extent)
            tile.subtract(tile.estimate, extent)
            tile.sum_values(tile.mean.total, extent)
            tile.finish_mean(tile.mean, width)
            tile.subtract(tile.mean, extent)
        tile.sum_squares(tile.scale.total, extent)
        tile.finish_scale()
        tile.store_result(row * width, extent)


def _run_pieces(program: Program, problem: Problem, tiles: Tiles, tile: Tile, first: Integer, end: Integer) -> None:
    """A row that is longer than UB is read again for each statistic, and for the result. It needs no workspace."""
    width, length = problem.width, tiles.columns
    leading = (width - 1) // length  # pieces before the last

    def pieces(row: Integer, next_row: Integer) -> Iterator[tuple[Integer, Extent]]:
        """A loop over the row's widened pieces, as (first column, extent). The last one starts to load `next_row`."""
        with program.loop(0, leading) as index:
            column = program.let(index * length)
            tile.widen(Extent(1, length))
            tile.load(row * width + column + length, 1, program.minimum(length, width - column - length))
            yield column, Extent(1, length)
        last = Extent(1, width - leading * length)
        tile.widen(last)
        with program.tik.if_scope(next_row < end):
            tile.load(next_row * width, 1, length)
        yield leading * length, last

    part = tile.passes.statistic("part")
    means = [tile.estimate, tile.mean] if problem.centre else []
    tile.load(first * width, 1, length)
    with program.loop(first, end) as row:
        if problem.centre:
            program.tik.vector_dup(1, tile.mean.total, 0.0, 1, 1, 8)
            for column, extent in pieces(row, row):
                if not isinstance(column, int):  # the last piece is never the first
                    with program.tik.if_scope(column == 0):
                        tile.sum_values(tile.estimate.total, extent)
                        tile.finish_mean(tile.estimate, length)
                tile.subtract(tile.estimate, extent)
                tile.sum_values(part, extent)
                tile.accumulate(tile.mean, part)
            tile.finish_mean(tile.mean, width)

        program.tik.vector_dup(1, tile.scale.total, 0.0, 1, 1, 8)
        for _, extent in pieces(row, row):
            for mean in means:
                tile.subtract(mean, extent)
            tile.sum_squares(part, extent)
            tile.accumulate(tile.scale, part)
        tile.finish_scale()

        for column, extent in pieces(row, row + 1):
            tile.store_sum(row * width + column, extent)
            for mean in means:
                tile.subtract(mean, extent)
            tile.load_parameters(column, extent.columns)
            tile.store_result(row * width + column, extent)


class Statistic:
    """For each row a sum, and the value that follows from it."""

    def __init__(self, passes: Passes, name: str) -> None:
        self.total, self.value = passes.statistic(f"{name}_total"), passes.statistic(name)


class Tile:
    """A core's buffers, and each step on them. Offsets count elements of x."""

    row_unit = 1  # a tile starts at a multiple of so many rows

    def __init__(
        self,
        program: Program,
        problem: Problem,
        tiles: Tiles,
        inputs: list[Tensor],
        parameters: list[Tensor],
        outputs: list[Tensor],
    ) -> None:
        self._program, self._problem = program, problem
        self._pitch = pitch = round_up(tiles.columns, per_block(problem.dtype))
        self.passes = Passes(program, tiles.rows, tiles.columns)

        def operand(name: str, dtype: str) -> Operand:
            return Operand(program.buffer(name, dtype, tiles.rows * pitch), pitch)

        size = program.let(program.sizes[0] * problem.width)
        self._inputs, self._outputs = (
            [(Rows(program, gm, problem.width, size), operand(f"{gm.name}_tile", gm.dtype)) for gm in tensors]
            for tensors in (inputs, outputs)
        )
        self._values, self._scratch = (
            Operand(program.ieee_buffer(name, tiles.rows * pitch), pitch) for name in ("values", "scratch")
        )

        self._parameters = []
        for gm in parameters:
            wide = landing = program.buffer(f"{gm.name}_row", "float32", pitch)
            if gm.dtype != "float32" and tiles.columns == problem.width:
                landing = self._outputs[0][1].buffer  # once, before there is a result
            elif gm.dtype != "float32":
                landing = program.buffer(f"{gm.name}_piece", gm.dtype, pitch)
            name = "vmul" if gm.name == "gamma" else "vadd"
            self._parameters.append((name, Rows(program, gm, problem.width, problem.width), landing, wide))

        self._ones, self.scale = self.passes.statistic("ones"), Statistic(self.passes, "scale")
        if problem.centre:
            self.estimate, self.mean = Statistic(self.passes, "estimate"), Statistic(self.passes, "mean")

    def load(self, offset: Integer, rows: Integer, columns: Integer) -> None:
        for gm, loaded in self._inputs:
            gm.load(loaded.buffer, 0, self._pitch, offset, rows, columns)

    def load_parameters(self, column: Integer, columns: int) -> None:
        for _, gm, landing, wide in self._parameters:
            gm.load(landing, 0, self._pitch, column, 1, columns)
            if landing is not wide:
                self.passes.convert(Operand(wide, self._pitch), Operand(landing, self._pitch), Extent(1, columns))

    def widen(self, extent: Extent) -> None:
        """x, or x + residual. The next tile may load from here on."""
        self._add_up(self._values, self._scratch, [loaded for _, loaded in self._inputs], extent)

    def _add_up(self, total: Operand, spare: Operand, terms: list[Operand], extent: Extent) -> None:
        self.passes.convert(total, terms[0], extent)
        for residual in terms[1:]:
            if residual.buffer.dtype != "float32":
                self.passes.convert(spare, residual, extent)
                residual = spare
            self.passes.combine("vadd", total, total, residual, extent)

    def unpack(self) -> None:
        """Let each widened row start with a block. Here the transfer has seen to that."""

    def estimate_mean(self, extent: Extent) -> None:
        """From a row's first values. It takes a large mean off, so that a float32 sum finds the rest accurately."""
        columns = min(extent.columns, FLOAT32_LANES)
        self.sum_values(self.estimate.total, Extent(extent.rows, columns))
        self.finish_mean(self.estimate, columns)

    def sum_values(self, total: Tensor, extent: Extent) -> None:
        self.passes.sum_rows(total, self._values, extent)

    def sum_squares(self, total: Tensor, extent: Extent) -> None:
        self.passes.combine("vmul", self._scratch, self._values, self._values, extent)
        self.passes.sum_rows(total, self._scratch, extent)

    def accumulate(self, statistic: Statistic, part: Tensor) -> None:
        self._program.tik.vadd(1, statistic.total, statistic.total, part, 1, 1, 1, 1, 8, 8, 8)

    def finish_mean(self, mean: Statistic, count: int) -> None:
        """Negated, since no instruction subtracts a Scalar."""
        self.passes.on_statistics("vmuls", mean.value, mean.total, number=-1 / count)

    def subtract(self, mean: Statistic, extent: Extent) -> None:
        self.passes.combine_with_rows("vadd", self._values, mean.value, extent)

    def finish_scale(self) -> None:
        """1 / sqrt(mean square + epsilon). vrsqrt and vrec are only estimates."""
        apply, scale = self.passes.on_statistics, self.scale.value
        apply("vmuls", scale, self.scale.total, number=1 / self._problem.width)
        apply("vadds", scale, scale, number=self._problem.epsilon)
        apply("vsqrt", scale, scale)
        apply("vdiv", scale, self._ones, scale)

    def store_sum(self, offset: Integer, extent: Extent) -> None:
        if self._problem.has_residual:
            self._store(*self._outputs[1], offset, extent)

    def store_result(self, offset: Integer, extent: Extent) -> None:
        self.passes.combine_with_rows("vmul", self._values, self.scale.value, extent)
        for name, _, _, wide in self._parameters:
            self.passes.combine(name, self._values, self._values, Operand(wide, 0), extent)
        self._pack()
        self._store(*self._outputs[0], offset, extent)

    def _pack(self) -> None:
        """The reverse of `unpack`."""

    def _store(self, gm: Rows, rounded: Operand, offset: Integer, extent: Extent) -> None:
        self.passes.convert(rounded, self._values, extent)
        gm.store(rounded.buffer, self._pitch, offset, *extent)


class PackedTile(Tile):
    """Narrow ragged rows travel as they lie in GM, end to end. Transpositions move them apart and together again.

    Packed float32 values lie in the scratch buffer. Passes over them take a full tile, whatever its rows.
    """

    def __init__(self, program: Program, problem: Problem, tiles: Tiles, *tensors: list[Tensor]) -> None:
        super().__init__(program, problem, tiles, *tensors)
        self.row_unit = problem.rows_to_a_block
        self._full = Extent(PACKED_ROWS * problem.width // FLOAT32_LANES, FLOAT32_LANES)
        for operand in (self._values, self._scratch, *(loaded for _, loaded in self._inputs)):
            program.clear(operand.buffer, PACKED_ROWS * self._pitch)

    def load(self, offset: Integer, rows: Integer, columns: Integer) -> None:
        for gm, loaded in self._inputs:
            gm.load_run(loaded.buffer, offset, rows)

    def widen(self, extent: Extent) -> None:
        self._add_up(_packed(self._scratch), _packed(self._values), [_packed(x) for _, x in self._inputs], self._full)

    def unpack(self) -> None:
        self._shuffle(self._values, self._pitch, self._scratch, self._problem.width)

    def _pack(self) -> None:
        self._shuffle(self._scratch, self._problem.width, self._values, self._pitch)

    def _shuffle(self, target: Operand, target_pitch: int, source: Operand, source_pitch: int) -> None:
        shuffle = Shuffle([Run(0, 0, self._problem.width)], target_pitch, source_pitch)
        shuffle.apply(self._program, target.buffer, source.buffer, source.buffer, PACKED_ROWS * target_pitch)

    def _store(self, gm: Rows, rounded: Operand, offset: Integer, extent: Extent) -> None:
        self.passes.convert(_packed(rounded), _packed(self._scratch), self._full)
        gm.store_run(rounded.buffer, offset, extent.rows)


def _packed(operand: Operand) -> Operand:
    return Operand(operand.buffer, FLOAT32_LANES)
