"""Putting the operators into a Keras model that exists."""

import math
import operator
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask

from tbe_ops.core.errors import ArgumentError
from tbe_ops.core.patch_report import PatchReport
from tbe_ops.tensorflow.layers import require_tensorflow_backend
from tbe_ops.tensorflow.recomputing import Recomputed, leading_to, obstacle, recomputed, search_before

_KEPT_GRAPHS = ("train_function", "test_function", "predict_function", "generate_function")
# The nodes that give the outermost patched call its arguments. Its caller may want a gradient by one, so they stay.
_callers_nodes: ContextVar[set[tf.Operation] | None] = ContextVar("callers_nodes", default=None)


class _FusedCall:
    """Stands in for a layer's `call`. Where a graph is being built, a node of ours gives the result if one can."""

    def __init__(self, layer: keras.Layer) -> None:
        self.__wrapped__ = layer.call  # Keras reads the signature
        self.made: list[Recomputed] | None = []  # kept only while `patch` looks
        self.is_swapped = True  # otherwise the layer only contains one that is

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if tf.executing_eagerly() or tf.__internal__.get_enclosing_xla_context():  # XLA has no kernels for our nodes
            return self.__wrapped__(*arguments, **options)
        outside = _outside((arguments, options))
        token = _callers_nodes.set(outside)
        try:
            result = self.__wrapped__(*arguments, **options)
        finally:
            _callers_nodes.reset(token)
        return self._fused(result, outside) if self.is_swapped else result

    @tf.autograph.experimental.do_not_convert
    def _fused(self, result: Any, outside: set[tf.Operation]) -> Any:
        leaves = keras.tree.flatten(result)
        fused = [self._fused_leaf(leaf, outside) for leaf in leaves]
        return result if all(map(operator.is_, fused, leaves)) else keras.tree.pack_sequence_as(result, fused)

    def _fused_leaf(self, leaf: Any, outside: set[tf.Operation]) -> Any:
        is_traced = tf.is_symbolic_tensor(leaf) and leaf.graph is tf.compat.v1.get_default_graph()
        if not (is_traced and leaf.dtype.is_floating and (found := recomputed(leaf, outside))):
            return leaf
        if self.made is not None:
            self.made.append(found)
        set_keras_mask(found.value, get_keras_mask(leaf))
        return found.value


@tf.autograph.experimental.do_not_convert
def _outside(arguments: Any) -> set[tf.Operation]:
    if (nodes := _callers_nodes.get()) is not None:
        return nodes
    return {each.op for each in keras.tree.flatten(arguments) if tf.is_symbolic_tensor(each)}


def patch(model: keras.Layer) -> PatchReport:
    """Make this built model, and no other, use the operators in its graphs. Returns what was swapped.

    A layer is swapped if its result is a norm, a rotation or a feed-forward block, whatever its class. It keeps that
    class, its weights and its configuration. A second call swaps nothing.
    """
    layers = _layers("patch", model)
    require_tensorflow_backend()
    if not any(layer.built for layer in layers):
        raise ArgumentError(f"patch: {model.name} is not built; call it once first")
    if tf.config.get_visible_devices("GPU"):
        return PatchReport(skipped={model.name: "it runs on a GPU, for which the operators have no kernels"})

    calls = {layer: _FusedCall(layer) for layer in layers if "call" not in vars(layer)}
    report, used = PatchReport(), set()
    try:
        for layer, call in calls.items():
            object.__setattr__(layer, "call", call)
        for outputs in _traces(model, report):
            running = set(leading_to(outputs, math.inf))
            returned = {output.op.inputs[0].op.name for output in outputs}  # a function ends in an Identity of each
            for layer, call in calls.items():
                made = [each for each in call.made or () if each.node in running]
                if any(each.bypassed & returned for each in made):
                    report.skipped[layer.path or layer.name] = "the model also returns a value from inside it"
                elif made:
                    report.swapped[layer.path or layer.name] = made[0].node.type
                    used.add(layer)
            report.skipped.update(_left(outputs))
    finally:
        for layer, call in calls.items():
            call.made, call.is_swapped = None, layer in used
            if used.isdisjoint(layer._flatten_layers()):
                object.__delattr__(layer, "call")
    _forget_graphs(layers)
    return report


def unpatch(model: keras.Layer) -> None:
    """Undo `patch`."""
    layers = _layers("unpatch", model)
    for layer in layers:
        if isinstance(vars(layer).get("call"), _FusedCall):
            object.__delattr__(layer, "call")
    _forget_graphs(layers)


def _layers(function: str, model: Any) -> list[keras.Layer]:
    if not isinstance(model, keras.Layer):
        raise ArgumentError(f"{function}: model is a {type(model).__name__}; it must be a Keras model or layer")
    return model._flatten_layers()


def _forget_graphs(layers: list[keras.Layer]) -> None:
    for layer in layers:
        for name in _KEPT_GRAPHS:
            if getattr(layer, name, None) is not None:
                setattr(layer, name, None)


def _traces(layer: keras.Layer, report: PatchReport) -> Iterator[list[tf.Tensor]]:
    """The outputs of a graph of the layer or, if its inputs cannot be told, of graphs of the layers in it."""
    try:
        outputs = _trace(layer)
    except Exception as error:  # from the user's own `call`, on inputs that may not suit it
        failure = f"only its parts were searched, since tracing it raised {type(error).__name__}"
        report.skipped[layer.path or layer.name] = failure
        for part in layer._flatten_layers(include_self=False, recursive=False):
            if part.built and not isinstance(part, keras.layers.InputLayer):
                yield from _traces(part, report)
    else:
        yield outputs


def _trace(layer: keras.Layer) -> list[tf.Tensor]:
    """Keras keeps a functional model's inputs, but of any other layer only their shapes."""
    if getattr(layer, "inputs", None):
        inputs = layer.inputs[0] if isinstance(layer, keras.Sequential) else layer.input
        specs = [keras.tree.map_structure(lambda each: tf.TensorSpec(each.shape, each.dtype), inputs)]
        named = {}
    else:
        shapes = layer._build_shapes_dict or {}
        named = {
            name.removesuffix("_shape"): keras.tree.map_shape_structure(
                lambda sizes: tf.TensorSpec(sizes, layer.compute_dtype), shape
            )
            for name, shape in shapes.items()
            if shape is not None
        }
        specs = [named.pop(next(iter(named)))]  # `build` may call the first by another name than `call`

    @tf.function(autograph=False)
    def run(*arguments: Any, **options: Any) -> list[tf.Tensor]:
        with keras.StatelessScope(collect_losses=True):
            return [each for each in keras.tree.flatten(layer(*arguments, **options)) if tf.is_tensor(each)]

    return run.get_concrete_function(*specs, **named).outputs


def _left(outputs: list[tf.Tensor]) -> dict[str, str]:
    """By the names of nodes, which start with those of their layers."""
    fusions, near_misses = search_before(outputs, math.inf)
    reasons = {each.name: obstacle(each) or "its result is not what a layer returns" for each in fusions}
    return reasons | {miss.node: miss.reason for miss in near_misses}
