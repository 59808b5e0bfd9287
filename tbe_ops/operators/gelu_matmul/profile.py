"""FusedGeluMatMul on the cycle model: its profile beside the unfused pair, and the search for its tiles."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from tbe_ops.core.errors import ArgumentError
from tbe_ops.emulator.aicore.trace import Trace
from tbe_ops.emulator.cycles import plain_matmul, plain_vector
from tbe_ops.emulator.cycles.costs import FRACTAL
from tbe_ops.emulator.cycles.model import ModelledLaunch, built, time_launch
from tbe_ops.emulator.cycles.profile import Profile, describe
from tbe_ops.emulator.emulation import current, emulate, load_impl
from tbe_ops.emulator.tbe.common.op_context import OpContext
from tbe_ops.emulator.tbe.tik.program import round_up

Tiles = Any  # the NamedTuple of impl/products/tiling.py, which can be imported only inside `emulate`

TRIAL_PANELS = 3  # for each core; a longer product is scaled from that many
FINALISTS = 2  # are timed at full length, beside the default and the end of each climb


class Case(NamedTuple):
    soc: str
    m: int
    k: int
    n: int
    w_format: str = "FRACTAL_NZ"
    transpose_w: bool = False
    approximate: str = "tanh"
    bias: bool = False
    out_dtype: str = "float16"


class Tuning(NamedTuple):
    key: str  # in a tuning file
    tiles: Tiles
    microseconds: float
    default_tiles: Tiles
    default_us: float
    tried: int
    fitting: int


def profile(case: Case) -> Profile:
    """With the tiles that a build would use now, tuned ones included."""
    with _emulating(case) as tiling:
        tiles = tiling.choose_tiles(_problem(case))
        trace, sizes = _launch(case, tiles)
        fused = time_launch(trace, sizes)
        chip = fused.chip
        serial_us = time_launch(trace, sizes, overlap=False).microseconds if chip.cube_vector_split else None
        gelu, matmul = _unfused(case)
    unfused_us = gelu.microseconds + matmul.microseconds
    cube_us = case.m * case.k * case.n / FRACTAL**3 / chip.ai_cores / chip.clock_mhz
    figures = {
        "no_overlap_us": serial_us,
        "unfused_us": unfused_us,
        "unfused_gelu_us": gelu.microseconds,
        "unfused_matmul_us": matmul.microseconds,
        "speedup": unfused_us / fused.microseconds,
        "cube_utilisation": cube_us / fused.microseconds,
        "tiles": tiles._asdict(),
    }
    return describe("gelu_matmul", (case.m, case.k, case.n), trace.program, fused, figures)


def tune(case: Case, on_trial: Callable[[Tiles, float], None] = lambda tiles, microseconds: None) -> Tuning:
    """Climb to the best neighbour until there is none, from the default and from each way of holding the panel."""
    with _emulating(case) as tiling:
        problem, cores = _problem(case), current().chip.ai_cores
        default, fitting = tiling.default_tiles(problem), tiling.candidates(problem)
        estimates: dict[Tiles, float] = {}

        def estimate(tiles: Tiles) -> float:
            if tiles not in estimates:
                scale = max(1, math.ceil(case.m / cores / tiles.panel_rows) / TRIAL_PANELS)
                trial = time_launch(*_launch(case._replace(m=round(case.m / scale)), tiles))
                estimates[tiles] = trial.launch_us + (trial.microseconds - trial.launch_us) * scale
                on_trial(tiles, estimates[tiles])
            return estimates[tiles]

        summits = []
        for uses_ring in sorted({tiles.uses_ring for tiles in fitting}):
            family = [tiles for tiles in fitting if tiles.uses_ring == uses_ring]
            best = min(family, key=lambda tiles: sum(abs(a - b) for a, b in zip(tiles, default, strict=True)))
            while (better := min([best, *_neighbours(best, family)], key=estimate)) != best:
                best = better
            summits.append(best)
        finalists = dict.fromkeys([default, *summits, *sorted(estimates, key=estimate)[:FINALISTS]])
        times = {tiles: time_launch(*_launch(case, tiles)).microseconds for tiles in finalists}
    winner = min(times, key=times.__getitem__)
    return Tuning(problem.key, winner, times[winner], default, times[default], len(estimates), len(fitting))


def _neighbours(tiles: Tiles, family: list[Tiles]) -> list[Tiles]:
    """For each choice, the tilings with the next smaller and the next larger value, and the rest as near as fits."""
    found = []
    for field, value in enumerate(tiles):
        values = sorted({other[field] for other in family})
        place = values.index(value)
        for wanted in values[max(0, place - 1) : place] + values[place + 1 : place + 2]:
            matching = (other for other in family if other[field] == wanted)
            found.append(min(matching, key=lambda other: sum(abs(a - b) for a, b in zip(other, tiles, strict=True))))
    return found


@contextmanager
def _emulating(case: Case) -> Iterator[Any]:
    """Yield impl's tiling module."""
    with emulate(case.soc):
        checks = load_impl("common.checks")
        try:
            checks.check_tik_chip()
            yield load_impl("products.tiling")
        except checks.UnsupportedError as error:
            raise ArgumentError(f"gelu_matmul: {error}") from None


def _problem(case: Case) -> Any:
    return load_impl("products.tiling").Problem(
        soc=current().chip.name,
        x_shape=(-1, case.k),
        columns=case.n,
        is_fractal=case.w_format == "FRACTAL_NZ",
        transpose_w=case.transpose_w,
        approximate=case.approximate,
        bias_dtype="float16" if case.bias else None,
        out_dtype=case.out_dtype,
    )


def _launch(case: Case, tiles: Tiles) -> tuple[Trace, dict[str, int]]:
    """The binary for every M, with the flowtable for this one, and the tensors' sizes."""
    problem = _problem(case)
    with OpContext("dynamic"):
        load_impl("products.kernel").build_kernel(problem, tiles, "fused_gelu_matmul")
    flowtable = load_impl("products.tiling").host_tiling(problem, tiles).flowtable([(case.m, case.k)])
    padding = FRACTAL if case.w_format == "FRACTAL_NZ" else 1
    sizes = {
        "x": 2 * case.m * case.k,
        "w": 2 * round_up(case.k, padding) * round_up(case.n, padding),
        "bias": 2 * case.n,
        "y": (2 if case.out_dtype == "float16" else 4) * case.m * case.n,
    }
    return Trace(built("fused_gelu_matmul"), flowtable), sizes


def _unfused(case: Case) -> tuple[ModelledLaunch, ModelledLaunch]:
    """GELU, then a matmul that finds its result in L2 if that and x fit there together."""
    chip = current().chip
    converts_rows = chip.cube_vector_split and case.k <= plain_matmul.MAX_ROW_PITCH
    product = plain_matmul.Product(case.m, case.k, case.n, x_row_major=converts_rows, out_dtype=case.out_dtype)
    return (
        plain_vector.fastest_gelu(case.m * case.k, case.approximate),
        plain_matmul.fastest(product, x_cached=4 * case.m * case.k <= chip.l2_size),
    )
