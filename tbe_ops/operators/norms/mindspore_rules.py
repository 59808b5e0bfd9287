"""The norms' gradients, from MindSpore's own operators in float32."""

from typing import Any

from mindspore import ops

from tbe_ops.operators.mindspore_support import Backward, Tensors, like, sum_over, wide


@ops.constexpr
def _split_axes(axes: tuple[int, ...], rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The normalised axes and the others, both ascending."""
    normalised = sorted(axis % rank for axis in axes)
    return tuple(normalised), tuple(axis for axis in range(rank) if axis not in normalised)


def gradients(name: str, axes: tuple[int, ...], epsilon: float) -> Backward:
    centres, adds = name.endswith("layer_norm"), name.startswith("add_")

    def backward(inputs: Tensors, dout: Any) -> Tensors:
        x, weights = inputs[0], inputs[2 if adds else 1 :]
        over, others = _split_axes(axes, x.ndim)
        mean = ops.ReduceMean(keep_dims=True)
        dy = wide(dout[0] if adds else dout)
        values = wide(x) + wide(inputs[1]) if adds else wide(x)
        if centres:
            values = values - mean(values, over)
            values = values - mean(values, over)  # what the first mean missed, if it was large
        scale = ops.rsqrt(mean(values * values, over) + epsilon)
        unit = values * scale

        d_unit = dy
        d_weights: Tensors = ()
        if len(weights) > 0:
            gamma = wide(weights[0])
            for axis in others:
                gamma = ops.expand_dims(gamma, axis)
            d_unit = dy * gamma
            d_weights += (like(sum_over(dy * unit, others), weights[0]),)
        if len(weights) > 1:
            d_weights += (like(sum_over(dy, others), weights[1]),)

        dx = d_unit - unit * mean(d_unit * unit, over)
        if centres:
            dx = dx - mean(d_unit, over)
        dx = like(dx * scale + wide(dout[1]) if adds else dx * scale, x)
        return ((dx, dx) if adds else (dx,)) + d_weights

    return backward
