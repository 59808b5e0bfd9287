"""The norms' TIK kernel on the cycle model, for rows along the last axis."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from tbe_ops.backends.sim.binaries import cann_arguments, chip_form, select_cores
from tbe_ops.core.binding import Layout
from tbe_ops.core.chips import find_chip
from tbe_ops.core.declarations import refusing
from tbe_ops.emulator.aicore.trace import Trace
from tbe_ops.emulator.cycles.budget import Budget, check_tensors
from tbe_ops.emulator.cycles.model import built
from tbe_ops.emulator.cycles.profile import BANDWIDTH, DTYPE, Profile, Profiler, Setting, beside_bandwidth
from tbe_ops.emulator.cycles.search import Tiles, TilingSpace
from tbe_ops.emulator.emulation import emulate, load_impl
from tbe_ops.emulator.tbe.common.op_context import OpContext
from tbe_ops.operators.profiling import TRIAL_VALUES, KernelCall, distinct_tiles
from tbe_ops.operators.registry import operators


def profile(name: str, soc: str, shape: Sequence[int], budget: Budget | None = None, **settings: str) -> Profile:
    """With the tile that a build would use now, a tuned one included."""
    with _emulating(name, soc, shape, **settings) as (tiling, problem):
        tiles = tiling.choose_tiles(problem)
        trace, sizes = _launch(problem, tiles, shape[0])
    return beside_bandwidth(name, shape, trace, sizes, budget, tiles=tiles._asdict())


@contextmanager
def tilings(name: str, soc: str, shape: Sequence[int], **settings: str) -> Iterator[TilingSpace]:
    rows, width = shape
    with _emulating(name, soc, shape, **settings) as (tiling, problem):
        _, cores = tiling.host_tiling(problem).flowtable([shape])
        unit = problem.rows_to_a_block
        trial_rows = min(rows, max(TRIAL_VALUES // width, 4 * cores * unit))  # still several tiles for every core
        share = math.ceil(trial_rows / unit / cores) * unit
        yield TilingSpace(
            problem.key,
            tiling.default_tiles(problem),
            [distinct_tiles(tiling.candidates(problem), share)],
            launch=lambda tiles, scale: _launch(problem, tiles, round(rows / scale)),
            shortening=lambda tiles: rows / trial_rows,
        )


@contextmanager
def _emulating(name: str, soc: str, shape: Sequence[int], dtype: str, weights: str) -> Iterator[tuple[Any, Any]]:
    """Yield impl's tiling module, and the problem of the binary for any number of rows."""
    rows, width = shape
    check_tensors(rows * width * np.dtype(dtype).itemsize)
    operator, chip = operators()[name], find_chip(soc)
    weight = None if weights == "absent" else Layout(dtype if weights == "same" else weights, (width,))
    layouts = [weight if each.optional else Layout(dtype, (rows, width)) for each in operator.declaration.inputs]
    binding = operator.bind_call(layouts, {})
    form, arguments = chip_form(
        operator.declaration, cann_arguments(operator.declaration, layouts, binding, chip, dynamic=True), chip
    )
    with emulate(chip), refusing(f"{name}: "):
        select_cores(form, chip)
        *tensors, axes, epsilon, centre = arguments
        yield load_impl("norms.tiling"), load_impl("norms.rows").problem_of(form, tensors, axes, epsilon, centre)


def _launch(problem: Any, tiles: Tiles, rows: int) -> tuple[Trace, dict[str, int]]:
    with OpContext("dynamic"):
        load_impl("norms.kernel").build_kernel(problem, tiles, "norm")
    program = built("norm")
    sizes = {
        tensor.name: (1 if tensor.name in ("gamma", "beta") else rows) * problem.width * np.dtype(tensor.dtype).itemsize
        for tensor in (*program.inputs, *program.outputs)
    }
    return Trace(program, load_impl("norms.tiling").host_tiling(problem).flowtable([(rows, problem.width)])), sizes


def _gradient_call(
    soc: str, shape: Sequence[int], dtype: str, norm: str, weights: str, dsum: bool, frozen: bool, parts: int | None
) -> KernelCall:
    rows, chip, centre = Layout(dtype, tuple(shape)), find_chip(soc), norm == "layer"
    cores = chip.vector_cores if chip.cube_vector_split else chip.ai_cores
    runs = cores if parts is None else parts
    inputs = [rows, rows, Layout(dtype if weights == "same" else weights, (shape[1],)), rows if dsum else None]
    options = {"centre": centre, "with_dgamma": not frozen, "with_dbeta": centre and not frozen, "parts": runs}

    def share(rows: int, cores: int) -> int:
        unit: int = load_impl("declarations.norms").PART_ROWS
        return math.ceil(rows / (cores if frozen else runs) / unit) * unit

    return KernelCall("norm_grad", "norms.gradient_kernel", soc, inputs, options, share)


PROFILERS = {
    name: Profiler(
        f"{title} over the last axis, with its share of memory bandwidth.",
        "ROWS,WIDTH",
        [
            DTYPE,
            Setting("weights", ["same", "float32", "absent"], "The dtype of gamma and beta; same is that of x."),
        ],
        partial(profile, name),
        BANDWIDTH,
        partial(tilings, name),
        f"The tile that is fastest for {title} at these rows. It serves any number.",
    )
    for name, title in (
        ("add_layer_norm", "Add + LayerNorm"),
        ("add_rms_norm", "Add + RMSNorm"),
        ("layer_norm", "LayerNorm"),
        ("rms_norm", "RMSNorm"),
    )
}
PROFILERS["norm_grad"] = Profiler(
    "A norm's backward pass, with its share of memory bandwidth.",
    "ROWS,WIDTH",
    [
        DTYPE,
        Setting("norm", ["layer", "rms"], "Whose gradients they are."),
        Setting("weights", ["same", "float32"], "The dtype of gamma; same is that of x."),
        Setting("dsum", bool, "For an add form, whose sum has a gradient too."),
        Setting("frozen", bool, "Compute neither dgamma nor dbeta."),
        Setting("parts", int, "Runs of rows, each with a sum for dgamma.  [default: one for each core]"),
    ],
    lambda **call: _gradient_call(**call).profile(),
    BANDWIDTH,
    lambda **call: _gradient_call(**call).tilings(),
    "The tile that is fastest for a norm's backward pass at these rows. It serves any number.",
)
