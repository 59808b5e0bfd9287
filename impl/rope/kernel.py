"""The schedule of FusedRope in TIK: y = x · cos + partner(x) · signed sin, a tile of heads at a time.

A tile is some tokens by some heads, and is contiguous in GM. The tables are prepared for a group of tokens, which
serves several tiles in a row.
"""

from __future__ import annotations

from typing import NamedTuple

from ..idioms.program import FLOAT32_PER_BLOCK, Integer, Program, Tensor, ceil_div, lane_groups, per_block, round_up
from ..idioms.rows import ANY_OFFSET, Rows
from ..idioms.shuffle import GRANULE, Run, Shuffle
from .tiling import TILE_BUFFERS, Problem, Tiles, host_tiling

_EVEN_LANES = 0x5555555555555555


class Memory(NamedTuple):
    """The kernel's tensors in GM."""

    x: Tensor
    cos: Tensor
    sin: Tensor
    positions: Tensor | None
    y: Tensor


def build_kernel(problem: Problem, tiles: Tiles, kernel_name: str) -> None:
    shapes = [problem.x_shape, problem.table_shape, problem.table_shape, problem.positions_shape or ()]
    program = Program(host_tiling(problem, tiles), None if problem.is_dynamic else shapes)
    memory = Memory(
        x=program.argument("x", problem.dtype),
        cos=program.argument("cos", problem.table_dtype),
        sin=program.argument("sin", problem.table_dtype),
        # As 32-bit words, of which an int64 position needs only the first: data_move_pad has no 64-bit form.
        positions=program.argument("positions", "int32") if problem.positions_dtype else None,
        y=program.argument("y", problem.dtype),
    )
    with program.on_each_core() as core, program.tik.if_scope(program.sizes[0] > 0):
        _run_core(program, problem, tiles, memory, core)
    program.build(kernel_name, [tensor for tensor in memory[:4] if tensor is not None], [memory.y])


