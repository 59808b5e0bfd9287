"""Every choice of size in a product: the tiles that a binary is built with, and the cores for each M."""

from __future__ import annotations

import functools
import itertools
import os
from typing import NamedTuple

from tbe.common import platform

from ..common.checks import has_path
from ..common.errors import require
from ..idioms.program import HostTiling, ceil_div, merge_equal_rows, round_up
from ..idioms.tuning import tuned_tiles
from .activation import FORMS
from .gelu import GELU_FORMS

SIDE = 16  # of a fractal, the Cube's unit; 16 columns are a strip
CHUNK_DEPTH = 256  # of K, in one transfer to L1
MAX_TILE_COLUMNS = 256

VECTOR_CORES_VARIABLE = "TBE_OPS_VECTOR_CORES"

# L2 delivers about 110 bytes a cycle, so with fewer rows than this the Cube waits for the weight.
_ROWS_TO_HIDE_WEIGHT = 80
# With so many panels for every core, splitting N would only repeat the stage in front.
_PANELS_TO_FILL = 3
_RING_STORE_CYCLES = 14  # for a fractal, at a core's share of HBM
_BARRIER_CYCLES = 5000  # in which the pipes drain and fill again


class Problem(NamedTuple):
    """What a binary is built for, on the chip that CANN has selected."""

    x_shape: tuple[int, ...]  # [..., K], with -1 where unknown
    columns: int
    is_fractal: bool = True  # w is in FRACTAL_NZ, not ND
    transpose_w: bool = False
    activation: str = "gelu_tanh"
    is_gated: bool = False
    bias_dtype: str | None = None
    out_dtype: str = "float16"
    vector_cores: int = 1  # that serve each Cube

    @property
    def depth(self) -> int:
        return self.x_shape[-1]

    @property
    def inputs(self) -> tuple[str, ...]:
        return ("gate", "up") if self.is_gated else ("x",)

    @property
    def is_split(self) -> bool:
        return _is_split_core()

    @property
    def key(self) -> str:
        """Its name in a tuning file."""
        weight = ("FRACTAL_NZ" if self.is_fractal else "ND") + ("-transposed" if self.transpose_w else "")
        sizes = f"{platform.get_soc_spec('FULL_SOC_VERSION')} K={self.depth} N={self.columns} w={weight}"
        variant = " vector_cores=1" if self.is_split and self.vector_cores == 1 else ""
        if self.is_gated:
            return f"FusedGatedMatMul {sizes} activation={self.activation}{variant}"
        approximate = next(name for name, activation in GELU_FORMS.items() if activation == self.activation)
        return f"FusedGeluMatMul {sizes} approximate={approximate}{variant}"


class Tiles(NamedTuple):
    panel_rows: int  # that share one pass over the weight
    tile_columns: int  # accumulated together in L0C
    step_depth: int  # of K, in one mmad
    uses_ring: bool  # the activated panel goes through a ring in GM, and does not stay in L1


def _is_split_core() -> bool:
    """Whether Vector and Cube are separate cores, with no path from UB to L1 or from L0C to UB."""
    return not has_path("ub2l1")


def vector_core_count() -> int:
    """No built-in TIK operator uses both Vector cores of a split chip, so the environment can ask for one."""
    wanted = os.environ.get(VECTOR_CORES_VARIABLE, "").strip() or "2"
    require(wanted in ("1", "2"), f"{VECTOR_CORES_VARIABLE} is {wanted!r}, but must be 1 or 2")
    return int(wanted) if _is_split_core() else 1


def segment_depth(problem: Problem, tiles: Tiles) -> int:
    """How much of K a panel holds at a time: all of it, or else whole chunks, in nearly equal segments."""
    depth, room = round_up(problem.depth, SIDE), _chunks_in_l1(tiles)
    if tiles.uses_ring or depth <= room * CHUNK_DEPTH:
        return depth
    chunks = ceil_div(depth, CHUNK_DEPTH)
    return ceil_div(chunks, ceil_div(chunks, int(room))) * CHUNK_DEPTH


def segment_count(problem: Problem, tiles: Tiles) -> int:
    return ceil_div(problem.depth, segment_depth(problem, tiles))


