"""The norms' derivatives. See operators/differentiation.py."""

from collections.abc import Callable

from tbe_ops.operators.differentiation import Arrays, Call, Rule, Tensor, Tensors


def _adds(call: Call) -> bool:
    return call.name.startswith("add_")


def _centres(call: Call) -> bool:
    return call.name.endswith("layer_norm")


def _norm_grad(arrays: Arrays, call: Call, with_dgamma: bool, with_dbeta: bool) -> Callable[..., Tensors]:
    return arrays.operator(
        "norm_grad",
        epsilon=call.attributes["epsilon"],
        centre=_centres(call),
        with_dgamma=with_dgamma,
        with_dbeta=with_dbeta,
        parts=call.parts,
    )


def saved(call: Call) -> tuple[str, ...]:
    """The statistics are computed again. Of beta only the shape is read, and only for other axes than the last."""
    reads_beta = "beta" in call.wanted and call.attributes["axes"] != (-1,)
    return ("sum" if _adds(call) else "x", "gamma", *["beta"] * reads_beta)


def backward(arrays: Arrays, call: Call) -> Rule:
    axes, adds, centres, has_parts = call.attributes["axes"], _adds(call), _centres(call), call.parts > 1
    of_x, of_residual, of_gamma, of_beta = (name in call.wanted for name in ("x", "residual", "gamma", "beta"))
    norm_grad, gamma_place = _norm_grad(arrays, call, of_gamma, of_beta), 2 if adds else 1
    moves = axes != (-1,)  # the usual call is spared every step that it does not need

    def rule(tensors: Tensors, upstream: Tensors) -> Tensors:
        x, gamma = tensors[-1] if adds else tensors[0], tensors[gamma_place]
        rows, weights, dy, dsum = x, gamma, upstream[0], upstream[1] if adds else None
        if moves:
            rows, dy = arrays.merge(x, axes), arrays.merge(dy, axes)
            weights = None if gamma is None else arrays.reshape(gamma, (-1,))
            dsum = None if dsum is None else arrays.merge(dsum, axes)
        if gamma is None:
            weights = arrays.ones((arrays.shape(rows)[-1],), x)
        dx, dgamma, dbeta = norm_grad(dy, rows, weights, dsum)
        dgamma = (arrays.sum(dgamma, 0) if has_parts else arrays.reshape(dgamma, (-1,))) if of_gamma else None
        dbeta = (arrays.sum(dbeta, 0) if has_parts else arrays.reshape(dbeta, (-1,))) if of_beta else None
        if moves:
            dx = arrays.unmerge(dx, x, axes)
            dgamma = arrays.reshape(dgamma, arrays.shape(gamma)) if of_gamma else None
            dbeta = arrays.reshape(dbeta, arrays.shape(tensors[gamma_place + 1])) if of_beta else None
        found = (dx if of_x else None, dx if of_residual else None) if adds else (dx if of_x else None,)
        return found + ((dgamma, dbeta) if centres else (dgamma,))

    return rule


def tangents(arrays: Arrays, call: Call) -> Rule:
    """Normalising has a symmetric Jacobian, so the backward operator serves this direction too."""
    axes, adds, centres = call.attributes["axes"], _adds(call), _centres(call)
    norm_grad, gamma_place = _norm_grad(arrays, call, False, False), 2 if adds else 1
    normalise = arrays.operator(call.name.removeprefix("add_"), axes=(-1,), epsilon=call.attributes["epsilon"])

    def rule(inputs: Tensors, tangents: Tensors) -> Tensors:
        x, gamma = inputs[0] + inputs[1] if adds else inputs[0], inputs[gamma_place]
        moves = [each for each in tangents[:gamma_place] if each is not None]
        dx = sum(moves, 0 * arrays.ones(arrays.shape(x), x))
        rows = arrays.merge(x, axes)
        dy = arrays.merge(dx, axes)
        if moves:
            dy = norm_grad(dy, rows, arrays.ones((arrays.shape(rows)[-1],), x), None)[0]
            dy = dy if gamma is None else dy * arrays.reshape(gamma, (-1,))
        if "gamma" in call.wanted:
            dy = dy + normalise(rows, *[None] * (1 + centres)) * arrays.reshape(tangents[gamma_place], (-1,))
        if "beta" in call.wanted:
            dy = dy + arrays.reshape(tangents[-1], (-1,))
        return (arrays.unmerge(dy, x, axes), dx)[: 1 + adds]

    return rule


def composed(arrays: Arrays, call: Call) -> Rule:
    epsilon, centres, parts = (call.attributes[name] for name in ("epsilon", "centre", "parts"))
    with_dgamma, with_dbeta = call.attributes["with_dgamma"], call.attributes["with_dbeta"]

    def in_parts(terms: Tensor) -> Tensor:
        """Only the sum of the parts is defined."""
        return arrays.ones((parts, 1), terms) * (arrays.sum(arrays.rows(terms), 0) / parts)

    def rule(dy: Tensor, x: Tensor, gamma: Tensor, dsum: Tensor = None) -> Tensors:
        dy, values = arrays.wide(dy), arrays.wide(x)
        if centres:
            values = values - arrays.mean(values)
            values = values - arrays.mean(values)  # what the first mean missed, if it was large
        scale = arrays.rsqrt(arrays.mean(values * values) + epsilon)
        unit, d_unit = values * scale, dy * arrays.wide(gamma)
        dx = d_unit - unit * arrays.mean(d_unit * unit)
        dx = (dx - arrays.mean(d_unit) if centres else dx) * scale
        if dsum is not None:
            dx = dx + arrays.wide(dsum)
        unused = 0 * arrays.ones((1, 1), dy)
        return (
            arrays.cast(dx, x),
            in_parts(dy * unit) if with_dgamma else unused,
            in_parts(dy) if with_dbeta else unused,
        )

    return rule
