"""A TIK kernel for any element-wise formula in float32, on tensors of one shape.

The formula is written once, as calls of its first argument. That is `tbe.dsl` in a compute, and a `Recorder` here.
A tile arrives in one buffer, is worked on in others, and leaves from a third, so transfers overlap the arithmetic.
"""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple, Sequence

from tbe.common import platform

from ..common.checks import TensorInfo, is_dynamic
from .program import (
    FLOAT32_LANES,
    ITEM_BYTES,
    MAX_REPEATS,
    HostTiling,
    Integer,
    Program,
    Tensor,
    ceil_div,
    merge_equal_rows,
    per_block,
)
from .tuning import tuned_tiles

_UB_RESERVE = 4 * 1024  # for the flowtable and the constants
_VALUES_WORTH_A_CORE = 2048


class Value:
    """An input, the result of an instruction, or with `number` a constant."""

    shape = ()

    def __init__(self, number: float | None = None) -> None:
        self.number = number


class Step(NamedTuple):
    instruction: str
    result: Value
    operands: tuple[Value, ...]
    scalars: tuple[float, ...]


class Recorder:
    """The calls of `tbe.dsl` that a formula may make. Each becomes one instruction."""

    def __init__(self) -> None:
        self.steps: list[Step] = []

    def broadcast(self, constant: Any, shape: Sequence[int]) -> Value:
        return Value(constant.value)

    def vabs(self, x: Value) -> Value:
        return self._record("vabs", x)

    def vexp(self, x: Value) -> Value:
        return self._record("vexp", x)

    def vadd(self, x: Value, y: Value) -> Value:
        return self._record("vadd", x, y)

    def vsub(self, x: Value, y: Value) -> Value:
        return self._record("vsub", x, y)

    def vmul(self, x: Value, y: Value) -> Value:
        return self._record("vmul", x, y)

    def vdiv(self, x: Value, y: Value) -> Value:
        return self._record("vdiv", x, y)

    def vadds(self, x: Value, number: float) -> Value:
        return self._record("vadds", x, scalars=(number,))

    def vmuls(self, x: Value, number: float) -> Value:
        return self._record("vmuls", x, scalars=(number,))

    def vmaxs(self, x: Value, number: float) -> Value:
        return self._record("vmax", x, Value(number))  # the 910A has no vmaxs or vmins

    def vmins(self, x: Value, number: float) -> Value:
        return self._record("vmin", x, Value(number))

    def _record(self, instruction: str, *operands: Value, scalars: tuple[float, ...] = ()) -> Value:
        self.steps.append(Step(instruction, Value(), operands, scalars))
        return self.steps[-1].result


class Tiles(NamedTuple):
    repeats: int


class Problem:
    """What a binary is built for. `name` tells the formula from all others, in a tuning file.

    `formula(calls, *inputs)` gives the outputs. An absent input is None, and None makes an output one zero.
    """

    def __init__(
        self,
        name: str,
        formula: Callable[..., Sequence[Value | None]],
        inputs: Mapping[str, TensorInfo | None],
        outputs: Mapping[str, TensorInfo],
    ) -> None:
        given = {key: tensor for key, tensor in inputs.items() if tensor}
        self.first = next(iter(given.values()))
        self.key = f"{name} {platform.get_soc_spec('FULL_SOC_VERSION')} {'='.join(given)}={self.first['dtype']}"
        self.dtypes = {key: tensor["dtype"] for key, tensor in {**given, **outputs}.items()}

        recorder, self.inputs = Recorder(), {key: Value() for key in given}
        self.outputs = dict(zip(outputs, formula(recorder, *map(self.inputs.get, inputs))))
        self.results = {key: value for key, value in self.outputs.items() if value is not None}
        self.steps = recorder.steps
        self.slots = _slots(self.steps, list(self.inputs.values()), list(self.results.values()))
        self.slot_count = max(self.slots.values()) + 1


def candidates(problem: Problem) -> list[Tiles]:
    """All that fit UB, smallest first."""
    moved = sum(ITEM_BYTES[problem.dtypes[name]] for name in [*problem.inputs, *problem.results])
    most = (platform.get_soc_spec("UB_SIZE") - _UB_RESERVE) // (problem.slot_count * 4 + moved) // FLOAT32_LANES
    return [Tiles(repeats) for repeats in range(1, min(most, MAX_REPEATS) + 1)]


def default_tiles(problem: Problem) -> Tiles:
    return candidates(problem)[-1]


def choose_tiles(problem: Problem) -> Tiles:
    return tuned_tiles(problem.key, default_tiles(problem), lambda: candidates(problem))


def host_tiling(problem: Problem, tiles: Tiles) -> HostTiling:
    """The flowtable is [values, cores]."""
    table = [[cores * _VALUES_WORTH_A_CORE, cores] for cores in range(1, platform.get_soc_spec("CORE_NUM") + 1)]
    return HostTiling([[(0, axis) for axis in range(len(problem.first["shape"]))]], merge_equal_rows(table))


def build_elementwise(problem: Problem, kernel_name: str) -> None:
    build_kernel(problem, choose_tiles(problem), kernel_name)


