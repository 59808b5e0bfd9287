"""FusedRope on the cycle model."""

import math
from collections.abc import Sequence

import numpy as np

from tbe_ops.core.binding import Layout
from tbe_ops.emulator.aicore.trace import Trace
from tbe_ops.emulator.cycles.budget import Budget, PastLimitError, check_tensors
from tbe_ops.emulator.cycles.constants import hbm_bytes_per_us
from tbe_ops.emulator.cycles.model import time_launch
from tbe_ops.emulator.cycles.profile import Profile, Profiler, Setting, describe
from tbe_ops.operators.registry import operators

MAX_POSITIONS = 2**24  # they are real data, which the kernel reads


def profile(
    soc: str,
    shape: Sequence[int],
    budget: Budget | None = None,
    *,
    dtype: str,
    mode: str,
    layout: str,
    rotary_dim: int | None,
    positions: bool,
) -> Profile:
    """`shape` is B, S, N, D in either layout. The tables are float32 with one value a pair, as from `rope_tables`."""
    size = dict(zip("BSND", shape, strict=True))
    check_tensors(math.prod(shape) * (4 if dtype == "float32" else 2))
    if positions and size["S"] > MAX_POSITIONS:
        raise PastLimitError(f"of {MAX_POSITIONS:,} positions")
    x = Layout(dtype, tuple(size[axis] for axis in layout))
    table = Layout("float32", (size["S"], max(1, (rotary_dim or size["D"]) // 2)))
    layouts = (x, table, table, Layout("int32", (size["S"],)) if positions else None)
    launchable = operators()["rope"].build(layouts, {"mode": mode, "layout": layout, "rotary_dim": rotary_dim}, soc)
    program = launchable.program

    known = [None, None, None, np.arange(size["S"], dtype="int32")] if positions else None
    tensors = (*program.inputs, *program.outputs)
    sizes = {tensor.name: length for tensor, length in zip(tensors, launchable.tensor_bytes, strict=True)}
    trace = Trace(program, launchable.flowtable, known)
    (budget or Budget()).spend(trace)
    timing = time_launch(trace, sizes)
    least_us = sum(sizes.values()) / hbm_bytes_per_us(program.chip)
    return describe("rope", shape, program, timing, {"bandwidth_utilisation": least_us / timing.microseconds})


PROFILERS = {
    "rope": Profiler(
        "Rotary embedding, with its share of memory bandwidth.",
        "B,S,N,D",
        [
            Setting("dtype", ["float16", "bfloat16", "float32"], "Of x."),
            Setting("mode", ["half", "interleaved"], "How elements are paired."),
            Setting("layout", ["BSND", "BNSD"], "Of x. --shape is B,S,N,D in either."),
            Setting("rotary_dim", int, "How many elements of a head rotate.  [default: D]"),
            Setting("positions", bool, "Pick the tables' rows through a positions tensor."),
        ],
        profile,
        {"bandwidth_utilisation": ("Share of memory bandwidth", "{:.1%}")},
    )
}
