"""The gradients of the activations and their products, from MindSpore's own operators in float32."""

from typing import Any

from mindspore import ops

from tbe_ops.operators.mindspore_support import Backward, Tensors, as_rows, like, sum_over, wide
from tbe_ops.operators.products.slopes import left_factor


def gradients(name: str, transpose_w: bool = False, **attributes: Any) -> Backward:
    count, form = (1, attributes["approximate"]) if name == "gelu_matmul" else (2, attributes["activation"])
    value_and_slopes = left_factor(ops, form)

    def of_activation(inputs: Tensors, dout: Any) -> Tensors:
        _, slopes = value_and_slopes((wide(inputs[0]), wide(inputs[1])))
        return like(wide(dout) * slopes[0], inputs[0]), like(wide(dout) * slopes[1], inputs[1])

    def of_product(inputs: Tensors, dout: Any) -> Tensors:
        x, w, dy = inputs[0], inputs[count], as_rows(dout)
        left, slopes = value_and_slopes([as_rows(each) for each in inputs[:count]])
        d_left = ops.MatMul(False, not transpose_w)(dy, wide(w))
        found = tuple([like(ops.reshape(d_left * slope, x.shape), x) for slope in slopes])
        over_rows = ops.MatMul(True, False)
        found += (like(over_rows(dy, left) if transpose_w else over_rows(left, dy), w),)
        if len(inputs) == len(found):
            return found
        return found + (like(sum_over(dy, (0,)), inputs[-1]),)  # noqa: RUF005

    return of_activation if name == "gated_activation" else of_product
