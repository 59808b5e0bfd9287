"""Language models fine-tune with Hugging Face's `Trainer` on the stock loss curve."""

import gc
from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3Config, Trainer, TrainingArguments

import tbe_ops as ops
from tbe_ops.torch import patch

pytestmark = pytest.mark.slow

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Three layers of Qwen3-0.6B's shape, with random weights and SmolLM2's vocabulary, to fit in a small machine.
QWEN3 = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}
QWEN3 |= {"head_dim": 128, "num_hidden_layers": 3, "vocab_size": 49152, "tie_word_embeddings": True}
MODELS = {
    "smollm2": lambda: AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32),
    "qwen3": lambda: AutoModelForCausalLM.from_config(Qwen3Config(**QWEN3)),
}


def load(name, lora):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    model = MODELS[name]()
    if lora:
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    return model


def text(length):
    """Pieces of Python's documentation."""
    tokens = AutoTokenizer.from_pretrained(SMOLLM2)(topics["execmodel"], return_tensors="pt").input_ids[0]
    return [{"input_ids": piece, "labels": piece} for piece in tokens.split(length)[:-1]]


def losses(model, pieces, folder, steps, callbacks=()):
    settings = {"per_device_train_batch_size": 1, "max_steps": steps, "logging_steps": 1, "learning_rate": 2e-4}
    arguments = TrainingArguments(folder, **settings, use_cpu=True, save_strategy="no", disable_tqdm=True)
    trainer = Trainer(model, arguments, train_dataset=pieces, callbacks=list(callbacks))
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_the_loss_curve_is_the_stock_one(name, lora, tmp_path):
    pieces = text(length=32)[:2]
    expected = losses(load(name, lora), pieces, tmp_path, steps=6)
    gc.collect()  # the first trainer, with its optimiser
    model = load(name, lora)
    report = patch(model)
    gate = "gated_activation" if lora else "gated_matmul"
    before = ops.stats()["operators"].get(gate, {"calls": 0})["calls"]
    actual = losses(model, pieces, tmp_path, steps=6)
    assert not report.skipped
    assert ops.stats()["operators"][gate]["calls"] - before >= 6 * model.config.num_hidden_layers
    assert actual == pytest.approx(expected, rel=1e-3)
    assert sum(actual[-2:]) < sum(actual[:2])
