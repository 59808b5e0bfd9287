"""Files that commit a76753f wrote still load, and give the results that it stored beside them."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import tbe_ops as ops
from tbe_ops.native import cache

FILES = Path(__file__).with_name("a76753f")
X, TOKENS = (np.load(FILES / "inputs.npz")[name] for name in ("x", "tokens"))


@pytest.fixture(autouse=True)
def _away_from_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_as_stored(actual, part, name):
    np.testing.assert_allclose(np.asarray(actual), np.load(FILES / f"{part}.npz")[name], rtol=1e-4, atol=1e-5)


def calls():
    return sum(entry["calls"] for entry in ops.stats()["operators"].values())


def test_a_pickled_tensor():
    tensor = pickle.loads((FILES / "tensor.pickle").read_bytes())
    assert type(tensor) is ops.Tensor
    assert_as_stored(ops.to_nd(ops.layer_norm(tensor, axis=1)), "core", "tensor")


def test_a_tuning_file(cli, monkeypatch):
    monkeypatch.setenv("TBE_OPS_TUNING", str(FILES / "tuning.json"))
    (tiles,) = json.loads((FILES / "tuning.json").read_text())["tilings"].values()
    _, printed, _ = cli("profile", "gelu_matmul", "--shape", "48,256,272", "--soc", "910B1", "--json")
    assert json.loads(printed)["tiles"] == tiles


@pytest.mark.parametrize("target", ["atc", "onnxruntime"])
def test_a_fused_onnx_model_runs_on_the_kernels(target):
    from tbe_ops.fusion.onnx.verification import verify

    before = calls()
    assert verify(FILES / "plain.onnx", FILES / f"for_{target}.onnx", 1e-5).passed
    assert calls() == before + 6


def test_a_fused_onnx_model_goes_on_to_its_target(cli):
    import onnxruntime

    (y,) = onnxruntime.InferenceSession(FILES / "for_onnxruntime.onnx").run(None, {"x": X})
    assert_as_stored(y, "onnx", "y")
    Path("m.onnx").write_bytes((FILES / "for_atc.onnx").read_bytes())
    rounded = ("--", "--precision_mode=allow_fp32_to_fp16")  # the Cube takes no float32
    status, _, errors = cli("convert", "m.onnx", "-o", "m.om", "--soc", "910B1", "--dry-run", *rounded)
    assert status == 0, errors


@pytest.mark.parametrize(("family", "fused_calls"), [("bert", 4), ("distilbert", 4), ("gpt2", 4), ("llama", 5)])
def test_a_pickled_patched_model(family, fused_calls):
    import torch

    model, before = torch.load(FILES / f"{family}.pt", weights_only=False), calls()
    assert_as_stored(model(torch.from_numpy(TOKENS)).last_hidden_state, "torch", family)
    assert calls() == before + fused_calls


def test_pickled_layers_and_an_exported_program():
    import torch

    x = torch.from_numpy(X)
    norms, add_layer_norm, add_rms_norm, rotary, linear = torch.load(FILES / "layers.pt", weights_only=False)
    assert_as_stored(linear(rotary(add_rms_norm(*add_layer_norm(norms(x), x))[0])), "torch", "block")
    assert_as_stored(torch.export.load(FILES / "block.pt2").module()(x), "torch", "block")


def test_a_keras_file_a_saved_model_and_a_fused_graph():
    import keras
    import tensorflow as tf

    import tbe_ops.tensorflow  # noqa: F401

    assert_as_stored(keras.models.load_model(FILES / "block.keras")(X), "tensorflow", "block")
    saved = tf.saved_model.load(FILES / "saved_model")
    assert_as_stored(saved.serve(X), "tensorflow", "block")
    graph = tf.compat.v1.GraphDef.FromString((FILES / "fused.pb").read_bytes())
    run = tf.function(lambda x: tf.import_graph_def(graph, {"x": x}, ["Identity:0"])[0])
    assert_as_stored(run(X), "tensorflow", "graph")


def test_a_mindir_file():
    import mindspore as ms
    from mindspore.train.mind_ir_pb2 import ModelProto

    import tbe_ops.mindspore  # noqa: F401

    # The file names the library by its absolute path, so give it this run's cache folder.
    model = ModelProto.FromString((FILES / "block.mindir").read_bytes())
    for holder in (*model.primitives, *(node for graph in (model.graph, *model.functions) for node in graph.node)):
        for attribute in holder.attribute:
            if attribute.name == "func_name":
                attribute.s = attribute.s.replace(
                    b"/tmp/tbe-ops-released/kernels-0", bytes(cache.directory().resolve())
                )

    Path("block.mindir").write_bytes(model.SerializeToString())
    ms.set_context(mode=ms.GRAPH_MODE)
    try:
        y = ms.nn.GraphCell(ms.load("block.mindir"))(ms.Tensor(X)).asnumpy()
    finally:
        ms.set_context(mode=ms.PYNATIVE_MODE)
    assert_as_stored(y, "mindspore", "block")
