"""A tensor of the graph that is being traced, computed anew by one of our nodes.

The patterns are those of `fuse`. They search a copy of the nodes that lead to the tensor, and nothing in the graph is
changed: TensorFlow drops the stock nodes later, once nothing reads them.
"""

from collections.abc import Iterable, Sequence

import tensorflow as tf

from tbe_ops.fusion.options import Options
from tbe_ops.fusion.report import NearMiss
from tbe_ops.fusion.search import Fusion, search
from tbe_ops.fusion.selection import Candidate, Selection, Verdict
from tbe_ops.operators.registry import operator_of
from tbe_ops.patterns import LARGEST_FOLDED
from tbe_ops.patterns.graph import Step, Tensor
from tbe_ops.patterns.match import unit_axes
from tbe_ops.patterns.tensorflow.view import TensorFlowGraph
from tbe_ops.tensorflow import nodes

_NEAREST = 192  # nodes. They hold any pattern, and what proves the sizes of its inputs equal.
_OUTSIDE = "tbe_ops_output_"  # in a placeholder's name, between a node's name and the index of its output


def recomputed(tensor: tf.Tensor) -> tuple[tf.Tensor, tf.Operation] | None:
    """The same value, and the node of ours that gives it. None unless a pattern ends in the tensor."""
    end = tensor
    dtypes: list[tf.DType] = []
    fusions = {fusion.outputs[0].value.name: fusion for fusion in search_before([tensor], _NEAREST)[0]}
    while end.name not in fusions and end.op.type in ("Cast", "Identity"):
        end, dtypes = end.op.inputs[0], [end.dtype, *dtypes]
    if not (fusion := fusions.get(end.name)) or obstacle(fusion):
        return None

    operator = operator_of(fusion.op_type)
    inputs = [_operand(each, tensor.graph) for each in fusion.inputs]
    inputs += [None] * (len(operator.declaration.inputs) - len(inputs))
    attributes = {name: tuple(each) if isinstance(each, list) else each for name, each in fusion.attributes.items()}
    result = made = nodes.make(operator.name, inputs, attributes)
    for dtype in (end.dtype, *dtypes):
        result = tf.cast(result, dtype)
    result.set_shape(tensor.shape)
    return result, made.op


def search_before(tensors: Sequence[tf.Tensor], limit: float) -> tuple[list[Fusion], list[NearMiss]]:
    """Among the nearest `limit` nodes that the tensors follow from. The results name the nodes as their graph does."""
    with tf.init_scope():  # constants are folded eagerly
        graph = TensorFlowGraph(_copied(leading_to(tensors, limit)))
        fusions, near_misses = search(graph, _OneOutput(Options("tensorflow"), {}))
    return fusions, [miss for miss in near_misses if _has_one_output(miss.operator)]


def obstacle(fusion: Fusion) -> str | None:
    """`fuse` keeps a model's values. Here its gradients must stay too."""
    if any(map(_changes_gradient, (*fusion.replaced, *fusion.passed))):
        return "it stops or replaces a gradient"
    return None


def leading_to(tensors: Iterable[tf.Tensor], limit: float) -> list[tf.Operation]:
    """Nearest first."""
    found = list(dict.fromkeys(tensor.op for tensor in tensors))
    seen = set(found)
    for op in found:
        for operand in op.inputs:
            if operand.op not in seen and len(found) < limit:
                seen.add(operand.op)
                found.append(operand.op)
    return found


class _OneOutput(Selection):
    def judge(self, candidate: Candidate) -> Verdict:
        return super().judge(candidate) if _has_one_output(candidate.op_type) else Verdict("it has several outputs")


def _has_one_output(op_type: str) -> bool:
    """Others may already read an earlier output, such as a residual sum, from the stock node."""
    return len(operator_of(op_type).declaration.outputs) == 1


def _changes_gradient(step: Step) -> bool:
    op = step.origin.node
    if op.type == "StopGradient":
        return not all(_shifts_a_variance(op.inputs[0].op, reader) for reader in op.outputs[0].consumers())
    # tf.custom_gradient lists the result and the arguments, which for tf.nn.silu are x and a number.
    return op.type == "IdentityN" and not (len(op.inputs) == 3 and op.inputs[2].shape == [])


def _shifts_a_variance(mean: tf.Operation, difference: tf.Operation) -> bool:
    """As in tf.nn.moments. The gradient that it stops there is zero."""
    if mean.type != "Mean" or difference.inputs[0].name != mean.inputs[0].name:
        return False
    readers = {reader.type for reader in difference.outputs[0].consumers()}
    return difference.type == "SquaredDifference" or (difference.type == "Sub" and readers <= {"Square", "Mean"})


def _is_copied(op: tf.Operation) -> bool:
    """Not state, a call of a function, or a large constant."""
    if op.type == "Const":
        return op.outputs[0].shape.num_elements() <= LARGEST_FOLDED
    is_plain = all(each.dtype.is_numeric or each.dtype.is_bool for each in (*op.inputs, *op.outputs))
    return is_plain and not op.op_def.is_stateful and not any("func" in each.type for each in op.op_def.attr)


def _copied(operations: Sequence[tf.Operation]) -> tf.Graph:
    """A graph in which all else is a placeholder. A copied node keeps its name."""
    copied, graph_def, placeholders = dict.fromkeys(filter(_is_copied, operations)), tf.compat.v1.GraphDef(), set()

    def reference(tensor: tf.Tensor) -> str:
        if tensor.op in copied:
            return tensor.name
        if (name := f"{tensor.op.name}/{_OUTSIDE}{tensor.value_index}") not in placeholders:
            placeholders.add(name)
            types = {"dtype": {"type": tensor.dtype.as_datatype_enum}, "shape": {"shape": tensor.shape.as_proto()}}
            graph_def.node.add(name=name, op="Placeholder", attr=types)
        return name

    for op in copied:
        attributes = {name: value for name, value in op.node_def.attr.items() if not name.startswith("_")}
        attributes["_output_shapes"] = {"list": {"shape": [each.shape.as_proto() for each in op.outputs]}}
        graph_def.node.add(name=op.name, op=op.type, input=[*map(reference, op.inputs)], attr=attributes)
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(graph_def, name="")
    return graph


def _live(copy: tf.Tensor, graph: tf.Graph) -> tf.Tensor:
    name, _, index = copy.op.name.partition(f"/{_OUTSIDE}")
    return graph.get_operation_by_name(name).outputs[int(index or copy.value_index)]


def _operand(tensor: Tensor, graph: tf.Graph) -> tf.Tensor:
    """One that the graph lacks is built."""
    if tensor.value is not None or not (step := tensor.step):
        return _live(tensor.value, graph)
    if step.kind == "full":
        return tf.constant(step["value"], tensor.dtype, tensor.type.shape)
    before = _operand(step.inputs[0], graph)
    if step.kind == "cast":
        return tf.cast(before, tensor.dtype)
    if step.kind == "repeat":
        op = step["step"].origin.node
        shape = _live(op.inputs[1], graph) if op.type == "Reshape" else tf.shape(_live(op.outputs[0], graph))
        return tf.reshape(before, shape)
    dropped, missing = unit_axes(step.inputs[0].shape or (), tensor.shape or ())
    before = tf.squeeze(before, dropped) if dropped else before
    for axis in missing:
        before = tf.expand_dims(before, axis)
    return before
