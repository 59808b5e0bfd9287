"""A node's `bprop`, from its operator's derivatives.py. Without one, it serves for inference.

MindSpore derives forward mode from these, by differentiating a gradient with respect to what came from upstream.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from mindspore import Tensor, ops

from tbe_ops.mindspore import arrays, sources
from tbe_ops.operators.differentiation import PARTS_ON_NPU, Call, Rule, Tensors
from tbe_ops.operators.registry import Operator


def bprop(operator: Operator, attributes: Mapping[str, Any], are_given: Sequence[bool], target: str) -> Rule | None:
    """MindSpore does not tell which gradients it needs. A graph drops the work for the others."""
    derivatives, declaration = operator.part("derivatives"), operator.declaration
    if derivatives is None:
        return None
    places = [place for place, is_given in enumerate(are_given) if is_given]
    dtypes = next(iter(declaration.combinations()))
    wanted = [name for place in places if "float" in dtypes[name := declaration.inputs[place].name][0]]
    call = Call(operator.name, attributes, wanted, 1 if target == "CPU" else PARTS_ON_NPU)

    # MindSpore counts a bprop's parameters, which are the given inputs, the result and its gradient.
    given = "".join(f"input{place}, " for place in places)
    declared = "".join(f"input{place}, " if is_given else "None, " for place, is_given in enumerate(are_given))
    outputs, upstream = ("out", "dout") if len(declaration.outputs) > 1 else ("(out,)", "(dout,)")
    name = f"bprop_of_{operator.name}_{''.join(map(str, places))}"
    source = f"""def {name}({given}out, dout):
    if ops.size(input0) == 0:
        return ({"".join(f"ops.zeros_like(input{place}), " for place in places)})
    found = rule(({declared}) + {outputs}, {upstream})
    return ({"".join(f"like(found[{place}], input{place}), " for place in places)})
"""
    if declaration.is_backward:
        rule = _through(derivatives.composed(arrays, call), len(places))
    else:
        rule = derivatives.backward(arrays, call)
    return sources.define(name, source, __name__, {"rule": rule, "like": _like})


def _like(gradient: Tensor | None, tensor: Tensor) -> Tensor:
    return ops.zeros_like(tensor) if gradient is None else arrays.cast(gradient, tensor)


def _through(composed: Rule, count: int) -> Rule:
    """A backward operator's rule: MindSpore's own gradient of the same function in elementary steps."""
    gradient = ops.GradOperation(get_all=True)  # `sens_param` would refuse an unknown size

    def weighted(*tensors: Tensor) -> Tensors:
        outputs = composed(*tensors[:count])
        return tuple([arrays.wide(outputs[place]) * tensors[count + place] for place in range(len(outputs))])

    def rule(tensors: Tensors, upstream: Tensors) -> Tensors:
        # PyNative mode sums over every use of a tensor, so one that is given twice must become two.
        return gradient(weighted)(*tuple([arrays.wide(tensor) * 1 for tensor in tensors[:count] + upstream]))

    return rule
