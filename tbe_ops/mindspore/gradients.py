"""A node's `bprop`, from `gradients` in its operator's mindspore_rules.py. Without one, it serves for inference.

That takes the operator's name and the attributes, and returns a function from the given inputs and the result's
gradient to those inputs' gradients.
"""

from collections.abc import Callable, Mapping
from typing import Any

from mindspore import ops

from tbe_ops.core import signatures
from tbe_ops.operators.mindspore_support import Tensors
from tbe_ops.operators.registry import Operator


def bprop(operator: Operator, attributes: Mapping[str, Any], input_count: int) -> Callable[..., Tensors] | None:
    rules = operator.part("mindspore_rules")
    if rules is None or operator.declaration.is_backward:
        return None
    backward = rules.gradients(operator.name, **attributes)

    def gradients(inputs: Tensors, dout: Any) -> Tensors:
        if ops.size(inputs[0]) == 0:  # MindSpore's reductions refuse an empty tensor, or leave their result unset
            return tuple([ops.zeros_like(tensor) for tensor in inputs])
        return backward(inputs, dout)

    # MindSpore counts a bprop's parameters, which are the inputs, the result and its gradient.
    inputs = "".join(f"input{place}, " for place in range(input_count))
    name = f"bprop_of_{input_count}"
    source = f"def {name}({inputs}out, dout):\n    return gradients(({inputs}), dout)\n"
    return signatures.define(name, source, __name__, {"gradients": gradients})
