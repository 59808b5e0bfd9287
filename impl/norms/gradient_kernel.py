"""The schedule of the norms' backward pass in TIK.

A core takes a part of the rows at a time, and adds up their dgamma and dbeta in that part's own row of those outputs.
So no core waits for another, nothing is added atomically, and every run gives the same bits.
"""

from __future__ import annotations

from typing import Iterator, NamedTuple

from tbe.common import platform

from ..declarations.norms import PART_ROWS
from ..idioms.program import (
    FLOAT32_LANES,
    FLOAT32_PER_BLOCK,
    ITEM_BYTES,
    UNLIMITED,
    HostTiling,
    Integer,
    Program,
    Tensor,
    ceil_div,
    per_block,
    round_up,
)
from ..idioms.rows import Rows
from ..idioms.tuning import tuned_tiles
from .passes import Extent, Operand, Passes
from .tiling import Tiles, fitting_tiles


class Problem(NamedTuple):
    """What a binary is built for."""

    x_shape: tuple[int, ...]  # [..., width], with -1 where unknown
    dtype: str
    gamma_dtype: str
    has_dsum: bool
    epsilon: float
    centre: bool
    with_dgamma: bool
    with_dbeta: bool
    parts: int

    @property
    def width(self) -> int:
        return self.x_shape[-1]

    @property
    def key(self) -> str:
        """Its name in a tuning file."""
        flags = " ".join(
            f"{name}={getattr(self, name)}" for name in ("centre", "has_dsum", "with_dgamma", "with_dbeta")
        )
        chip = platform.get_soc_spec("FULL_SOC_VERSION")
        return f"FusedNormGrad {chip} width={self.width} x={self.dtype} gamma={self.gamma_dtype} {flags}"


def build_kernel(problem: Problem, tiles: Tiles, kernel_name: str) -> None:
    program = Program(host_tiling(problem, tiles), None if min(problem.x_shape) < 0 else [problem.x_shape])
    dtypes = {"dy": problem.dtype, "x": problem.dtype, "gamma": problem.gamma_dtype, "dsum": problem.dtype}
    inputs = [program.argument(name, dtype) for name, dtype in dtypes.items() if name != "dsum" or problem.has_dsum]
    dx, dgamma, dbeta = map(program.argument, ("dx", "dgamma", "dbeta"), (problem.dtype, "float32", "float32"))
    unwanted = [dgamma] * (not problem.with_dgamma) + [dbeta] * (not problem.with_dbeta)

    with program.on_each_core() as core:
        program.store_zeros(unwanted, core)
        tile = _Tile(program, problem, tiles, {gm.name: gm for gm in [*inputs, dx, dgamma, dbeta]})
        (rows,), (cores,), parts = program.sizes, program.choices, _parts(problem)
        length = program.let(round_up(ceil_div(rows, parts), PART_ROWS))
        first_part, count = program.share(parts, core, cores)
        with program.loop(first_part, first_part + count) as part:
            first = program.minimum(rows, part * length)
            tile.run_part(part, first, program.minimum(rows, first + length))
    program.build(kernel_name, inputs, [dx, dgamma, dbeta])


def _parts(problem: Problem) -> int:
    """With no sums across rows, the parts only share out the work."""
    return problem.parts if problem.with_dgamma or problem.with_dbeta else platform.get_soc_spec("CORE_NUM")


def candidates(problem: Problem) -> list[Tiles]:
    # On their way in and out; three times in float32; and the partial sums, which are less than a sixth as many.
    for_a_value = (3 + problem.has_dsum) * ITEM_BYTES[problem.dtype] + 3 * 4 + 4 / 6
    for_a_column = 4 * (1 + problem.with_dgamma + problem.with_dbeta) + 2 * (problem.gamma_dtype != "float32")
    return fitting_tiles(problem.width, problem.dtype, for_a_value, lambda tiles: for_a_column)


def default_tiles(problem: Problem) -> Tiles:
    return candidates(problem)[-1]


def choose_tiles(problem: Problem) -> Tiles:
    return tuned_tiles(problem.key, default_tiles(problem), lambda: candidates(problem))


def host_tiling(problem: Problem, tiles: Tiles) -> HostTiling:
    """The flowtable is [rows, cores]."""
    # A narrow or a long row of sums is read back in whole blocks. If it is ragged, those reach into the next part's.
    reads_back = not FLOAT32_PER_BLOCK <= problem.width == tiles.columns
    shares_blocks = reads_back and problem.width % FLOAT32_PER_BLOCK and (problem.with_dgamma or problem.with_dbeta)
    cores = 1 if shares_blocks else min(_parts(problem), platform.get_soc_spec("CORE_NUM"))
    return HostTiling([[(0, axis) for axis in range(len(problem.x_shape) - 1)]], [[UNLIMITED, cores]])


