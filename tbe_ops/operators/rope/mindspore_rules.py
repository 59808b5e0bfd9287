"""RoPE's gradients, from MindSpore's own operators in float32."""

from typing import Any

from mindspore import Tensor, ops

from tbe_ops.operators.mindspore_support import Backward, Tensors, as_rows, like, sum_over, wide


def _unpair(tensor: Tensor, width: int, mode: str) -> tuple[Tensor, Tensor]:
    """The first and the second elements of the pairs in the leading `width` of the last axis."""
    if mode == "half":
        return tensor[..., : width // 2], tensor[..., width // 2 : width]
    return tensor[..., 0:width:2], tensor[..., 1:width:2]


def _pair(first: Tensor, second: Tensor, mode: str) -> Tensor:
    if mode == "half":
        return ops.concat((first, second), -1)
    return ops.reshape(ops.stack((first, second), -1), first.shape[:-1] + (2 * first.shape[-1],))  # noqa: RUF005


def _table_rows(table: Tensor, positions: Tensor | None, batch: int, length: int) -> Tensor:
    """[B, S]: each token's row of the table, with its leading axes merged."""
    if positions is None:
        count = table.shape[0] if table.ndim == 3 else 1
        positions = ops.reshape(ops.range(0, count * length, 1), (count, length))
    return ops.broadcast_to(positions, (batch, length))


def gradients(name: str, mode: str, layout: str, rotary_dim: int) -> Backward:
    length_axis, head_axis = layout.index("S"), layout.index("N")

    def backward(inputs: Tensors, dout: Any) -> Tensors:
        x, cos, sin, dy = inputs[0], inputs[1], inputs[2], wide(dout)
        positions = inputs[3] if len(inputs) == 4 else None
        width = rotary_dim if rotary_dim > 0 else x.shape[-1]
        per_element = cos.shape[-1] == width
        rows = _table_rows(cos, positions, x.shape[0], x.shape[length_axis])

        def factors(table: Tensor) -> tuple[Tensor, Tensor]:
            picked = ops.expand_dims(ops.gather(as_rows(table), rows, 0), head_axis)
            return _unpair(picked, width, mode) if per_element else (picked, picked)

        def table_gradient(table: Tensor, first: Tensor, second: Tensor) -> Tensor:
            by_token = sum_over(_pair(first, second, mode) if per_element else first + second, (head_axis,))
            by_row = ops.unsorted_segment_sum(by_token, rows, as_rows(table).shape[0])
            return like(ops.reshape(by_row, table.shape), table)

        # y's pair is (a·cos_a − b·sin_a, b·cos_b + a·sin_b).
        a, b = _unpair(wide(x), width, mode)
        da, db = _unpair(dy, width, mode)
        cos_a, cos_b = factors(cos)
        sin_a, sin_b = factors(sin)
        dx = _pair(da * cos_a + db * sin_b, db * cos_b - da * sin_a, mode)
        if width < x.shape[-1]:
            dx = ops.concat((dx, dy[..., width:]), -1)
        dx, d_cos, d_sin = like(dx, x), table_gradient(cos, da * a, db * b), table_gradient(sin, -da * b, db * a)
        if positions is None:
            return dx, d_cos, d_sin
        return dx, d_cos, d_sin, ops.zeros_like(positions)

    return backward
