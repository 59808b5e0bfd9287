"""Every choice of size in the norms' TIK kernel: the tile that UB holds, and the cores for each number of rows."""

from __future__ import annotations

import math
from typing import Callable, NamedTuple

from tbe.common import platform

from ..idioms.program import FLOAT32_LANES, ITEM_BYTES, MAX_REPEATS, HostTiling, merge_equal_rows, per_block, round_up
from ..idioms.tuning import tuned_tiles

SHORT_ROW = 512  # up to here, an instruction takes 64 columns of all rows; beyond, all columns of one row
PACKED_ROWS = 128  # a transposition has 16 lanes, and eight rows of any width are whole blocks of float32

_MAX_ROWS = 248  # a repeat count has 8 bits, and vbcb takes eight rows at a time
_MAX_TILE_VALUES = MAX_REPEATS * FLOAT32_LANES
_PIECE_STEP = 256
_UB_RESERVE = 4 * 1024  # for the flowtable, ragged edges, and rounding the buffers up
_BYTES_FOR_A_ROW = 384  # its statistics, and the ends of its partial sums
_VALUES_WORTH_A_LAUNCH = 300  # that a core normalises in the time that it takes to start one more


class Problem(NamedTuple):
    """What a binary is built for."""

    x_shape: tuple[int, ...]  # [..., width], with -1 where unknown
    dtype: str
    gamma_dtype: str | None
    beta_dtype: str | None
    has_residual: bool
    centre: bool  # LayerNorm, not RMSNorm
    epsilon: float

    @property
    def width(self) -> int:
        return self.x_shape[-1]

    @property
    def key(self) -> str:
        """Its name in a tuning file."""
        operator = f"Fused{'Add' * self.has_residual}{'Layer' if self.centre else 'Rms'}Norm"
        dtypes = f"x={self.dtype} gamma={self.gamma_dtype or 'absent'} beta={self.beta_dtype or 'absent'}"
        return f"{operator} {platform.get_soc_spec('FULL_SOC_VERSION')} width={self.width} {dtypes}"

    @property
    def rows_to_a_block(self) -> int:
        """The fewest rows that end with a 32-byte block. Cores get multiples of it, so that none shares a block."""
        return per_block(self.dtype) // math.gcd(self.width, per_block(self.dtype))


class Tiles(NamedTuple):
    rows: int
    columns: int  # the width, or less if a row passes through UB in pieces


def fitting_tiles(width: int, dtype: str, for_a_value: float, for_a_column: Callable[[Tiles], int]) -> list[Tiles]:
    """All that fit UB with these bytes, smallest first: whole rows if one fits, and otherwise pieces of a row."""
    room = platform.get_soc_spec("UB_SIZE") - _UB_RESERVE

    def fits(tiles: Tiles) -> bool:
        pitch = round_up(tiles.columns, per_block(dtype))
        needed = tiles.rows * (pitch * for_a_value + _BYTES_FOR_A_ROW) + pitch * for_a_column(tiles)
        return tiles.rows * pitch <= _MAX_TILE_VALUES and needed <= room

    whole = [Tiles(rows, width) for rows in range(1, _MAX_ROWS + 1)]
    pieces = [
        Tiles(1, columns)
        for columns in range(SHORT_ROW + _PIECE_STEP, min(width, _MAX_TILE_VALUES), _PIECE_STEP)
        if not 0 < width % columns < per_block(dtype)  # a ragged store steps back by a block
    ]
    return list(filter(fits, whole if fits(whole[0]) else pieces))


def is_packed(problem: Problem) -> bool:
    """Whether a tile travels as one run. Without data_move_pad, narrow ragged rows would each take a transfer."""
    is_ragged = problem.width % per_block(problem.dtype) != 0
    has_padding_move = platform.api_check_support("tik.data_move_pad")
    return is_ragged and not has_padding_move and Tiles(PACKED_ROWS, problem.width) in _fitting(problem)


def candidates(problem: Problem) -> list[Tiles]:
    return [Tiles(PACKED_ROWS, problem.width)] if is_packed(problem) else _fitting(problem)


def _fitting(problem: Problem) -> list[Tiles]:
    def for_a_column(tiles: Tiles) -> int:
        dtypes = filter(None, (problem.gamma_dtype, problem.beta_dtype))
        return sum(4 + (2 if tiles.columns < problem.width and dtype != "float32" else 0) for dtype in dtypes)

    # On their way in and out; twice in float32; and the partial sums, which are less than a sixth as many.
    for_a_value = (4 if problem.has_residual else 2) * ITEM_BYTES[problem.dtype] + 2 * 4 + 4 / 6
    return fitting_tiles(problem.width, problem.dtype, for_a_value, for_a_column)


def default_tiles(problem: Problem) -> Tiles:
    """The largest, since a tile's statistics take about the same time whatever its size."""
    return candidates(problem)[-1]


def choose_tiles(problem: Problem) -> Tiles:
    return tuned_tiles(problem.key, default_tiles(problem), lambda: candidates(problem))


def host_tiling(problem: Problem) -> HostTiling:
    """The flowtable is [rows, cores]."""
    table = [[0, 1]]
    for cores in range(1, platform.get_soc_spec("CORE_NUM") + 1):
        # One more core would save each of the others a share of 1 / (cores · (cores + 1)) of the values.
        most_rows = _VALUES_WORTH_A_LAUNCH * cores * (cores + 1) // problem.width
        table.append([max(most_rows, cores * problem.rows_to_a_block, table[-1][0] + 1), cores])
    return HostTiling([[(0, axis) for axis in range(len(problem.x_shape) - 1)]], merge_equal_rows(table))