class _Tile:
    """A core's buffers, and each step on them. Whole rows stay in UB; a longer row is read again for each sweep."""

    def __init__(self, program: Program, problem: Problem, tiles: Tiles, tensors: dict[str, Tensor]) -> None:
        self._program, self._problem, self._tiles = program, problem, tiles
        self._is_whole = tiles.columns == problem.width
        self._pitch = pitch = round_up(tiles.columns, per_block(problem.dtype))
        self._passes = passes = Passes(program, tiles.rows, tiles.columns)
        width, size = problem.width, program.let(program.sizes[0] * problem.width)

        def operand(name: str, dtype: str = "float32") -> Operand:
            return Operand(program.buffer(name, dtype, tiles.rows * pitch), pitch)

        def row_operand(name: str, dtype: str = "float32") -> Operand:
            return Operand(program.buffer(name, dtype, pitch), 0)

        self._matrices: dict[str, tuple[Rows, Operand]] = {
            name: (Rows(program, tensors[name], width, size), operand(f"{name}_tile", problem.dtype))
            for name in ("dy", "x", "dsum", "dx")
            if name in tensors
        }
        self._values, self._upstream, self._scratch = operand("values"), operand("upstream"), operand("scratch")
        self._gamma_in_gm = Rows(program, tensors["gamma"], width, width)
        self._gamma = self._loaded_gamma = row_operand("gamma_row")
        if problem.gamma_dtype != "float32":
            self._loaded_gamma = row_operand("loaded_gamma", problem.gamma_dtype)
        self._sums = {
            name: (Rows(program, tensors[name], width, problem.parts * width), row_operand(f"{name}_row"))
            for name, is_wanted in (("dgamma", problem.with_dgamma), ("dbeta", problem.with_dbeta))
            if is_wanted
        }
        names = ("estimate", "mean", "scale", "shift", "projection")
        self._totals = {name: passes.statistic(f"{name}_total") for name in names}
        self._statistics = {name: passes.statistic(name) for name in names}
        self._ones, self._piece_total = passes.statistic("ones"), passes.statistic("piece_total")
        if self._is_whole:
            self._load_gamma(0, width)

    def run_part(self, part: Integer, first: Integer, end: Integer) -> None:
        program, width, step = self._program, self._problem.width, self._tiles.rows
        for _, sums in self._sums.values():
            program.clear(sums.buffer, self._pitch)
        if not self._is_whole:
            for column, columns in self._pieces():
                self._store_sums(part * width + column, columns)
            with program.loop(first, end) as row:
                self._run_rows(part, row, 1)
            return
        with program.tik.if_scope(first < end):
            self._load(("x", "dy"), first * width, program.minimum(step, end - first), width)
        with program.loop(0, ceil_div(end - first, step)) as index:
            row = program.let(first + index * step)
            rows = program.minimum(step, end - row)
            self._widen(("x", "dy"), Extent(rows, width))
            with program.tik.if_scope(row + step < end):
                self._load(("x", "dy"), (row + step) * width, program.minimum(step, end - row - step), width)
            self._run_rows(part, row, rows)
        self._store_sums(part * width, width)

    def _run_rows(self, part: Integer, row: Integer, rows: Integer) -> None:
        problem, passes, width = self._problem, self._passes, self._problem.width
        values, upstream, scratch, statistics = self._values, self._upstream, self._scratch, self._statistics
        means: list[str] = []
        if problem.centre:
            # An estimate from the first values takes a large mean off, so that a float32 sum finds the rest accurately.
            start = Extent(rows, min(width, FLOAT32_LANES))
            if not self._is_whole:
                self._load(("x",), row * width, *start)
                self._widen(("x",), start)
            passes.sum_rows(self._totals["estimate"], values, start)
            self._finish_mean("estimate", start.columns)
            for _, extent in self._sweep(("x",), row, rows, ["estimate"], ["mean"]):
                self._sum("mean", values, extent)
            self._finish_mean("mean", width)
            means = ["mean"] if self._is_whole else ["estimate", "mean"]

        for _, extent in self._sweep(("x", "dy"), row, rows, means, ["scale", "shift", "projection"]):
            passes.combine("vmul", scratch, values, values, extent)
            self._sum("scale", scratch, extent)
            passes.combine("vmul", scratch, upstream, self._gamma, extent)
            if problem.centre:
                self._sum("shift", scratch, extent)
            passes.combine("vmul", scratch, scratch, values, extent)
            self._sum("projection", scratch, extent)
        self._finish_scale()
        if problem.centre:
            self._finish_mean("shift", width)
        self._finish_mean("projection", width)
        passes.on_statistics("vmul", statistics["projection"], statistics["projection"], statistics["scale"])

        for column, extent in self._sweep(("x", "dy"), row, rows, [] if self._is_whole else means, []):
            if problem.has_dsum:
                self._load(("dsum",), row * width + column, *extent)
            passes.combine_with_rows("vmul", values, statistics["scale"], extent)
            self._add_to_sums(part * width + column, extent)
            self._store_dx(row * width + column, extent)

    def _pieces(self) -> Iterator[tuple[Integer, int]]:
        """A loop over a long row, as (first column, columns)."""
        width, length = self._problem.width, self._tiles.columns
        leading = (width - 1) // length  # pieces before the last
        with self._program.loop(0, leading) as index:
            yield self._program.let(index * length), length
        yield leading * length, width - leading * length

    def _sweep(
        self, names: tuple[str, ...], row: Integer, rows: Integer, means: list[str], totals: list[str]
    ) -> Iterator[tuple[Integer, Extent]]:
        """A loop over the rows' pieces, with the tensors `names` widened, `means` subtracted and `totals` at zero."""
        width = self._problem.width
        for name in [] if self._is_whole else totals:
            self._program.tik.vector_dup(1, self._totals[name], 0.0, 1, 1, 8)
        for column, columns in [(0, width)] if self._is_whole else self._pieces():
            extent = Extent(rows, columns)
            if not self._is_whole:
                self._load(names, row * width + column, *extent)
                self._widen(names, extent)
                if "dy" in names:
                    self._load_gamma(column, columns)
            for name in means:
                self._passes.combine_with_rows("vadd", self._values, self._statistics[name], extent)
            yield column, extent

    def _load(self, names: tuple[str, ...], offset: Integer, rows: Integer, columns: int) -> None:
        for gm, loaded in map(self._matrices.__getitem__, names):
            gm.load(loaded.buffer, 0, self._pitch, offset, rows, columns)

    def _widen(self, names: tuple[str, ...], extent: Extent) -> None:
        for name, wide in zip(names, (self._values, self._upstream)):
            self._passes.convert(wide, self._matrices[name][1], extent)

    def _load_gamma(self, column: Integer, columns: int) -> None:
        self._gamma_in_gm.load(self._loaded_gamma.buffer, 0, self._pitch, column, 1, columns)
        if self._loaded_gamma is not self._gamma:
            wide, loaded = (Operand(each.buffer, self._pitch) for each in (self._gamma, self._loaded_gamma))
            self._passes.convert(wide, loaded, Extent(1, columns))

    def _sum(self, name: str, source: Operand, extent: Extent) -> None:
        total = self._totals[name]
        self._passes.sum_rows(total if self._is_whole else self._piece_total, source, extent)
        if not self._is_whole:
            self._program.tik.vadd(1, total, total, self._piece_total, 1, 1, 1, 1, 8, 8, 8)

    def _finish_mean(self, name: str, count: int) -> None:
        """Negated, since no instruction subtracts a Scalar."""
        self._passes.on_statistics("vmuls", self._statistics[name], self._totals[name], number=-1 / count)

    def _finish_scale(self) -> None:
        """1 / sqrt(mean square + epsilon). vrsqrt and vrec are only estimates."""
        apply, scale = self._passes.on_statistics, self._statistics["scale"]
        apply("vmuls", scale, self._totals["scale"], number=1 / self._problem.width)
        apply("vadds", scale, scale, number=self._problem.epsilon)
        apply("vsqrt", scale, scale)
        apply("vdiv", scale, self._ones, scale)

    def _add_to_sums(self, offset: Integer, extent: Extent) -> None:
        """`values` are normalised by now. A long row's sums do not fit UB, so they are kept in the outputs."""
        for name, (gm, sums) in self._sums.items():
            if not self._is_whole:
                gm.load(sums.buffer, 0, self._pitch, offset, *extent)
            terms = self._upstream
            if name == "dgamma":
                self._passes.combine("vmul", self._scratch, self._upstream, self._values, extent)
                terms = self._scratch
            self._passes.combine("vadd", sums, terms, sums, extent)  # only the second source may accumulate
        if not self._is_whole:
            self._store_sums(offset, extent.columns)

    def _store_sums(self, offset: Integer, columns: int) -> None:
        for gm, sums in self._sums.values():
            gm.store(sums.buffer, self._pitch, offset, 1, columns)

    def _store_dx(self, offset: Integer, extent: Extent) -> None:
        passes, values, statistics = self._passes, self._values, self._statistics
        passes.combine("vmul", self._upstream, self._upstream, self._gamma, extent)
        passes.combine_with_rows("vmul", values, statistics["projection"], extent)
        passes.combine("vadd", values, values, self._upstream, extent)
        if self._problem.centre:
            passes.combine_with_rows("vadd", values, statistics["shift"], extent)
        passes.combine_with_rows("vmul", values, statistics["scale"], extent)
        if self._problem.has_dsum:
            passes.convert(self._scratch, self._matrices["dsum"][1], extent)
            passes.combine("vadd", values, values, self._scratch, extent)
        gm, rounded = self._matrices["dx"]
        passes.convert(rounded, values, extent)
        gm.store(rounded.buffer, self._pitch, offset, *extent)
