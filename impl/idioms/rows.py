"""Moving rows between GM and UB without touching a byte outside them, whatever their length."""

from __future__ import annotations

from tbe.common import platform

from .program import ITEM_BYTES, Integer, Program, Tensor, ceil_div, per_block, round_up

MAX_GAP_BLOCKS = 65535
ANY_OFFSET = 2**20 + 1  # the pitch of a vector that is read from any element on, one piece at a time


class Rows:
    """A row-major matrix in GM, `pitch` wide, with `size` elements in all.

    A transfer takes `width` elements from each of `rows` rows. It starts a whole number of blocks into a row, and ends
    with a block or with the row. In UB the rows are `ub_pitch` apart.
    """

    def __init__(self, program: Program, gm: Tensor, pitch: int, size: Integer) -> None:
        self._program, self._tik, self._gm, self._pitch, self._size = program, program.tik, gm, pitch, size
        self._block, self._item_bytes = per_block(gm.dtype), ITEM_BYTES[gm.dtype]
        self._is_ragged = pitch % self._block != 0
        self._moves_bytes = platform.api_check_support("tik.data_move_pad", gm.dtype)
        if self._is_ragged and not self._moves_bytes:
            self._edge = program.buffer(f"{gm.name}_edge", gm.dtype, 2 * self._block)

    def load(self, ub: Tensor, start: Integer, ub_pitch: int, offset: Integer, rows: Integer, width: Integer) -> None:
        """Into `ub` from `start` on. The rest of a row's last block is undefined."""
        blocks = ceil_div(width, self._block)
        ub_gap = ub_pitch // self._block - blocks
        if not self._is_ragged:
            self._move_blocks(ub, start, ub_pitch, self._gm, offset, self._pitch, rows, width)
        elif self._moves_bytes:
            gm_gap = (self._pitch - width) * self._item_bytes
            self._tik.data_move_pad(ub[start], self._gm[offset], rows, width * self._item_bytes, ub_gap, gm_gap)
        else:
            with self._program.loop(0, rows) as row:
                self._load_row(ub, start + row * ub_pitch, self._program.let(offset + row * self._pitch), width)

    def load_padded(self, ub: Tensor, ub_pitch: int, offset: Integer, rows: Integer, width: Integer) -> None:
        """As `load`, with zeros in the rest of a row's last block."""
        self.load(ub, 0, ub_pitch, offset, rows, width)
        if self._is_ragged:
            lanes = (1 << self._block) - (1 << self._pitch % self._block)
            last = self._program.let(width // self._block * self._block)
            with self._tik.if_scope(last < width):
                self._tik.vector_dup([0, lanes], ub[last], 0, rows, 1, ub_pitch // self._block)

    def store(self, ub: Tensor, ub_pitch: int, offset: Integer, rows: Integer, width: Integer) -> None:
        """Without data_move_pad, `width` must be at least a block unless `pitch` is less."""
        if not self._is_ragged:
            self._move_blocks(self._gm, offset, self._pitch, ub, 0, ub_pitch, rows, width)
        elif self._moves_bytes:
            gm_gap, ub_gap = (self._pitch - width) * self._item_bytes, (ub_pitch - width) // self._block
            self._tik.data_move_pad(self._gm[offset], ub, rows, width * self._item_bytes, gm_gap, ub_gap)
        else:
            store_row = self._store_row if self._pitch > self._block else self._store_narrow_row
            with self._program.loop(0, rows) as row:
                store_row(ub, row * ub_pitch, self._program.let(offset + row * self._pitch), width)

    def load_run(self, ub: Tensor, offset: Integer, rows: Integer) -> None:
        """Whole rows, end to end, from an `offset` that starts a block. The rest of the last block becomes zero."""
        count = self._program.let(rows * self._pitch)
        self._tik.data_move(ub, self._gm[offset], 0, 1, ceil_div(count, self._block), 0, 0)
        with self._program.loop(count, round_up(count, self._block)) as index:
            ub[index].set_as(0)

    def store_run(self, ub: Tensor, offset: Integer, rows: Integer) -> None:
        """As `load_run`. The rows must end with a block or with the tensor, whose allocation is whole blocks."""
        self._tik.data_move(self._gm[offset], ub, 0, 1, ceil_div(rows * self._pitch, self._block), 0, 0)

    def _move_blocks(
        self,
        target: Tensor,
        target_start: Integer,
        target_pitch: int,
        source: Tensor,
        source_start: Integer,
        source_pitch: int,
        rows: Integer,
        width: Integer,
    ) -> None:
        pitches = (source_pitch // self._block, target_pitch // self._block)
        copy_bursts(self._program, target, target_start, source, source_start, rows, width // self._block, *pitches)

    def _load_row(self, ub: Tensor, start: Integer, offset: Integer, width: Integer) -> None:
        """Whole blocks, unless the last would pass the end of the tensor's allocation."""
        blocks = self._program.let(ceil_div(width, self._block))
        last_block = self._program.let(round_up(self._size, self._block) - self._block)
        with self._tik.if_scope(offset + (blocks - 1) * self._block > last_block):
            blocks.set_as(blocks - 1)
            self._tik.data_move(self._edge, self._gm[last_block], 0, 1, 1, 0, 0)
            done = blocks * self._block
            self._copy_elements(ub, start + done, self._edge, offset + done - last_block, width - done)
        with self._tik.if_scope(blocks > 0):
            self._tik.data_move(ub[start], self._gm[offset], 0, 1, blocks, 0, 0)

    def _store_row(self, ub: Tensor, start: Integer, offset: Integer, width: Integer) -> None:
        """Whole blocks, then one that steps back to end with the row."""
        width = self._program.let(width)
        self._tik.data_move(self._gm[offset], ub[start], 0, 1, width // self._block, 0, 0)
        with self._tik.if_scope(width % self._block > 0):
            self._copy_elements(self._edge, 0, ub, start + width - self._block, self._block)
            self._tik.data_move(self._gm[offset + width - self._block], self._edge, 0, 1, 1, 0, 0)

    def _store_narrow_row(self, ub: Tensor, start: Integer, offset: Integer, width: Integer) -> None:
        """Read, change and write back the aligned blocks around the row. No other core may have rows in them."""
        window = self._program.let(offset // self._block * self._block)
        blocks = self._program.let(ceil_div(offset + width - window, self._block))
        self._tik.data_move(self._edge, self._gm[window], 0, 1, blocks, 0, 0)
        self._copy_elements(self._edge, offset - window, ub, start, width)
        self._tik.data_move(self._gm[window], self._edge, 0, 1, blocks, 0, 0)

    def _copy_elements(self, target: Tensor, to: Integer, source: Tensor, start: Integer, count: Integer) -> None:
        with self._program.loop(0, count) as index:
            target[to + index].set_as(source[start + index])


def copy_bursts(
    program: Program,
    target: Tensor,
    target_start: Integer,
    source: Tensor,
    source_start: Integer,
    count: Integer,
    burst: Integer,
    source_pitch: Integer,
    target_pitch: Integer,
) -> None:
    """data_move with pitches in place of gaps. Starts are in elements; `burst` and the pitches are in blocks."""
    move, block = program.tik.data_move, per_block(source.dtype)
    if all(isinstance(value, int) and value == burst for value in (burst, source_pitch, target_pitch)):
        move(target[target_start], source[source_start], 0, 1, count * burst, 0, 0)
    elif any(isinstance(pitch, int) and pitch > MAX_GAP_BLOCKS for pitch in (source_pitch, target_pitch)):
        with program.loop(0, count) as index:
            to, start = target_start + index * target_pitch * block, source_start + index * source_pitch * block
            move(target[to], source[start], 0, 1, burst, 0, 0)
    else:
        move(target[target_start], source[source_start], 0, count, burst, source_pitch - burst, target_pitch - burst)
