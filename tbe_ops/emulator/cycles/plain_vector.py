"""Stand-alone float16 add and GELU in TIK: the model's yardsticks, never operators. Call these inside `emulate`."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from tbe_ops.emulator.aicore.trace import Trace
from tbe_ops.emulator.cycles.model import ModelledLaunch, built, time_fastest, time_launch
from tbe_ops.emulator.emulation import current, load_impl
from tbe_ops.emulator.tbe.tik.program import TikProgram

LANES = 128  # of one float16 repeat; lengths are padded to it
PER_BLOCK = 16
BUILT_IN_SHARE = 1024  # the fewest values that CANN's Add gives to a core
ADD_PIECE = 12288
GELU_PIECES = (2048, 4096, 8192)  # the last fills 160 of UB's 192 KiB

Stage = Callable[[Any, list[Any], Any], None]  # result, operands, repeats


def time_add(count: int) -> ModelledLaunch:
    return time_launch(Trace(build_add(count)), tensor_bytes(count))


def fastest_gelu(count: int, approximate: str) -> ModelledLaunch:
    return time_fastest(gelu_traces(count, approximate), tensor_bytes(count))


def gelu_traces(count: int, approximate: str) -> Iterator[Trace]:
    """For each piece length and, for short inputs, each number of cores."""
    settings = {(_cores(count, share), piece) for share in (1024, 4096, 16384) for piece in GELU_PIECES}
    if count > 2**24:  # filling the pipeline no longer matters
        settings = {max(settings)}
    return (Trace(build_gelu(count, approximate, *setting)) for setting in sorted(settings))


def build_add(count: int) -> TikProgram:
    def stage(program: Any) -> Stage:
        return lambda result, operands, repeats: program.tik.vadd(LANES, result, *operands, repeats, 1, 1, 1, 8, 8, 8)

    return _build("plain_add", ("a", "b"), count, _cores(count, BUILT_IN_SHARE), ADD_PIECE, stage)


def build_gelu(count: int, approximate: str, cores: int, piece: int) -> TikProgram:
    """With the very instructions of the fused kernel's GELU."""

    def stage(program: Any) -> Stage:
        gelu = load_impl("products.gelu_tik").Gelu(program, approximate, piece)

        def run(result: Any, operands: list[Any], repeats: Any) -> None:
            gelu.apply(operands[0], 2 * repeats)
            program.tik.vconv(LANES // 2, "", result, gelu.values, 2 * repeats, 1, 1, 4, 8)

        return run

    return _build("plain_gelu", ("x",), count, cores, piece, stage)


def _cores(count: int, share: int) -> int:
    chip = current().chip
    return min(math.ceil(count / share), chip.vector_cores if chip.cube_vector_split else chip.ai_cores)


def tensor_bytes(count: int) -> dict[str, int]:
    return dict.fromkeys("abxy", 2 * count)


def _build(
    name: str, inputs: tuple[str, ...], count: int, cores: int, piece: int, make_stage: Callable[[Any], Stage]
) -> TikProgram:
    idioms = load_impl("idioms.program")
    program = idioms.Program(idioms.HostTiling([[(0, 0)]], [[idioms.UNLIMITED, cores]]), [[count]])
    *sources, y = (program.argument(tensor, "float16") for tensor in (*inputs, "y"))
    with program.on_each_core() as core:
        stage = make_stage(program)
        sides = [[program.buffer(f"{tensor}_{side}", "float16", piece) for tensor in (*inputs, "y")] for side in (0, 1)]
        first, total = program.share(math.ceil(count / LANES), core, cores)
        step = piece // LANES
        for index, (*operands, result) in program.in_turn(idioms.ceil_div(total, step), sides):
            repeats = program.minimum(step, total - index * step)
            start, blocks = (first + index * step) * LANES, repeats * (LANES // PER_BLOCK)
            for operand, source in zip(operands, sources, strict=True):
                program.tik.data_move(operand, source[start], 0, 1, blocks, 0, 0)
            stage(result, operands, repeats)
            program.tik.data_move(y[start], result, 0, 1, blocks, 0, 0)
    program.build(name, sources, [y])
    return built(name)
