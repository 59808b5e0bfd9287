"""A tensor of the graph that is being traced, computed anew by one of our nodes.

The patterns are those of `fuse`. They search a copy of the nodes that lead to the tensor, and nothing in the graph is
changed: TensorFlow drops the stock nodes later, once nothing reads them.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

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
_OWN_GRADIENT = "_gradient_op_type"  # the attribute of a node whose gradient has been replaced


class Recomputed(NamedTuple):
    value: tf.Tensor
    node: tf.Operation  # ours
    bypassed: set[str]  # the names of stock nodes by which the value has no gradient any more


def recomputed(tensor: tf.Tensor, outside: Collection[tf.Operation]) -> Recomputed | None:
    """The same value from a node of ours. None unless a pattern ends in the tensor, and has no node of `outside`."""
    end = tensor
    dtypes: list[tf.DType] = []
    fusions = {fusion.outputs[0].value.name: fusion for fusion in search_before([tensor], _NEAREST, outside)[0]}
    while end.name not in fusions and end.op.type in ("Cast", "Identity") and _OWN_GRADIENT not in end.op.node_def.attr:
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
    return Recomputed(result, made.op, {step.origin.name for step in (*fusion.replaced, *fusion.passed)})


def search_before(
    tensors: Sequence[tf.Tensor], limit: float, outside: Collection[tf.Operation] = ()
) -> tuple[list[Fusion], list[NearMiss]]:
    """Among the nearest `limit` nodes that the tensors follow from. The results name the nodes as their graph does."""
    with tf.init_scope():  # constants are folded eagerly
        graph = TensorFlowGraph(_copied([op for op in leading_to(tensors, limit) if op not in outside]))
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
    return _OWN_GRADIENT in op.node_def.attr and not _is_silu(op)


def _is_silu(op: tf.Operation) -> bool:
    """tf.nn.silu has a tf.custom_gradient, which lists the result, x · sigmoid(beta · x), and then x and beta."""
    if op.type != "IdentityN" or len(op.inputs) != 3:
        return False
    result, x, beta = op.inputs
    if result.op.type != "Mul" or (sigmoid := result.op.inputs[1].op).type != "Sigmoid":
        return False
    factors = (result.op.inputs[0], *sigmoid.inputs[0].op.inputs)
    return [each.name for each in factors] == [x.name, beta.name, x.name]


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
        given = op.node_def.attr
        attributes = {name: given[name] for name in given if name == _OWN_GRADIENT or not name.startswith("_")}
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
