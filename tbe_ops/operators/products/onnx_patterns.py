"""Finding GELU in front of a matrix product."""

import math
from collections import defaultdict
from dataclasses import replace

from onnxscript import ir

from tbe_ops.patterns.onnx.replacement import Feed, Replacement, parameter
from tbe_ops.patterns.onnx.values import (
    Value,
    attribute,
    both_orders,
    dtype,
    operands,
    producer,
    scalar,
    sizes,
    source,
    uncast,
)

ROOTS = ("MatMul", "Gemm", "Add")

# Expanding into polynomials makes every order and grouping of the operands look the same.
Polynomial = dict[tuple[int, int], float]  # coefficients by the powers of x and of the gate, erf(·) or tanh(·)

_GELU: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
_GATES: dict[str, tuple[str, Polynomial]] = {
    "Erf": ("none", {(1, 0): math.sqrt(0.5)}),
    "Tanh": ("tanh", {(1, 0): math.sqrt(2 / math.pi), (3, 0): 0.044715 * math.sqrt(2 / math.pi)}),
}
_CONSTANT_TOLERANCES = {"float16": 2.0**-10, "bfloat16": 2.0**-7}  # two roundings
_FIVE_DIGITS = 2e-5
_ARITHMETIC = ("Add", "Mul", "Div", "Pow")
_DEPTH = 6


def match(y: Value) -> Replacement | None:
    for product, bias in both_orders(y, "Add"):
        fusion = _match_product(product)
        if fusion and len(fusion.inputs) == 2 and (operand := parameter(bias, sizes(product), [-1])):
            return replace(fusion, result=y, inputs=(*fusion.inputs, operand))
    return _match_product(y)


def _match_product(y: Value) -> Replacement | None:
    if not (node := producer(y, "MatMul", "Gemm")):
        return None
    left, w, bias = operands(node, 3)
    reshape = producer(uncast(left), "Reshape")
    if not (gelu := _match_gelu(uncast(operands(reshape)[0] if reshape else left))):
        return None
    x, approximate, fault = gelu
    inputs = [Feed(x, sizes(left), reshape) if reshape else Feed(x), Feed(w)]
    if bias is not None:
        operand = parameter(bias, sizes(y), [-1])
        inputs.append(operand or Feed(bias))
        fault = fault or (None if operand else "Gemm's C is not one value for each column")
    for name, plain in (("transA", 0), ("alpha", 1), ("beta", 1)):
        if attribute(node, name, plain) != plain and (name != "beta" or bias is not None):
            fault = f"Gemm has {name} = {attribute(node, name):g}"
    attributes = {"approximate": approximate, "transpose_w": int(bool(attribute(node, "transB")))}
    return Replacement("FusedGeluMatMul", node, y, tuple(inputs), attributes, fault)


def _match_gelu(y: Value) -> tuple[Value, str, str | None] | None:
    """x, the `approximate` attribute, and the fault if it only looks like GELU."""
    if node := producer(y, "Gelu"):
        return source(operands(node)[0]), attribute(node, "approximate", "none"), None
    terms = _terms(y, 4)
    look_alike = None
    for gate in filter(None, (producer(term, *_GATES) for term in terms)):
        approximate, argument = _GATES[gate.op_type]
        for x in terms:
            outer = _expand(y, x, gate, _DEPTH)
            inner = _expand(operands(gate)[0], x, None, _DEPTH)
            if outer and inner and (1, 1) in outer:
                tolerance = _CONSTANT_TOLERANCES.get(dtype(gate.outputs[0]) or "", _FIVE_DIGITS)
                if _is_close(outer, _GELU, tolerance) and _is_close(inner, argument, tolerance):
                    return x, approximate, None
                look_alike = x, approximate, f"the constants around {gate.op_type} are not GELU's"
    return look_alike


def _terms(value: Value, depth: int) -> list[Value]:
    """The values that arithmetic combines into this one."""
    node = producer(uncast(value), *_ARITHMETIC) if depth else None
    return [
        source(value),
        *(term for operand in (operands(node) if node else ()) for term in _terms(operand, depth - 1)),
    ]


def _expand(value: Value, x: Value, gate: ir.Node | None, depth: int) -> Polynomial | None:
    if source(value) is x:
        return {(1, 0): 1}
    if gate is not None and uncast(value) is gate.outputs[0]:
        return {(0, 1): 1}
    if (number := scalar(value)) is not None:
        return {(0, 0): number}
    if not depth or not (node := producer(uncast(value), *_ARITHMETIC)):
        return None
    left, right = (_expand(operand, x, gate, depth - 1) for operand in operands(node))
    if not left or not right:
        return None
    if node.op_type == "Add":
        return {powers: left.get(powers, 0) + right.get(powers, 0) for powers in {*left, *right}}
    if node.op_type == "Mul":
        return _times(left, right)
    number = scalar(operands(node)[1])
    if node.op_type == "Div":
        return _times(left, {(0, 0): 1 / number}) if number else None
    square = _times(left, left)
    return square if number == 2 else _times(square, left) if number == 3 else None


def _times(left: Polynomial, right: Polynomial) -> Polynomial:
    product: Polynomial = defaultdict(float)
    for (i, j), a in left.items():
        for (k, m), b in right.items():
            product[i + k, j + m] += a * b
    return product


def _is_close(found: Polynomial, wanted: Polynomial, tolerance: float) -> bool:
    return found.keys() == wanted.keys() and all(math.isclose(found[k], wanted[k], rel_tol=tolerance) for k in wanted)
