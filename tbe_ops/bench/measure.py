"""One case: check every contender's result, then time them in turn."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import tbe_ops as ops
from tbe_ops.bench import limit
from tbe_ops.bench.peers import PEERS
from tbe_ops.bench.timing import Formulation, Timing, race
from tbe_ops.core import accuracy
from tbe_ops.core.workloads import DTYPES, NamedArrays, Workload
from tbe_ops.native import host
from tbe_ops.operators.judging import expected_outputs, logical
from tbe_ops.operators.registry import operators

OURS = "tbe-ops"
OURS_IN_ND = "tbe-ops ND"
COPY = "copy"


@dataclass(frozen=True)
class Result:
    case: Workload
    timings: dict[str, Timing]  # of each contender that gave the right result, and of the copy
    faults: dict[str, list[str]]  # by contender, why any formulation of it was not timed
    peak_gflops: float

    @property
    def fma_us(self) -> float:
        return self.case.product_flops / self.peak_gflops / 1e3

    @property
    def fastest_rival(self) -> str | None:
        rivals = [name for name in self.timings if name not in (OURS, COPY)]
        return min(rivals, key=lambda name: self.timings[name].median_us, default=None)

    @property
    def ratio(self) -> float | None:
        """Above 1 if we are faster than every rival."""
        if self.case.group.against_peak and OURS in self.timings:
            return self.fma_us / self.timings[OURS].median_us
        if self.fastest_rival is None or OURS not in self.timings:
            return None
        return self.timings[self.fastest_rival].median_us / self.timings[OURS].median_us

    @property
    def limit(self) -> tuple[float, str]:
        """Microseconds, and what takes them."""
        return max((self.timings[COPY].median_us, "copy"), (self.fma_us, "FMA"))

    @property
    def disturbed(self) -> bool:
        return any(timing.disturbed for name, timing in self.timings.items() if name != COPY)

    @property
    def correct(self) -> bool:
        return not self.faults.keys() & {OURS, OURS_IN_ND}


def measure(case: Workload, peers: Sequence[str], rounds: int, peak_gflops: float) -> Result:
    threads = host.thread_count()
    inputs = case.inputs()
    expected = expected_outputs(operators()[case.operator], {**inputs, **case.attributes})
    contenders: dict[str, list[Formulation]] = {}
    faults: dict[str, list[str]] = {}

    def enter(name: str, formulation: Formulation) -> None:
        judge = partial(peer_faults, case.dtype) if name in PEERS else partial(_our_faults, case)
        pairs = zip(formulation.results(), expected, strict=True)
        if found := [f"{formulation.name}: {fault}" for pair in pairs for fault in judge(*pair)]:
            faults.setdefault(name, []).extend(found)
        else:
            contenders.setdefault(name, []).append(formulation)

    enter(OURS, _ours(case, inputs, case.format))
    if case.format != "ND":
        enter(OURS_IN_ND, _ours(case, inputs, "ND"))
    elif not case.group.against_peak:
        for name in peers:
            try:
                for formulation in PEERS[name].load()(case, inputs, threads):
                    enter(name, formulation)
            except Exception as error:  # torch.compile without a C++ compiler, for one
                faults.setdefault(name, []).append(first_line(error))

    traffic = sum(array.nbytes for array in inputs.values())
    traffic += sum(array.size for array in expected) * DTYPES[case.dtype].itemsize
    with limit.copies(traffic, threads) as copies:
        timings = race({**contenders, COPY: copies}, rounds)
    return Result(case, timings, faults, peak_gflops)


def first_line(error: Exception) -> str:
    """One that ends in a colon goes on, as those of torch.compile do."""
    return f"{type(error).__name__}: {str(error).strip()}".replace(":\n", ": ").partition("\n")[0]


def _ours(case: Workload, inputs: NamedArrays, format: str) -> Formulation:
    arguments: dict[str, Any] = dict(inputs)
    if format != "ND":
        name = case.formatted_input
        arguments[name] = ops.to_format(inputs[name], format, ori_format="NHWC" if format == "NC1HWC0" else "ND")
    if case.packed:
        arguments["w"] = ops.pack_weight(inputs["w"], transpose_w=case.transpose_w)
    call = partial(getattr(ops, case.operator), *arguments.values(), **case.attributes)
    return Formulation(case.operator, call, logical)


def _our_faults(case: Workload, actual: np.ndarray, expected: np.ndarray) -> Sequence[str]:
    return accuracy.measure(actual, expected, product_dtype=DTYPES[case.dtype] if case.is_product else None).faults


def peer_faults(dtype: str, actual: np.ndarray, expected: np.ndarray) -> list[str]:
    """A peer must compute the same thing, but may round more often than our rule allows. Results are of order 1."""
    if actual.shape != expected.shape:
        return [f"shape {actual.shape}, not {expected.shape}"]
    allowed = 10 * accuracy.THRESHOLD[DTYPES[dtype].name]
    wanted = expected.astype(np.float32)
    error = np.max(np.abs(actual.astype(np.float32) - wanted) / np.maximum(np.abs(wanted), 1))
    return [] if error < allowed else [f"error {error:.1e} is not below {allowed:.1e}"]
