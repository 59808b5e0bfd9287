"""FusedRope on the cycle model."""

from collections.abc import Sequence

import numpy as np

from tbe_ops.core.binding import Layout
from tbe_ops.emulator.aicore.trace import Trace
from tbe_ops.emulator.cycles.constants import hbm_bytes_per_us
from tbe_ops.emulator.cycles.model import time_launch
from tbe_ops.emulator.cycles.profile import Profile, describe
from tbe_ops.operators.registry import operators


def profile(
    soc: str,
    shape: Sequence[int],
    *,
    dtype: str = "float16",
    mode: str = "half",
    layout: str = "BSND",
    rotary_dim: int | None = None,
    positions: bool = False,
) -> Profile:
    """`shape` is B, S, N, D in either layout. The tables are float32 with one value a pair, as from `rope_tables`."""
    size = dict(zip("BSND", shape, strict=True))
    x = Layout(dtype, tuple(size[axis] for axis in layout))
    table = Layout("float32", (size["S"], max(1, (rotary_dim or size["D"]) // 2)))
    layouts = (x, table, table, Layout("int32", (size["S"],)) if positions else None)
    launchable = operators()["rope"].build(layouts, {"mode": mode, "layout": layout, "rotary_dim": rotary_dim}, soc)
    program = launchable.program

    known = [None, None, None, np.arange(size["S"], dtype="int32")] if positions else None
    tensors = (*program.inputs, *program.outputs)
    sizes = {tensor.name: length for tensor, length in zip(tensors, launchable.tensor_bytes, strict=True)}
    timing = time_launch(Trace(program, launchable.flowtable, known), sizes)
    least_us = sum(sizes.values()) / hbm_bytes_per_us(program.chip)
    return describe("rope", shape, program, timing, {"bandwidth_utilisation": least_us / timing.microseconds})
