# Written by `python -m tbe_ops.deploy.generated`.
from collections.abc import Sequence
from typing import Any

__all__ = ['add_layer_norm', 'add_rms_norm', 'gated_activation', 'gated_matmul', 'gelu_matmul', 'layer_norm', 'rms_norm', 'rope']

def add_layer_norm(x: Any, residual: Any, gamma: Any = None, beta: Any = None, *, axis: int | Sequence[int] = -1, epsilon: float = 1e-05, out: Any = None, backend: str = 'cpu', soc: str = 'Ascend910B1') -> tuple[Any, Any]:
    '`layer_norm` of x + residual, and that sum. The sum is normalised before it is rounded.'

def add_rms_norm(x: Any, residual: Any, gamma: Any = None, *, axis: int | Sequence[int] = -1, epsilon: float = 1e-06, out: Any = None, backend: str = 'cpu', soc: str = 'Ascend910B1') -> tuple[Any, Any]:
    '`rms_norm` of x + residual, and that sum. The sum is normalised before it is rounded.'

def gated_activation(gate: Any, up: Any, *, activation: str = 'silu', out: Any = None, backend: str = 'cpu', soc: str = 'Ascend910B1') -> Any:
    'activation(gate) · up, element by element, computed in float32 and rounded once.\n\ngate and up have one shape and dtype. `activation` is "silu" (SwiGLU), or "gelu" (erf) or "gelu_tanh" (GeGLU).'

def gated_matmul(gate: Any, up: Any, w: Any, bias: Any = None, *, activation: str = 'silu', transpose_w: bool = False, out_dtype: Any = None, out: Any = None, backend: str = 'cpu', soc: str = 'Ascend910B1') -> Any:
    "`gated_activation`(gate, up) · w + bias. The left factor has gate's dtype; the product accumulates in float32.\n\ngate and up are [..., K]. w is [K, N], or [N, K] with `transpose_w`. `out_dtype` is gate's dtype or float32."

def gelu_matmul(x: Any, w: Any, bias: Any = None, *, approximate: str = 'tanh', transpose_w: bool = False, out_dtype: Any = None, out: Any = None, backend: str = 'cpu', soc: str = 'Ascend910B1') -> Any:
    'GELU(x) · w + bias. GELU is computed in float32 and rounded to x\'s dtype; the product accumulates in float32.\n\nx is [..., K]. w is [K, N], or [N, K] with `transpose_w`. `approximate` is "tanh", "none" (erf) or "sigmoid"\n(QuickGELU). `out_dtype` is x\'s dtype or float32.'

def layer_norm(x: Any, gamma: Any = None, beta: Any = None, *, axis: int | Sequence[int] = -1, epsilon: float = 1e-05, out: Any = None, backend: str = 'cpu', soc: str = 'Ascend910B1') -> Any:
    "(x − mean) / sqrt(variance + epsilon) · gamma + beta, with float32 statistics.\n\n`axis` names exactly the logical axes to normalise, whatever x's format. gamma and beta have the shape of those\naxes, in the order in which x has them."

def rms_norm(x: Any, gamma: Any = None, *, axis: int | Sequence[int] = -1, epsilon: float = 1e-06, out: Any = None, backend: str = 'cpu', soc: str = 'Ascend910B1') -> Any:
    'x / sqrt(mean(x²) + epsilon) · gamma, with float32 statistics.\n\n`axis` and gamma are as in `layer_norm`.'

def rope(x: Any, cos: Any, sin: Any, *, mode: str = 'half', layout: str = 'BSND', rotary_dim: int | None = None, positions: Any = None, out: Any = None, backend: str = 'cpu', soc: str = 'Ascend910B1') -> Any:
    'Rotary position embedding of the first `rotary_dim` elements of each head, computed in float32.\n\nx is 4-D, "BSND" or "BNSD". `mode` pairs element i with i + rotary_dim / 2 ("half") or with its neighbour\n("interleaved"). cos and sin are [length, ·] or [B, S, ·], with one value a pair or one an element. `positions`,\n[S] or [B, S], picks rows of a 2-D table.'
