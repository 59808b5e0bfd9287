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


def _activation_grad(arrays: Arrays, call: Call) -> Callable[..., Tensors]:
    """(dy, gate, up) gives (dgate, dup), and (dy, x, None) gives (dx, the activated x)."""
    activation = call.attributes["activation"] if _is_gated(call) else _GELUS[call.attributes["approximate"]]
    return arrays.operator("activation_grad", activation=activation)


def _gated_activation(arrays: Arrays, call: Call) -> Callable[..., Tensor]:
    return arrays.operator("gated_activation", activation=call.attributes.get("activation", "silu"))


def saved(call: Call) -> tuple[str, ...]:
    """The left factor is computed again."""
    if _wants_left(call):
        return "x", "gate", "up", "w"
    return ("x", "gate", "up") if "w" in call.wanted else ()


def backward(arrays: Arrays, call: Call) -> Rule:
    activation_grad, gated_activation = _activation_grad(arrays, call), _gated_activation(arrays, call)
    is_gated, of_left, is_transposed = _is_gated(call), _wants_left(call), call.attributes.get("transpose_w")
    of_gate, of_up, of_w, of_bias = (name in call.wanted for name in ("gate", "up", "w", "bias"))

    def of_activation(tensors: Tensors, upstream: Tensors) -> Tensors:
        if not of_gate:
            return None, gated_activation(tensors[0], upstream[0])
        dgate, dup = activation_grad(upstream[0], tensors[0], tensors[1])
        return dgate, dup if of_up else None

    def of_product(tensors: Tensors, upstream: Tensors) -> Tensors:
        x, dy = tensors[0], arrays.rows(upstream[0])  # the products are in dy's dtype, as those of a stock layer are
        found: Tensors = (None, None) if is_gated else (None,)
        left, dw = None, None
        if of_left:
            d_left = arrays.matmul(dy, arrays.cast(tensors[-3], dy), False, not is_transposed)
            d_left = arrays.reshape(arrays.cast(d_left, x), arrays.shape(x))
            if is_gated:
                found = of_activation(tensors, (d_left,))
            else:
                dx, left = activation_grad(d_left, x, None)
                found = (dx,)
        if of_w:
            if is_gated:
                left = gated_activation(x, tensors[1])
            elif not of_left:
                left = activation_grad(x, x, None)[1]
            left = arrays.cast(arrays.rows(left), dy)
            dw = arrays.matmul(dy, left, True, False) if is_transposed else arrays.matmul(left, dy, True, False)
        return found + (dw, arrays.sum(arrays.wide(dy), 0) if of_bias else None)  # noqa: RUF005

    return of_activation if call.name == "gated_activation" else of_product


def tangents(arrays: Arrays, call: Call) -> Rule:
    activation_grad, gated_activation = _activation_grad(arrays, call), _gated_activation(arrays, call)
    is_gated, is_transposed = _is_gated(call), call.attributes.get("transpose_w", False)

    def of_activation(inputs: Tensors, tangents: Tensors) -> Tensors:
        x, up = inputs[0], inputs[1] if is_gated else None
        terms = [] if tangents[0] is None else [activation_grad(tangents[0], x, up)[0]]
        if "up" in call.wanted:
            terms.append(gated_activation(x, tangents[1]))
        return (sum(terms[1:], terms[0]),)

    def of_product(inputs: Tensors, tangents: Tensors) -> Tensors:
        x, w, (dw, dbias) = inputs[0], inputs[-2], tangents[-2:]
        dy = 0 * arrays.ones((arrays.shape(arrays.rows(x))[0], arrays.shape(w)[0 if is_transposed else 1]), x)
        if _wants_left(call):
            dy = dy + arrays.matmul(arrays.rows(of_activation(inputs, tangents)[0]), w, False, is_transposed)
        if dw is not None:
            left = gated_activation(x, inputs[1]) if is_gated else activation_grad(x, x, None)[1]
            dy = dy + arrays.matmul(arrays.rows(left), dw, False, is_transposed)
        return (dy if dbias is None else dy + dbias,)

    return of_activation if call.name == "gated_activation" else of_product


def composed(arrays: Arrays, call: Call) -> Rule:
    """Nothing is computed as 1 − sigmoid, 1 + tanh or 1 + erf, which cancel in a tail."""
    linear, cubic = _LOGISTIC.get(call.attributes["activation"], (0.0, 0.0))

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
        if up is None:
            return arrays.cast(dx, x), arrays.cast(value, x)
        return arrays.cast(dx * arrays.wide(up), x), arrays.cast(dy * value, x)

    return rule
