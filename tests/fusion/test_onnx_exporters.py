"""What PyTorch's two exporters really write: small modules, tiny models of many families, then pretrained ones."""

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


QUICK = {(False, 11, "float32"), (False, 14, "float16"), (False, 20, "float32"), (True, 23, "float16")}
EXPORTS = [
    pytest.param(dynamo, opset, dtype, marks=() if (dynamo, opset, dtype) in QUICK else slow)
    for dynamo, opsets in ((False, range(11, 21)), (True, range(18, 24)))
    for opset in opsets
    for dtype in ("float32", "float16")
]


@pytest.mark.parametrize(("dynamo", "opset", "dtype"), EXPORTS)
def test_every_form(tmp_path, dynamo, opset, dtype):
    torch.manual_seed(0)
    dtype = getattr(torch, dtype)
    inputs = {name: torch.randn(2, 5, width, dtype=dtype) for name, width in (("x", 32), ("cos", 16), ("sin", 16))}
    path = export(Block(has_rms_norm=dynamo).to(dtype), inputs, tmp_path / "block.onnx", dynamo=dynamo, opset=opset)
    assert onnx.load(path).opset_import[0].version == opset
    report = fuse_and_verify(path)
    assert report.fused == {"FusedAddLayerNorm": 2, "FusedAddRmsNorm": 3, "FusedGeluMatMul": 5, "FusedRope": 2}
    assert not {"Erf", "Tanh", "Pow", "Sqrt", "Neg", "Mul", "Add"} & set(op_types(tmp_path / "fused.onnx"))


TEXT = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 99, "pad_token_id": 0}
WIDE = {**TEXT, "intermediate_size": 96}
GROUPED = {**WIDE, "num_key_value_heads": 1, "head_dim": 32}
LLAMA = {"GatedMatMul": 1, "RmsNorm": 3, "Rope": 2}
BERT = {"GeluMatMul": 1, "LayerNorm": 3}
FAMILIES = {
    "Gemma3Text": (GROUPED, {**LLAMA, "RmsNorm": 7}),
    "Phi3": (GROUPED, LLAMA),
    "GPTJ": ({**TEXT, "rotary_dim": 16}, {"GeluMatMul": 1, "LayerNorm": 2, "Rope": 2}),
    "GPTNeoX": (WIDE, {**BERT, "Rope": 2}),
    "ModernBert": (WIDE, {"GatedMatMul": 1, "LayerNorm": 3, "Rope": 2}),
    "CLIPText": (WIDE, BERT),
    "GPT2": (TEXT, BERT),
    "Llama": (GROUPED, LLAMA),
    "Qwen2": (GROUPED, LLAMA),
    "Qwen3": (GROUPED, {**LLAMA, "RmsNorm": 5}),
    "XLMRoberta": (WIDE, BERT),
    "Olmo": (GROUPED, {"GatedMatMul": 1, "LayerNorm": 3, "Rope": 2}),
    "Falcon": (TEXT, {"GeluMatMul": 1, "LayerNorm": 2, "Rope": 2}),
    "Bloom": (TEXT, {**BERT, "LayerNorm": 4}),
}
QUICK_FAMILIES = ("Gemma3Text", "Phi3", "GPTJ", "GPT2")


@pytest.mark.parametrize(
    ("family", "dynamo"),
    [
        pytest.param(family, dynamo, marks=slow if dynamo or family not in QUICK_FAMILIES else ())
        for family in FAMILIES
        for dynamo in (False, True)
    ],
)
def test_every_block_of_a_family(tmp_path, family, dynamo):
    sizes, totals = FAMILIES[family]
    model = getattr(transformers, f"{family}Model")(getattr(transformers, f"{family}Config")(**sizes))
    for parameter in (each for each in model.parameters() if each.ndim == 1):
        nn.init.normal_(parameter, 0.5, 0.2)
    report = fuse_and_verify(export_transformer(model, tmp_path / "model.onnx", dynamo=dynamo, opset=None))
    assert (report.totals, report.near_misses) == (totals, [])


class Diffusion(nn.Module):
    """RoPE as diffusers writes it, and a LayerNorm over channels as ConvNeXt does."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(3)

    def forward(self, x):
        angles = x[0, 0]
        real, imaginary = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
        turned = torch.stack([-imaginary, real], dim=-1).flatten(3)
        y = (x.float() * angles.cos()[None, None] + turned.float() * angles.sin()[None, None]).to(x.dtype)
        return self.norm(y.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=slow)])
def test_unbound_pairs_and_channels_first(tmp_path, dynamo):
    inputs = {"x": torch.randn(2, 3, 5, 8)}
    path = export(Diffusion(), inputs, tmp_path / "model.onnx", dynamo=dynamo, opset=18, open_axes=(0, 2))
    assert fuse_and_verify(path).fused == {"FusedLayerNorm": 1, "FusedRope": 1}
    assert not {"Transpose", "Neg"} & set(op_types(tmp_path / "fused.onnx"))


SIX_LAYERS = {"GeluMatMul": 6, "LayerNorm": 13}


def test_minilm(tmp_path):
    report = fuse_and_verify(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), tmp_path / "fused.onnx")
    assert report.totals == SIX_LAYERS
    assert report.fused["FusedAddLayerNorm"] == 12
    assert report.inputs["input_ids"] == (-1, -1)


@pytest.mark.parametrize(
    ("dynamo", "opset"),
    [(False, 14), (False, 17), (True, 18), (True, 23)],
)
@slow
@pytest.mark.parametrize(
    ("name", "config", "totals"),
    [
        ("distilbert/distilbert-base-uncased", {}, SIX_LAYERS),
        ("distilbert/distilgpt2", {}, SIX_LAYERS),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", {"num_hidden_layers": 2}, {"GatedMatMul": 2, "RmsNorm": 5, "Rope": 4}),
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
    assert report.totals == {"GatedMatMul": 30, "RmsNorm": 61, "Rope": 60}
