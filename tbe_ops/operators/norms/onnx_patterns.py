"""Finding LayerNorm and RMSNorm, spelled out or as ONNX's own nodes, and a residual add in front of them."""

from dataclasses import replace

from onnxscript import ir

from tbe_ops.patterns.onnx.replacement import Feed, Replacement, parameter
from tbe_ops.patterns.onnx.values import (
    Value,
    attribute,
    both_orders,
    dtype,
    integers,
    operands,
    producer,
    scalar,
    sizes,
    source,
    subgraphs,
    uncast,
)

_LAYER, _RMS = "FusedLayerNorm", "FusedRmsNorm"
_WHOLE = {"LayerNormalization": _LAYER, "RMSNormalization": _RMS}
ROOTS = ("Div", "Mul", "Add", "Cast", *_WHOLE)


def match(y: Value) -> Replacement | None:
    fusion = _match_shifted(uncast(y))
    return fusion and replace(fusion, result=y)


def with_residual(norm: Replacement) -> Replacement | None:
    """The add form, if x is the sum of two tensors that are known to have its shape."""
    total, parameters = norm.inputs[0].value, norm.inputs[1:]
    node = producer(total, "Add")
    if not node or node.graph is not norm.anchor.graph or dtype(total) != dtype(norm.result):
        return None
    if any(sizes(term) != sizes(total) for term in operands(node)):
        return None
    if any(_may_depend(item.value, total) for item in parameters):
        return None
    inputs = (*map(Feed, operands(node)), *parameters)
    return replace(norm, op_type=norm.op_type.replace("Fused", "FusedAdd"), inputs=inputs)


def _may_depend(value: Value, on: Value) -> bool:
    pending, seen = [value], {value}
    while pending:
        if node := pending.pop().producer():
            if subgraphs(node):
                return True
            new = {operand for operand in operands(node) if operand is not None} - seen
            seen |= new
            pending += new
    return on in seen


def _match_shifted(y: Value) -> Replacement | None:
    for scaled, beta in both_orders(y, "Add"):
        norm = _match_scaled(uncast(scaled))
        if norm and norm.op_type == _LAYER and len(norm.inputs) < 3 and (shift := _parameter(norm, beta)):
            gamma = norm.inputs[1:] or [replace(shift, is_ones=True)]
            if gamma[0].is_ones and not all(size.is_Integer for size in shift.shape or ()):
                return None
            return replace(norm, inputs=(norm.inputs[0], *gamma, shift))
    return _match_scaled(y)


def _match_scaled(y: Value) -> Replacement | None:
    for normalised, gamma in both_orders(y, "Mul"):
        norm = _match_bare(uncast(normalised))
        if norm and len(norm.inputs) == 1 and (scale := _parameter(norm, gamma)):
            return replace(norm, inputs=(*norm.inputs, scale))
    return _match_bare(y)


def _parameter(norm: Replacement, value: Value) -> Feed | None:
    return None if norm.fault else parameter(value, norm.inputs[0].sizes, norm.attributes["axes"])


def _match_bare(y: Value) -> Replacement | None:
    if (node := producer(y, *_WHOLE)) and y is node.outputs[0]:
        return _match_whole(node)
    quotients = [(numerator, _inverse_root_of(factor)) for numerator, factor in both_orders(y, "Mul")]
    if node := producer(y, "Div"):
        quotients = [(operands(node)[0], _root_of(operands(node)[1]))]
    for numerator, radicand in quotients:
        if radicand is not None and (fusion := _match_quotient(y, source(numerator), radicand)):
            return fusion
    return None


def _match_whole(node: ir.Node) -> Replacement:
    x, *given = (value for value in operands(node) if value is not None)
    shape, axis = sizes(x), attribute(node, "axis", -1)
    norm = Replacement(_WHOLE[node.op_type], node, node.outputs[0])
    if not shape:
        return replace(norm, fault="the rank of x is unknown")
    axes = list(range(axis % len(shape) - len(shape), 0))
    parameters = [operand for value in given if (operand := parameter(value, shape, axes))]
    if len(parameters) < len(given):
        return replace(norm, fault="its scale or bias is not known to have the shape of the normalised axes")
    attributes = {"axes": axes, "epsilon": attribute(node, "epsilon", 1e-5)}
    return replace(norm, inputs=(Feed(source(x)), *parameters), attributes=attributes)


def _match_quotient(y: Value, numerator: Value, radicand: Value) -> Replacement | None:
    """y is numerator / √radicand."""
    variance = radicand
    epsilon: float | None = 0.0
    for term, other in both_orders(radicand, "Add"):
        if producer(uncast(term), "ReduceMean"):
            variance, epsilon = uncast(term), scalar(other)
    mean = producer(variance, "ReduceMean")
    if not mean or (squared := _base_of_square(uncast(operands(mean)[0]))) is None:
        return None
    axes = _axes(mean)
    centred = _centring(squared)
    norm = Replacement(_LAYER if centred else _RMS, mean, y)
    if epsilon is None:
        return replace(norm, fault="epsilon is not a single constant")
    if not axes:
        return replace(norm, fault="its ReduceMean drops the axes, or they are not known")
    if centred and centred == _centring(numerator) and centred[1] == axes:
        x = centred[0]
    elif numerator is squared:
        x, norm = numerator, replace(norm, op_type=_RMS)
    else:
        return replace(norm, fault="the statistics are not those of the tensor that they divide")
    return replace(norm, inputs=(Feed(x),), attributes={"axes": axes, "epsilon": epsilon})


def _axes(mean: ir.Node) -> list[int] | None:
    """Counted from the end, ascending."""
    axes, rank = integers(mean, "axes", 1), len(sizes(operands(mean)[0]) or ())
    if axes is None or not rank or not attribute(mean, "keepdims", 1):
        return None
    if not axes and not attribute(mean, "noop_with_empty_axes"):
        axes = list(range(rank))
    return sorted({axis % rank - rank for axis in axes})


def _centring(value: Value) -> tuple[Value, list[int] | None] | None:
    """x and the axes, if the value is x − mean(x)."""
    if node := producer(value, "Sub"):
        x, subtrahend = operands(node)
        mean = producer(uncast(subtrahend), "ReduceMean")
        if mean and source(operands(mean)[0]) is source(x):
            return source(x), _axes(mean)
    return None


def _base_of_square(value: Value) -> Value | None:
    if node := producer(value, "Mul"):
        first, second = map(source, operands(node))
        return first if first is second else None
    base = _base_of_power(value, 2)
    return None if base is None else source(base)


def _base_of_power(value: Value, exponent: float) -> Value | None:
    node = producer(uncast(value), "Pow")
    return operands(node)[0] if node and scalar(operands(node)[1]) == exponent else None


def _root_of(value: Value) -> Value | None:
    node = producer(uncast(value), "Sqrt")
    radicand = operands(node)[0] if node else _base_of_power(value, 0.5)
    return None if radicand is None else uncast(radicand)


def _inverse_root_of(value: Value) -> Value | None:
    node = producer(uncast(value), "Reciprocal", "Div")
    if node and (node.op_type == "Reciprocal" or scalar(operands(node)[0]) == 1):
        return _root_of(operands(node)[-1])
    radicand = _base_of_power(value, -0.5)
    return None if radicand is None else uncast(radicand)
