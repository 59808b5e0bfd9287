"""Float16 add and activations in TIK: the model's yardsticks, never operators. Call these inside `emulate`."""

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

Stage = Callable[[Any, list[Any], Any], None]  # result, operands, repeats


def time_add(count: int) -> ModelledLaunch:
    return time_launch(Trace(build_add(count)), tensor_bytes(count))


def fastest_gelu(count: int, approximate: str) -> ModelledLaunch:
    return time_fastest(
        activation_traces(count, load_impl("products.gelu").GELU_FORMS[approximate]), tensor_bytes(count)
    )


def activation_traces(count: int, activation: str, inputs: tuple[str, ...] = ("x",)) -> Iterator[Trace]:
    """For each piece length and, for short inputs, each number of cores."""
    longest = current().chip.ub_size // (3 * 4 + 2 * 2 * (len(inputs) + 1)) // 1024 * 1024  # that fits UB
    pieces = (2048, 4096, min(8192, longest))
    settings = {(_cores(count, share), piece) for share in (1024, 4096, 16384) for piece in pieces}
    if count > 2**24:  # filling the pipeline no longer matters
        settings = {max(settings)}
    return (Trace(build_activation(count, activation, inputs, *setting)) for setting in sorted(settings))


def build_add(count: int) -> TikProgram:
    def stage(program: Any) -> Stage:
        return lambda result, operands, repeats: program.tik.vadd(LANES, result, *operands, repeats, 1, 1, 1, 8, 8, 8)

    return _build("plain_add", ("a", "b"), count, _cores(count, BUILT_IN_SHARE), ADD_PIECE, stage)


def build_activation(count: int, name: str, inputs: tuple[str, ...], cores: int, piece: int) -> TikProgram:
    """With the very instructions of the stage in front of the fused product."""

    def stage(program: Any) -> Stage:
        activation = load_impl("products.activation").Activation(program, name, piece)

        def run(result: Any, operands: list[Any], repeats: Any) -> None:
            activation.apply(operands, 2 * repeats)
            program.tik.vconv(LANES // 2, "", result, activation.values, 2 * repeats, 1, 1, 4, 8)

        return run

    return _build("plain_activation", inputs, count, cores, piece, stage)


def _cores(count: int, share: int) -> int:
    chip = current().chip
    return min(math.ceil(count / share), chip.vector_cores if chip.cube_vector_split else chip.ai_cores)


def tensor_bytes(count: int) -> dict[str, int]:
    return dict.fromkeys(("a", "b", "x", "gate", "up", "y"), 2 * count)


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
