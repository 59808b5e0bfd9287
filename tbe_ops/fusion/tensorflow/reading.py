"""From any kind of TensorFlow model to a frozen GraphDef."""

from pathlib import Path

import tensorflow as tf

from tbe_ops.core.errors import ArgumentError
from tbe_ops.fusion.model_files import is_keras_file, saved_model_folder
from tbe_ops.fusion.tensorflow.graph_def import GraphDef, check_loadable, read_frozen
from tbe_ops.fusion.tensorflow.saved_models import freeze_saved_model
from tbe_ops.fusion.tensorflow.side_effects import all_nodes, called_functions


def read(model: Path) -> GraphDef:
    if folder := saved_model_folder(model):
        graph_def = freeze_saved_model(folder)
    elif is_keras_file(model):
        from tbe_ops.fusion.tensorflow.keras_files import freeze_keras_file  # which imports Keras

        graph_def = freeze_keras_file(model)
    else:
        graph_def = read_frozen(model)
        check_loadable(graph_def, model)
        return graph_def
    check_loadable(graph_def, model)
    for node in all_nodes(graph_def):
        if node.op.startswith("LookupTable"):
            raise ArgumentError(
                f"{model} cannot be frozen, since {node.name} reads a lookup table; export it without its preprocessing"
            )
    for node in all_nodes(graph_def):
        is_handle = node.op == "Placeholder" and node.attr["dtype"].type == tf.resource
        if is_handle or node.op.startswith(("Assign", "ResourceScatter")) or node.op == "ReadVariableOp":
            raise ArgumentError(
                f"{model} cannot be frozen, since it changes a variable as it runs ({node.name}); "
                "export it for inference, with any state as inputs and outputs"
            )
    return graph_def


def unsearched(graph_def: GraphDef) -> list[str]:
    """Warnings about the parts in which nothing can be fused."""
    warnings = []
    if names := sorted(function.signature.name for function in called_functions(graph_def)):
        others = f" and {len(names) - 3} more" if len(names) > 3 else ""
        warnings.append(f"the graph's library functions were not searched: {', '.join(names[:3])}{others}")
    if loops := sorted(node.name for node in graph_def.node if node.op == "LoopCond"):
        others = f" and {len(loops) - 1} more" if len(loops) > 1 else ""
        warnings.append(f"nothing is fused in a loop where TensorFlow knows no ranks: {loops[0]}{others}")
    return warnings