def _run_core(program: Program, problem: Problem, room: Tiles, memory: Memory, core: Integer) -> None:
    (rows, length, heads, _, _), (cores, tile_rows) = program.sizes, program.choices
    size = problem.head_size
    rotation = Rotation(program, problem, room.rows, room.tokens)
    tables = Tables(program, problem, memory, room.tokens)
    x, y = (Rows(program, tensor, size, rows * size) for tensor in (memory.x, memory.y))
    tiles = [
        program.buffer(f"tile_{index}", problem.dtype, room.rows * problem.head_pitch) for index in range(TILE_BUFFERS)
    ]

    # A tile has several of the outer axis only if it has all of the inner one. A group's tables fill their buffers.
    tokens_outside = problem.layout == "BSND"
    if tokens_outside:
        tile_heads = program.minimum(heads, tile_rows)
        tile_tokens = program.minimum(program.minimum(tile_rows // tile_heads, room.tokens), length)
    else:
        tile_tokens = program.minimum(length, tile_rows)
        tile_heads = program.let(tile_rows // tile_tokens)
    group_tokens = program.let(room.tokens // tile_tokens * tile_tokens)
    token_blocks, head_blocks = program.let(ceil_div(length, tile_tokens)), program.let(ceil_div(heads, tile_heads))
    first_tile, tile_count = program.share(rows // (length * heads) * token_blocks * head_blocks, core, cores)
    last_line = program.let((first_tile + tile_count + head_blocks - 1) // head_blocks)
    group_start, group_end = program.let(0), program.let(0)  # in tokens of all batches

    for index, tile in program.in_turn(tile_count, tiles):
        line = program.let((first_tile + index) // head_blocks)
        batch, token = program.let(line // token_blocks), program.let(line % token_blocks * tile_tokens)
        head = program.let((first_tile + index) % head_blocks * tile_heads)
        flat_token = program.let(batch * length + token)
        with program.tik.if_scope(flat_token >= group_end):
            needed = program.minimum(length - token, (last_line - line) * tile_tokens)
            group_start.set_as(flat_token)
            group_end.set_as(flat_token + program.minimum(needed, group_tokens))
            tables.load(batch, token, group_end - group_start)
            rotation.prepare(tables.loaded, group_end - group_start)

        token_count, head_count = (
            program.minimum(length - token, tile_tokens),
            program.minimum(heads - head, tile_heads),
        )
        first_row = flat_token * heads + head if tokens_outside else (batch * heads + head) * length + token
        offset, count = program.let(first_row * size), program.let(token_count * head_count)
        outer, inner = (token_count, head_count) if tokens_outside else (head_count, token_count)
        x.load(tile, 0, problem.head_pitch, offset, count, size)
        rotation.apply(tile, outer, inner, flat_token - group_start)
        y.store(tile, problem.head_pitch, offset, count, size)


class Tables:
    """The rows of cos and sin for some tokens, from GM to UB."""

    def __init__(self, program: Program, problem: Problem, memory: Memory, tokens: int) -> None:
        self._program, self._problem, self._width = program, problem, problem.table_shape[-1]
        _, self._length, _, self._table_rows, self._position_count = program.sizes
        self._tables = [
            Rows(program, gm, self._width, self._table_rows * self._width) for gm in (memory.cos, memory.sin)
        ]
        self.loaded = [
            program.buffer(f"{name}_rows", problem.table_dtype, tokens * problem.table_pitch) for name in ("cos", "sin")
        ]
        if memory.positions is not None:
            self._words = 2 if problem.positions_dtype == "int64" else 1
            self._words_pitch = round_up(tokens * self._words, per_block("int32"))
            self._positions = Rows(program, memory.positions, ANY_OFFSET, self._position_count * self._words)
            self._loaded_positions = program.buffer("positions_row", "int32", self._words_pitch)

    def load(self, batch: Integer, token: Integer, count: Integer) -> None:
        program, problem = self._program, self._problem
        if problem.positions_dtype is None:
            is_per_batch = len(problem.table_shape) == 3
            self._load_rows(0, self._token_index(batch, token, self._table_rows) if is_per_batch else token, count)
            return
        first = self._token_index(batch, token, self._position_count) * self._words
        self._positions.load(self._loaded_positions, 0, self._words_pitch, first, 1, count * self._words)
        first_row, breaks = self._row_of(0), program.let(0)
        with program.loop(1, count) as index:
            row = self._row_of(index)
            with program.tik.if_scope(row != first_row + index):
                breaks.set_as(1)
        with program.tik.if_scope(breaks == 0):  # as in a prompt
            self._load_rows(0, first_row, count)
        with program.tik.else_scope(), program.loop(0, count) as index:
            self._load_rows(index, self._row_of(index), 1)

    def _row_of(self, index: Integer) -> Integer:
        """A kernel cannot report a bad position, but it must not read outside the table."""
        position = self._program.tik.Scalar("int32")
        position.set_as(self._loaded_positions[index * self._words])
        row = self._program.minimum(position, self._table_rows - 1)
        with self._program.tik.if_scope(row < 0):
            row.set_as(0)
        return row

    def _load_rows(self, to: Integer, first: Integer, count: Integer) -> None:
        pitch = self._problem.table_pitch
        for table, loaded in zip(self._tables, self.loaded):
            table.load(loaded, to * pitch, pitch, first * self._width, count, self._width)

    def _token_index(self, batch: Integer, token: Integer, tokens: Integer) -> Integer:
        """Into a tensor of `tokens` entries, which is [B, S] or serves every batch."""
        return self._program.let((batch * self._length + token) % tokens)


class Rotation:
    """The arithmetic, on float32 rows of `work_pitch` values."""

    def __init__(self, program: Program, problem: Problem, rows: int, tokens: int) -> None:
        self._program, self._tik, self._problem = program, program.tik, problem
        self._pitch, self._half = problem.work_pitch, problem.rotated // 2
        self._stride = self._pitch // FLOAT32_PER_BLOCK
        granule = GRANULE if problem.mode == "interleaved" else 1
        self._tile_length, self._table_length = (round_up(count * self._pitch, granule) for count in (rows, tokens))
        allocate = program.zeroed_buffer if problem.shuffles else program.buffer  # a shuffle moves whole buffers
        self._values, self._partners = (allocate(name, "float32", self._tile_length) for name in ("values", "partners"))
        self._cos, self._sin = (allocate(f"{name}_factors", "float32", self._table_length) for name in ("cos", "sin"))
        if problem.shuffles:
            self._scratch = allocate("transposed", "float32", self._tile_length)

    def prepare(self, loaded: list[Tensor], tokens: Integer) -> None:
        """Give every element its cos and its sin, with the sin negated for the first of a pair."""
        problem, half, pitch = self._problem, self._half, self._pitch
        for factors, rows in zip((self._cos, self._sin), loaded):
            source = (rows, problem.table_pitch)
            if problem.table_shape[-1] == problem.rotated:
                self._convert(factors, pitch, *source, tokens, problem.rotated)
            elif not problem.shuffles:
                self._convert(factors, pitch, *source, tokens, half)
                self._convert(factors, pitch, *source, tokens, half, target_start=half)
            else:
                is_half = problem.mode == "half"
                self._convert(self._partners, pitch if is_half else pitch // 2, *source, tokens, half)
                runs = [Run(0, 0, half), Run(half, 0, half)] if is_half else [Run(0, 0, 1), Run(1, 0, 1)]
                repeat = Shuffle(runs, pitch, pitch) if is_half else Shuffle(runs, 2, 1)
                repeat.apply(self._program, factors, self._partners, self._scratch, self._table_length)
        for start, lanes in lane_groups(half if problem.mode == "half" else problem.rotated):
            mask = lanes if problem.mode == "half" else [0, _EVEN_LANES % (1 << lanes)]
            self._tik.vmuls(mask, self._sin[start], self._sin[start], -1.0, tokens, 1, 1, self._stride, self._stride)

    def apply(self, tile: Tensor, outer: Integer, inner: Integer, table_row: Integer) -> None:
        """Rotate outer × inner heads in place. What lies past the rotated part stays as it is."""
        problem, half, stride = self._problem, self._half, self._stride
        rows = self._program.let(outer * inner)
        self._convert(self._values, self._pitch, tile, problem.head_pitch, rows, problem.rotated)
        if problem.shuffles:
            distance, period = (half, self._pitch) if problem.mode == "half" else (1, 2)
            swap = Shuffle([Run(0, distance, distance), Run(distance, 0, distance)], period, period)
            swap.apply(self._program, self._partners, self._values, self._scratch, self._tile_length)
            sin_products = [(self._partners, Run(0, 0, problem.rotated))]
        else:
            sin_products = [(self._values, Run(0, half, half)), (self._values, Run(half, 0, half))]

        with self._program.loop(0, outer) as index:
            first, row = index * inner, table_row + index if problem.layout == "BSND" else table_row
            for source, run in sin_products:
                self._multiply(self._partners, source, first, self._sin, row, run, inner)
            self._multiply(self._values, self._values, first, self._cos, row, Run(0, 0, problem.rotated), inner)
        for start, lanes in lane_groups(problem.rotated):
            values = self._values[start]
            self._tik.vadd(lanes, values, values, self._partners[start], rows, 1, 1, 1, stride, stride, stride)
        self._convert(tile, problem.head_pitch, self._values, self._pitch, rows, problem.rotated)

    def _multiply(
        self, target: Tensor, source: Tensor, first: Integer, table: Tensor, row: Integer, run: Run, heads: Integer
    ) -> None:
        """In BSND the heads share a table row; in BNSD each has the next."""
        start, table_stride = first * self._pitch, 0 if self._problem.layout == "BSND" else self._stride
        for column, lanes in lane_groups(run.length):
            to = run.to + column
            operands = (target[start + to], source[start + run.start + column], table[row * self._pitch + to])
            self._tik.vmul(lanes, *operands, heads, 1, 1, 1, self._stride, self._stride, table_stride)

    def _convert(
        self,
        target: Tensor,
        target_pitch: int,
        source: Tensor,
        source_pitch: int,
        rows: Integer,
        width: int,
        target_start: int = 0,
    ) -> None:
        strides = (1, 1, target_pitch // per_block(target.dtype), source_pitch // per_block(source.dtype))
        for start, lanes in lane_groups(width):
            operands = (target[target_start + start], source[start])
            if source.dtype == target.dtype:
                self._tik.vmuls(lanes, *operands, 1.0, rows, *strides)
            else:
                self._tik.vconv(lanes, "round" if target.dtype == "bfloat16" else "", *operands, rows, *strides)
