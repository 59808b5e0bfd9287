"""For each instruction, the bytes of each operand that its fields make it touch."""

import numpy as np

from tbe_ops.emulator.tbe.tik.arithmetic import DTYPES
from tbe_ops.emulator.tbe.tik.program import BLOCK, CMPMASK, Call, Fields, Pattern, round_up
from tbe_ops.emulator.tbe.tik.trap import Trap

SIDE = 16  # rows of a fractal
TILE = SIDE * SIDE  # elements of an L0C fractal
FRACTAL = SIDE * BLOCK  # bytes of an L0A or L0B fractal
BLOCKS_PER_REPEAT = 8
MAX_REPEATS = 255
REPEAT = BLOCKS_PER_REPEAT * BLOCK  # bytes that a vector instruction takes at a time

Patterns = tuple[Pattern, ...]


def _runs(run: int, *steps: tuple[int, int], start: int = 0) -> Pattern:
    if run == 0 or any(count == 0 for count, _ in steps):
        return Pattern(0, 0, 0, steps)
    return Pattern(start, start + run + sum((count - 1) * stride for count, stride in steps), run, steps)


def _bursts(count: int, length: int, gap: int) -> Pattern:
    return _runs(length, (count, length + gap))


def element_sizes(call: Call) -> list[int]:
    return [DTYPES[operand.dtype].itemsize for operand in call.operands]


def element(call: Call, fields: Fields) -> Patterns:
    return tuple(_runs(size) for size in element_sizes(call))


def data_move(call: Call, fields: Fields) -> Patterns:
    gaps = fields["dst_stride"], fields["src_stride"]
    return tuple(_bursts(fields["nburst"], fields["burst"] * BLOCK, gap * BLOCK) for gap in gaps)


def data_move_pad(call: Call, fields: Fields) -> Patterns:
    count, burst, size = fields["nburst"], fields["burst"], element_sizes(call)[0]
    if burst % size:
        raise Trap("field", f"a burst of {burst} bytes is no whole number of {call.operands[0].dtype}", call.location)
    in_ub = round_up(burst + (fields["left_padding"] + fields["right_padding"]) * size, BLOCK)
    if call.operands[0].buffer.scope == "UB":
        return _bursts(count, in_ub, fields["dst_gap"] * BLOCK), _bursts(count, burst, fields["src_gap"])
    return _bursts(count, burst, fields["dst_gap"]), _bursts(count, in_ub, fields["src_gap"] * BLOCK)


