"""A whole run, as the document that `tbe-ops bench --json` prints."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

from tbe_ops._version import __version__
from tbe_ops.backends.cpu import peak
from tbe_ops.bench.cases import SUITES
from tbe_ops.bench.measure import Result, measure
from tbe_ops.bench.peers import PEERS
from tbe_ops.core.workloads import FORMATS, SpeedTarget, Workload
from tbe_ops.native import host


def run(
    suite: str, cases: Sequence[Workload], peers: Sequence[str], rounds: int, on_start: Callable[[str], None]
) -> dict[str, Any]:
    missing = {name: packages for name in peers if (packages := PEERS[name].missing_packages())}
    present = [name for name in peers if name not in missing]
    peak_gflops = peak.fma_gflops()
    results = []
    for case in cases:
        on_start(case.name)
        if case.is_product:  # on a shared machine, one reading may be too low
            peak_gflops = max(peak_gflops, peak.fma_gflops())
        results.append(measure(case, present, rounds, peak_gflops))
    results = [replace(result, peak_gflops=peak_gflops) for result in results]
    return {
        "suite": suite,
        "version": __version__,
        "cpu": host.describe(),
        "peak_fma_gflops": peak_gflops,
        "rounds": rounds,
        "peers": {name: PEERS[name].version() for name in present},
        "missing_peers": {name: f"pip install {' '.join(packages)}" for name, packages in missing.items()},
        "correct": all(result.correct for result in results),
        "cases": [_describe(result) for result in results],
        "groups": [summarise(suite, group, results) for group in dict.fromkeys(case.group for case in cases)],
    }


def _describe(result: Result) -> dict[str, Any]:
    limit_us, limited_by = result.limit
    return {
        "name": result.case.name,
        **asdict(result.case),
        "group": result.case.group.name,
        "timings": {name: asdict(timing) for name, timing in result.timings.items()},
        "faults": result.faults,
        "limit_us": limit_us,
        "limited_by": limited_by,
        "fastest_rival": result.fastest_rival,
        "ratio": result.ratio,
        "disturbed": result.disturbed,
    }


def summarise(suite: str, group: SpeedTarget, results: Sequence[Result]) -> dict[str, Any]:
    """`met` is None unless every case of the group ran, undisturbed, against every rival."""
    members = [result for result in results if result.case.group == group]
    ratios = {result.case.name: result.ratio for result in members if result.ratio is not None}
    every_case = ratios.keys() == {case.name for case in SUITES[suite] if case.group == group}
    needs_no_peer = group == FORMATS or group.against_peak
    every_rival = needs_no_peer or all(result.timings.keys() >= PEERS.keys() for result in members)
    return group.judge(ratios, every_case and every_rival and not any(result.disturbed for result in members))
