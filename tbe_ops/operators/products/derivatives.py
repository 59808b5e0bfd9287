"""The derivatives of the activations and their products. See operators/differentiation.py."""

from collections.abc import Callable
from math import pi, sqrt

from tbe_ops.operators.differentiation import Arrays, Call, Rule, Tensor, Tensors

_GELUS = {"none": "gelu", "tanh": "gelu_tanh", "sigmoid": "gelu_sigmoid"}  # by `approximate`

_FLAT = 110.0  # beyond it every slope is 0 or 1 in float32, and a cube could overflow
_SQRT_HALF, _NORMAL_PEAK = sqrt(0.5), 1 / sqrt(2 * pi)
# These are x · sigmoid(linear · x + cubic · x³). The other is the erf form.
_LOGISTIC = {"silu": (1.0, 0.0), "gelu_sigmoid": (1.702, 0.0), "gelu_tanh": (sqrt(8 / pi), sqrt(8 / pi) * 0.044715)}


def _is_gated(call: Call) -> bool:
    return call.name != "gelu_matmul"


def _wants_left(call: Call) -> bool:
    return any(name in call.wanted for name in ("x", "gate", "up"))


def _activation_grad(arrays: Arrays, call: Call, with_y: bool) -> Callable[..., Tensors]:
    """From (dy, x, up) to (dx, dup, y). The gate counts as x, and y is a product's left factor."""
    activation = call.attributes["activation"] if _is_gated(call) else _GELUS[call.attributes["approximate"]]
    return arrays.operator("activation_grad", activation=activation, with_y=with_y)


def saved(call: Call) -> tuple[str, ...]:
    """The left factor is computed again."""
    if _wants_left(call):
        return "x", "gate", "up", "w"
    return ("x", "gate", "up") if "w" in call.wanted else ()


def backward(arrays: Arrays, call: Call) -> Rule:
    is_gated, of_left, is_transposed = _is_gated(call), _wants_left(call), call.attributes.get("transpose_w")
    of_x = "x" in call.wanted or "gate" in call.wanted
    of_up, of_w, of_bias = (name in call.wanted for name in ("up", "w", "bias"))
    activation_grad = _activation_grad(arrays, call, of_w)

    def of_activation(tensors: Tensors, upstream: Tensors) -> Tensors:
        dgate, dup, _ = activation_grad(upstream[0], tensors[0], tensors[1])
        return dgate if of_x else None, dup if of_up else None

    def of_product(tensors: Tensors, upstream: Tensors) -> Tensors:
        x, dy = tensors[0], arrays.rows(upstream[0])  # the products are in dy's dtype, as those of a stock layer are
        dx, dup, dw = None, None, None
        d_left = x  # any will do for the left factor alone
        if of_left:
            d_left = arrays.matmul(dy, arrays.cast(tensors[-3], dy), False, not is_transposed)
            d_left = arrays.reshape(arrays.cast(d_left, x), arrays.shape(x))
        if of_left or of_w:
            dx, dup, left = activation_grad(d_left, x, tensors[1] if is_gated else None)
            if of_w:
                left = arrays.cast(arrays.rows(left), dy)
                dw = arrays.matmul(dy, left, True, False) if is_transposed else arrays.matmul(left, dy, True, False)
        dx, dbias = dx if of_x else None, arrays.sum(arrays.wide(dy), 0) if of_bias else None
        return (dx, dup if of_up else None, dw, dbias) if is_gated else (dx, dw, dbias)

    return of_activation if call.name == "gated_activation" else of_product


def tangents(arrays: Arrays, call: Call) -> Rule:
    """The activations work element by element, so the backward operator serves this direction too."""
    is_gated, is_transposed = _is_gated(call), call.attributes.get("transpose_w", False)
    slopes, with_left = _activation_grad(arrays, call, False), _activation_grad(arrays, call, True)

    def of_activation(inputs: Tensors, tangents: Tensors) -> Tensors:
        x, up, moves = inputs[0], inputs[1] if is_gated else None, tangents[: 1 + is_gated]
        terms = [slopes(move, x, up)[place] for place, move in enumerate(moves) if move is not None]
        return (sum(terms[1:], terms[0]),)

    def of_product(inputs: Tensors, tangents: Tensors) -> Tensors:
        x, w, (dw, dbias) = inputs[0], inputs[-2], tangents[-2:]
        dy = 0 * arrays.ones((arrays.shape(arrays.rows(x))[0], arrays.shape(w)[0 if is_transposed else 1]), x)
        if _wants_left(call):
            dy = dy + arrays.matmul(arrays.rows(of_activation(inputs, tangents)[0]), w, False, is_transposed)
        if dw is not None:
            left = with_left(x, x, inputs[1] if is_gated else None)[2]
            dy = dy + arrays.matmul(arrays.rows(left), dw, False, is_transposed)
        return (dy if dbias is None else dy + dbias,)

    return of_activation if call.name == "gated_activation" else of_product


def composed(arrays: Arrays, call: Call) -> Rule:
    """Nothing is computed as 1 − sigmoid, 1 + tanh or 1 + erf, which cancel in a tail."""
    linear, cubic = _LOGISTIC.get(call.attributes["activation"], (0.0, 0.0))
    with_y = call.attributes["with_y"]

    def rule(dy: Tensor, x: Tensor, up: Tensor = None) -> Tensors:
        dy, bounded = arrays.wide(dy), arrays.maximum(arrays.wide(x), -_FLAT)
        near = arrays.minimum(bounded, _FLAT)
        if linear:
            bend = cubic * near * near if cubic else 0.0
            inner = near * (linear + bend)
            share = arrays.sigmoid(inner)
            density = share * arrays.sigmoid(-inner) * (linear + 3 * bend)
        else:
            share = 0.5 * arrays.erfc(near * -_SQRT_HALF)
            density = arrays.exp(-0.5 * near * near) * _NORMAL_PEAK
        value, dx = bounded * share, dy * (share + near * density)
        dup = unused = 0 * arrays.ones((1,), x)
        if up is not None:
            dx, dup, value = dx * arrays.wide(up), arrays.cast(dy * value, x), value * arrays.wide(up)
        return arrays.cast(dx, x), dup, arrays.cast(value, x) if with_y else unused

    return rule
