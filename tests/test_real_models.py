"""Pretrained models on real text, before and after `tbe_ops.torch.patch`."""

from collections import Counter
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

import tbe_ops as ops
from tbe_ops.torch import patch

NEW_TOKENS = 12


def calls():
    return Counter({name: entry["calls"] for name, entry in ops.stats()["operators"].items()})


def load(kind, name):
    return AutoTokenizer.from_pretrained(name), kind.from_pretrained(name, dtype=torch.float32).requires_grad_(False)


def test_distilbert_fills_a_padded_batch_as_before():
    tokenizer, model = load(AutoModelForMaskedLM, "distilbert/distilbert-base-uncased")
    texts = ["Paris is the [MASK] of France.", "The river flooded the old town after three days of heavy [MASK]."]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    original = model(**batch).logits
    patch(model)
    before = calls()
    logits = model(**batch).logits
    assert calls() - before == {"layer_norm": 14, "gelu_matmul": 6}
    torch.testing.assert_close(logits, original, rtol=0, atol=2e-4)
    best = logits[batch.input_ids == tokenizer.mask_token_id].argmax(-1)
    assert tokenizer.convert_ids_to_tokens(best[:1]) == ["capital"]


@pytest.mark.parametrize(
    ("name", "calls_per_pass"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", {"rms_norm": 61, "rope": 60, "gated_matmul": 30}),
        ("distilbert/distilgpt2", {"layer_norm": 13, "gelu_matmul": 6}),
    ],
)
def test_a_language_model_gives_the_same_logits_and_greedy_tokens(name, calls_per_pass):
    tokenizer, model = load(AutoModelForCausalLM, name)
    tokenizer.pad_token = tokenizer.eos_token
    texts = ["The capital of France is", "Two rivers run through the city, and the longer of them"]
    batch = tokenizer(texts, padding=True, padding_side="left", return_tensors="pt")
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    outputs = {"return_dict_in_generate": True, "output_logits": True}
    generate = partial(model.generate, **batch, **lengths, **outputs, do_sample=False, use_cache=True)
    original = generate()
    patch(model)
    before = calls()
    patched = generate()
    assert calls() - before == {operator: count * NEW_TOKENS for operator, count in calls_per_pass.items()}
    assert patched.sequences.tolist() == original.sequences.tolist()
    # Logits reach 35 to 100, after up to 30 layers of float32 rounding.
    torch.testing.assert_close(patched.logits, original.logits, rtol=0, atol=1e-3)
