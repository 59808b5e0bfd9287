"""The products on the cycle model: their profile beside the unfused pair, and the search for their tiles."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

from tbe_ops.core.binding import Layout
from tbe_ops.core.errors import ArgumentError
from tbe_ops.emulator.aicore.trace import Trace
from tbe_ops.emulator.cycles import plain_matmul, plain_vector
from tbe_ops.emulator.cycles.budget import Budget, check_tensors
from tbe_ops.emulator.cycles.costs import FRACTAL
from tbe_ops.emulator.cycles.model import ModelledLaunch, built, time_fastest, time_launch
from tbe_ops.emulator.cycles.profile import BANDWIDTH, DTYPE, Profile, Profiler, Setting, describe
from tbe_ops.emulator.cycles.search import Tiles, TilingSpace
from tbe_ops.emulator.emulation import current, emulate, load_impl
from tbe_ops.emulator.tbe.common.op_context import OpContext
from tbe_ops.emulator.tbe.tik.program import TikProgram, round_up
from tbe_ops.operators.profiling import KernelCall

TRIAL_PANELS = 3  # for each core; a longer product is scaled from that many
_LARGE_WEIGHT = 2**25  # values. Beyond, one panel fewer is followed
_TRIAL_DEPTH = 1152  # of K, at which the tilings of a large matmul are ranked; every split of K divides it


class ProductCall(NamedTuple):
    operator: str
    soc: str
    m: int
    k: int
    n: int
    w_format: str = "FRACTAL_NZ"
    transpose_w: bool = False
    approximate: str = "tanh"  # of gelu_matmul
    activation: str = "silu"  # of gated_matmul
    bias: bool = False
    out_dtype: str = "float16"

    @property
    def is_gated(self) -> bool:
        return self.operator == "gated_matmul"

    @property
    def stage_key(self) -> str:
        return "unfused_activation_us" if self.is_gated else "unfused_gelu_us"


def fused_and_unfused_us(call: ProductCall, budget: Budget | None = None) -> tuple[float, float]:
    """Modelled. Rows beyond a few panels for each core are not followed, but scaled."""
    budget = budget or Budget()
    fused = fused_us(call, budget)
    short, _, scale = _shortened(call)
    with _emulating(short):
        return fused, sum(_scaled(each, scale) for each in _unfused(short, budget, is_sparing=True))


def fused_us(call: ProductCall, budget: Budget, *, overlap: bool = True) -> float:
    short, tiles, scale = _shortened(call)
    with _emulating(short):
        trace, sizes = _launch(short, tiles, split_as=call.m)
    budget.spend(trace)
    return _scaled(time_launch(trace, sizes, overlap=overlap), scale)


def _shortened(call: ProductCall) -> tuple[ProductCall, Tiles, float]:
    with _emulating(call._replace(m=1)) as tiling:
        tiles = tiling.choose_tiles(_problem(call))
        scale = _shortening(call, tiles, TRIAL_PANELS - (call.k * call.n > _LARGE_WEIGHT))
    return call._replace(m=round(call.m / scale)), tiles, scale


def _scaled(launch: ModelledLaunch, scale: float) -> float:
    return launch.launch_us + (launch.microseconds - launch.launch_us) * scale


def profile(operator: str, soc: str, shape: tuple[int, int, int], **settings: Any) -> Profile:
    """With the tiles that a build would use now, tuned ones included."""
    call, budget = ProductCall(operator, soc, *shape, **settings), Budget()
    with _emulating(call) as tiling:
        tiles = tiling.choose_tiles(_problem(call))
        trace, sizes = _launch(call, tiles)
        chip = current().chip
        budget.spend(trace, times=2 if chip.cube_vector_split else 1)
        stage, matmul = _unfused(call, budget)
        fused = time_launch(trace, sizes)
        serial_us = time_launch(trace, sizes, overlap=False).microseconds if chip.cube_vector_split else None
    unfused_us = stage.microseconds + matmul.microseconds
    cube_us = call.m * call.k * call.n / FRACTAL**3 / chip.ai_cores / chip.clock_mhz
    figures = {
        "no_overlap_us": serial_us,
        "unfused_us": unfused_us,
        call.stage_key: stage.microseconds,
        "unfused_matmul_us": matmul.microseconds,
        "speedup": unfused_us / fused.microseconds,
        "cube_utilisation": cube_us / fused.microseconds,
        "tiles": tiles._asdict(),
    }
    return describe(operator, shape, trace.program, fused, figures)


@contextmanager
def tilings(operator: str, soc: str, shape: tuple[int, int, int], **settings: Any) -> Iterator[TilingSpace]:
    """One family for each way of holding the panel."""
    call = ProductCall(operator, soc, *shape, **settings)
    with _emulating(call) as tiling:
        problem = _problem(call)
        fitting = tiling.candidates(problem)
        ways = sorted({tiles.uses_ring for tiles in fitting})
        yield TilingSpace(
            problem.key,
            tiling.default_tiles(problem),
            [[tiles for tiles in fitting if tiles.uses_ring == way] for way in ways],
            launch=lambda tiles, scale: _launch(call._replace(m=round(call.m / scale)), tiles),
            shortening=partial(_shortening, call),
        )


def _shortening(call: ProductCall, tiles: Tiles, followed: int = TRIAL_PANELS) -> float:
    panels: int = math.ceil(call.m / current().chip.ai_cores / tiles.panel_rows)
    return max(1, panels / followed)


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
            raise ArgumentError(f"{call.operator}: {error}") from None


def _problem(call: ProductCall) -> Any:
    tiling = load_impl("products.tiling")
    return tiling.Problem(
        x_shape=(-1, call.k),
        columns=call.n,
        is_fractal=call.w_format == "FRACTAL_NZ",
        transpose_w=call.transpose_w,
        activation=call.activation if call.is_gated else load_impl("products.gelu").GELU_FORMS[call.approximate],
        is_gated=call.is_gated,
        bias_dtype="float16" if call.bias else None,
        out_dtype=call.out_dtype,
        vector_cores=tiling.vector_core_count(),
    )


def _launch(call: ProductCall, tiles: Tiles, split_as: int | None = None) -> tuple[Trace, dict[str, int]]:
    """The binary for every M with its flowtable, and the tensors' sizes. Cores divide it as for `split_as` rows."""
    problem = _problem(call)
    program, host_tiling = _binary(call.soc, problem, tiles)
    padding = FRACTAL if call.w_format == "FRACTAL_NZ" else 1
    sizes = {
        **dict.fromkeys(problem.inputs, 2 * call.m * call.k),
        "w": 2 * round_up(call.k, padding) * round_up(call.n, padding),
        "bias": 2 * call.n,
        "y": (2 if call.out_dtype == "float16" else 4) * call.m * call.n,
    }
    _, *split = host_tiling.flowtable([(split_as or call.m, call.k)])
    return Trace(program, [call.m, *split]), sizes


