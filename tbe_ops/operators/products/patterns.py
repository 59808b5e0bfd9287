"""Finding the activation of a feed-forward block, its gate, and the product after them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tbe_ops.patterns.algebra import ARITHMETIC, Algebra, Polynomial, symbol
from tbe_ops.patterns.graph import Step, Tensor, source, upstream
from tbe_ops.patterns.match import Match, beside, broadcasts, build, parameter, shown, widened

_GELU_MATMUL, _GATED_MATMUL, _GATED = "FusedGeluMatMul", "FusedGatedMatMul", "FusedGatedActivation"
_GATED_NAMES = {"silu": "silu", "none": "gelu", "tanh": "gelu_tanh"}

STARTS = ("erf", "erfc", "tanh", "sigmoid", "gelu", _GATED)


class _Form(NamedTuple):
    name: str  # "silu", or GELU's `approximate`
    curve: str  # a kind of step
    argument: Polynomial  # of the curve
    value: Polynomial


_X, _CURVE = symbol("x"), symbol("curve")
_CUBIC = math.sqrt(2 / math.pi) * (_X + 0.044715 * _X**3)
_FORMS = (
    _Form("none", "erf", _X / math.sqrt(2), _X * (1 + _CURVE) / 2),
    _Form("none", "erf", -_X / math.sqrt(2), _X * (1 + -_CURVE) / 2),
    _Form("none", "erfc", -_X / math.sqrt(2), _X * _CURVE / 2),
    _Form("tanh", "tanh", _CUBIC, _X * (1 + _CURVE) / 2),
    _Form("tanh", "sigmoid", 2 * _CUBIC, _X * _CURVE),
    _Form("sigmoid", "sigmoid", 1.702 * _X, _X * _CURVE),
    _Form("silu", "sigmoid", _X, _X * _CURVE),
)
_TOLERANCES = {"float16": 2.0**-10, "bfloat16": 2.0**-7}  # two roundings of a constant
_FIVE_DIGITS = 2e-5  # as in 1.4142


class _Activated(NamedTuple):
    """`result` is form(x), or form(x) · up."""

    result: Tensor
    form: str
    x: Tensor
    up: Tensor | None


def matches(step: Step) -> Iterator[Match]:
    if step.kind == _GATED:
        yield from _products(Match(_GATED_MATMUL, step, [step.output], step.inputs, step.attributes))
    elif exact := _activations(step, is_strict=True):
        found = [match for each in exact for match in (_gated if each.up else _plain)(step, each)]
        if not found and exact[0].form != "silu":
            found = [Match(_GELU_MATMUL, step, fault="the GELU's result is not the first operand of a matrix product")]
        yield from found
    elif any(each.form != "silu" for each in _activations(step, is_strict=False)):
        yield Match(_GELU_MATMUL, step, fault=f"the constants around its {step.origin.op_type} are not GELU's")


def _activations(curve: Step, *, is_strict: bool) -> list[_Activated]:
    """Unless `is_strict`, whatever the constants."""
    if curve.kind == "gelu":
        forms, operands = [_Form(curve["approximate"], "gelu", _X, _CURVE)], [curve.inputs[0]]
    else:
        forms, operands = [each for each in _FORMS if each.curve == curve.kind], upstream(curve.inputs[0], ARITHMETIC)
    for x in dict.fromkeys(source(each) for each in operands if each.number is None):
        tolerance = _TOLERANCES.get(x.dtype or "", _FIVE_DIGITS) if is_strict else math.inf
        algebra = Algebra({x: _X, curve.output: _CURVE})
        found = []
        for form in (each for each in forms if algebra.of(curve.inputs[0]).equals(each.argument, tolerance)):
            for result, value in algebra.onward(curve.output):
                if value.equals(form.value, tolerance):
                    found.append(_Activated(result, form.name, x, None))
                elif factor := value.solve(form.value.__mul__, 1, tolerance):
                    found.append(_Activated(result, form.name, x, factor[0]))
        if found:
            return found
    return []


def _plain(step: Step, activated: _Activated) -> Iterator[Match]:
    if activated.form != "silu":
        yield from _products(
            Match(_GELU_MATMUL, step, [activated.result], [activated.x], {"approximate": activated.form})
        )


def _gated(step: Step, activated: _Activated) -> Iterator[Match]:
    result, form, gate, up = activated
    assert up
    if broadcasts(gate, up):  # a scale
        return
    if form not in _GATED_NAMES:
        yield Match(_GATED, step, fault="no operator has QuickGELU as a gate")
    elif gate.shape is None or gate.shape != up.shape:
        yield Match(_GATED, step, fault=f"the gate, {shown(gate)}, and its factor, {shown(up)}, may broadcast")
    else:
        gated = Match(_GATED_MATMUL, step, [result], [gate, up], {"activation": _GATED_NAMES[form]})
        yield from _products(gated)
        yield gated.but(op_type=_GATED, inputs=[widened(each, result.dtype) for each in (gate, up)])


def _products(left: Match) -> Iterator[Match]:
    """`left` is a product's match as far as its left factor. Frameworks flatten that to a matrix, and back after."""
    factors = [left.outputs[0]]
    for step in left.outputs[0].read_by("transpose"):  # tensordot always has one
        if step["order"] == sorted(step["order"]):
            factors.append(step.output)
        elif any(_multiplications(step.output)):
            yield left.but(fault="the activation's result is transposed before the product")
    for flatten, product in (each for factor in factors for each in _multiplications(factor)):
        if fault := product.attributes.get("fault"):
            yield left.but(step=product, fault=fault)
            continue
        w, attributes = product.inputs[1], {**left.attributes, "transpose_w": product["transpose_w"]}
        operands = [widened(each, product.output.dtype) for each in left.inputs]
        whole = flat = left.but(step=product, outputs=[product.output], inputs=[*operands, w], attributes=attributes)
        if flatten:
            rows = [build("repeat", [x], Tensor(x.dtype, flatten.output.shape), step=flatten) for x in operands]
            flat = whole.but(inputs=[*rows, w])
        forms = [*_with_bias(flat), flat]
        for form in (each for each in forms if flatten and not each.fault):
            for back in form.outputs[0].read_by("reshape"):
                if _restores(operands[0], product, back.output):
                    restored = form.but(outputs=[back.output], inputs=[*operands, *form.inputs[len(operands) :]])
                    yield from _with_bias(restored) if form is flat else ()
                    yield restored
        yield from forms