def nd_to_nz(call: Call, fields: Fields) -> Patterns:
    size, matrices, rows = element_sizes(call)[0], fields["nd_num"], fields["nd_n"]
    width = fields["nd_d"] * size
    steps = (
        (matrices, fields["dst_nd_stride"] * size),
        (rows, fields["dst_n_stride"] * BLOCK),
        (-(-width // BLOCK), fields["dst_c0_stride"] * BLOCK),
    )
    reach = BLOCK
    for count, stride in sorted(steps, key=lambda step: step[1]):
        if count > 1 and stride < reach:
            raise Trap("overlap", "the strides of data_move_multi_nd2nz make it write a block twice", call.location)
        reach += (count - 1) * stride
    source = _runs(width, (matrices, fields["src_nd_stride"] * size), (rows, fields["src_n_stride"] * size))
    return _runs(BLOCK, *steps), source


def tensor_mov(call: Call, fields: Fields) -> Patterns:
    patterns = []
    for operand, size, gap in zip(call.operands, element_sizes(call), ("dst_stride", "src_stride"), strict=True):
        unit = TILE * size if operand.buffer.scope == "L0C" else BLOCK
        patterns.append(_bursts(fields["nburst"], fields["burst_len"] * TILE * size, fields[gap] * unit))
    return tuple(patterns)


def load2d(call: Call, fields: Fields) -> Patterns:
    count = fields["repeat_times"]
    source = _runs(FRACTAL, (count, fields["src_stride"] * FRACTAL), start=fields["start_index"] * FRACTAL)
    return _bursts(count, FRACTAL, fields["dst_gap"] * FRACTAL), source


def mmad(call: Call, fields: Fields) -> Patterns:
    m, k, n = fields["matrix_m"], fields["matrix_k"], fields["matrix_n"]
    if not (m and k and n):
        return (_runs(0),) * 3
    result_size, size, _ = element_sizes(call)
    rows, depth, columns = round_up(m, SIDE), round_up(k * size, BLOCK), round_up(n, SIDE)
    # With one row the Cube reads A as a plain vector.
    return _runs(rows * columns * result_size), _runs((1 if m == 1 else rows) * depth), _runs(columns * depth)


def fixpipe(call: Call, fields: Fields) -> Patterns:
    target, source = element_sizes(call)
    rows, rest = divmod(fields["burst_len"] * BLOCK, SIDE * source)
    if rest:
        raise Trap("field", f"fixpipe's burst_len {fields['burst_len']} is no whole number of rows", call.location)
    count, pitch = fields["cburst_num"], (round_up(rows, SIDE) * SIDE + fields["src_stride"] * TILE) * source
    return _bursts(count, rows * SIDE * target, fields["dst_stride"] * BLOCK), _runs(
        rows * SIDE * source, (count, pitch)
    )


def active_lanes(call: Call, fields: Fields) -> np.ndarray:
    if "mask" in fields:
        return np.arange(fields["mask"])
    bits = fields["mask_high"] << 64 | fields["mask_low"]
    if not bits:
        raise Trap("field", f"both words of {call.name}'s mask are 0", call.location)
    return np.array([lane for lane in range(bits.bit_length()) if bits >> lane & 1])


def fold_shape(name: str, size: int) -> tuple[int, int]:
    """How many lanes of `size` bytes a reduction folds together, and how many elements it writes for them."""
    if name == "vcpadd":
        return 2, 1
    if name.startswith("vcg"):
        return BLOCK // size, 1
    return REPEAT // size, 2 if name in ("vcmax", "vcmin") else 1


def _work_length(call: Call, repeats: int) -> int:
    if call.options["in_register"]:
        return -(-repeats // MAX_REPEATS)
    return repeats if call.name == "vec_reduce_add" else 2 * repeats


def _lane_layout(call: Call, fields: Fields, index: int) -> tuple[np.ndarray, int]:
    """The offset of each element that a repeat touches in one operand, and the distance between repeats."""
    role, sizes, active = call.options["roles"][index], element_sizes(call), active_lanes(call, fields)
    size = sizes[index]
    match role:
        case "results":  # of a reduction; a group of lanes that is wholly masked gives none
            group, width = fold_shape(call.name, size)
            elements = np.add.outer(np.unique(active // group) * width, np.arange(width)).ravel()
            return elements * size, fields["dst_rep_stride"] * (REPEAT // group * width)
        case "bits":  # one for each lane, as bytes
            return np.unique(active // 8), 0 if call.operands[index].buffer is CMPMASK else REPEAT // max(sizes) // 8
        case "seeds":  # one for each block
            return np.arange(BLOCKS_PER_REPEAT) * size, BLOCKS_PER_REPEAT * size
        case "total":
            return np.zeros(1, int), 0
        case "work":
            return np.arange(_work_length(call, fields["repeat_times"])) * size, 0
        case "register":
            return np.arange(CMPMASK.size), 0
    blocks, within = np.divmod(active * size, BLOCK)
    return blocks * fields[f"{role}_blk_stride"] * BLOCK + within, fields[f"{role}_rep_stride"] * BLOCK


def lane_offsets(call: Call, fields: Fields, index: int) -> np.ndarray:
    """[repeat, active lane] -> byte offset, for one operand of a vector instruction."""
    lanes, stride = _lane_layout(call, fields, index)
    return np.arange(fields["repeat_times"])[:, None] * stride + lanes


def vector(call: Call, fields: Fields) -> Patterns:
    patterns, repeats = [], fields["repeat_times"]
    for index, (role, size) in enumerate(zip(call.options["roles"], element_sizes(call), strict=True)):
        lanes, stride = _lane_layout(call, fields, index)
        if index == 0 and len(set(lanes.tolist())) < len(lanes):
            raise Trap("overlap", f"a block stride of 0 makes {call.name} write one block many times", call.location)
        start, reach = int(lanes.min()), int(lanes.max()) + size
        if (block_stride := fields.get(f"{role}_blk_stride")) is None:
            patterns.append(_runs(reach - start, (repeats, stride), start=start))
        else:
            steps = (repeats, stride), (len(set((lanes // BLOCK).tolist())), block_stride * BLOCK)
            patterns.append(Pattern(start, (repeats - 1) * stride + reach, BLOCK, steps) if repeats else _runs(0))
    return tuple(patterns)


def cmpmask(call: Call, fields: Fields) -> Patterns:
    return _runs(CMPMASK.size), _runs(CMPMASK.size)


def vnchwconv(call: Call, fields: Fields) -> Patterns:
    strides = [fields["dst_rep_stride"]] * SIDE + [fields["src_rep_stride"]] * SIDE
    return tuple(_runs(BLOCK, (fields["repeat_times"], stride * BLOCK)) for stride in strides)


def vtranspose(call: Call, fields: Fields) -> Patterns:
    return _runs(FRACTAL), _runs(FRACTAL)
