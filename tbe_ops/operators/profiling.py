"""`profile` and `tune` for a Vector kernel that streams its tensors through UB, a tile at a time."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from tbe_ops.backends.sim.binaries import cann_arguments, select_cores
from tbe_ops.core.binding import Layout
from tbe_ops.core.chips import find_chip
from tbe_ops.core.declarations import refusing
from tbe_ops.emulator.aicore.trace import Trace
from tbe_ops.emulator.cycles.budget import Budget, check_tensors
from tbe_ops.emulator.cycles.model import built
from tbe_ops.emulator.cycles.profile import Profile, beside_bandwidth
from tbe_ops.emulator.cycles.search import Tiles, TilingSpace
from tbe_ops.emulator.emulation import emulate, load_impl
from tbe_ops.emulator.tbe.common.op_context import OpContext
from tbe_ops.operators.registry import packaged_operators

TRIAL_VALUES = 2**25  # a longer input is scaled from about that many


def distinct_tiles(candidates: Sequence[Tiles], share: int) -> list[Tiles]:
    """Of those that cut a core's `share` into equally many tiles, the lowest. A tile's first field is its height.

    The others take about the same time, so a climb would stop among them.
    """
    return list({(math.ceil(share / each[0]), *each[1:]): each for each in reversed(candidates)}.values())


class KernelCall(NamedTuple):
    """The operator's file in impl/ has `problem_of`. `kernel` names the module there that tiles and builds it."""

    operator: str
    kernel: str
    soc: str
    inputs: Sequence[Layout | None]
    options: Mapping[str, Any]
    share: Callable[[int, int], int]  # the height of a core's work, from the flowtable

    def profile(self, budget: Budget | None = None) -> Profile:
        """With the tile that a build would use now, a tuned one included."""
        with self._emulating() as (kernel, problem):
            tiles = kernel.choose_tiles(problem)
            trace, sizes = self._launch(kernel, problem, tiles)
        return beside_bandwidth(self.operator, self._shape, trace, sizes, budget, tiles=tiles._asdict())

    @contextmanager
    def tilings(self) -> Iterator[TilingSpace]:
        """For a first input of shape [rows, width]."""
        rows, width = self._shape
        trial_rows = min(rows, max(TRIAL_VALUES // width, 1024))
        with self._emulating() as (kernel, problem):
            default = kernel.default_tiles(problem)
            share = self.share(*kernel.host_tiling(problem, default).flowtable([(trial_rows, width)]))
            yield TilingSpace(
                problem.key,
                default,
                [distinct_tiles(kernel.candidates(problem), share)],
                launch=lambda tiles, scale: self._with_rows(round(rows / scale))._launch(kernel, problem, tiles),
                shortening=lambda tiles: rows / trial_rows,
            )

    @property
    def _shape(self) -> tuple[int, ...]:
        return next(filter(None, self.inputs)).shape

    def _with_rows(self, rows: int) -> "KernelCall":
        shape = rows, self._shape[1]
        inputs = [Layout(each.dtype, shape) if each and each.shape == self._shape else each for each in self.inputs]
        return self._replace(inputs=inputs)

    @contextmanager
    def _emulating(self) -> Iterator[tuple[Any, Any]]:
        """Yield the kernel's module, and the problem of the binary for any length."""
        check_tensors(*map(_bytes, filter(None, self.inputs)))
        operator, chip = packaged_operators()[self.operator], find_chip(self.soc)
        binding = operator.bind_call(self.inputs, self.options)
        arguments = cann_arguments(operator.declaration, self.inputs, binding, chip, dynamic=True)
        with emulate(chip), refusing(f"{self.operator}: "):
            select_cores(operator.declaration, chip)
            yield load_impl(self.kernel), load_impl(operator.declaration.stem).problem_of(*arguments)

    def _launch(self, kernel: Any, problem: Any, tiles: Tiles) -> tuple[Trace, dict[str, int]]:
        with OpContext("dynamic"):
            kernel.build_kernel(problem, tiles, self.operator)
        program = built(self.operator)
        outputs = packaged_operators()[self.operator].bind_call(self.inputs, self.options).outputs
        names = (tensor.name for tensor in (*program.inputs, *program.outputs))
        sizes = dict(zip(names, map(_bytes, filter(None, (*self.inputs, *outputs))), strict=True))
        return Trace(program, kernel.host_tiling(problem, tiles).flowtable([self._shape])), sizes


def _bytes(layout: Layout) -> int:
    return math.prod(layout.shape) * np.dtype(layout.dtype).itemsize
