"""Running operators and judging them against their float64 references."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tbe_ops import reference
from tbe_ops.core import accuracy
from tbe_ops.core.accuracy import Accuracy
from tbe_ops.core.cases import Case, padding
from tbe_ops.core.chips import Chip
from tbe_ops.core.errors import ArgumentError
from tbe_ops.core.formats import Tensor, to_nd
from tbe_ops.operators.registry import Operator, operators


def find_operator(name: str) -> Operator:
    """By a name as typed on a command line."""
    operator = operators().get(name.replace("-", "_"))
    if operator is None:
        raise ArgumentError(f"there is no operator {name!r}; choose from {', '.join(operators())}")
    return operator


def plan(names: Sequence[str] = (), chip: Chip | None = None) -> list[tuple[Operator, Case]]:
    """The cases of the operators named, or of all. For a chip, those with a dtype that its op info lists."""
    steps = []
    for operator in map(find_operator, names or operators()):
        schema = operator.schema.for_chip(chip.short_name) if chip else operator.schema
        dtypes = schema.inputs[0].dtypes if schema else ()
        cases = reference.load(operator.stem).cases()
        steps += [(operator, case) for case in cases if logical(case.arguments["x"]).dtype.name in dtypes]
    return steps


def expected_outputs(operator: Operator, arguments: Mapping[str, Any]) -> tuple[np.ndarray, ...]:
    function = getattr(reference.load(operator.stem), operator.name)
    return as_tuple(function(**{name: logical(value) for name, value in arguments.items()}))


def judge(operator: Operator, arguments: Mapping[str, Any], result: Any) -> Accuracy:
    """How well `result` answers a call with `arguments`: the worst figures and all the faults of its outputs."""
    is_product = getattr(reference.load(operator.stem), "IS_PRODUCT", False)
    product_dtype = logical(arguments["x"]).dtype if is_product else None
    outputs = as_tuple(result)
    measured = [
        accuracy.measure(logical(output), expected, product_dtype=product_dtype)
        for output, expected in zip(outputs, expected_outputs(operator, arguments), strict=True)
    ]
    faults = [fault for each in measured for fault in each.faults]
    if any(isinstance(output, Tensor) and (output.data[padding(output)] != 0).any() for output in outputs):
        faults.append("padding is not zero")
    return replace(
        measured[0],
        mean_relative=max(each.mean_relative for each in measured),
        max_relative=max(each.max_relative for each in measured),
        max_absolute=max(each.max_absolute for each in measured),
        faults=tuple(faults),
    )


def logical(value: Any) -> Any:
    return to_nd(value) if isinstance(value, Tensor) else value


def as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)
