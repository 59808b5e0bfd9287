"""Freezing a `.keras` file. It may name only layers that come with Keras or with this pack, or that are registered."""

import json
import re
import sys
import zipfile
import zlib
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from tbe_ops.core.errors import ArgumentError, ToolchainError
from tbe_ops.fusion.tensorflow.graph_def import GraphDef, with_names

_CARRYING_CODE = ("Lambda", "__lambda__", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer")
_MODELLING = re.compile(
    r"builtins|keras|keras(\.src)?\."
    r"(activations|constraints|dtype_policies|initializers|layers|legacy\.layers|models|ops|quantizers|random|"
    r"regularizers|losses|metrics|optimizers)(\.\w+)*"
)
_INSTEAD = "if you trust the model, load it yourself and give the folder that model.export writes"


def freeze_keras_file(path: Path) -> GraphDef:
    if (backend := keras.config.backend()) != "tensorflow":
        raise ToolchainError(f"Keras runs on {backend}; freezing {path} needs KERAS_BACKEND=tensorflow")
    config = _config(path)
    config.pop("compile_config", None)  # it is not loaded
    for entry in _objects(config):
        _check(entry, path)
    try:
        model = keras.saving.load_model(path, compile=False, safe_mode=True)
        inputs = {each.name: tf.TensorSpec(each.shape, each.dtype, each.name) for each in model.inputs}
        names: list[str] = []

        def call(*tensors: tf.Tensor) -> list[tf.Tensor]:
            results = model(_arranged(model, list(tensors)), training=False)
            flat = keras.tree.flatten_with_path(results)
            names[:] = ["_".join(map(str, keys)) if isinstance(results, dict) else "" for keys, _ in flat]
            return [result for _, result in flat]

        function = tf.function(call, autograph=False).get_concrete_function(*inputs.values())
        frozen = convert_variables_to_constants_v2(function)
    except MemoryError:
        raise
    except Exception as error:  # Keras raises whatever a layer does
        cause: BaseException = error
        while cause.__context__:
            cause = cause.__context__
        reason = str(cause).strip().partition("\n")[0][:300]
        raise ArgumentError(f"{path}: Keras {keras.__version__} cannot load and trace it: {reason}") from error
    graph_def = frozen.graph.as_graph_def()
    outputs = {
        name or f"output_{place}": (tensor.name, tensor.dtype.as_datatype_enum)
        for place, (name, tensor) in enumerate(zip(names, frozen.outputs, strict=True))
    }
    return with_names(graph_def, {t.op.name: name for t, name in zip(frozen.inputs, inputs, strict=False)}, outputs)


def _arranged(model: keras.Model, tensors: list[tf.Tensor]) -> Any:
    return tensors[0] if isinstance(model, keras.Sequential) else keras.tree.pack_sequence_as(model.input, tensors)


def _config(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            config = json.loads(archive.read("config.json"))
            archive.getinfo("model.weights.h5")  # the other format, .npz, can hold pickles
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, RuntimeError) as error:
        raise ArgumentError(f"{path} is damaged, or is not a Keras 3 model: {error.args[0]}") from None
    if not isinstance(config, dict):
        raise ArgumentError(f"{path} is damaged: its config.json describes no model")
    return config


def _objects(config: Any) -> Iterator[dict[str, Any]]:
    pending = [config]
    while pending:
        item = pending.pop()
        if isinstance(item, dict) and "class_name" in item:
            yield item
        pending += item.values() if isinstance(item, dict) else item if isinstance(item, list) else ()


def _check(entry: dict[str, Any], path: Path) -> None:
    kind, module, registered = entry["class_name"], entry.get("module"), str(entry.get("registered_name"))
    name = str(entry.get("config") if kind == "function" else kind)
    if kind in _CARRYING_CODE:
        raise ArgumentError(f"{path} has a {name.strip('_')}, which would run code from the file; {_INSTEAD}")
    if registered.startswith("tbe_ops>"):
        import_module("tbe_ops.tensorflow")  # registers our layers
    if "module" not in entry or (name if kind == "function" else registered) in keras.saving.get_custom_objects():
        return
    # Keras would import a module of its own too, such as another backend.
    if not (isinstance(module, str) and _MODELLING.fullmatch(module) and module in sys.modules):
        raise ArgumentError(
            f"{path} needs {name} from {module or 'its own program'}, and nothing that a file names is imported; "
            f"{_INSTEAD}"
        )
