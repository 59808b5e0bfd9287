"""What one instruction costs on its own: its pipe, its cycles, and the GM packets that it touches."""

import math
from typing import NamedTuple

import numpy as np

from tbe_ops.core.chips import Chip
from tbe_ops.emulator.aicore.stream import ResolvedCall
from tbe_ops.emulator.cycles import constants
from tbe_ops.emulator.cycles.constants import PACKET_BYTES
from tbe_ops.emulator.tbe.tik import footprints
from tbe_ops.emulator.tbe.tik.program import BARRIERS, Pattern

FRACTAL = 16


class Cost(NamedTuple):
    pipe: str  # on split cores with its side, as in "cube MTE2", "vector V" and "vector 2 V"
    cycles: float  # 0 for a copy to or from GM, whose time depends on where its packets are
    route: str | None = None  # for a copy, as in "GM>UB"
    size: int = 0  # bytes copied
    gm_operand: int | None = None
    gm_path: constants.CopyPath | None = None
    latency: float = 0  # after its end, until the result can be used
    holds_issue: bool = False  # the Scalar unit, which issues everything, waits for it


def cost(form: ResolvedCall, chip: Chip) -> Cost:
    call, fields = form.call, form.fields
    pipe: str = call.pipe
    if chip.cube_vector_split:
        pipe = f"cube {pipe}" if call.is_cube_side else f"vector {'2 ' * form.subblock}{pipe}"
    if call.name in BARRIERS:  # assumed: as a flag that is stored to GM and read back
        paths = constants.paths(chip)
        return Cost(pipe, paths["UB", "GM"].start + paths["GM", "UB"].start, holds_issue=True)
    if call.pipe == "S":
        return Cost(pipe, 1, holds_issue=True)
    if call.pipe == "M":
        products = math.prod(math.ceil(fields[f"matrix_{axis}"] / FRACTAL) for axis in "mkn")
        return Cost(pipe, constants.MMAD_START_CYCLES + products)
    if call.pipe == "V" and "repeat_times" in fields:
        return _vector_cost(form, pipe)

    target, source = (operand.buffer.scope for operand in call.operands[:2])
    path = constants.paths(chip)["ND" if call.name == "data_move_multi_nd2nz" else source, target]
    route = f"{source}>{target}"
    if "GM" in (source, target):
        gm_operand = int(source == "GM")
        return Cost(pipe, 0, route, form.patterns[gm_operand].size, gm_operand, path)
    size = max(pattern.size for pattern in form.patterns[:2])
    return Cost(
        pipe, path.start + size / path.rate, route, size, latency=constants.VECTOR_RESULT_CYCLES * (call.pipe == "V")
    )


def _vector_cost(form: ResolvedCall, pipe: str) -> Cost:
    call, repeats = form.call, form.fields["repeat_times"]
    name, passes = call.name.replace("vec_reduce_", "vc"), [repeats]
    if name != call.name:  # CANN folds the results of one pass in the next, until one is left
        _, width = footprints.fold_shape(name, size := footprints.element_sizes(call)[0])
        if call.options["in_register"]:
            whole, rest = divmod(repeats, footprints.MAX_REPEATS)
            passes = [footprints.MAX_REPEATS] * whole + [rest] * bool(rest) + [1] * (repeats > footprints.MAX_REPEATS)
        while not call.options["in_register"] and passes[-1] > 1:
            passes.append(math.ceil(passes[-1] * width * size / footprints.REPEAT))
    is_wide = any(operand.dtype.endswith("32") for operand in call.operands)
    per_repeat = constants.REPEAT_CYCLES.get(name, (1, 1))[is_wide]
    latency = constants.SLOW_RESULT_CYCLES.get(name, constants.VECTOR_RESULT_CYCLES)
    cycles = len(passes) * (constants.VECTOR_START_CYCLES + latency) - latency + per_repeat * sum(passes)
    # Except for a lone vcadd, CANN's expansion of vec_reduce_add passes a sum through the Scalar unit.
    waits = call.name == "vec_reduce_add" and (call.options["in_register"] or repeats > 1)
    return Cost(pipe, cycles, latency=latency, holds_issue=waits)


class Packets(NamedTuple):
    distinct: np.ndarray  # counted from the packet that holds the operand's address
    requests: int  # a packet counts once for each burst that touches it


def packets(pattern: Pattern, misalignment: int) -> Packets:
    """Bursts that follow one another without a gap count as one."""
    run, starts = pattern.run, np.array([pattern.start + misalignment])
    for count, stride in reversed(pattern.steps):
        if stride == run and starts.size == 1:
            run *= count
        else:
            starts = np.add.outer(np.arange(count) * stride, starts).ravel()
    first, last = starts // PACKET_BYTES, (starts + run - 1) // PACKET_BYTES
    spread = first[:, None] + np.arange((last - first).max(initial=0) + 1)
    touched = spread[spread <= last[:, None]]
    return Packets(np.unique(touched), touched.size)