def accumulator_count(tiles: Tiles) -> int:
    """Two where they fit, so that the Cube goes on while a tile is written out."""
    return min(2, platform.get_soc_spec("L0C_SIZE") // (tiles.panel_rows * tiles.tile_columns * 4))


def candidates(problem: Problem) -> list[Tiles]:
    """All that fit the chip's buffers."""
    choices = itertools.product(range(SIDE, 257, SIDE), (64, 128, MAX_TILE_COLUMNS), (32, 64, 128), (False, True))
    return [tiles for tiles in itertools.starmap(Tiles, choices) if _fits(problem, tiles)]


def default_tiles(problem: Problem) -> Tiles:
    """The tallest panel that stays in L1, whole if it can be tall enough. On split cores, the tallest ring in L2."""
    heights = range(128, _ROWS_TO_HIDE_WEIGHT - 1, -SIDE)
    if not problem.is_split:
        choices = [Tiles(rows, MAX_TILE_COLUMNS, 64, uses_ring=False) for rows in heights]
        return next((tiles for tiles in choices if segment_count(problem, tiles) == 1), choices[0])
    ring_bytes_per_row = 2 * platform.get_soc_spec("CORE_NUM") * problem.depth * 2
    room = platform.get_soc_spec("L2_SIZE") * 3 // 4  # the weight passes through the rest
    rows = next((rows for rows in heights if rows * ring_bytes_per_row <= room), _ROWS_TO_HIDE_WEIGHT + SIDE)
    return Tiles(rows, MAX_TILE_COLUMNS, 64, uses_ring=True)


def choose_tiles(problem: Problem) -> Tiles:
    """From the file that `tbe-ops tune` wrote, if the environment names one and it has this problem."""
    return tuned_tiles(problem.key, default_tiles(problem), lambda: candidates(problem))


def host_tiling(problem: Problem, tiles: Tiles) -> HostTiling:
    """The flowtable is [M, cores, parts of M, parts of N, sharers]. Each core has one part of each.

    So many cores share a ring, and the work of filling it: all that have the same rows, or one alone.
    """
    cores = platform.get_soc_spec("CORE_NUM")
    strips = ceil_div(problem.columns, SIDE)
    most_column_parts = max(1, strips // 2)  # a part of two strips is wider than a block, however ragged N is
    cycles = functools.lru_cache(None)(functools.partial(_cycles, problem, tiles))
    table = []
    for fractals in range(1, _PANELS_TO_FILL * cores * tiles.panel_rows // SIDE + 1):
        splits = [(parts, min(cores // parts, most_column_parts)) for parts in range(1, min(fractals, cores) + 1)]
        ways = [(*split, 1) for split in splits] + [(*split, split[1]) for split in splits if problem.vector_cores > 1]
        costs = [cycles(ceil_div(fractals, down), ceil_div(strips, across), sharers) for down, across, sharers in ways]
        down, across, sharers = ways[costs.index(min(costs))]
        table.append([fractals * SIDE, down * across, down, across, sharers])
    table.append([0, cores, cores, 1, 1])
    return HostTiling([[(0, axis) for axis in range(len(problem.x_shape) - 1)]], merge_equal_rows(table))


def _cycles(problem: Problem, tiles: Tiles, fractals: int, strips: int, sharers: int) -> float:
    """Roughly, for one core and 16 of K. It only has to rank the ways of splitting."""
    panels, tile_count = ceil_div(fractals * SIDE, tiles.panel_rows), ceil_div(strips * SIDE, tiles.tile_columns)
    height, width = fractals / panels, strips / tile_count
    # L2 gives a fractal in 5 cycles or less. A transfer's start adds 11 for each 16 of K.
    loads = max(4.7 * (width + height * tiles.uses_ring), 3 * width + 11 + (3 * height + 11) * tiles.uses_ring)
    tile = max(height * width, loads if problem.is_split else loads + 11)
    repeat = 12 + 3 * len(FORMS[problem.activation].polynomial) + 3 * problem.is_gated
    stage = height * 4 * repeat / problem.vector_cores
    leading = min(tile_count, accumulator_count(tiles))
    first = (
        max(stage, leading * tile)
        + (height * _RING_STORE_CYCLES if tiles.uses_ring else 0)
        + (tile_count - leading) * tile
    )
    from_l2 = 4.7 * (tile_count * (width + height) + height * len(problem.inputs) / sharers)
    later = max(stage, tile_count * tile, from_l2) if tiles.uses_ring else first
    if sharers > 1:
        chunks = ceil_div(problem.depth, CHUNK_DEPTH)
        stage *= ceil_div(chunks, sharers) / chunks
        first = stage + tile_count * tile
        later = max(stage, tile_count * tile, from_l2) + _BARRIER_CYCLES * SIDE / problem.depth
    return first + (panels - 1) * later


def _fits(problem: Problem, tiles: Tiles) -> bool:
    """Operand buffers are doubled, and hold float16."""
    size = platform.get_soc_spec
    return (
        (tiles.uses_ring or not problem.is_split)
        and _chunks_in_l1(tiles) >= 2
        and 2 * tiles.panel_rows * tiles.step_depth * 2 <= size("L0A_SIZE")
        and 2 * tiles.tile_columns * tiles.step_depth * 2 <= size("L0B_SIZE")
        and accumulator_count(tiles) > 0
    )


def _chunks_in_l1(tiles: Tiles) -> float:
    """Of the panel, beside two of the weight."""
    return (platform.get_soc_spec("L1_SIZE") // 2 // CHUNK_DEPTH - 2 * tiles.tile_columns) / tiles.panel_rows
