"""`patch` on small Hugging Face models. tests/test_real_models.py has pretrained ones."""

import copy
import pickle
from collections import Counter

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModel

import tbe_ops as ops
from tbe_ops.operators.registry import operators
from tbe_ops.torch import LayerNorm, patch

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.3,
}
MODELS = {
    "bert": ({"intermediate_size": 64}, {"FusedLayerNorm": 1, "FusedAddLayerNorm": 4, "FusedGeluMatMul": 2}),
    "distilbert": ({"hidden_dim": 64}, {"FusedLayerNorm": 5, "FusedGeluMatMul": 2}),
    "gpt2": ({}, {"FusedLayerNorm": 5, "FusedGeluMatMul": 2}),
    "llama": ({"intermediate_size": 64, "num_key_value_heads": 1}, {"FusedRmsNorm": 5, "FusedRope": 2}),
}
TOKENS = torch.arange(14).view(2, 7)


def build(family, **changes):
    torch.manual_seed(0)
    model = AutoModel.from_config(AutoConfig.for_model(family, **SIZES, **MODELS[family][0], **changes)).eval()
    with torch.no_grad():
        for parameter in model.parameters():  # or every gamma is 1 and every bias 0
            parameter += torch.randn_like(parameter) / 10
    return model


def run(model):
    """The output, and how often each operator type ran."""

    def calls():
        used = ops.stats()["operators"]
        return Counter({each.declaration.op_type: used[n]["calls"] for n, each in operators().items() if n in used})

    before = calls()
    torch.manual_seed(1)
    return model(TOKENS).last_hidden_state, calls() - before


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", MODELS)
def test_a_patched_model_keeps_its_weights_outputs_and_gradients(family):
    stock, model = build(family).train(), build(family).train()
    parameters, keys = list(model.parameters()), list(model.state_dict())
    report = patch(model)
    assert (Counter(report.swapped.values()), report.skipped) == (MODELS[family][1], {})
    assert report.swapped.keys() <= dict(model.named_modules()).keys()
    assert list(model.state_dict()) == keys
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
    assert str(patch(model)) == "Swapped in nothing"

    (actual, calls), (expected, stock_calls) = run(model), run(stock)
    assert calls == {op_type: n * (2 if op_type == "FusedRope" else 1) for op_type, n in MODELS[family][1].items()}
    assert not stock_calls
    assert_close(actual, expected)
    for output in (actual, expected):
        output.sin().mean().backward()
    assert_close(*({name: p.grad for name, p in each.named_parameters()} for each in (model, stock)))


@pytest.mark.parametrize("family", MODELS)
def test_a_patched_model_is_copied_pickled_and_saved(family, tmp_path):
    model = build(family)
    patch(model)
    expected = run(model)
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        output, calls = run(clone)
        assert output.equal(expected[0])
        assert calls == expected[1]
    assert len(model(TOKENS, output_hidden_states=True).hidden_states) == 3
    model.save_pretrained(tmp_path)
    assert_close(run(AutoModel.from_pretrained(tmp_path))[0], expected[0])


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_a_patched_model_compiles_as_one_graph(family):
    model = build(family)
    patch(model)
    with torch.no_grad():
        actual, calls = run(torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True))
        expected, eager_calls = run(model)
    assert_close(actual, expected)
    assert calls == eager_calls


@pytest.mark.parametrize("family", MODELS)
def test_a_patched_model_runs_under_autocast_and_in_bfloat16(family):
    stock, model = build(family), build(family)
    patch(model)
    exact = run(stock)[0]
    with torch.autocast("cpu"):
        pairs = [(run(model)[0], run(stock)[0])]
    pairs.append((run(model.bfloat16())[0], run(stock.bfloat16())[0]))
    for ours, theirs in pairs:
        assert ours.dtype == theirs.dtype
        assert (ours - exact).norm() < 2 * (theirs - exact).norm()


def test_another_activation_is_left_and_reported():
    stock, model = build("gpt2", activation_function="relu"), build("gpt2", activation_function="relu")
    assert str(patch(model)).splitlines()[:2] == [
        "Swapped in 5 FusedLayerNorm",
        "Left h.0.mlp: its ReLU cannot be fused",
    ]
    assert_close(run(model)[0], run(stock)[0])


def test_a_layer_that_is_wrapped_or_hooked_later_is_still_called():
    stock, model = build("bert"), build("bert")
    patch(model)
    for each in (stock, model):
        first, second = each.encoder.layer
        first.output.dense = nn.Sequential(first.output.dense, nn.Tanh())
        second.intermediate.register_forward_hook(lambda module, inputs, output: 2 * output)
    actual, calls = run(model)
    assert "FusedGeluMatMul" not in calls
    assert_close(actual, run(stock)[0])


def test_any_model_has_its_stock_norms_swapped_but_no_subclass():
    class Shifted(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x) + 1

    model = nn.Sequential(nn.LayerNorm(8), Shifted(8), nn.RMSNorm(8), nn.LayerNorm(8))
    model[3].forward = torch.neg
    report = patch(model)
    assert report.swapped == {"0": "FusedLayerNorm", "2": "FusedRmsNorm"}
    assert report.skipped == {"3": "its forward has been replaced"}
    assert [type(layer) for layer in model[:2]] == [LayerNorm, Shifted]


def test_what_is_no_module_is_refused():
    with pytest.raises(ops.ArgumentError, match="model is a str"):
        patch("gpt2")
