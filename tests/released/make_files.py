"""Wrote `a76753f/`. It is kept as a record: files that a later version wrote would prove nothing.

With that commit checked out in RELEASED, and for each PART of core, onnx, torch, tensorflow and mindspore:

    PYTHONPATH=RELEASED TBE_OPS_CACHE=/tmp/tbe-ops-released python make_files.py PART FOLDER
"""

import importlib
import inspect
import json
import os
import pickle
import sys
from pathlib import Path

import click
import numpy as np

import tbe_ops as ops
from tbe_ops import cli

X = np.random.default_rng(0).normal(size=(2, 3, 2, 8)).astype("float32")
TOKENS = np.arange(10).reshape(2, 5)


def record(name, entries):
    lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    Path(f"{name}.json").write_text(f"{{\n{lines}\n}}\n")


def parameters(function):
    """Name, kind and, if there is one, the default."""
    return [
        [each.name, each.kind.name, *([] if each.default is each.empty else [repr(each.default).split(" at 0x")[0]])]
        for each in inspect.signature(function).parameters.values()
    ]


def record_signatures(module_name):
    module, found = importlib.import_module(module_name), {}
    for name in module.__all__:
        value = getattr(module, name)
        is_exception = inspect.isclass(value) and issubclass(value, Exception)
        found[name] = parameters(value) if callable(value) and not is_exception else None
        for method in ("forward", "call", "construct"):
            if inspect.isclass(value) and hasattr(value, method):
                found[f"{name}.{method}"] = parameters(getattr(value, method))
    record(module_name, found)


def commands(command, words=()):
    """Each command line's options and arguments, with their choices."""
    flags = {
        flag: [str(choice) for choice in getattr(each.type, "choices", ())]
        for each in command.params
        for flag in (*each.opts, *each.secondary_opts)
    }
    found = {" ".join(words): flags}
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            found |= commands(command.get_command(context, name), (*words, name))
    return found


def make_core():
    record_signatures("tbe_ops")
    record("commands", commands(cli._tbe_ops))
    np.savez("inputs.npz", x=X, tokens=TOKENS)
    tensor = ops.to_format(X, "NC1HWC0", ori_format="NCHW")
    Path("tensor.pickle").write_bytes(pickle.dumps(tensor))
    case = ["gelu_matmul", "--shape", "48,256,272", "--soc", "910B1"]
    assert cli.main(["tune", *case, "-o", "tuning.json"]) == 0
    Path(".tuning.json.lock").unlink(missing_ok=True)
    return {"tensor": ops.to_nd(ops.layer_norm(tensor, axis=1))}


