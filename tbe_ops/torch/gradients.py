"""Backward passes, composed from PyTorch's own operators in float32.

A rule takes the gradients of the outputs, the inputs by name, the names of those that need a gradient, and the
attributes. It returns gradients by name.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tbe_ops.operators.registry import Operator

Inputs = dict[str, Any]  # tensors, or None for those that are absent


def register(name: str, operator: Operator) -> None:
    if operator.name not in _RULES:  # a new operator, which serves for inference until it has a rule
        return
    names = [tensor.name for tensor in operator.schema.inputs]
    rule = _RULES[operator.name]

    def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.save_for_backward(*inputs[: len(names)])
        ctx.attributes = inputs[len(names) :]

    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs = dict(zip(names, ctx.saved_tensors, strict=True))
        wanted = {name for name, needed in zip(names, ctx.needs_input_grad, strict=False) if needed}
        wide = {name: t.float() if t is not None and t.is_floating_point() else t for name, t in inputs.items()}
        with torch.autocast("cpu", enabled=False):
            found = rule([gradient.float() for gradient in upstream], wide, wanted, *ctx.attributes)
        gradients = [found[name].to(inputs[name].dtype) if name in wanted else None for name in names]
        return (*gradients, *[None] * len(ctx.attributes))

    torch.library.register_autograd(name, backward, setup_context=save)


def _norm(
    upstream: list[Tensor], inputs: Inputs, wanted: Collection[str], axes: list[int], epsilon: float
) -> dict[str, Tensor]:
    """All four norms, with the normalised axes moved to the end, where gamma broadcasts."""
    x = inputs["x"] + inputs["residual"] if "residual" in inputs else inputs["x"]
    axes, last = sorted(axis % x.ndim for axis in axes), list(range(-len(axes), 0))
    x, dy = x.movedim(axes, last), upstream[0].movedim(axes, last)
    if "beta" in inputs:
        dx, found = _layer_norm(dy, x, inputs["gamma"], inputs["beta"], wanted, last, epsilon)
    else:
        dx, found = _rms_norm(dy, x, inputs["gamma"], wanted, last, epsilon)
    dx = dx.movedim(last, axes)
    if "residual" in inputs:
        dx = dx + upstream[1]
    return {**found, "x": dx, "residual": dx}


def _layer_norm(
    dy: Tensor, x: Tensor, gamma: Any, beta: Any, wanted: Collection[str], axes: list[int], epsilon: float
) -> tuple[Tensor, dict[str, Tensor]]:
    x, shape = x.contiguous(), x.shape[axes[0] :]
    _, mean, scale = torch.native_layer_norm(x.detach(), shape, None, None, epsilon)
    dx, dgamma, dbeta = torch.ops.aten.native_layer_norm_backward(
        dy.contiguous(), x, shape, mean, scale, gamma, beta, [True, "gamma" in wanted, "beta" in wanted]
    )
    return dx, {"gamma": dgamma, "beta": dbeta}


def _rms_norm(
    dy: Tensor, x: Tensor, gamma: Any, wanted: Collection[str], axes: list[int], epsilon: float
) -> tuple[Tensor, dict[str, Tensor]]:
    scale = (x.square().mean(axes, keepdim=True) + epsilon).rsqrt()
    unit = x * scale
    found = {"gamma": (dy * unit).sum_to_size(gamma.shape)} if "gamma" in wanted else {}
    dunit = dy if gamma is None else dy * gamma
    return torch.addcmul(dunit, unit, (dunit * unit).mean(axes, keepdim=True), value=-1) * scale, found


def _gelu_matmul(
    upstream: list[Tensor], inputs: Inputs, wanted: Collection[str], approximate: str, transpose_w: bool, _: str
) -> dict[str, Tensor]:
    x, w = inputs["x"], inputs["w"]
    rows, dy = x.unsqueeze(0).flatten(0, -2), upstream[0].unsqueeze(0).flatten(0, -2)  # [M, K] and [M, N]
    found = {}
    if "x" in wanted:
        dgelu = dy @ (w if transpose_w else w.T)
        found["x"] = torch.ops.aten.gelu_backward(dgelu, rows, approximate=approximate).reshape(x.shape)
    if "w" in wanted:
        gelu = functional.gelu(rows, approximate=approximate)
        found["w"] = dy.T @ gelu if transpose_w else gelu.T @ dy
    if "bias" in wanted:
        found["bias"] = dy.sum(0)
    return found


def _rope(
    upstream: list[Tensor], inputs: Inputs, wanted: Collection[str], mode: str, layout: str, rotary_dim: int
) -> dict[str, Tensor]:
    """Of (a, b) → (a·cos − b·sin, b·cos + a·sin), where a and b may each have a table entry of their own."""
    heads = layout.index("N")
    x, dy = inputs["x"].transpose(heads, 2), upstream[0].transpose(heads, 2)  # [B, S, N, D]
    width, table, positions = rotary_dim or x.shape[-1], inputs["cos"], inputs["positions"]
    per_element = table.shape[-1] == width

    def split(tensor: Tensor) -> Sequence[Tensor]:
        rotated = tensor[..., :width]
        return rotated.chunk(2, -1) if mode == "half" else (rotated[..., 0::2], rotated[..., 1::2])

    def join(a: Tensor, b: Tensor) -> Tensor:
        return torch.cat((a, b), -1) if mode == "half" else torch.stack((a, b), -1).flatten(-2)

    def factors(whole: Tensor) -> Sequence[Tensor]:
        rows = (whole[..., : x.shape[1], :] if positions is None else whole[positions]).unsqueeze(-2)
        return split(rows) if per_element else (rows, rows)

    def into_table(of_a: Tensor, of_b: Tensor) -> Tensor:
        rows = (join(of_a, of_b) if per_element else of_a + of_b).sum(2)  # [B, S, ·]
        if positions is not None:
            return torch.zeros_like(table).index_add(0, positions.expand(x.shape[:2]).flatten(), rows.flatten(0, 1))
        if table.ndim == 3:
            return rows.sum_to_size(table.shape)
        return functional.pad(rows.sum(0), (0, 0, 0, table.shape[0] - x.shape[1]))

    (a, b), (da, db) = split(x), split(dy)
    found = {}
    if "x" in wanted:
        (cos_a, cos_b), (sin_a, sin_b) = factors(table), factors(inputs["sin"])
        dx = join(torch.addcmul(da * cos_a, db, sin_b), torch.addcmul(db * cos_b, da, sin_a, value=-1))
        found["x"] = (torch.cat((dx, dy[..., width:]), -1) if rotary_dim else dx).transpose(heads, 2)
    if "cos" in wanted:
        found["cos"] = into_table(da * a, db * b)
    if "sin" in wanted:
        found["sin"] = into_table(-da * b, db * a)
    return found


_RULES: dict[str, Any] = {
    **dict.fromkeys(("layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm"), _norm),
    "gelu_matmul": _gelu_matmul,
    "rope": _rope,
}
