"""FusedGeluMatMul on the cycle model: its profile beside the unfused pair, and the search for its tiles."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from tbe_ops.core.errors import ArgumentError
from tbe_ops.emulator.aicore.trace import Trace
from tbe_ops.emulator.cycles import plain_matmul, plain_vector
from tbe_ops.emulator.cycles.budget import Budget, check_tensors
from tbe_ops.emulator.cycles.costs import FRACTAL
from tbe_ops.emulator.cycles.model import ModelledLaunch, built, time_fastest, time_launch
from tbe_ops.emulator.cycles.profile import Profile, Profiler, Setting, describe
from tbe_ops.emulator.cycles.search import Tiles, TilingSpace
from tbe_ops.emulator.emulation import current, emulate, load_impl
from tbe_ops.emulator.tbe.common.op_context import OpContext
from tbe_ops.emulator.tbe.tik.program import round_up

TRIAL_PANELS = 3  # for each core; a longer product is scaled from that many


class ProductCall(NamedTuple):
    soc: str
    m: int
    k: int
    n: int
    w_format: str
    transpose_w: bool
    approximate: str
    bias: bool
    out_dtype: str


def profile(soc: str, shape: tuple[int, int, int], **settings: Any) -> Profile:
    """With the tiles that a build would use now, tuned ones included."""
    call, budget = ProductCall(soc, *shape, **settings), Budget()
    with _emulating(call) as tiling:
        tiles = tiling.choose_tiles(_problem(call))
        trace, sizes = _launch(call, tiles)
        chip = current().chip
        budget.spend(trace, times=2 if chip.cube_vector_split else 1)
        gelu, matmul = _unfused(call, budget)
        fused = time_launch(trace, sizes)
        serial_us = time_launch(trace, sizes, overlap=False).microseconds if chip.cube_vector_split else None
    unfused_us = gelu.microseconds + matmul.microseconds
    cube_us = call.m * call.k * call.n / FRACTAL**3 / chip.ai_cores / chip.clock_mhz
    figures = {
        "no_overlap_us": serial_us,
        "unfused_us": unfused_us,
        "unfused_gelu_us": gelu.microseconds,
        "unfused_matmul_us": matmul.microseconds,
        "speedup": unfused_us / fused.microseconds,
        "cube_utilisation": cube_us / fused.microseconds,
        "tiles": tiles._asdict(),
    }
    return describe("gelu_matmul", shape, trace.program, fused, figures)


@contextmanager
def tilings(soc: str, shape: tuple[int, int, int], **settings: Any) -> Iterator[TilingSpace]:
    """One family for each way of holding the panel."""
    call = ProductCall(soc, *shape, **settings)
    with _emulating(call) as tiling:
        problem, cores = _problem(call), current().chip.ai_cores
        fitting = tiling.candidates(problem)
        ways = sorted({tiles.uses_ring for tiles in fitting})
        yield TilingSpace(
            problem.key,
            tiling.default_tiles(problem),
            [[tiles for tiles in fitting if tiles.uses_ring == way] for way in ways],
            launch=lambda tiles, scale: _launch(call._replace(m=round(call.m / scale)), tiles),
            shortening=lambda tiles: max(1, math.ceil(call.m / cores / tiles.panel_rows) / TRIAL_PANELS),
        )


@contextmanager
def _emulating(call: ProductCall) -> Iterator[Any]:
    """Yield impl's tiling module."""
    check_tensors(2 * call.m * call.k, 2 * call.k * call.n, 2 * call.m * call.n)
    with emulate(call.soc):
        checks = load_impl("common.checks")
        try:
            checks.check_tik_chip()
            yield load_impl("products.tiling")
        except checks.UnsupportedError as error:
            raise ArgumentError(f"gelu_matmul: {error}") from None


def _problem(call: ProductCall) -> Any:
    return load_impl("products.tiling").Problem(
        soc=current().chip.name,
        x_shape=(-1, call.k),
        columns=call.n,
        is_fractal=call.w_format == "FRACTAL_NZ",
        transpose_w=call.transpose_w,
        approximate=call.approximate,
        bias_dtype="float16" if call.bias else None,
        out_dtype=call.out_dtype,
    )


def _launch(call: ProductCall, tiles: Tiles) -> tuple[Trace, dict[str, int]]:
    """The binary for every M, with the flowtable for this one, and the tensors' sizes."""
    problem = _problem(call)
    with OpContext("dynamic"):
        load_impl("products.kernel").build_kernel(problem, tiles, "fused_gelu_matmul")
    flowtable = load_impl("products.tiling").host_tiling(problem, tiles).flowtable([(call.m, call.k)])
    padding = FRACTAL if call.w_format == "FRACTAL_NZ" else 1
    sizes = {
        "x": 2 * call.m * call.k,
        "w": 2 * round_up(call.k, padding) * round_up(call.n, padding),
        "bias": 2 * call.n,
        "y": (2 if call.out_dtype == "float16" else 4) * call.m * call.n,
    }
    return Trace(built("fused_gelu_matmul"), flowtable), sizes


def _unfused(call: ProductCall, budget: Budget) -> tuple[ModelledLaunch, ModelledLaunch]:
    """GELU, then a matmul that finds its result in L2 if that and x fit there together."""
    chip = current().chip
    converts_rows = chip.cube_vector_split and call.k <= plain_matmul.MAX_ROW_PITCH
    product = plain_matmul.Product(call.m, call.k, call.n, x_row_major=converts_rows, out_dtype=call.out_dtype)
    gelus, matmuls = (
        list(plain_vector.gelu_traces(call.m * call.k, call.approximate)),
        list(plain_matmul.traces(product)),
    )
    for trace in (*gelus, *matmuls):
        budget.spend(trace)
    return (
        time_fastest(gelus, plain_vector.tensor_bytes(call.m * call.k)),
        time_fastest(matmuls, {}, cached=["x"] * (4 * call.m * call.k <= chip.l2_size)),
    )


PROFILERS = {
    "gelu_matmul": Profiler(
        "GELU(x) · w, beside a GELU kernel followed by a matmul kernel.",
        "M,K,N",
        [
            Setting("w_format", ["FRACTAL_NZ", "ND"], "ATC converts a constant weight to FRACTAL_NZ beforehand."),
            Setting("transpose_w", bool, "w is [N, K]."),
            Setting("approximate", ["tanh", "none"], "The form of GELU; none is erf."),
            Setting("bias", bool, "Add a bias."),
            Setting("out_dtype", ["float16", "float32"], "The result's dtype."),
        ],
        profile,
        {
            "no_overlap_us": ("  if CANN does not overlap the cube and vector cores", "{:,.1f} µs"),
            "unfused_us": ("Unfused pair", "{:,.1f} µs"),
            "unfused_gelu_us": ("  GELU", "{:,.1f} µs"),
            "unfused_matmul_us": ("  matmul", "{:,.1f} µs"),
            "speedup": ("Speed-up over the pair", "{:.3f}×"),
            "cube_utilisation": ("Cube utilisation", "{:.1%}"),
        },
        tilings,
        "The tiles that are fastest at this M. A kernel built with them serves every M.",
    )
}
