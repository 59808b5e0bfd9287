"""The classes that pickles of the first release name. An instance is patched anew as it is loaded."""

from importlib import import_module

from tbe_ops.torch.swap import swapped_on_loading

_FAMILIES = {
    "BertLayer": "bert",
    "BertSelfOutput": "bert",
    "FFN": "distilbert",
    "GPT2MLP": "gpt2",
    "LlamaAttention": "llama",
    "LlamaRMSNorm": "llama",
}


def __getattr__(name: str) -> type:
    if name not in _FAMILIES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    family = _FAMILIES[name]
    return swapped_on_loading(getattr(import_module(f"transformers.models.{family}.modeling_{family}"), name))
