"""What the tests of `patch` share."""

import copy
from collections import Counter

import torch
from transformers import AutoConfig, AutoModel

import tbe_ops as ops
from tbe_ops.operators.registry import operators
from tbe_ops.torch import patch

SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
IMAGE = {"image_size": 8, "patch_size": 4}
OWN_SIZES = {
    "bart": {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64},
    "clip_vision_model": IMAGE,
    "distilbert": {"hidden_dim": 64},
    **{family: {"head_dim": 16} for family in ("qwen3", "gemma2", "gemma3_text", "glm")},
    "gpt_oss": {"head_dim": 16, "num_local_experts": 4},
    "gptj": {"rotary_dim": 8},
    "smollm3": {"num_hidden_layers": 4},
    "t5": {"d_kv": 16, "d_ff": 64, "num_decoder_layers": 1, "feed_forward_proj": "gated-gelu"},
    "vit": IMAGE,
}
TOKENS = torch.arange(3, 17).view(2, 7)


def shaken(model):
    """Or every gamma is 1 and every bias 0."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn(parameter.shape, generator=generator) / 5
    return model


def build(family, kind=AutoModel, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES | OWN_SIZES.get(family, {}) | changes)
    return shaken(kind.from_config(config).eval())


def twins(stock):
    """The model, a patched copy, and the report."""
    model = copy.deepcopy(stock)
    return stock, model, patch(model)


def counted(function, *arguments, **options):
    """The result, and how often each operator type ran."""

    def calls():
        used = ops.stats()["operators"]
        return Counter({each.declaration.op_type: used[n]["calls"] for n, each in operators().items() if n in used})

    before = calls()
    torch.manual_seed(1)
    return function(*arguments, **options), calls() - before


def run(model):
    inputs = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    image = torch.arange(384.0).sin().view(2, 3, 8, 8)
    output, calls = counted(model, image if hasattr(model.config, "image_size") else TOKENS, **inputs)
    return output[0], calls


def gradients(model, output):
    model.zero_grad()
    output.sin().mean().backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
