"""Every choice of size in FusedRope: how many heads UB holds, and the cores for each size of x."""

from __future__ import annotations

from typing import NamedTuple

from tbe.common import platform

from ..common.errors import require
from ..idioms.program import FLOAT32_PER_BLOCK, ITEM_BYTES, HostTiling, merge_equal_rows, per_block, round_up
from ..idioms.tuning import tuned_tiles

MAX_HEAD_SIZE = 1024  # keeps every repeat stride within its 8 bits
TILE_BUFFERS = 3  # one loading, one computing, one storing
TRANSPOSED_LANES = 16

_MAX_ROWS = 240  # a repeat count has 8 bits
_MAX_TILE_VALUES = 15 * 1024  # likewise, for a transposition
_TOKENS_OF_A_BSND_TILE = 16
_TURNS = (1, 2, 3, 2 * TILE_BUFFERS, 12, 24)
_UB_RESERVE = 12 * 1024  # for the flowtable, positions, ragged edges, and rounding the buffers up
_VALUES_WORTH_A_CORE = 2048


class Problem(NamedTuple):
    """What a binary is built for. Sizes are -1 where unknown, except the last of x and of the tables."""

    x_shape: tuple[int, ...]
    table_shape: tuple[int, ...]
    positions_shape: tuple[int, ...] | None
    dtype: str
    table_dtype: str
    positions_dtype: str | None
    mode: str
    layout: str
    rotated: int
    is_dynamic: bool

    @property
    def head_size(self) -> int:
        return self.x_shape[-1]

    @property
    def head_pitch(self) -> int:
        return round_up(self.head_size, per_block(self.dtype))

    @property
    def table_pitch(self) -> int:
        return round_up(self.table_shape[-1], per_block(self.table_dtype))

    @property
    def work_pitch(self) -> int:
        """Of a head's rotated part in float32."""
        return round_up(self.rotated, 2 * FLOAT32_PER_BLOCK)

    @property
    def shuffles(self) -> bool:
        """Whether partners are closer than an instruction can address, since operands start at a block."""
        return self.mode == "interleaved" or self.rotated // 2 % FLOAT32_PER_BLOCK != 0

    @property
    def row_unit(self) -> int:
        """Halves are shuffled in lanes of whole rows."""
        return TRANSPOSED_LANES if self.shuffles and self.mode == "half" else 1

    @property
    def key(self) -> str:
        """Its name in a tuning file."""
        heads = f"D={self.head_size} rotary_dim={self.rotated} mode={self.mode} layout={self.layout}"
        tensors = f"x={self.dtype} tables={self.table_dtype} table_width={self.table_shape[-1]}"
        return f"FusedRope {platform.get_soc_spec('FULL_SOC_VERSION')} {heads} {tensors}"


class Tiles(NamedTuple):
    rows: int  # heads in a tile, at most
    tokens: int  # table rows that UB holds
    turns: int  # a tile grows only once every core has so many, for its pipes to overlap


def default_tiles(problem: Problem) -> Tiles:
    """The largest. In BSND a token's heads share a table row, so few of those will do."""
    tokens = _most_tokens(problem)
    require(tokens, f"rotary_dim {problem.rotated} is too large for this chip, unless it is a multiple of 16")
    tokens = min(tokens, _TOKENS_OF_A_BSND_TILE) if problem.layout == "BSND" else tokens
    return Tiles(_most_rows(problem, tokens), tokens, 2 * TILE_BUFFERS)


def candidates(problem: Problem) -> list[Tiles]:
    """Some that fit UB: the most tokens and rows, and fractions of them."""

    def fractions(most: int) -> set[int]:
        return {most * eighths // 8 // problem.row_unit * problem.row_unit for eighths in (1, 2, 4, 6, 8)} - {0}

    return [
        Tiles(rows, tokens, turns)
        for tokens in sorted({default_tiles(problem).tokens, *fractions(_most_tokens(problem))})
        for rows in sorted(fractions(_most_rows(problem, tokens)))
        for turns in _TURNS
        if rows >= tokens
    ]


def choose_tiles(problem: Problem) -> Tiles:
    return tuned_tiles(problem.key, default_tiles(problem), lambda: candidates(problem))


def _bytes_for_a_row_and_a_token(problem: Problem) -> tuple[int, int]:
    work = problem.work_pitch * 4
    per_row = TILE_BUFFERS * problem.head_pitch * ITEM_BYTES[problem.dtype] + work * (3 if problem.shuffles else 2)
    return per_row, 2 * (problem.table_pitch * ITEM_BYTES[problem.table_dtype] + work)


def _most_tokens(problem: Problem) -> int:
    """With a row for each."""
    return _fitting(problem, sum(_bytes_for_a_row_and_a_token(problem)), taken=0)


def _most_rows(problem: Problem, tokens: int) -> int:
    """In BNSD each has a token of its own."""
    per_row, per_token = _bytes_for_a_row_and_a_token(problem)
    return tokens if problem.layout == "BNSD" else _fitting(problem, per_row, taken=tokens * per_token)


def _fitting(problem: Problem, bytes_each: int, taken: int) -> int:
    room = platform.get_soc_spec("UB_SIZE") - _UB_RESERVE - taken
    most = min(_MAX_ROWS, _MAX_TILE_VALUES // problem.work_pitch, room // bytes_each)
    return most // problem.row_unit * problem.row_unit


def host_tiling(problem: Problem, tiles: Tiles) -> HostTiling:
    """The flowtable is [heads in all, S, N, table rows, positions, cores, heads in a tile]."""
    sizes = [
        [(0, 0), (0, 1), (0, 2)],
        [(0, problem.layout.index("S"))],
        [(0, problem.layout.index("N"))],
        [(1, axis) for axis in range(len(problem.table_shape) - 1)],
        [(3, axis) for axis in range(len(problem.positions_shape or ()))],
    ]
    # Without data_move_pad, heads that share a block must be written by one core.
    shares_blocks = problem.head_size < per_block(problem.dtype) and not platform.api_check_support("tik.data_move_pad")
    cores = 1 if shares_blocks else platform.get_soc_spec("CORE_NUM")
    least = min(tiles.rows, max(1, _VALUES_WORTH_A_CORE // problem.head_size))
    # First more cores, then larger tiles, so long as every core has enough tiles to overlap.
    table = [[used * least, used, least] for used in range(1, cores + 1)]
    table += [[cores * tiles.turns * rows, cores, rows] for rows in range(least, tiles.rows + 1)]
    return HostTiling(sizes, merge_equal_rows(table))
