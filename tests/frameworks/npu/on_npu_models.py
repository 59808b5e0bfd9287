"""Layers and patched models, in the environment that test_torch_npu.py makes."""

import copy

import fake_ge
import pytest
import torch
import transformers
from npu_calls import SOC, assert_near, launches, random, types

import tbe_ops.torch as fused
from tbe_ops import ArgumentError

IS_310B = SOC.startswith("Ascend310B")
TOKENS = torch.arange(14).reshape(2, 7)
SIZES = {"vocab_size": 16, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_hidden_layers": 1}


def model_of(family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, use_cache=False)
    return transformers.AutoModel.from_config(config, attn_implementation="eager").eval()


def step(model):
    """The result and all gradients in one vector each, in float32 on the CPU."""
    result = model(TOKENS.to(model.device)).last_hidden_state
    result.backward(random(*result.shape).to(result))
    gradients = [each.grad.cpu().flatten() for each in model.parameters() if each.grad is not None]
    return [result.detach().cpu().float(), torch.cat(gradients).float()]


_LLAMA = {"FusedRmsNorm", "FusedNormGrad", "FusedActivationGrad"}
_BERT = {"FusedLayerNorm", "FusedAddLayerNorm", "FusedNormGrad"}


@pytest.mark.parametrize("patches_first", [True, False])
@pytest.mark.parametrize(
    ("family", "dtype", "on_910b", "on_310b"),
    [
        ("llama", torch.float16, _LLAMA | {"FusedRope", "FusedGatedActivation"}, _LLAMA | {"FusedGatedActivation"}),
        ("llama", torch.float32, _LLAMA | {"FusedRope", "FusedGatedActivation"}, _LLAMA | {"FusedGatedActivation"}),
        ("bert", torch.float16, _BERT | {"FusedGeluMatMul", "FusedActivationGrad"}, _BERT),
        ("bert", torch.float32, _BERT, _BERT),
    ],
)
def test_a_patched_model_trains_as_the_stock_one_with_what_the_chip_has(family, dtype, on_910b, on_310b, patches_first):
    stock = model_of(family).to(dtype)
    model = copy.deepcopy(stock) if patches_first else copy.deepcopy(stock).npu()
    with launches() as launched:
        report = fused.patch(model)
    assert not launched, "each new shape would cost a compilation"
    with launches() as launched:
        found = step(model.npu())
    assert set(types(launched)) == (on_310b if IS_310B else on_910b)
    assert patches_first or set(report.swapped.values()) == {each for each in types(launched) if "Grad" not in each}
    for one, other in zip(found, step(stock.float()), strict=True):
        assert (one - other).norm() < (2**-8 if dtype is torch.float16 else 1e-5) * other.norm()


def test_under_autocast_a_patched_model_keeps_its_dtype_and_leaves_out_what_the_chip_lacks():
    stock = model_of("llama").npu()
    model = copy.deepcopy(stock)
    fused.patch(model)
    dtype = torch.float16 if IS_310B else torch.bfloat16
    with torch.autocast("npu", dtype), launches() as launched:
        found, expected = (each(TOKENS.npu()).last_hidden_state for each in (model, stock))
    assert "FusedGatedActivation" in types(launched) and found.dtype == expected.dtype
    assert (found.cpu() - expected.cpu()).norm() < 2**-6 * expected.cpu().norm()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_patched_model_runs_as_one_graph(family, dynamic):
    stock = model_of(family).half()
    model = copy.deepcopy(stock).npu()
    swapped = set(fused.patch(model).swapped.values())
    torch.compiler.reset()
    graph, start = torch.compile(model, backend="npu", dynamic=dynamic, fullgraph=True), len(fake_ge.compiled)
    with torch.no_grad(), launches() as launched:
        for tokens in [TOKENS, TOKENS.repeat(2, 1)[:3, :5].contiguous()][: 1 + dynamic]:
            found, expected = graph(tokens.npu()).last_hidden_state.cpu(), stock.float()(tokens).last_hidden_state
            assert (found - expected).norm() < 2**-8 * expected.norm()
    forms = {each: "FusedAddRowNorm" if "Add" in each else "FusedRowNorm" for each in swapped if "Norm" in each}
    assert set(types(launched)) == {forms.get(each, each) if dynamic else each for each in swapped}
    assert len(fake_ge.compiled) == start + 1 and set(types(launched)) < set(fake_ge.compiled[-1])


def test_our_layers_move_to_the_npu():
    x, norm, rotary = random(2, 5, 3, 32, dtype=torch.float32), fused.AddRMSNorm(32), fused.RotaryEmbedding(32, 8)
    expected = [*norm(x, x), rotary(x)]
    x, norm, rotary = x.npu(), norm.npu(), rotary.npu()
    assert_near([each.detach().cpu() for each in norm(x, x)], [each.detach() for each in expected[:2]])
    if IS_310B:
        with pytest.raises(ArgumentError, match=f"rope: FusedRope has no kernel for this NPU, an {SOC}"):
            rotary(x)
    else:
        torch.testing.assert_close(rotary(x).cpu(), expected[2])


def test_a_patched_layer_is_stock_while_an_npu_graph_is_captured(monkeypatch):
    model, x = torch.nn.Sequential(torch.nn.LayerNorm(32)), random(4, 32, dtype=torch.float32)
    expected = model(x)
    fused.patch(model.npu())
    x = x.npu()
    monkeypatch.setenv("FAKE_CAPTURE", "1")
    with launches() as launched:
        result = model(x)
    assert bool(launched) == IS_310B  # which cannot capture
    torch.testing.assert_close(result.cpu(), expected)