@lru_cache(16)
def _binary(soc: str, problem: Any, tiles: Tiles) -> tuple[TikProgram, Any]:
    """For `soc`, the chip that is being emulated."""
    with OpContext("dynamic"):
        load_impl("products.kernel").build_kernel(problem, tiles, "product")
    return built("product"), load_impl("products.tiling").host_tiling(problem, tiles)


def _unfused(call: ProductCall, budget: Budget, *, is_sparing: bool = False) -> tuple[ModelledLaunch, ModelledLaunch]:
    """The activation, then a matmul that finds its result in L2 if that and the inputs fit there together."""
    chip, problem, count = current().chip, _problem(call), call.m * call.k
    product = plain_matmul.Product(call.m, call.k, call.n, out_dtype=call.out_dtype)
    stages = list(plain_vector.activation_traces(count, problem.activation, problem.inputs))
    cached = ["x"] * (2 * count * (len(problem.inputs) + 1) <= chip.l2_size)
    choices = plain_matmul.tilings(product, every_trick=True)
    if is_sparing and call.k > 2 * _TRIAL_DEPTH:
        choices = _affordable(product, choices, cached, budget)
    matmuls = [Trace(plain_matmul.build(product, tiling)) for tiling in choices]
    for trace in (*stages, *matmuls):
        budget.spend(trace)
    return time_fastest(stages, plain_vector.tensor_bytes(count)), time_fastest(matmuls, {}, cached)