def build_kernel(problem: Problem, tiles: Tiles, kernel_name: str) -> None:
    program = Program(host_tiling(problem, tiles), None if is_dynamic(problem.first) else [problem.first["shape"]])
    tensors = {name: program.argument(name, dtype) for name, dtype in problem.dtypes.items()}
    with program.on_each_core() as core:
        program.store_zeros([tensors[name] for name in problem.outputs if name not in problem.results], core)
        _run(program, _Tile(program, problem, tiles, tensors), core)
    program.build(kernel_name, [tensors[name] for name in problem.inputs], [tensors[name] for name in problem.outputs])


def _run(program: Program, tile: _Tile, core: Integer) -> None:
    """Cores share the whole repeats. The first core also takes the values after those, under a mask."""
    (size,), (cores,) = program.sizes, program.choices
    first, share = program.share(size // FLOAT32_LANES, core, cores)
    with program.tik.if_scope(share > 0):
        count = program.let(ceil_div(share, tile.repeats))
        step, end = program.let(ceil_div(share, count)), program.let(first + share)  # tiles of nearly one size
        tile.load(first, step * FLOAT32_LANES)
        with program.loop(0, count) as index:
            start = program.let(first + index * step)
            repeats = program.minimum(step, end - start)
            tile.widen(FLOAT32_LANES, repeats)
            with program.tik.if_scope(start + step < end):
                tile.load(start + step, program.minimum(step, end - start - step) * FLOAT32_LANES)
            tile.finish(start, FLOAT32_LANES, repeats)
    rest = program.let(size % FLOAT32_LANES)
    with program.tik.if_scope(core == 0), program.tik.if_scope(rest > 0):
        tile.load(size // FLOAT32_LANES, rest)
        tile.widen(rest, 1)
        tile.finish(size // FLOAT32_LANES, rest, 1)


def _slots(steps: Sequence[Step], inputs: Sequence[Value], results: Sequence[Value]) -> dict[Value, int]:
    """A numbered buffer for each value, which is free again after the value's last use."""
    last_use = {value: index for index, step in enumerate(steps) for value in step.operands}
    last_use.update(dict.fromkeys(results, len(steps)))
    slots = {value: slot for slot, value in enumerate(inputs)}
    for index, step in enumerate(steps):
        taken = {slot for value, slot in slots.items() if last_use.get(value, -1) > index}
        slots[step.result] = min(set(range(len(taken) + 1)) - taken)
    return slots


class _Tile:
    """A core's buffers. `start` counts repeats. Transfers take whole blocks, to which CANN rounds every tensor up."""

    def __init__(self, program: Program, problem: Problem, tiles: Tiles, tensors: Mapping[str, Tensor]) -> None:
        self._tik, self._steps, self.repeats = program.tik, problem.steps, tiles.repeats
        length = tiles.repeats * FLOAT32_LANES
        buffers = [program.buffer(f"values_{slot}", "float32", length) for slot in range(problem.slot_count)]
        self._buffers = {value: buffers[slot] for value, slot in problem.slots.items()}
        for value in (value for step in self._steps for value in step.operands if value.number is not None):
            self._buffers[value] = program.buffer(f"constant_{len(self._buffers)}", "float32", FLOAT32_LANES)
            self._tik.vector_dup(FLOAT32_LANES, self._buffers[value], value.number, 1, 1, 8)
        self._inputs, self._outputs = (
            [
                (tensors[name], program.buffer(f"{name}_tile", problem.dtypes[name], length), self._buffers[value])
                for name, value in values.items()
            ]
            for values in (problem.inputs, problem.results)
        )

    def load(self, start: Integer, count: Integer) -> None:
        for gm, loaded, _ in self._inputs:
            self._tik.data_move(loaded, gm[start * FLOAT32_LANES], 0, 1, ceil_div(count, per_block(gm.dtype)), 0, 0)

    def widen(self, mask: Integer, repeats: Integer) -> None:
        """The next tile may load from here on."""
        for _, loaded, wide in self._inputs:
            self._convert(wide, loaded, mask, repeats)

    def finish(self, start: Integer, mask: Integer, repeats: Integer) -> None:
        for instruction, result, operands, scalars in self._steps:
            values = [result, *operands]
            strides = [1] * len(values) + [8 if value.number is None else 0 for value in values]
            getattr(self._tik, instruction)(mask, *map(self._buffers.get, values), *scalars, repeats, *strides)
        for gm, rounded, wide in self._outputs:
            self._convert(rounded, wide, mask, repeats)
            blocks = ceil_div(mask * repeats, per_block(gm.dtype))
            self._tik.data_move(gm[start * FLOAT32_LANES], rounded, 0, 1, blocks, 0, 0)

    def _convert(self, target: Tensor, source: Tensor, mask: Integer, repeats: Integer) -> None:
        strides = [1, 1, *(FLOAT32_LANES // per_block(each.dtype) for each in (target, source))]
        if target.dtype == source.dtype:
            self._tik.vmuls(mask, target, source, 1.0, repeats, *strides)
        else:
            self._tik.vconv(mask, "round" if target.dtype == "bfloat16" else "", target, source, repeats, *strides)
