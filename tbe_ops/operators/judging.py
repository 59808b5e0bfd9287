"""Running operators and judging them against their float64 references."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tbe_ops.core import accuracy
from tbe_ops.core.accuracy import Accuracy
from tbe_ops.core.binding import Layout
from tbe_ops.core.cases import Case, padding
from tbe_ops.core.chips import Chip
from tbe_ops.core.declarations import combinations_on, default_option
from tbe_ops.core.formats import Tensor, to_nd
from tbe_ops.operators.registry import Operator, find_operator, operators, packaged_operators


def cases_of(operator: Operator) -> list[Case]:
    return list(getattr(operator.required_part("cases"), f"{operator.name}_cases")())


def input_layouts(operator: Operator, arguments: Mapping[str, Any]) -> list[Layout | None]:
    def layout(value: Any) -> Layout | None:
        if isinstance(value, Tensor):
            return Layout(value.data.dtype.name, value.ori_shape, value.format, value.ori_format)
        return None if value is None else Layout(value.dtype.name, value.shape)

    return [layout(arguments.get(each.name)) for each in operator.declaration.inputs]


def plan(names: Sequence[str] = (), chip: Chip | None = None, *, forms: bool = False) -> list[tuple[Operator, Case]]:
    """The cases of the operators named, or of all. For a chip, those with dtypes that its op info lists.

    Their backward operators come with them. `forms` adds the cases of the chips' forms of those operators.
    """
    steps = []
    chosen = [find_operator(name) for name in names or operators()]
    backward = [packaged_operators()[each.declaration.backward] for each in chosen if each.declaration.backward]
    chosen = list(dict.fromkeys([*chosen, *backward]))
    if forms:
        wanted = {operator.name for operator in chosen}
        chosen += [each for each in packaged_operators().values() if wanted.intersection(each.declaration.form_of)]
    for operator in chosen:
        declaration = operator.declaration
        combinations = combinations_on(declaration, chip) if chip else None
        for case in cases_of(operator):
            layouts = zip(declaration.inputs, input_layouts(operator, case.arguments), strict=True)
            dtypes = {each.name: layout.dtype for each, layout in layouts if layout}
            if combinations is None or any(
                all(row[name][0] == dtypes[name] for name in dtypes) for row in combinations
            ):
                steps.append((operator, case))
    return steps


def with_defaults(operator: Operator, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """All the arguments of the operator's reference."""
    declaration = operator.declaration
    defaults = {each.keyword: default_option(each) for each in declaration.attributes if not each.is_required}
    return {each.name: None for each in declaration.inputs if each.optional} | defaults | dict(arguments)


def expected_outputs(operator: Operator, arguments: Mapping[str, Any]) -> tuple[np.ndarray, ...]:
    function = getattr(operator.required_part("reference"), operator.name)
    return as_tuple(function(**{name: logical(value) for name, value in with_defaults(operator, arguments).items()}))


def judge(operator: Operator, arguments: Mapping[str, Any], result: Any) -> Accuracy:
    """How well `result` answers a call with `arguments`: the worst figures and all the faults of its outputs."""
    is_product = operator.name in getattr(operator.required_part("reference"), "PRODUCTS", ())
    product_dtype = logical(arguments[operator.declaration.inputs[0].name]).dtype if is_product else None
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