def _affordable(
    product: plain_matmul.Product, choices: list[plain_matmul.Tiling], cached: list[str], budget: Budget
) -> list[plain_matmul.Tiling]:
    """As many as half the budget pays for. Those go first that are fastest for a part of K, with as much of L2."""
    chip = current().chip
    smaller = replace(chip, l2_size=chip.l2_size * _TRIAL_DEPTH // product.k)
    programs = [plain_matmul.build(product._replace(k=_TRIAL_DEPTH), tiling) for tiling in choices]
    trials = [Trace(replace(program, chip=smaller)) for program in programs]
    steps = budget.spend(trials[0]) * product.k / _TRIAL_DEPTH
    if (count := int(budget.left / 2 / steps)) >= len(choices):
        return choices
    for trial in trials[1:]:
        budget.spend(trial)
    times = [time_launch(trial, {}, cached=cached).microseconds for trial in trials]
    return [tiling for _, tiling in sorted(zip(times, choices, strict=True))[: max(1, count - 1)]]


def _profiler(operator: str, summary: str, form: Setting, stage: dict[str, tuple[str, str]]) -> Profiler:
    return Profiler(
        summary,
        "M,K,N",
        [
            Setting("w_format", ["FRACTAL_NZ", "ND"], "ATC converts a constant weight to FRACTAL_NZ beforehand."),
            Setting("transpose_w", bool, "w is [N, K]."),
            form,
            Setting("bias", bool, "Add a bias."),
            Setting("out_dtype", ["float16", "float32"], "The result's dtype."),
        ],
        partial(profile, operator),
        {
            "no_overlap_us": ("  if CANN does not overlap the cube and vector cores", "{:,.1f} µs"),
            "unfused_us": ("Unfused pair", "{:,.1f} µs"),
            **stage,
            "unfused_matmul_us": ("  matmul", "{:,.1f} µs"),
            "speedup": ("Speed-up over the pair", "{:.3f}×"),
            "cube_utilisation": ("Cube utilisation", "{:.1%}"),
        },
        partial(tilings, operator),
        "The tiles that are fastest at this M. A kernel built with them serves every M.",
    )


def elementwise_call(
    operator: str, soc: str, inputs: Sequence[Layout | None], options: Mapping[str, Any]
) -> KernelCall:
    def repeats(values: int, cores: int) -> int:
        return math.ceil(values // load_impl("idioms.program").FLOAT32_LANES / cores)

    return KernelCall(operator, "idioms.elementwise", soc, inputs, options, repeats)


def _activation_call(soc: str, shape: tuple[int, int], dtype: str, activation: str) -> KernelCall:
    return elementwise_call("gated_activation", soc, [Layout(dtype, shape)] * 2, {"activation": activation})


def _gradient_call(
    soc: str, shape: tuple[int, int], dtype: str, activation: str, no_up: bool, no_y: bool
) -> KernelCall:
    x, options = Layout(dtype, shape), {"activation": activation, "with_y": not no_y}
    return elementwise_call("activation_grad", soc, [x, x, None if no_up else x], options)


def _elementwise_profiler(summary: str, call: Callable[..., KernelCall], *settings: Setting) -> Profiler:
    return Profiler(
        f"{summary}, with its share of memory bandwidth.",
        "ROWS,WIDTH",
        [DTYPE, *settings],
        lambda **arguments: call(**arguments).profile(),
        BANDWIDTH,
        lambda **arguments: call(**arguments).tilings(),
        "The tile that is fastest for this many values. It serves any shape.",
    )


_ACTIVATION = Setting("activation", ["silu", "gelu", "gelu_tanh"], "What is applied to gate.")

PROFILERS = {
    "gelu_matmul": _profiler(
        "gelu_matmul",
        "GELU(x) · w, beside a GELU kernel followed by a matmul kernel.",
        Setting("approximate", ["tanh", "none", "sigmoid"], "The form of GELU; none is erf, sigmoid is QuickGELU."),
        {"unfused_gelu_us": ("  GELU", "{:,.1f} µs")},
    ),
    "gated_matmul": _profiler(
        "gated_matmul",
        "(activation(gate) · up) · w, beside one kernel for the left factor followed by a matmul kernel.",
        _ACTIVATION,
        {"unfused_activation_us": ("  activation", "{:,.1f} µs")},
    ),
    "gated_activation": _elementwise_profiler("activation(gate) · up", _activation_call, _ACTIVATION),
    "activation_grad": _elementwise_profiler(
        "The backward pass of activation(gate) · up",
        _gradient_call,
        Setting("activation", ["silu", "gelu", "gelu_tanh", "gelu_sigmoid"], _ACTIVATION.help),
        Setting("no_up", bool, "Of the activation alone, as for gelu_matmul."),
        Setting("no_y", bool, "Leave out the forward result, as for gated_activation or a frozen w."),
    ),
}
