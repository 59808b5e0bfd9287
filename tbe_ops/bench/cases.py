"""What is timed: the workloads in each operator's `benchmark.py`."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Protocol, TypeVar

from tbe_ops.core.errors import ArgumentError
from tbe_ops.core.workloads import Workload
from tbe_ops.operators.registry import parts


def gather(suite: str) -> list[Workload]:
    found = [case for module in parts("benchmark") for case in module.SUITES.get(suite, ())]
    return sorted(found, key=lambda case: (case.format != "ND", case.is_product))


SUITES = {suite: gather(suite) for suite in ("core", "general", "gated", "packed")}
FRAMEWORK_CASES = gather("frameworks")


class _Named(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def operator(self) -> str: ...


Named = TypeVar("Named", bound=_Named)


def select(suite: str, operators: Sequence[str] = (), patterns: Sequence[str] = ()) -> list[Workload]:
    return pick(suite, SUITES[suite], operators, patterns)


def pick(suite: str, cases: Sequence[Named], operators: Sequence[str], patterns: Sequence[str]) -> list[Named]:
    """The suite's cases of any of the operators whose names contain any of the patterns; none given means all."""
    known = list(dict.fromkeys(case.operator for case in cases))
    for operator in operators:
        if operator not in known:
            raise ArgumentError(f"the {suite} suite has no operator {operator!r}; it has {', '.join(known)}")
    cases = [case for case in cases if case.operator in (operators or known)]
    matches = {pattern: [case for case in cases if fnmatchcase(case.name, f"*{pattern}*")] for pattern in patterns}
    for pattern, found in matches.items():
        if not found:
            raise ArgumentError(f"no case of the {suite} suite matches {pattern!r}; --list shows their names")
    return [case for case in cases if not patterns or any(case in found for found in matches.values())]
