"""What `tbe-ops convert` makes of a model that has our nodes already."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from fake_cann import FakeCann, fake_package

from tbe_ops.core.chips import CHIPS
from tbe_ops.deploy.cases import chip_cases
from tbe_ops.deploy.tiny_models import graph_def, model_cases

KEEP = ["--", "--precision_mode", "must_keep_origin_dtype"]
ROPE, NORM = "y = FusedRope(x, c, c)", "y = FusedRmsNorm(x)"
SCALED, ADDED = "y = FusedRmsNorm(x, g)", "y, total = FusedAddRmsNorm(x, r)"
PRODUCT = "y = FusedGeluMatMul(x, w)"
OPAQUE = "u = Reshape(v, shape)"  # of which nothing is known but the dtype
SPLIT_HEADS = """
    rows = Shape<end = 2>(v)
    heads = Constant<value = int64[2] {2, 16}>()
    shape = Concat<axis = 0>(rows, heads)
    x = Reshape(v, shape)
"""


@pytest.fixture
def convert(cli, monkeypatch, tmp_path):
    cann = FakeCann(monkeypatch, tmp_path)
    cann.add_tool("atc", 'Path(options["output"] + ".om").write_bytes(Path(options["model"]).read_bytes())')
    cli("install", "--from", fake_package(tmp_path / "package"))
    monkeypatch.chdir(tmp_path)
    return lambda *options, model="m.onnx", soc="910B2": cli("convert", model, "-o", "m.om", "--soc", soc, *options)


def save(inputs, nodes):
    text = f'<ir_version: 8, opset_import: ["": 17]> graph ({inputs}) => (y) {{ {nodes} }}'
    onnx.save(onnx.parser.parse_model(text), "m.onnx")


def stated_shapes(path):
    """For each input of our nodes, the constant shape of the Reshape that it comes from, or None."""
    graph = onnx.load(path, format="protobuf", load_external_data=False).graph
    constants = {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    reshapes = {node.output[0]: node.input[1] for node in graph.node if node.op_type == "Reshape"}
    shapes = {name: onnx.numpy_helper.to_array(constants[s]).tolist() for name, s in reshapes.items() if s in constants}
    return [(node.op_type, [*map(shapes.get, node.input)]) for node in graph.node if node.op_type.startswith("Fused")]


@pytest.mark.parametrize(
    ("inputs", "nodes", "options", "outcome"),
    [
        ("float[2,32] x, float16[32] g", SCALED, [], None),
        ("float[2,32] x, float16[32] g", SCALED, KEEP, None),
        ("bfloat16[2,32] x, float16[32] g", SCALED, KEEP, None),
        ("float16[2,32] x, float[2,32] r", ADDED, KEEP, None),
        ("float16[2,32] x, float[2,32] r", ADDED, [], "in float16"),
        ("bfloat16[2,32] x, bfloat16[32,16] w", PRODUCT, [], "in float16"),
        ("bfloat16[2,32] x, bfloat16[32,16] w", PRODUCT, KEEP, "no kernel"),
        ("float[2,32] x, float[32,16] w", PRODUCT, ["--", "--precision_mode_v2=fp16"], "in float16"),
        ("float[2,32] x, float[32,16] w", PRODUCT, ["--", "--precision_mode=allow_fp32_to_bf16"], "no kernel"),
        ("float[2,32] x, float[32,16] w", PRODUCT, ["--", "--precision_mode=allow_mix_precision"], "no kernel"),
        ("float[2,32] x, float[32,16] w", PRODUCT, ["--", "--debug_dir=origin"], "in float16"),
        ("double[2,32] x", NORM, [], "no kernel"),
    ],
)
def test_dtypes_are_widened_before_they_are_rounded(convert, inputs, nodes, options, outcome):
    save(inputs, nodes)
    status, _, err = convert("--dry-run", *options)
    assert status == (2 if outcome == "no kernel" else 0)
    assert outcome in err if outcome else "Warning" not in err


@pytest.mark.parametrize(
    ("inputs", "nodes", "options", "said"),
    [
        ("float16[1,8,2,20000] x, float16[8,10000] c", ROPE, [], "head size up to"),
        ("float16[b,s,2,20000] x, float16[8,10000] c", ROPE, [], "head size up to"),
        ("float16[1,8,2,d] x, float16[8,w] c", ROPE, ["--input-shape=x:1,8,2,4096;c:8,2048"], "head size up to"),
        ("float16[1,s,2,16] x, float16[8,8] c", ROPE, ["--dynamic-dims=4;9"], "cos has shape (8, 8)"),
        ("float16[1,s,2,16] x, float16[8,8] c", ROPE, ["--dynamic-dims=4;8"], None),
        ("float16[2,w] x", NORM, [], "must be known"),
        ("float16[2,?] x", NORM, ["--input-shape=x:2,16~32"], "must be known"),
        ("float16[b,w] x", NORM, ["--input-shape=x:-1,32"], None),
        ("float16[2,w] x", NORM, ["--dynamic-dims=16;32"], None),
        ("float16[2,w] x, float16[32] g", SCALED, [], None),
        ("float16[2,w] x, float16[1,32] g", SCALED, [], None),
        ("float16[2,k] x, float16[k,n] w", PRODUCT, [], "axis 1 must be known"),
        ("float16[2,w] x, float16[32] g", 'y = FusedLayerNorm(x, "", g)', [], None),
        # An input that is given, but of which too little is known, is not absent.
        ("float16[2,w] x, float16[32] v", "g = Unheard(v)\n" + SCALED, [], None),
        ("float16[2,32] x, float16[9] v, int64[n] shape", OPAQUE + "\ny = FusedGeluMatMul(x, u)", [], None),
        ("float16[9] v, int64[2] shape", OPAQUE + "\ny = FusedRmsNorm(u)", [], None),
    ],
)
def test_shapes_are_checked_as_atc_will_see_them(convert, inputs, nodes, options, said):
    save(inputs, nodes)
    status, _, err = convert("--dry-run", *options)
    assert (status == 2 and said in err and "node 'y'" in err) if said else status == 0, err


@pytest.mark.parametrize(
    ("nodes", "said"),
    [
        ("y = FusedRmsNorm(x, x)", "gamma has shape (2, 32)"),
        ("y = FusedRope(x)", "cos is missing"),
        ('y = FusedRmsNorm("", g)', "x is missing"),
        ("y = FusedRmsNorm(x, g, g)", "3 inputs"),
        ("y, z = FusedRmsNorm(x)", "2 outputs"),
        ("y = FusedRmsNorm<axes = -1>(x)", "a list of integers"),
        ("y = FusedRmsNorm<axes = [2]>(x)", "from -2 to 1"),
        ("y = FusedRmsNorm<epsilon = 1>(x)", "a float"),
        ("y = FusedRmsNorm<axis = 0>(x)", "no attribute 'axis'"),
    ],
)
def test_a_malformed_node_is_named(cli, convert, nodes, said):
    save("float16[2,32] x, float16[32] g", nodes)
    for status, _, err in (convert(), cli("fuse", "m.onnx", "-o", "out.onnx", "--keep-fused")):
        assert status == 2 and "node 'y' is malformed" in err and said in err


def test_a_malformed_node_of_a_graphdef_is_named(convert):
    import tensorflow as tf

    graph = tf.compat.v1.GraphDef.FromString(graph_def(model_cases(chip_cases(CHIPS["Ascend910B2"], ["rope"]))))
    (node,) = (node for node in graph.node if node.op == "FusedRope")
    node.attr["mode"].s = b"neither"
    Path("m.pb").write_bytes(graph.SerializeToString())
    status, _, err = convert(model="m.pb")
    assert status == 2 and f"{node.name!r} is malformed: mode is 'neither'" in err


@pytest.mark.parametrize(
    ("nodes", "stated"),
    [
        (ROPE, [[0, 0, 0, 16], None, None]),
        ("t = Cos(c)\ny = FusedRope(x, t, t)", [[0, 0, 0, 16], [0, 8], [0, 8]]),
        (NORM, [[0, 0, 0, 16]]),
        ("y = FusedLayerNorm<axes = [2, 3]>(x)", [[0, 0, 2, 16]]),
        (SCALED, [None, None]),
        (PRODUCT, [None, None]),
        ("z = FusedGeluMatMul(x, w)\ny = FusedRmsNorm(z)", [[0, 0, 0, 48]]),
    ],
)
def test_sizes_behind_a_computed_reshape_are_stated_once(convert, nodes, stated):
    save("float16[b,s,32] v, float16[s,8] c, float16[16] g, float16[16,48] w", SPLIT_HEADS + nodes)
    assert convert()[0] == 0 and stated_shapes("m.om")[-1][1] == stated
    first = Path("m.om").rename("again.onnx").read_bytes()
    assert convert(model="again.onnx")[0] == 0 and Path("m.om").read_bytes() == first
    assert convert("--input-shape=v:1,4,32;c:4,8")[0] == 0 and Path("m.om").read_bytes() == Path("m.onnx").read_bytes()


def test_a_patched_llama_keeps_its_head_size(cli, convert):
    import torch
    from transformers import LlamaConfig, LlamaModel

    import tbe_ops.torch

    class Hidden(torch.nn.Module):
        def __init__(self):
            super().__init__()
            sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
            self.model = LlamaModel(LlamaConfig(vocab_size=50, use_cache=False, attn_implementation="eager", **sizes))

        def forward(self, ids):
            return self.model(input_ids=ids).last_hidden_state

    module, ids = Hidden().eval(), torch.from_numpy(np.ones((2, 5), "int64"))
    tbe_ops.torch.patch(module.model)
    torch.onnx.export(module, (ids,), "m.onnx", dynamic_shapes=[{0: "b", 1: "s"}], dynamo=True, verbose=False)
    script = json.loads(convert("--dry-run", "--json")[1])["script"]
    (fusing,) = (line for line in script if line.startswith("tbe-ops"))
    assert cli(*fusing.split()[1:])[0] == convert()[0] == 0
    onnx.load("m.fused.onnx")  # with its external weights
    for path in ("m.om", "m.fused.onnx"):
        assert [shapes[0] for op, shapes in stated_shapes(path) if op == "FusedRope"] == [[0, 0, 0, 32]] * 2