def _multiplications(factor: Tensor) -> Iterator[tuple[Step | None, Step]]:
    yield from ((None, product) for product in factor.read_by("matmul"))
    for flatten in factor.read_by("reshape"):
        yield from ((flatten, product) for product in flatten.output.read_by("matmul"))


def _restores(x: Tensor, product: Step, y: Tensor) -> bool:
    """Whether the rows of x were multiplied, and y has them in x's arrangement."""
    before, after = product.inputs[0].shape, product.output.shape
    if not (x.shape and before and after and y.shape) or x.rank != y.rank or y.dtype != product.output.dtype:
        return False
    w = product.inputs[1].shape or (None, None)
    if len(w) != 2 or x.shape[-1] not in (before[-1], w[product["transpose_w"]]):
        return False
    # The number of elements is the same, so one size follows from the others.
    return sum(a != b for a, b in zip(y.shape, (*x.shape[:-1], after[-1]), strict=True)) <= 1


def _with_bias(match: Match) -> Iterator[Match]:
    y, columns = match.outputs[0], (match.step.output.shape or ())[-1:]
    for total, value in Algebra({y: _X}).onward(y):
        if total.made_by("add") and total.dtype == y.dtype and (term := value.solve(_X.__add__, 1)):
            if (y.shape or ())[-1:] == columns and (bias := parameter(term[0], y.shape, [-1])):
                yield match.but(outputs=[total], inputs=[*match.inputs, beside(bias, y.dtype)])
            else:
                yield match.but(outputs=[total], fault=f"its bias is {shown(term[0])}, not one value for each column")
