"""A framework's call on an NPU as a node for CANN: whether the chip serves it, and under which type.

It needs no framework, and brings neither the stand-in for `tbe` nor Apache TVM into this process.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tbe_ops.backends.sim.binaries import chip_form, chip_refusal, describe
from tbe_ops.core.binding import Layout
from tbe_ops.core.chips import CHIPS
from tbe_ops.core.declarations import Declaration, attributes_from_node, combinations_on
from tbe_ops.core.errors import ArgumentError, DtypeError
from tbe_ops.native.apart import call_apart
from tbe_ops.operators.registry import operator_of


class Node(NamedTuple):
    declaration: Declaration  # the call's, or that of a chip's form, which may have more optional inputs
    attributes: Mapping[str, Any]
    outputs: tuple[Layout, ...]


def check_served(declaration: Declaration, dtypes: Sequence[str | None], soc: str) -> None:
    """Raise ArgumentError unless the chip's op info lists these dtypes of the inputs. `soc` is its driver's name."""
    if soc not in CHIPS:
        raise ArgumentError(f"this NPU is an {soc}, for which the pack has no kernels")
    combinations = combinations_on(declaration, CHIPS[soc])
    if not combinations:
        raise ArgumentError(f"{declaration.op_type} has no kernel for this NPU, an {soc}")
    for each, dtype in zip(declaration.inputs, dtypes, strict=True):
        fitting = list(dict.fromkeys(combination[each.name][0] for combination in combinations))
        if dtype and dtype not in fitting:
            cause = f"{each.name} has dtype {dtype}; on an {soc} it must be {' or '.join(fitting)}"
            raise DtypeError(cause, each.name, fitting)
        combinations = [combination for combination in combinations if dtype in (None, combination[each.name][0])]


@functools.lru_cache(4096)
def node_for(op_type: str, inputs: tuple[Layout | None, ...], values: tuple[Any, ...], soc: str) -> Node:
    """`values` are the attributes, in their declared order. Where a size is -1, the type may be a chip's form.

    Raises ArgumentError for what CANN would refuse later, and in its own words.
    """
    operator = operator_of(op_type)
    declaration = operator.declaration
    names = (each.name for each in declaration.attributes)
    attributes = attributes_from_node(declaration, dict(zip(names, values, strict=True)))
    outputs, _ = operator.infer(inputs, attributes)
    check_served(declaration, [layout.dtype if layout else None for layout in inputs], soc)
    if any(output.size for output in outputs):  # otherwise nothing is launched
        for each, layout in zip(declaration.inputs, inputs, strict=True):
            if layout and not layout.size:
                raise ArgumentError(f"{each.name} is empty and the result is not, which no kernel for an NPU takes")
        op_type, added = call_apart(_form, op_type, (*inputs, *outputs), attributes, soc)
        attributes |= added
    return Node(operator_of(op_type).declaration, attributes, outputs)


def _form(
    op_type: str, tensors: Sequence[Layout | None], attributes: Mapping[str, Any], soc: str
) -> tuple[str, Mapping[str, Any]]:
    """Asks the kernels' own `check_supported`."""
    declaration = operator_of(op_type).declaration
    arguments = [*(layout and describe(layout) for layout in tensors), *attributes.values()]
    if reason := chip_refusal(declaration, arguments, CHIPS[soc]):
        raise ArgumentError(reason)
    form, _ = chip_form(declaration, arguments, CHIPS[soc])
    return form.op_type, form.form_of.get(declaration.name, {})
