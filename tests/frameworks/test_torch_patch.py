"""`patch` on small Hugging Face models. tests/test_real_models.py has pretrained ones."""

import copy
import pickle
import sys
from collections import Counter

import pytest
import torch
from patched import TOKENS, assert_close, build, counted, gradients, run, shaken, twins
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM

import tbe_ops as ops
from tbe_ops.torch import patch, unpatch

LAYER, RMS, ADD, ROPE = "FusedLayerNorm", "FusedRmsNorm", "FusedAddLayerNorm", "FusedRope"
GELU, GATED, GATE = "FusedGeluMatMul", "FusedGatedMatMul", "FusedGatedActivation"
LLAMA, BERT = {RMS: 3, ROPE: 1, GATED: 1}, {LAYER: 1, ADD: 2, GELU: 1}
FAMILIES = {
    "llama": LLAMA,
    "qwen3": LLAMA | {RMS: 5},
    "gemma3_text": LLAMA | {RMS: 7},
    "phi3": LLAMA,
    "glm": LLAMA,
    "gpt_neox": {LAYER: 3, ROPE: 1, GELU: 1},
    "bert": BERT,
    "modernbert": {LAYER: 3, ROPE: 1, GATED: 1},
    "t5": {RMS: 7, GATE: 2},
    "clip_text_model": {LAYER: 3, GELU: 1},
    "gpt2": {LAYER: 3, GELU: 1},
    "gptj": {LAYER: 2, ROPE: 1, GELU: 1},
    "bart": {LAYER: 7, GELU: 2},
}
MORE_FAMILIES = {
    **dict.fromkeys(["qwen2", "mistral", "granite"], LLAMA),
    **dict.fromkeys(["xlm-roberta", "deberta-v2", "mpnet", "electra"], BERT),
    **dict.fromkeys(["gemma2", "olmo2"], LLAMA | {RMS: 5}),
    **dict.fromkeys(["olmo", "stablelm"], {LAYER: 3, ROPE: 1, GATED: 1}),  # noqa: RUF024
    **dict.fromkeys(["phi", "falcon"], {LAYER: 2, ROPE: 1, GELU: 1}),  # noqa: RUF024
    "vit": {LAYER: 3, GELU: 1},
    "distilbert": {LAYER: 3, GELU: 1},
    "clip_vision_model": {LAYER: 4, GELU: 1},
    "cohere": {LAYER: 2, ROPE: 1, GATED: 1},
    "starcoder2": {LAYER: 3, ROPE: 1, GELU: 1},
    "mixtral": {RMS: 3, ROPE: 1, GATE: 1},
    "gpt_oss": {RMS: 3, ROPE: 1},
    "smollm3": {RMS: 9, ROPE: 3, GATED: 4},  # every fourth layer does not rotate
}


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


@pytest.mark.parametrize("family", [*FAMILIES, *slow(*MORE_FAMILIES)])
def test_a_patched_model_keeps_its_weights_outputs_and_gradients(family):
    stock, model, swaps = build(family), build(family), (FAMILIES | MORE_FAMILIES)[family]
    parameters, keys, state = list(model.parameters()), list(model.state_dict()), torch.get_rng_state()
    scope = dict(vars(sys.modules[type(model).__module__]))
    report = patch(model)
    assert (Counter(report.swapped.values()), report.skipped) == (swaps, {})
    assert report.swapped.keys() <= dict(model.named_modules()).keys()
    assert torch.get_rng_state().equal(state)
    assert vars(sys.modules[type(model).__module__]) == scope
    assert list(model.state_dict()) == keys
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
    assert str(patch(model)) == "Swapped in nothing"

    for training in (False, True):
        (actual, calls), (expected, stock_calls) = run(model.train(training)), run(stock.train(training))
        assert training or calls == {op_type: n * (2 if op_type == ROPE else 1) for op_type, n in swaps.items()}
        assert not stock_calls
        assert_close(actual, expected)
    assert_close(gradients(model, actual), gradients(stock, expected))

    unpatch(model)
    assert [type(module) for module in model.modules()] == [type(module) for module in stock.modules()]
    assert run(model)[0].equal(expected)


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_a_patched_model_is_copied_pickled_and_saved(family, tmp_path):
    stock, model, _ = twins(build(family))
    expected = run(model)
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        output, calls = run(clone)
        assert output.equal(expected[0])
        assert calls == expected[1]
    assert len(model(TOKENS, output_hidden_states=True).hidden_states) == 2
    model.save_pretrained(tmp_path)
    assert run(AutoModel.from_pretrained(tmp_path))[0].equal(run(stock)[0])


