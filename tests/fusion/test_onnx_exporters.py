"""What PyTorch's two exporters really write: small modules in many forms, then pretrained models."""

import onnx
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from onnx_exports import export, export_transformer, pretrained
from onnx_support import fuse_and_verify, op_types
from torch import nn
from transformers.activations import ACT2FN
from transformers.models.llama import modeling_llama
from transformers.models.t5.modeling_t5 import T5LayerNorm

slow = pytest.mark.slow


class Block(nn.Module):
    def __init__(self, has_rms_norm):
        super().__init__()
        gelus = [nn.GELU(), nn.GELU("tanh"), *(ACT2FN[name] for name in ("gelu_new", "gelu_fast", "gelu_python"))]
        norms = [nn.LayerNorm(32), nn.LayerNorm(32, bias=False), modeling_llama.LlamaRMSNorm(32), T5LayerNorm(32)]
        norms.append(nn.RMSNorm(32, 1e-6) if has_rms_norm else modeling_llama.LlamaRMSNorm(32))
        self.norms = nn.ModuleList(norms)
        self.layers = nn.ModuleList(nn.Sequential(gelu, nn.Linear(32, 32, bias=i != 1)) for i, gelu in enumerate(gelus))
        for parameter in self.norms.parameters():
            nn.init.normal_(parameter, 1, 0.2)

    def forward(self, x, cos, sin):
        for layer, norm in zip(self.layers, self.norms, strict=True):
            x = norm(x + layer(x))
        heads = x.view(*x.shape[:2], -1, 16).transpose(1, 2)
        return modeling_llama.apply_rotary_pos_emb(heads, heads.relu(), cos, sin)


QUICK = {(False, 11), (False, 14), (False, 17), (False, 20), (True, 18), (True, 23)}
EXPORTERS = [
    pytest.param(dynamo, opset, marks=() if (dynamo, opset) in QUICK else slow)
    for dynamo, opsets in ((False, range(11, 21)), (True, range(18, 24)))
    for opset in opsets
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(("dynamo", "opset"), EXPORTERS)
def test_every_form(tmp_path, dynamo, opset, dtype):
    torch.manual_seed(0)
    inputs = {name: torch.randn(2, 5, width, dtype=dtype) for name, width in (("x", 32), ("cos", 16), ("sin", 16))}
    path = export(Block(has_rms_norm=dynamo).to(dtype), inputs, tmp_path / "block.onnx", dynamo=dynamo, opset=opset)
    assert onnx.load(path).opset_import[0].version == opset
    report = fuse_and_verify(path)
    assert report.fused == {"FusedAddLayerNorm": 2, "FusedAddRmsNorm": 3, "FusedGeluMatMul": 5, "FusedRope": 2}
    assert not {"Erf", "Tanh", "Pow", "Sqrt", "Neg", "Mul", "Add"} & set(op_types(tmp_path / "fused.onnx"))


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=slow)])
@pytest.mark.parametrize("family", ["GPTJ", "GPTNeoX"])
def test_interleaved_and_partial_rope(tmp_path, family, dynamo):
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 99}
    own = {"GPTJ": {"rotary_dim": 16}, "GPTNeoX": {"intermediate_size": 96}}[family]
    config = getattr(transformers, f"{family}Config")(**sizes, **own)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    report = fuse_and_verify(export_transformer(model, tmp_path / "model.onnx", dynamo=dynamo, opset=18))
    assert report.totals["Rope"] == 2


SIX_LAYERS = {"GeluMatMul": 6, "LayerNorm": 13}


def test_minilm(tmp_path):
    report = fuse_and_verify(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), tmp_path / "fused.onnx")
    assert report.totals == SIX_LAYERS
    assert report.fused["FusedAddLayerNorm"] == 12
    assert report.inputs["input_ids"] == (-1, -1)


@pytest.mark.parametrize(
    ("dynamo", "opset"),
    [(False, 14), *(pytest.param(*exporter, marks=slow) for exporter in ((False, 17), (True, 18), (True, 23)))],
)
@pytest.mark.parametrize(
    ("name", "config", "totals"),
    [
        ("distilbert/distilbert-base-uncased", {}, SIX_LAYERS),
        ("distilbert/distilgpt2", {}, SIX_LAYERS),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", {"num_hidden_layers": 2}, {"RmsNorm": 5, "Rope": 4}),
    ],
    ids=["distilbert", "distilgpt2", "SmolLM2"],
)
def test_pretrained(tmp_path, name, config, totals, dynamo, opset):
    path = export_transformer(pretrained(name, **config), tmp_path / "model.onnx", dynamo=dynamo, opset=opset)
    report = fuse_and_verify(path)
    assert (report.totals, report.near_misses) == (totals, [])


@slow
def test_all_of_smollm2(tmp_path):
    model = pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    report = fuse_and_verify(export_transformer(model, tmp_path / "model.onnx", dynamo=False, opset=17))
    assert report.totals == {"RmsNorm": 61, "Rope": 60}
