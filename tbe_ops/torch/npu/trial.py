"""Seeded cases on this machine's NPU, for `tbe-ops check --backend npu`.

    python -m tbe_ops.torch.npu.trial ROUTE RESULTS [OPERATOR]...

adds a line of JSON to the file RESULTS as each case starts, and another as it ends, since CANN may end the process.
"""

import json
import sys
import traceback
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from tbe_ops.core.accuracy import Accuracy
from tbe_ops.core.cases import Case
from tbe_ops.core.chips import CHIPS
from tbe_ops.core.declarations import attributes_from_options
from tbe_ops.core.formats import Tensor
from tbe_ops.operators.judging import as_tuple, judge, plan
from tbe_ops.operators.registry import Operator
from tbe_ops.torch.npu import chip
from tbe_ops.torch.tensors import to_array, to_tensor


def plain_cases(names: Sequence[str] = ()) -> list[tuple[Operator, Case]]:
    """Those that the chip serves, without a storage format."""
    steps = plan(names, CHIPS[chip.soc()])
    return [step for step in steps if not any(isinstance(value, Tensor) for value in step[1].arguments.values())]


def one_for_each_dtype(steps: Sequence[tuple[Operator, Case]]) -> list[tuple[Operator, Case]]:
    """Each case costs a compilation, and the rest of the check runs them all."""
    chosen: dict[tuple[str, np.dtype], tuple[Operator, Case]] = {}
    for operator, case in steps:
        chosen.setdefault((operator.name, case.arguments[operator.declaration.inputs[0].name].dtype), (operator, case))
    return list(chosen.values())


def run_case(operator: Operator, case: Case, route: str) -> Accuracy:
    """`route` is "eager", or "graph" for torchair with open sizes."""
    declaration = operator.declaration
    arrays = [case.arguments.get(each.name) for each in declaration.inputs]
    inputs = [None if array is None else to_tensor(np.ascontiguousarray(array)).npu() for array in arrays]
    values = tuple(attributes_from_options(declaration, case.arguments).values())
    overload = getattr(torch.ops.tbe_ops, declaration.op_type).default

    def call(*tensors: torch.Tensor | None) -> Any:
        return overload(*tensors, *values)

    if route == "graph":
        torch.compiler.reset()
        call = torch.compile(call, backend="npu", dynamic=True, fullgraph=True)
    return judge(operator, case.arguments, tuple(to_array(result.cpu()) for result in as_tuple(call(*inputs))))


def main(route: str, results: str, *names: str) -> None:
    import torch_npu  # noqa: F401  # PyTorch loads it by itself, unless it is told not to

    def note(row: dict[str, Any]) -> None:
        with open(results, "a", encoding="utf-8") as file:
            print(json.dumps(row), file=file)

    for operator, case in one_for_each_dtype(plain_cases(names)):
        row = {"operator": operator.name, "case": case.label}
        note(row | {"faults": ["the process ended"]})
        try:
            note(row | asdict(run_case(operator, case, route)))
        except Exception as error:
            traceback.print_exc()
            note(row | {"faults": [f"{type(error).__name__}: {error}".strip().splitlines()[0]]})


if __name__ == "__main__":
    main(*sys.argv[1:])
