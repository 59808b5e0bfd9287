"""FusedRope on the cycle model."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tbe_ops.backends.sim.binaries import cann_arguments, select_cores
from tbe_ops.core.binding import Layout
from tbe_ops.core.chips import find_chip
from tbe_ops.core.declarations import refusing
from tbe_ops.emulator.aicore.trace import Trace
from tbe_ops.emulator.cycles.budget import Budget, PastLimitError, check_tensors
from tbe_ops.emulator.cycles.model import built
from tbe_ops.emulator.cycles.profile import BANDWIDTH, DTYPE, Profile, Profiler, Setting, beside_bandwidth
from tbe_ops.emulator.cycles.search import Tiles, TilingSpace
from tbe_ops.emulator.emulation import emulate, load_impl
from tbe_ops.emulator.tbe.common.op_context import OpContext
from tbe_ops.operators.registry import operators

MAX_POSITIONS = 2**24  # they are real data, which the kernel reads

Launch = Callable[[Tiles], tuple[Trace, dict[str, int]]]  # with the tensors' sizes in bytes


def profile(soc: str, shape: Sequence[int], budget: Budget | None = None, **settings: Any) -> Profile:
    """With the tiles that a build would use now, tuned ones included."""
    with _emulating(soc, shape, **settings) as (tiling, problem, launch):
        tiles = tiling.choose_tiles(problem)
        trace, sizes = launch(tiles)
    return beside_bandwidth("rope", shape, trace, sizes, budget, tiles=tiles._asdict())


@contextmanager
def tilings(soc: str, shape: Sequence[int], **settings: Any) -> Iterator[TilingSpace]:
    """Trials are not shortened, since the size of a tile depends on that of x."""
    with _emulating(soc, shape, **settings) as (tiling, problem, launch):
        default, fitting = tiling.default_tiles(problem), tiling.candidates(problem)
        yield TilingSpace(problem.key, default, [fitting], lambda tiles, _: launch(tiles), shortening=lambda tiles: 1)


@contextmanager
def _emulating(
    soc: str, shape: Sequence[int], *, dtype: str, mode: str, layout: str, rotary_dim: int | None, positions: bool
) -> Iterator[tuple[Any, Any, Launch]]:
    """Yield impl's tiling module, the problem of the binary for any length, and how to launch it.

    `shape` is B, S, N, D in either layout. The tables are float32 with one value a pair, as from `rope_tables`.
    """
    size = dict(zip("BSND", shape, strict=True))
    check_tensors(math.prod(shape) * (4 if dtype == "float32" else 2))
    if positions and size["S"] > MAX_POSITIONS:
        raise PastLimitError(f"of {MAX_POSITIONS:,} positions")
    x = Layout(dtype, tuple(size[axis] for axis in layout))
    table = Layout("float32", (size["S"], max(1, (rotary_dim or size["D"]) // 2)))
    inputs = {"x": x, "cos": table, "sin": table, "positions": Layout("int32", (size["S"],)) if positions else None}
    layouts, operator, chip = list(inputs.values()), operators()["rope"], find_chip(soc)
    binding = operator.bind_call(layouts, {"mode": mode, "layout": layout, "rotary_dim": rotary_dim})
    arguments = cann_arguments(operator.declaration, layouts, binding, chip, dynamic=True)
    tensors = {name: each for name, each in {**inputs, "y": x}.items() if each}
    sizes = {name: math.prod(each.shape) * np.dtype(each.dtype).itemsize for name, each in tensors.items()}
    known = [None, None, None, np.arange(size["S"], dtype="int32")] if positions else None

    def launch(tiles: Tiles) -> tuple[Trace, dict[str, int]]:
        with OpContext("dynamic"):
            load_impl("rope.kernel").build_kernel(problem, tiles, "rope")
        flowtable = tiling.host_tiling(problem, tiles).flowtable([each.shape if each else () for each in layouts])
        return Trace(built("rope"), flowtable, known), sizes

    with emulate(chip), refusing("rope: "):
        select_cores(operator.declaration, chip)
        tiling, problem = load_impl("rope.tiling"), load_impl("fused_rope").problem_of(*arguments)
        yield tiling, problem, launch


PROFILERS = {
    "rope": Profiler(
        "Rotary embedding, with its share of memory bandwidth.",
        "B,S,N,D",
        [
            DTYPE,
            Setting("mode", ["half", "interleaved"], "How elements are paired."),
            Setting("layout", ["BSND", "BNSD"], "Of x. --shape is B,S,N,D in either."),
            Setting("rotary_dim", int, "How many elements of a head rotate.  [default: D]"),
            Setting("positions", bool, "Pick the tables' rows through a positions tensor."),
        ],
        profile,
        BANDWIDTH,
        tilings,
        "The tiles that are fastest at this shape. A kernel built with them serves every B, S and N.",
    )
}
