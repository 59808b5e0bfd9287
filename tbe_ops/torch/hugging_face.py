"""Subclasses of the layers of Hugging Face models, for `patch`.

Each keeps its base's name, by which Transformers and FSDP find layers. One that fuses several modules looks at them on
every call, and takes the stock path if one has since been hooked or wrapped, as by LoRA.
"""

import functools
import inspect
from types import CellType, FunctionType
from typing import Any

from torch import Tensor, nn
from transformers import activations
from transformers.models.bert import modeling_bert as bert
from transformers.models.distilbert import modeling_distilbert as distilbert
from transformers.models.gpt2 import modeling_gpt2 as gpt2
from transformers.models.llama import modeling_llama as llama
from transformers.pytorch_utils import Conv1D

from tbe_ops.torch import functions
from tbe_ops.torch.layers import LayerNorm, norm_options
from tbe_ops.torch.swap import Swap

_GELU_FORMS = {
    activations.GELUActivation: "none",
    activations.GELUTanh: "tanh",
    activations.NewGELUActivation: "tanh",
    activations.FastGELUActivation: "tanh",
    activations.AccurateGELUActivation: "tanh",
}
_ROTATION = "apply_rotary_pos_emb"


def _obstacle(module: nn.Module, *known: type) -> str | None:
    """Why the module's work cannot be done without calling it."""
    if type(module) not in known:
        return f"its {type(module).__name__} cannot be fused"
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    if any(hooks) or "forward" in module.__dict__:
        return f"its {type(module).__name__} has hooks, which fusing would bypass"
    return None


def _product_obstacle(activation: nn.Module, linear: nn.Module) -> str | None:
    return _obstacle(activation, *_GELU_FORMS) or _obstacle(linear, nn.Linear, Conv1D)


def _gelu_product(activation: nn.Module, linear: nn.Module, x: Tensor) -> Tensor:
    form, transposed = _GELU_FORMS[type(activation)], type(linear) is nn.Linear
    return functions.gelu_matmul(x, linear.weight, linear.bias, approximate=form, transpose_w=transposed)


def _add_norm(norm: nn.LayerNorm, x: Tensor, residual: Tensor) -> Tensor:
    return functions.add_layer_norm(x, residual, norm.weight, norm.bias, **norm_options(norm, x))[0]


class BertSelfOutput(bert.BertSelfOutput):
    def obstacle(self) -> str | None:
        return _obstacle(self.LayerNorm, nn.LayerNorm, LayerNorm)

    def forward(self, hidden_states: Tensor, input_tensor: Tensor) -> Tensor:
        if self.obstacle():
            return super().forward(hidden_states, input_tensor)
        return _add_norm(self.LayerNorm, self.dropout(self.dense(hidden_states)), input_tensor)


class BertLayer(bert.BertLayer):
    def obstacle(self) -> str | None:
        return (
            _obstacle(self.intermediate, bert.BertIntermediate)
            or _obstacle(self.output, bert.BertOutput)
            or _product_obstacle(self.intermediate.intermediate_act_fn, self.output.dense)
            or _obstacle(self.output.LayerNorm, nn.LayerNorm, LayerNorm)
        )

    def feed_forward_chunk(self, attention_output: Tensor) -> Tensor:
        if self.obstacle():
            return super().feed_forward_chunk(attention_output)
        first, second = self.intermediate, self.output
        branch = _gelu_product(first.intermediate_act_fn, second.dense, first.dense(attention_output))
        return _add_norm(second.LayerNorm, second.dropout(branch), attention_output)


class FFN(distilbert.FFN):
    def obstacle(self) -> str | None:
        return _product_obstacle(self.activation, self.lin2)

    def ff_chunk(self, input: Tensor) -> Tensor:
        if self.obstacle():
            return super().ff_chunk(input)
        return self.dropout(_gelu_product(self.activation, self.lin2, self.lin1(input)))


class GPT2MLP(gpt2.GPT2MLP):
    def obstacle(self) -> str | None:
        return _product_obstacle(self.act, self.c_proj)

    def forward(self, hidden_states: Tensor) -> Tensor:
        if self.obstacle():
            return super().forward(hidden_states)
        return self.dropout(_gelu_product(self.act, self.c_proj, self.c_fc(hidden_states)))


class LlamaRMSNorm(llama.LlamaRMSNorm):
    def forward(self, hidden_states: Tensor) -> Tensor:
        return functions.rms_norm(hidden_states, self.weight, epsilon=self.variance_epsilon)


def _rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """Both are [B, N, S, D] views of [B, S, N, D] projections, so rotating them in that order copies nothing."""
    return tuple(functions.rope(x.transpose(1, 2), cos, sin).transpose(1, 2) for x in (query, key))


def _with_global(function: Any, name: str, value: object) -> Any:
    """A copy of a function, and of the decorators around it, in which one global name means something else."""
    scope, closure = function.__globals__, function.__closure__
    if wrapped := getattr(function, "__wrapped__", None):
        inner = _with_global(wrapped, name, value)
        closure = tuple(CellType(inner) if cell.cell_contents is wrapped else cell for cell in closure)
    else:
        scope = {**scope, name: value}
        del scope["__name__"]  # or torch.compile would look the name up in that module
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, inner) if wrapped else copy


class LlamaAttention(llama.LlamaAttention):
    # The stock code with our rotation. Its handling of caches and masks changes too often to be written again here.
    forward = _with_global(llama.LlamaAttention.forward, _ROTATION, _rotate)

    def obstacle(self) -> str | None:
        if _ROTATION in inspect.unwrap(LlamaAttention.forward).__code__.co_names:
            return None
        return f"its forward does not call {_ROTATION}"


SWAPS = {
    bert.BertSelfOutput: Swap(BertSelfOutput, {"LayerNorm": "FusedAddLayerNorm"}, BertSelfOutput.obstacle),
    bert.BertLayer: Swap(
        BertLayer, {"output.dense": "FusedGeluMatMul", "output.LayerNorm": "FusedAddLayerNorm"}, BertLayer.obstacle
    ),
    distilbert.FFN: Swap(FFN, {"lin2": "FusedGeluMatMul"}, FFN.obstacle),
    gpt2.GPT2MLP: Swap(GPT2MLP, {"c_proj": "FusedGeluMatMul"}, GPT2MLP.obstacle),
    llama.LlamaRMSNorm: Swap(LlamaRMSNorm, {"": "FusedRmsNorm"}),
    llama.LlamaAttention: Swap(LlamaAttention, {"": "FusedRope"}, LlamaAttention.obstacle),
}
