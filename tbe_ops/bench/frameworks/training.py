"""What fine-tuning in PyTorch gains, as the document that `--suite training --json` prints."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np

from tbe_ops.bench.cases import gather, pick
from tbe_ops.bench.frameworks import IN_GRAPH, PATCHED, STOCK, TRAINING
from tbe_ops.bench.frameworks import suite as frameworks
from tbe_ops.bench.measure import OURS, first_line, peer_faults
from tbe_ops.bench.timing import Formulation, race
from tbe_ops.core.workloads import SpeedTarget, Workload

SUITE = "training"
EAGER, COMPILED = "torch", "torch.compile"

BOTH_PASSES = SpeedTarget("forward and backward", 1.5, 1.0)
SMALL_CALLS = SpeedTarget("a small call", None, 1 / 1.1)
MODELS = SpeedTarget("whole models", 1.1, 1.0)
MEMORY = SpeedTarget("memory kept for backward", None, 1 / 0.75)

MODEL_ROUNDS = 3  # for each round that is asked for: a model's turn is a single call, and its gain is small


@dataclass(frozen=True)
class OperatorCase:
    case: Workload
    group: SpeedTarget

    packages = ("torch",)

    @property
    def name(self) -> str:
        return f"{self.case.name}-{'backward' if self.group == BOTH_PASSES else 'forward'}"

    @property
    def operator(self) -> str:
        return self.case.operator

    def measure(self, rounds: int) -> dict[str, Any]:
        from tbe_ops.bench.frameworks import torch

        if self.group == SMALL_CALLS:
            calls, expected = frameworks.OperatorCase("torch", self.case).prepare()
            contenders = {OURS: Formulation(OURS, calls[IN_GRAPH]), EAGER: Formulation(EAGER, calls[STOCK])}
            return _race(contenders, [expected], self.case.dtype, rounds)
        (ours, eager, compiled), exact = torch.both_passes(self.case)
        return _race({OURS: ours, EAGER: eager, COMPILED: compiled}, exact, self.case.dtype, rounds)


@dataclass(frozen=True)
class ModelCase:
    case: frameworks.ModelCase
    group: SpeedTarget

    operator, packages = frameworks.ModelCase.operator, frameworks.ModelCase.packages

    @property
    def name(self) -> str:
        return f"{self.case.model}-{self.case.tokens}tokens-{'memory' if self.group == MEMORY else self.case.task}"

    def measure(self, rounds: int) -> dict[str, Any]:
        from tbe_ops.bench.frameworks import models

        if self.group == MEMORY:
            before, after = models.kept_bytes(self.case.config, self.case.tokens)
            return _UNTIMED | {"bytes": {OURS: after, EAGER: before}, "ratio": before / after}
        calls, _ = self.case.prepare()
        ours, stock = (Formulation(name, calls[name], warms_up=False) for name in (PATCHED, STOCK))
        return _race({OURS: ours, EAGER: stock}, stock.results(), "fp32", MODEL_ROUNDS * rounds)


_UNTIMED: dict[str, Any] = {"timings": {}, "faults": {}, "ratio": None, "interval": None, "disturbed": False}
_MODEL_CASES = [case for case in frameworks.CASES if isinstance(case, frameworks.ModelCase)]
AnyCase = OperatorCase | ModelCase
CASES: list[AnyCase] = [
    *(OperatorCase(case, BOTH_PASSES) for case in gather(SUITE)),
    *(OperatorCase(case, SMALL_CALLS) for case in gather("small calls")),
    *(ModelCase(case, MODELS) for case in _MODEL_CASES),
    *(ModelCase(case, MEMORY) for case in _MODEL_CASES if (case.model, case.task) == ("smollm2-135m", TRAINING)),
]


def select(operators: Sequence[str] = (), patterns: Sequence[str] = ()) -> list[AnyCase]:
    return pick(SUITE, CASES, operators, patterns)


def run(cases: Sequence[AnyCase], rounds: int, on_start: Callable[[str], None]) -> dict[str, Any]:
    def measure(case: AnyCase) -> dict[str, Any]:
        return {"name": case.name, "operator": case.operator, "group": case.group.name, **case.measure(rounds)}

    report = frameworks.document(SUITE, cases, measure, rounds, on_start)
    results = report["cases"]
    return report | {
        "correct": not any(OURS in result["faults"] for result in results),
        "groups": [_summarise(group, results) for group in dict.fromkeys(case.group for case in cases)],
    }


def _summarise(group: SpeedTarget, results: Sequence[dict[str, Any]]) -> dict[str, Any]:
    members = [result for result in results if result["group"] == group.name]
    ratios = {result["name"]: result["ratio"] for result in members if result["ratio"] is not None}
    every_case = ratios.keys() == {case.name for case in CASES if case.group == group}
    return group.judge(ratios, every_case and not any(result["disturbed"] or result["faults"] for result in members))


def _race(contenders: dict[str, Formulation], exact: Sequence[np.ndarray], dtype: str, rounds: int) -> dict[str, Any]:
    faults = {name: found for name, each in contenders.items() if (found := _faults(each, exact, dtype))}
    timings = race({name: [each] for name, each in contenders.items() if name not in faults}, rounds)
    result = _UNTIMED | {
        "timings": {name: asdict(timing) for name, timing in timings.items()},
        "faults": faults,
        "disturbed": any(timing.disturbed for timing in timings.values()),
    }
    rivals = [timing for name, timing in timings.items() if name != OURS]
    if rivals and OURS in timings:
        # Within a round, so that a slow spell of the machine cancels.
        fastest = min(rivals, key=lambda timing: timing.median_us)
        ratios = [theirs / ours for theirs, ours in zip(fastest.rounds_us, timings[OURS].rounds_us, strict=True)]
        result |= {"ratio": statistics.median(ratios), "interval": median_interval(ratios)}
    return result


def _faults(formulation: Formulation, exact: Sequence[np.ndarray], dtype: str) -> list[str]:
    try:
        results = formulation.results()
    except Exception as error:  # torch.compile without a C++ compiler, for one
        return [first_line(error)]
    scales = [max(float(np.abs(each).max()), 1) for each in exact]  # a sum over rows is not of order 1
    checks = zip(results, exact, scales, strict=True)
    return [fault for actual, wanted, scale in checks for fault in peer_faults(dtype, actual / scale, wanted / scale)]


def median_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Two of the values, between which the true median lies with 95% confidence. That takes at least six."""
    ordered, count = sorted(values), len(values)
    ways = partial(math.comb, count)
    ranks = [rank for rank in range(count // 2) if 40 * sum(map(ways, range(rank + 1))) <= 2**count]
    return (ordered[ranks[-1]], ordered[-1 - ranks[-1]]) if ranks else None
