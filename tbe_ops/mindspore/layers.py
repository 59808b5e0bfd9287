"""Cells with the arguments and parameter names of MindSpore's own, so that checkpoints load into either."""

from collections.abc import Sequence
from typing import Any

import mindspore as ms
from mindspore import Parameter, Tensor, nn, ops
from mindspore.common.initializer import initializer

from tbe_ops.mindspore import functions
from tbe_ops.operators.rope.tables import rope_tables


def _suited(weight: Tensor, x: Tensor) -> Tensor:
    """The kernels take gamma, beta and bias in x's dtype or float32."""
    return weight if weight.dtype == x.dtype else ops.cast(weight, ms.float32)


@ops.constexpr
def _axes_from(first: int, rank: int) -> tuple[int, ...]:
    return tuple(range(first - rank if first >= 0 else first, 0))


class LayerNorm(nn.LayerNorm):
    """`nn.LayerNorm` as one fused operator."""

    def construct(self, input_x: Tensor) -> Tensor:
        axes = _axes_from(self.begin_norm_axis, input_x.ndim)
        if axes != _axes_from(self.begin_params_axis, input_x.ndim):
            return self._affine(functions.layer_norm(input_x, axis=axes, epsilon=self.epsilon))
        gamma, beta = _suited(self.gamma, input_x), _suited(self.beta, input_x)
        return functions.layer_norm(input_x, gamma, beta, axis=axes, epsilon=self.epsilon)

    def _affine(self, y: Tensor) -> Tensor:
        """For parameters that span other axes than the normalised ones, which the operator does not take."""
        return ops.cast(y * self.gamma + self.beta, y.dtype)


class AddLayerNorm(LayerNorm):
    """`nn.LayerNorm` of x + residual. Returns that, and the sum."""

    def construct(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        axes = _axes_from(self.begin_norm_axis, x.ndim)
        if axes != _axes_from(self.begin_params_axis, x.ndim):
            y, total = functions.add_layer_norm(x, residual, axis=axes, epsilon=self.epsilon)
            return self._affine(y), total
        gamma, beta = _suited(self.gamma, x), _suited(self.beta, x)
        return functions.add_layer_norm(x, residual, gamma, beta, axis=axes, epsilon=self.epsilon)


class RMSNorm(nn.Cell):
    """`rms_norm` over the trailing axes, whose sizes are `normalized_shape`, with a parameter `gamma`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        gamma_init: Any = "ones",
        epsilon: float = 1e-6,
        dtype: Any = ms.float32,
    ) -> None:
        super().__init__()
        shape = tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else (normalized_shape,)
        self._axes = tuple(range(-len(shape), 0))
        self.epsilon = epsilon
        self.gamma = Parameter(initializer(gamma_init, shape, dtype), name="gamma")

    def construct(self, x: Tensor) -> Tensor:
        return functions.rms_norm(x, _suited(self.gamma, x), axis=self._axes, epsilon=self.epsilon)


class AddRMSNorm(RMSNorm):
    """`RMSNorm` of x + residual. Returns that, and the sum."""

    def construct(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return functions.add_rms_norm(x, residual, _suited(self.gamma, x), axis=self._axes, epsilon=self.epsilon)


class GeluDense(nn.Dense):
    """`nn.GELU` and then `nn.Dense`, whose arguments it takes. The default `approximate` is `nn.GELU`'s."""

    def __init__(self, *args: Any, approximate: str = "tanh", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.approximate = approximate

    def construct(self, x: Tensor) -> Tensor:
        bias = _suited(self.bias, x) if self.has_bias else None
        w = self.weight if self.weight.dtype == x.dtype else ops.cast(self.weight, x.dtype)
        y = functions.gelu_matmul(x, w, bias, approximate=self.approximate, transpose_w=True)
        return self.activation(y) if self.activation_flag else y


class RotaryEmbedding(nn.Cell):
    """`rope` with the usual tables for positions below `max_length`. It has no parameters."""

    def __init__(
        self,
        rotary_dim: int,
        max_length: int = 2048,
        *,
        base: float = 10000.0,
        mode: str = "half",
        layout: str = "BSND",
    ) -> None:
        super().__init__()
        self.rotary_dim, self.mode, self.layout = rotary_dim, mode, layout
        self._cos, self._sin = map(Tensor, rope_tables(max_length, rotary_dim, base=base))

    def construct(self, x: Tensor, positions: Tensor | None = None) -> Tensor:
        return functions.rope(
            x, self._cos, self._sin, mode=self.mode, layout=self.layout, positions=positions, rotary_dim=self.rotary_dim
        )
