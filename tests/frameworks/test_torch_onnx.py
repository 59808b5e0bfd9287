"""Export to ONNX by both of PyTorch's exporters."""

import functools
import json

import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from torch import nn
from transformers import AutoConfig, AutoModel

import tbe_ops.torch as fused
from tbe_ops.core.declarations import options_from_attributes
from tbe_ops.operators.registry import operator_of, operators

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
SCHEMAS = {operator.declaration.op_type: operator.declaration for operator in operators().values()}


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.beta = nn.Parameter(torch.randn(2, 16))
        self.rotary = fused.RotaryEmbedding(8, 64, mode="interleaved")
        self.first, self.second = fused.AddLayerNorm(32), fused.AddRMSNorm(32, 0.25)
        self.down = fused.GeluLinear(32, 16, bias=False)
        self.w = nn.Parameter(torch.randn(32, 32) / 32)

    def forward(self, tokens):
        heads = (tokens[..., None] * torch.arange(32)).float().sin().view(*tokens.shape, 2, 16)
        heads = fused.layer_norm(self.rotary(heads, tokens), beta=self.beta, axis=(2, 3), epsilon=0.5)
        y, total = self.second(*self.first(heads.flatten(2), fused.rms_norm(heads.flatten(2))))
        y = fused.gated_matmul(y, fused.gated_activation(y, total, activation="gelu"), self.w)
        return self.down(y + total).reshape(y.shape[0] * y.shape[1], 16)


class PatchedLlama(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
        config = AutoConfig.for_model("llama", **sizes, num_hidden_layers=1, initializer_range=0.3, use_cache=False)
        self.model = AutoModel.from_config(config, attn_implementation="eager")
        fused.patch(self.model)

    def forward(self, tokens):
        return self.model(tokens).last_hidden_state


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    @functools.cache
    def once(kind, dynamo):
        torch.manual_seed(0)
        model, path = kind().eval(), tmp_path_factory.mktemp("onnx") / "model.onnx"
        axes = {0: "batch", 1: "length"}
        options = {"dynamic_shapes": (axes,)} if dynamo else {"dynamic_axes": {"tokens": axes}, "opset_version": 17}
        options |= {"input_names": ["tokens"], "dynamo": dynamo, "verbose": False}
        torch.onnx.export(model, (torch.arange(15).view(3, 5),), path, **options)
        return model, path

    return once


def by_our_function(op_type):
    def run(self, *inputs, **attributes):
        operator = operator_of(op_type)
        arrays = {tensor.name: array for tensor, array in zip(operator.declaration.inputs, inputs, strict=False)}
        results = operator.function(**arrays, **options_from_attributes(operator.declaration, attributes))
        return results if isinstance(results, tuple) else (results,)

    return type(op_type, (OpRun,), {"op_domain": "", "_run": run})


@pytest.mark.parametrize("dynamo", [True, False])
def test_nodes_have_the_inputs_and_every_attribute_of_op_info(export, dynamo):
    model = onnx.load(export(Everything, dynamo)[1])
    assert [opset.domain for opset in model.opset_import] == [""]
    assert {node.domain for node in model.graph.node} == {""}
    assert not model.functions
    nodes = [node for node in model.graph.node if node.op_type in SCHEMAS]
    assert [(node.op_type, at) for node in nodes for at, name in enumerate(node.input) if not name] == [
        ("FusedLayerNorm", 1)
    ]
    found = {
        node.op_type: (
            len(node.input),
            len(node.output),
            {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute},
        )
        for node in nodes
    }
    assert found == {
        "FusedRope": (4, 1, {"mode": b"interleaved", "layout": b"BSND", "rotary_dim": 8}),
        "FusedLayerNorm": (3, 1, {"axes": [2, 3], "epsilon": 0.5}),
        "FusedRmsNorm": (1, 1, {"axes": [-1], "epsilon": pytest.approx(1e-6)}),
        "FusedAddLayerNorm": (4, 2, {"axes": [-1], "epsilon": pytest.approx(1e-5)}),
        "FusedAddRmsNorm": (3, 2, {"axes": [-1], "epsilon": 0.25}),
        "FusedGatedActivation": (2, 1, {"activation": b"gelu"}),
        "FusedGatedMatMul": (3, 1, {"activation": b"silu", "transpose_w": 0, "out_dtype": b"same"}),
        "FusedGeluMatMul": (2, 1, {"approximate": b"none", "transpose_w": 1, "out_dtype": b"same"}),
    }


@pytest.mark.parametrize(("kind", "dynamo"), [(Everything, True), (Everything, False), (PatchedLlama, True)])
def test_the_graph_gives_the_models_result_at_another_size(export, kind, dynamo):
    model, path = export(kind, dynamo)
    graph, tokens = onnx.load(path), torch.arange(18).view(2, 9)
    assert {"FusedRope", "FusedRmsNorm"} <= {node.op_type for node in graph.graph.node}
    evaluator = ReferenceEvaluator(graph, new_ops=[by_our_function(op_type) for op_type in SCHEMAS])
    (actual,) = evaluator.run(None, {"tokens": tokens.numpy()})
    torch.testing.assert_close(torch.from_numpy(actual), model(tokens), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("kind", "dynamo"), [(Everything, True), (Everything, False), (PatchedLlama, True)])
def test_an_exported_model_goes_on_to_atc(export, kind, dynamo, cli, tmp_path):
    path = export(kind, dynamo)[1]
    status, printed, errors = cli("convert", path, "-o", tmp_path / "m.om", "--soc", "910B2", "--dry-run", "--json")
    assert status == 0, errors
    plan = json.loads(printed)
    assert "--input_shape=tokens:-1,-1" in plan["command"]
    assert any(line.startswith(f"tbe-ops fuse {path} ") for line in plan["script"])  # restates RoPE's head size
