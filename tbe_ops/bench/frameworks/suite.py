"""Each operator inside each framework, and whole models, as the document that `--suite frameworks --json` prints."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

import tbe_ops as ops
from tbe_ops.bench.cases import FRAMEWORK_CASES, pick
from tbe_ops.bench.frameworks import DIRECT, IN_GRAPH, INFERENCE, PATCHED, STOCK, TRAINING, chain
from tbe_ops.bench.measure import first_line, peer_faults
from tbe_ops.bench.timing import Formulation, race
from tbe_ops.core.workloads import Workload
from tbe_ops.native import host
from tbe_ops.operators.judging import expected_outputs
from tbe_ops.operators.registry import operators

SUITE = "frameworks"
FRAMEWORKS = ("torch", "tensorflow", "mindspore")

Calls = Mapping[str, Callable[[], object]]


@dataclass(frozen=True)
class OperatorCase:
    framework: str
    case: Workload
    nodes: int = 1  # in a chain, over which the framework's cost of running a graph at all is spread

    @property
    def name(self) -> str:
        return f"{self.framework}-{self.case.name}" + f"-{self.nodes}nodes" * (self.nodes > 1)

    @property
    def operator(self) -> str:
        return self.case.operator

    @property
    def packages(self) -> tuple[str, ...]:
        return (self.framework,)

    def prepare(self) -> tuple[Calls, np.ndarray]:
        """The calls, and what each should return."""
        arguments = {**self.case.inputs(), **self.case.attributes}
        theirs = import_module(f"{__package__}.{self.framework}").contenders(self.operator, arguments, self.nodes)
        x = arguments.pop("x")
        expected = chain(lambda x: expected_outputs(operators()[self.operator], {"x": x, **arguments})[0], self.nodes)
        direct = chain(partial(getattr(ops, self.operator), **arguments), self.nodes)
        return {DIRECT: partial(direct, x), **theirs}, expected(x)


@dataclass(frozen=True)
class ModelCase:
    model: str
    config: Mapping[str, Any]  # for transformers.AutoConfig.for_model
    task: str
    tokens: int

    operator = "patch"
    packages = ("torch", "transformers")

    @property
    def name(self) -> str:
        return f"torch-{self.model}-{self.tokens}tokens-{self.task}"

    def prepare(self) -> tuple[Calls, None]:
        from tbe_ops.bench.frameworks import models

        return models.contenders(self.config, self.task, self.tokens), None


_MODELS: dict[str, dict[str, Any]] = {
    "distilbert": {"model_type": "distilbert"},
    "distilgpt2": {"model_type": "gpt2", "n_layer": 6},
    "smollm2-135m": {
        "model_type": "llama",
        "vocab_size": 49152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
    },
}
AnyCase = OperatorCase | ModelCase
CASES: list[AnyCase] = [
    *(
        OperatorCase(framework, case, nodes)
        for framework in FRAMEWORKS
        for case in FRAMEWORK_CASES
        for nodes in case.chain_lengths
    ),
    *(ModelCase(name, config, task, 128) for name, config in _MODELS.items() for task in (INFERENCE, TRAINING)),
]


def select(operators: Sequence[str] = (), patterns: Sequence[str] = ()) -> list[AnyCase]:
    return pick(SUITE, CASES, operators, patterns)


def run(cases: Sequence[AnyCase], rounds: int, on_start: Callable[[str], None]) -> dict[str, Any]:
    report = document(SUITE, cases, partial(measure, rounds=rounds), rounds, on_start)
    return report | {"correct": not any(result["faults"] for result in report["cases"])}


def document(
    suite: str, cases: Sequence[Any], measure: Callable[[Any], Any], rounds: int, on_start: Callable[[str], None]
) -> dict[str, Any]:
    """With the results of those cases whose packages are installed."""
    packages = dict.fromkeys(package for case in cases for package in case.packages)
    missing = [package for package in packages if find_spec(package) is None]
    results = []
    for case in cases:
        on_start(case.name)
        if not set(case.packages) & set(missing):
            results.append(measure(case))
    return {
        "suite": suite,
        "version": ops.__version__,
        "cpu": host.describe(),
        "rounds": rounds,
        "peers": {package: str(import_module(package).__version__) for package in packages if package not in missing},
        "missing_peers": {package: f"pip install {package}" for package in missing},
        "cases": results,
    }


def measure(case: AnyCase, rounds: int) -> dict[str, Any]:
    try:
        calls, expected = case.prepare()
        results = {name: np.asarray(call()) for name, call in calls.items()}
    except ops.ToolchainError as error:  # a framework's library needs a C++ compiler; the other cases may not
        calls, faults = {}, {IN_GRAPH: [first_line(error)]}
    else:
        expected = results[STOCK] if expected is None else expected
        faults = {name: found for name, result in results.items() if (found := peer_faults("fp32", result, expected))}
    timings = race({name: [Formulation(name, call)] for name, call in calls.items() if name not in faults}, rounds)

    def ratio(first: str, second: str) -> float | None:
        return timings[first].median_us / timings[second].median_us if timings.keys() >= {first, second} else None

    overhead, disturbed = ratio(IN_GRAPH, DIRECT), any(timing.disturbed for timing in timings.values())
    target = case.case.target_overhead if isinstance(case, OperatorCase) else None
    return {
        "name": case.name,
        "operator": case.operator,
        "timings": {name: asdict(timing) for name, timing in timings.items()},
        "faults": faults,
        "overhead": overhead,
        "target_overhead": target,
        "met": overhead <= target if target and overhead and not disturbed else None,
        "ratio": ratio(STOCK, PATCHED if isinstance(case, ModelCase) else IN_GRAPH),
        "disturbed": disturbed,
    }
