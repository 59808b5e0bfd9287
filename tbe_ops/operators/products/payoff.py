"""Whether a fused product beats an activation kernel followed by the built-in matmul."""

import math

from tbe_ops.core.binding import Layout
from tbe_ops.core.declarations import SAME
from tbe_ops.emulator.cycles.budget import Budget
from tbe_ops.emulator.cycles.payoff import Node, Payoff, Times
from tbe_ops.operators.products.profile import ProductCall, elementwise_call, fused_and_unfused_us, fused_us


def _times(node: Node, shape: tuple[int, ...], budget: Budget) -> Times:
    return Times(*fused_and_unfused_us(_call(node, shape), budget))


def _without_overlap(node: Node, shape: tuple[int, ...], budget: Budget) -> float:
    return fused_us(_call(node, shape), budget, overlap=False)


def _activation_times(node: Node, shape: tuple[int, ...], budget: Budget) -> Times:
    inputs = [Layout(dtype, shape) for dtype in node.dtypes.values()]
    return Times(elementwise_call(node.operator, node.soc, inputs, node.attributes).profile(budget).timing.microseconds)


def _call(node: Node, shape: tuple[int, ...]) -> ProductCall:
    """With w in FRACTAL_NZ, to which ATC converts it."""
    attributes = dict(node.attributes)
    if attributes["out_dtype"] == SAME:
        attributes["out_dtype"] = node.dtypes["w"]
    n = node.shapes["w"][0 if attributes["transpose_w"] else 1]
    rows = math.prod(shape[:-1])
    return ProductCall(node.operator, node.soc, rows, shape[-1], n, bias="bias" in node.dtypes, **attributes)


PAYOFFS = {
    name: Payoff(
        _times,
        baseline,
        _without_overlap,
        f"CANN may instead fuse {activation} into the product before it, which would gain as much; "
        f"compare with --skip {skipped} on an NPU",
    )
    for name, baseline, activation, skipped in (
        ("gelu_matmul", "GELU and a matmul", "GELU", "gelu_matmul"),
        ("gated_matmul", "gated_activation and a matmul", "the activation", "gated_matmul --skip gated_activation"),
    )
} | {"gated_activation": Payoff(_activation_times)}
