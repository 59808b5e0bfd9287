"""Every choice of size in FusedGeluMatMul: the tiles that a binary is built with, and the cores for each M."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from tbe.common import platform

from ..common.checks import has_path
from ..idioms.program import HostTiling, ceil_div, merge_equal_rows, round_up
from ..idioms.tuning import tuned_tiles

SIDE = 16  # of a fractal, the Cube's unit; 16 columns are a strip
CHUNK_DEPTH = 256  # of K, in one transfer to L1
PIECE_ROWS = 32  # of a chunk or a tile, in one pass of the Vector unit: 32 KiB of float32
MAX_TILE_COLUMNS = 256

# L2 delivers about 110 bytes a cycle, so with fewer rows than this the Cube waits for the weight.
_ROWS_TO_HIDE_WEIGHT = 80


class Problem(NamedTuple):
    """What a binary is built for."""

    soc: str
    x_shape: tuple[int, ...]  # [..., K], with -1 where unknown
    columns: int
    is_fractal: bool = True  # w is in FRACTAL_NZ, not ND
    transpose_w: bool = False
    approximate: str = "tanh"
    bias_dtype: str | None = None
    out_dtype: str = "float16"

    @property
    def depth(self) -> int:
        return self.x_shape[-1]

    @property
    def key(self) -> str:
        """Its name in a tuning file."""
        weight = ("FRACTAL_NZ" if self.is_fractal else "ND") + ("-transposed" if self.transpose_w else "")
        return f"FusedGeluMatMul {self.soc} K={self.depth} N={self.columns} w={weight} approximate={self.approximate}"


class Tiles(NamedTuple):
    panel_rows: int  # that share one pass over the weight
    tile_columns: int  # accumulated together in L0C
    step_depth: int  # of K, in one mmad
    uses_ring: bool  # the activated panel goes through a ring in GM, and does not stay in L1


def is_split_core() -> bool:
    """Whether Vector and Cube are separate cores, with no path from UB to L1 or from L0C to UB."""
    return not has_path("ub2l1")


def accumulator_count(tiles: Tiles) -> int:
    """Two where they fit, so that the Cube goes on while a tile is written out."""
    return min(2, platform.get_soc_spec("L0C_SIZE") // (tiles.panel_rows * tiles.tile_columns * 4))


def candidates(problem: Problem) -> list[Tiles]:
    """All that fit the chip's buffers."""
    choices = itertools.product(range(SIDE, 257, SIDE), (64, 128, MAX_TILE_COLUMNS), (32, 64, 128), (False, True))
    return [tiles for tiles in itertools.starmap(Tiles, choices) if _fits(problem, tiles)]


def default_tiles(problem: Problem) -> Tiles:
    """The tallest panel that stays in L1. If that would starve the Cube, the tallest ring that stays in L2."""
    heights = range(128, _ROWS_TO_HIDE_WEIGHT - 1, -SIDE)
    for rows in heights:
        if _fits(problem, Tiles(rows, MAX_TILE_COLUMNS, 64, uses_ring=False)):
            return Tiles(rows, MAX_TILE_COLUMNS, 64, uses_ring=False)
    ring_bytes_per_row = 2 * platform.get_soc_spec("CORE_NUM") * problem.depth * 2
    room = platform.get_soc_spec("L2_SIZE") * 3 // 4  # the weight passes through the rest
    rows = next((rows for rows in heights if rows * ring_bytes_per_row <= room), _ROWS_TO_HIDE_WEIGHT + SIDE)
    return Tiles(rows, MAX_TILE_COLUMNS, 64, uses_ring=True)


def choose_tiles(problem: Problem) -> Tiles:
    """From the file that `tbe-ops tune` wrote, if the environment names one and it has this problem."""
    return tuned_tiles(problem.key, default_tiles(problem), lambda: candidates(problem))


def host_tiling(problem: Problem, tiles: Tiles) -> HostTiling:
    """The flowtable is [M, cores, parts of M, parts of N]. Each core has one part of each."""
    cores = platform.get_soc_spec("CORE_NUM")
    strips = ceil_div(problem.columns, SIDE)
    most_column_parts = max(1, strips // 2)  # a part of two strips is wider than a block, however ragged N is
    table = []
    for fractals in range(1, cores * tiles.panel_rows // SIDE + 1):
        splits = [(parts, min(cores // parts, most_column_parts)) for parts in range(1, min(fractals, cores) + 1)]
        costs = [_cycles(tiles, ceil_div(fractals, down), ceil_div(strips, across)) for down, across in splits]
        down, across = splits[costs.index(min(costs))]
        table.append([fractals * SIDE, down * across, down, across])
    table.append([0, cores, cores, 1])  # with a full panel for every core, splitting N would only repeat GELU
    return HostTiling([[(0, axis) for axis in range(len(problem.x_shape) - 1)]], merge_equal_rows(table))


def _cycles(tiles: Tiles, fractals: int, strips: int) -> int:
    """Roughly, for one core and 16 of K. It only has to rank the ways of splitting."""
    panels = ceil_div(fractals * SIDE, tiles.panel_rows)
    product = strips * max(fractals, panels * _ROWS_TO_HIDE_WEIGHT // SIDE)
    gelu = fractals * 80  # four repeats of about 20 cycles
    return gelu // panels + max(product, gelu) if tiles.uses_ring else gelu + product


def _fits(problem: Problem, tiles: Tiles) -> bool:
    """Operand buffers are doubled, and hold float16."""
    size = platform.get_soc_spec
    panel_depth = 2 * CHUNK_DEPTH if tiles.uses_ring else round_up(problem.depth, SIDE)
    return (
        (tiles.uses_ring or not is_split_core())
        and (tiles.panel_rows * panel_depth + 2 * CHUNK_DEPTH * tiles.tile_columns) * 2 <= size("L1_SIZE")
        and 2 * tiles.panel_rows * tiles.step_depth * 2 <= size("L0A_SIZE")
        and 2 * tiles.tile_columns * tiles.step_depth * 2 <= size("L0B_SIZE")
        and accumulator_count(tiles) > 0
    )