def test_a_model_on_the_meta_device_is_patched_before_it_has_weights():
    stock = build("gemma3_text")
    with torch.device("meta"):
        model = AutoModel.from_config(stock.config).eval()
        assert Counter(patch(model).swapped.values()) == FAMILIES["gemma3_text"]
    model.to_empty(device="cpu").load_state_dict(stock.state_dict())
    for ours, theirs in zip(model.buffers(), stock.buffers(), strict=True):
        ours.copy_(theirs)
    actual, calls = run(model)
    assert calls.keys() == {RMS, ROPE, GATED}
    assert_close(actual, run(stock)[0])


@pytest.mark.parametrize("family", ["llama", *slow("bert", "gemma3_text")])
def test_a_patched_model_compiles_as_one_graph(family):
    _, model, _ = twins(build(family))
    with torch.no_grad():
        actual, calls = run(torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True))
        expected, eager_calls = run(model)
    assert_close(actual, expected)
    assert calls == eager_calls


@pytest.mark.parametrize("strict", [False, *slow(True)])
def test_a_patched_model_is_exported_with_the_operators(strict):
    stock, model, _ = twins(build("qwen3", use_cache=False))
    program = torch.export.export(model, (TOKENS,), dynamic_shapes=[{1: torch.export.Dim.DYNAMIC}], strict=strict)
    actual, calls = counted(program.module(), TOKENS[:, :4])
    assert calls == {RMS: 5, ROPE: 2, GATED: 1}
    assert_close(actual[0], stock(TOKENS[:, :4])[0])


@pytest.mark.parametrize("family", ["qwen3", *slow("bert", "t5", "gemma3_text", "modernbert", "gpt2")])
def test_every_layer_returns_the_stock_dtype(family):
    stock, model, _ = twins(build(family))
    exact = run(stock)[0]

    def with_dtypes(model, dtype, autocast):
        model, dtypes = copy.deepcopy(model).to(dtype), {}
        for name, module in model.named_modules():
            if "norm" in name.lower() or name.endswith(("mlp", "attn")):
                module.register_forward_hook(lambda _, x, y, name=name: dtypes.update({name: y[0].dtype}))
        with torch.autocast("cpu", enabled=autocast):
            return *run(model), dtypes

    for case in [(torch.float32, True), (torch.bfloat16, False), (torch.bfloat16, True), (torch.float64, False)]:
        (ours, calls, our_dtypes), (theirs, _, their_dtypes) = with_dtypes(model, *case), with_dtypes(stock, *case)
        assert (ours.dtype, our_dtypes) == (theirs.dtype, their_dtypes)
        assert (ours - exact).norm() <= 2 * (theirs - exact).norm()
        assert bool(calls) == (case[0] is not torch.float64)


def test_dtypes_that_do_not_match_give_the_stock_result():
    stock, model, _ = twins(build("llama").half())
    with torch.autocast("cpu"):
        torch.testing.assert_close(run(model)[0], run(stock)[0], rtol=0.05, atol=0.05)
    x = torch.arange(64.0).view(2, 32)
    assert_close(model.norm(x), stock.norm(x))


def test_generation_and_gradient_checkpointing():
    stock, model, _ = twins(build("llama", AutoModelForCausalLM))
    options = {"min_new_tokens": 3, "max_new_tokens": 3, "do_sample": False}
    tokens, calls = counted(model.generate, TOKENS, **options)
    assert tokens.equal(stock.generate(TOKENS, **options))
    assert calls == {RMS: 9, ROPE: 6, GATED: 3}
    expected = gradients(stock, run(stock)[0])
    for reentrant in (False, True):
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
        assert_close(gradients(model, run(model)[0]), expected)


