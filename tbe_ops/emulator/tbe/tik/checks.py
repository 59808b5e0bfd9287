"""Checks of an instruction's addresses, made on constants at the call and on everything in the simulator."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from tbe_ops.emulator.tbe.tik import footprints
from tbe_ops.emulator.tbe.tik.program import BLOCK, Call, CallOperand, Pattern, ResolvedCall
from tbe_ops.emulator.tbe.tik.trap import Trap

_ACCUMULATING = ("vadd", "vsub", "vmul", "vmax", "vmin")


def check_alignment(call: Call, operand: CallOperand, offset: int) -> None:
    if offset % operand.alignment:
        buffer = operand.buffer
        cause = f"{call.name} starts at byte {offset} of {buffer.name}; {buffer.scope} needs a multiple of "
        raise Trap("alignment", f"{cause}{operand.alignment}", call.location)


def check_bounds(call: Call, operand: CallOperand, offset: int, pattern: Pattern, size: int) -> None:
    start, end = offset + pattern.start, offset + pattern.end
    if start < end and (start < 0 or end > size):
        action = f"{call.name} {'writes' if operand.writes else 'reads'} bytes {start} to {end}"
        raise Trap("overrun", f"{action} of {operand.buffer.name}, which has {size}", call.location)


def check_atomic(call: Call, dtype: str | None) -> None:
    """For a move to GM, while atomic addition is set to `dtype`."""
    if dtype not in (None, call.operands[0].dtype):
        cause = f"atomic addition is set to {dtype}, but {call.name} writes {call.operands[0].dtype}"
        raise Trap("argument", cause, call.location)


def accumulates(form: ResolvedCall, distance: int, index: int) -> bool:
    """Whether every repeat takes the last one's result as its second source, which the hardware forwards."""
    fields = form.fields
    return (
        form.call.name in _ACCUMULATING
        and (index, distance) == (2, 0)
        and fields["dst_rep_stride"] == fields["src1_rep_stride"] == 0
    )


def check_overlap(form: ResolvedCall, offsets: Sequence[int]) -> None:
    call = form.call
    target = call.operands[0].buffer
    if call.name == "vnchwconv":
        if any(operand.buffer is target for operand in call.operands[footprints.SIDE :]):
            _check_transposition(form, tuple(offset - offsets[0] for offset in offsets))
        return
    if call.name.startswith("vec_reduce"):
        _check_work_tensor(form, offsets)
        return
    for index in range(1, len(offsets)):
        if call.operands[index].buffer is target:
            distance, written, read = offsets[index] - offsets[0], form.patterns[0], form.patterns[index]
            if distance + read.start < written.end and written.start < distance + read.end:
                _check_source(form, index, distance)


def _check_work_tensor(form: ResolvedCall, offsets: Sequence[int]) -> None:
    """The work tensor may replace the start of a source that moves on, and may hold an extreme, but not a sum."""
    call, work = form.call, form.call.operands[2].buffer
    allowed = call.name != "vec_reduce_add", offsets[1] == offsets[2] and form.fields["src_rep_stride"] > 0
    for index, role in enumerate(("dst", "src")):
        start = max(offsets[each] + form.patterns[each].start for each in (index, 2))
        end = min(offsets[each] + form.patterns[each].end for each in (index, 2))
        if call.operands[index].buffer is work and start < end and not allowed[index]:
            raise Trap("overlap", f"{call.name}'s work_tensor overlaps its {role}", call.location)


def _blocks(pattern: Pattern) -> np.ndarray:
    count, stride = pattern.steps[0] if pattern.steps else (1, 0)
    return (np.arange(count)[:, None] * stride + np.arange(0, pattern.run, BLOCK)).reshape(1, -1) // BLOCK


@lru_cache(maxsize=4096)
def _check_source(form: ResolvedCall, index: int, distance: int) -> None:
    call = form.call
    if call.footprint is not footprints.vector:
        _check_repeats(call, _blocks(form.patterns[0]), _blocks(form.patterns[index]) + distance // BLOCK)
        return
    written = footprints.lane_offsets(call, form.fields, 0)
    read = footprints.lane_offsets(call, form.fields, index) + distance
    if accumulates(form, distance, index):
        written, read = written[:1], read[:1]
    sizes = footprints.element_sizes(call)
    role = call.options["roles"][0]
    if role == "results" or (role == "dst" and sizes[0] < sizes[index]):
        # A result that is shorter than its source may replace the start of it.
        keep = written[:, 0] != read[:, 0]
        _check_repeats(call, written, read, within=keep)
    else:
        _check_repeats(call, written, read)


@lru_cache(maxsize=4096)
def _check_transposition(form: ResolvedCall, offsets: tuple[int, ...]) -> None:
    operands, side = form.call.operands, footprints.SIDE
    blocks = [_blocks(pattern)[0] + offset // BLOCK for pattern, offset in zip(form.patterns, offsets, strict=True)]
    written, read = (
        np.stack([blocks[index] for index in half if operands[index].buffer is operands[0].buffer], axis=1)
        for half in (range(side), range(side, 2 * side))
    )
    _check_repeats(form.call, written, read)


def _check_repeats(call: Call, written: np.ndarray, read: np.ndarray, within: np.ndarray | None = None) -> None:
    """Each row holds the places that one repeat touches."""
    earlier: set[int] = set()
    for repeat, (targets, sources) in enumerate(zip(written.tolist(), read.tolist(), strict=True)):
        if not earlier.isdisjoint(sources):
            raise Trap("overlap", f"repeat {repeat} of {call.name} reads what an earlier one wrote", call.location)
        if (within is None or within[repeat]) and targets != sources and not set(targets).isdisjoint(sources):
            raise Trap("overlap", f"{call.name}'s source and destination overlap in part", call.location)
        earlier.update(targets)