def make_onnx():
    import onnx
    import onnxruntime

    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 23]> model (float[2, 3, 2, 8] x) => (float[2, 3, 2, 5] y) {
            a = LayerNormalization<epsilon = 0.25>(x, gamma, beta)
            b = RMSNormalization<epsilon = 0.5>(a, gamma)
            first_sum = Add(b, x)
            c = LayerNormalization(first_sum, gamma, beta)
            second_sum = Add(c, a)
            d = RMSNormalization(second_sum, gamma)
            e = RotaryEmbedding<interleaved = 1>(d, cos, sin)
            f = Gelu<approximate = "tanh">(e)
            g = MatMul(f, w)
            y = Add(g, bias)
        }""")
    random = np.random.default_rng(1)
    for name, shape in {"gamma": 8, "beta": 8, "cos": (2, 2, 4), "sin": (2, 2, 4), "w": (8, 5), "bias": 5}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(random.normal(size=shape).astype("float32"), name))
    onnx.save(model, "plain.onnx")
    for target in ("atc", "onnxruntime"):
        print(ops.fuse("plain.onnx", f"for_{target}.onnx", target=target, verify=True))
    return {"y": onnxruntime.InferenceSession("for_onnxruntime.onnx").run(None, {"x": X})[0]}


def make_torch():
    import torch
    from transformers import AutoConfig, AutoModel

    import tbe_ops.torch as fused

    record_signatures("tbe_ops.torch")
    torch.manual_seed(0)

    def randomised(model):
        for parameter in model.requires_grad_(False).parameters():
            parameter += torch.randn_like(parameter) / 4
        return model.eval()

    results = {}
    sizes = {
        "vocab_size": 10,
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": 8,
    }
    wide = {"intermediate_size": 16}
    for family, more in {"bert": wide, "distilbert": {"hidden_dim": 16}, "gpt2": {}, "llama": wide}.items():
        model = randomised(AutoModel.from_config(AutoConfig.for_model(family, **sizes, **more)))
        print(fused.patch(model))
        torch.save(model, f"{family}.pt")
        results[family] = model(torch.from_numpy(TOKENS)).last_hidden_state

    stock = torch.nn.Sequential(torch.nn.LayerNorm(8, eps=0.25), torch.nn.RMSNorm((2, 8)))
    fused.patch(stock)
    own = [fused.AddLayerNorm(8), fused.AddRMSNorm(8), fused.RotaryEmbedding(4, mode="interleaved")]
    layers = randomised(torch.nn.ModuleList([stock, *own, fused.GeluLinear(8, 5)]))
    torch.save(layers, "layers.pt")

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = layers

        def forward(self, x):
            norms, add_layer_norm, add_rms_norm, rotary, linear = self.layers
            return linear(rotary(add_rms_norm(*add_layer_norm(norms(x), x))[0]))

    program = torch.export.export(Block(), (torch.from_numpy(X),))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # holds this machine's paths
    torch.export.save(program, "block.pt2")
    return results | {"block": Block()(torch.from_numpy(X))}


def make_tensorflow():
    import keras
    import tensorflow as tf
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    import tbe_ops.tensorflow as fused

    record_signatures("tbe_ops.tensorflow")
    random = np.random.default_rng(1)
    x = keras.Input(X.shape[1:])
    y = fused.RMSNorm(epsilon=0.5)(fused.LayerNorm(epsilon=0.25)(x))
    y, _ = fused.AddRMSNorm()(*fused.AddLayerNorm()(y, x))
    model = keras.Model(x, fused.GeluDense(5)(fused.RotaryEmbedding()(y)))
    model.set_weights([random.normal(size=weight.shape) for weight in model.weights])
    model.save("block.keras")
    model.export("saved_model", verbose=False)

    gamma, w = (random.normal(size=shape).astype("float32") for shape in (8, (8, 5)))

    @tf.function(input_signature=[tf.TensorSpec(X.shape, name="x")])
    def plain(x):
        y = x * tf.math.rsqrt(tf.reduce_mean(tf.square(x), -1, keepdims=True) + 0.25) * gamma
        return tf.matmul(tf.nn.gelu(tf.reshape(y, (-1, 8))), w)

    frozen = convert_variables_to_constants_v2(plain.get_concrete_function()).graph.as_graph_def()
    Path("plain.pb").write_bytes(frozen.SerializeToString())
    print(ops.fuse("plain.pb", "fused.pb", target="tensorflow", verify=True))
    Path("plain.pb").unlink()
    return {"block": model(X), "graph": plain(X)}


def make_mindspore():
    import mindspore as ms

    import tbe_ops.mindspore as fused

    record_signatures("tbe_ops.mindspore")

    class Block(ms.nn.Cell):
        def __init__(self):
            super().__init__()
            self.layer_norm, self.rms_norm = fused.LayerNorm((8,), epsilon=0.25), fused.RMSNorm((8,))
            self.add_layer_norm, self.add_rms_norm = fused.AddLayerNorm((8,)), fused.AddRMSNorm((8,))
            self.rotary, self.dense = fused.RotaryEmbedding(4, mode="interleaved"), fused.GeluDense(8, 5)

        def construct(self, x):
            y, total = self.add_layer_norm(self.rms_norm(self.layer_norm(x)), x)
            return self.dense(self.rotary(self.add_rms_norm(y, total)[0]))

    ms.set_context(mode=ms.GRAPH_MODE)
    block, random = Block(), np.random.default_rng(1)
    for parameter in block.trainable_params():
        parameter.set_data(ms.Tensor(random.normal(size=parameter.shape), ms.float32))
    ms.export(block, ms.Tensor(X), file_name="block", file_format="MINDIR")
    return {"block": block(ms.Tensor(X)).asnumpy()}


if __name__ == "__main__":
    part, folder = sys.argv[1:]
    os.chdir(folder)
    np.savez(f"{part}.npz", **{name: np.asarray(result) for name, result in globals()[f"make_{part}"]().items()})