def test_torch_func_transforms_a_patched_model():
    stock, model, _ = twins(build("llama", attn_implementation="eager"))
    x = stock.embed_tokens(TOKENS).detach()

    def transforms(model):
        def loss(weights, x):
            return torch.func.functional_call(model, weights, kwargs={"inputs_embeds": x[None]})[0].sin().sum()

        weights = {name: weight.detach() for name, weight in model.named_parameters()}
        each_sample = torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, x)
        return each_sample, torch.func.jvp(lambda x: loss(weights, x), (x[0],), (x[1],))

    actual, calls = counted(transforms, model)
    assert calls.keys() >= {RMS, ROPE}
    torch.testing.assert_close(actual, transforms(stock), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("lora_first", [True, False])
def test_with_lora_on_the_down_projection_the_activation_is_fused(lora_first):
    from peft import LoraConfig, get_peft_model

    def with_lora(model):
        torch.manual_seed(0)
        return shaken(get_peft_model(model, LoraConfig(r=2, target_modules="all-linear")))

    stock, model = with_lora(build("llama")), build("llama")
    if lora_first:
        model = with_lora(model)
        assert Counter(patch(model).swapped.values()) == {RMS: 3, ROPE: 1, GATE: 1}
    else:
        patch(model)
        model = with_lora(model)
    (actual, calls), (expected, _) = run(model), run(stock)
    assert calls == {RMS: 3, ROPE: 2, GATE: 1}
    assert_close(actual, expected)
    assert_close(gradients(model, actual), gradients(stock, expected))
    merged, calls = run(model.merge_and_unload())
    assert calls[GATED] == 1
    assert_close(merged, expected)


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_a_hook_on_any_module_fires_and_has_its_effect(family):
    stock, model, _ = twins(build(family))
    for ours, theirs in zip(model.modules(), stock.modules(), strict=True):
        hooks = [
            each.register_forward_hook(lambda _, x, y: y * y if torch.is_tensor(y) else y) for each in (ours, theirs)
        ]
        assert_close(run(model)[0], run(stock)[0])
        for hook in hooks:
            hook.remove()
    seen = Counter()
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.update([module])):
        run(model), run(stock)
    assert [seen[module] for module in model.modules()] == [seen[module] for module in stock.modules()]


@pytest.mark.filterwarnings("ignore")
def test_a_part_that_is_replaced_later_is_called():
    stock, model, _ = twins(build("bert"))
    for each in (stock, model):
        each.encoder.layer[0].intermediate.intermediate_act_fn = nn.Tanh()
    assert_close(run(model)[0], run(stock)[0])
    stock, model, _ = twins(build("llama"))
    stock, model = (torch.ao.quantization.quantize_dynamic(each, {nn.Linear}) for each in (stock, model))
    actual, calls = run(model)
    assert calls == {RMS: 3, ROPE: 2, GATE: 1}
    torch.testing.assert_close(actual, run(stock)[0], rtol=0.05, atol=0.05)


def test_the_report_names_what_is_left():
    stock, model, report = twins(build("gpt2", activation_function="relu"))
    assert str(report) == "Swapped in 3 FusedLayerNorm\nLeft h.0.mlp: its ReLU cannot be fused"
    assert_close(run(model)[0], run(stock)[0])

    report = patch(build("llama").double())
    assert (report.swapped, len(report.skipped)) == ({}, 5)
    assert report.skipped["norm"] == "FusedRmsNorm does not take float64 on cpu"

    model = build("bert")
    model.encoder.layer[0].intermediate.register_forward_hook(lambda *_: None)
    report = patch(model)
    assert report.skipped == {"encoder.layer.0": "its BertIntermediate has hooks, which fusing would bypass"}
    assert run(model)[1] == Counter(report.swapped.values())


def test_a_layer_of_smollm2_keeps_at_most_three_quarters_for_backward():
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}

    def kept(model):
        storages = {}

        def pack(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            output = model(TOKENS)
        weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
        return output and sum(size for address, size in storages.items() if address not in weights)

    stock, model, _ = twins(build("llama", **sizes))
    assert kept(model) <= 0.75 * kept(stock)


@pytest.mark.parametrize("function", [patch, unpatch])
def test_what_is_no_module_is_refused(function):
    with pytest.raises(ops.ArgumentError, match="model is a str"):
        function("gpt2")
