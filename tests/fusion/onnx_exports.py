"""PyTorch modules and Hugging Face models, written out by PyTorch's two ONNX exporters."""

import warnings

import torch


def export(module, inputs, path, *, dynamo, opset, open_axes=(0, 1)):
    """`inputs` maps names to examples. The sizes of their `open_axes` are left unknown."""
    names = {axis: f"axis{axis}" for axis in open_axes}
    if dynamo:
        options = {"dynamic_shapes": [dict.fromkeys(open_axes, torch.export.Dim.DYNAMIC) for _ in inputs]}
    else:
        options = {"dynamic_axes": dict.fromkeys(inputs, names)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            str(path),
            input_names=list(inputs),
            opset_version=opset,
            dynamo=dynamo,
            verbose=False,
            **options,
        )
    return path


class _HiddenStates(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def export_transformer(model, path, *, dynamo, opset):
    model.config.use_cache = False
    inputs = {"input_ids": torch.arange(14).reshape(2, 7), "attention_mask": torch.ones(2, 7, dtype=torch.int64)}
    return export(_HiddenStates(model), inputs, path, dynamo=dynamo, opset=opset)


def pretrained(name, dtype=torch.float32, **config):
    from transformers import AutoModel

    return AutoModel.from_pretrained(name, attn_implementation="eager", dtype=dtype, **config)
