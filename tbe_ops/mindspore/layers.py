"""Cells with the arguments and parameter names of MindSpore's own, so that checkpoints load into either."""

from collections.abc import Sequence
from typing import Any

import mindspore as ms
from mindspore import Parameter, Tensor, nn, ops
from mindspore.common.initializer import initializer

from tbe_ops.mindspore import functions, mixed_precision, operands
from tbe_ops.mindspore.mixed_precision import StockDense, StockLayerNorm
from tbe_ops.operators.rope.tables import rope_tables


class LayerNorm(StockLayerNorm):
    """`nn.LayerNorm` as one fused operator."""

    def construct(self, input_x: Tensor) -> Tensor:
        axes = operands.axes_from(self.begin_norm_axis, input_x.ndim)
        if axes != operands.axes_from(self.begin_params_axis, input_x.ndim):
            return self._affine(functions.layer_norm(input_x, axis=axes, epsilon=self.epsilon))
        gamma, beta = operands.suited(self.gamma, input_x), operands.suited(self.beta, input_x)
        return functions.layer_norm(input_x, gamma, beta, axis=axes, epsilon=self.epsilon)

    def _affine(self, y: Tensor) -> Tensor:
        """For parameters that span other axes than the normalised ones, which the operator does not take."""
        return ops.cast(y * self.gamma + self.beta, y.dtype)


class AddLayerNorm(LayerNorm):
    """`nn.LayerNorm` of x + residual. Returns that, and the sum."""

    def construct(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        x, residual = operands.promoted(x, residual), operands.promoted(residual, x)
        axes = operands.axes_from(self.begin_norm_axis, x.ndim)
        if axes != operands.axes_from(self.begin_params_axis, x.ndim):
            y, total = functions.add_layer_norm(x, residual, axis=axes, epsilon=self.epsilon)
            return self._affine(y), total
        gamma, beta = operands.suited(self.gamma, x), operands.suited(self.beta, x)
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
        return functions.rms_norm(x, operands.suited(self.gamma, x), axis=self._axes, epsilon=self.epsilon)


class AddRMSNorm(RMSNorm):
    """`RMSNorm` of x + residual. Returns that, and the sum."""

    def construct(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        x, residual = operands.promoted(x, residual), operands.promoted(residual, x)
        return functions.add_rms_norm(
            x, residual, operands.suited(self.gamma, x), axis=self._axes, epsilon=self.epsilon
        )


class GeluDense(StockDense):
    """`nn.GELU` and then `nn.Dense`, whose arguments it takes. The default `approximate` is `nn.GELU`'s."""

    def __init__(self, *args: Any, approximate: str = "tanh", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.approximate = approximate
        self._dtype_of = ops.DType()  # mixed precision narrows a primitive's input, and so tells of its dtype

    def construct(self, x: Tensor) -> Tensor:
        dtype = self._dtype_of(x)
        left, w = operands.in_dtype(x, dtype), operands.in_dtype(self.weight, dtype)
        bias = operands.suited(self.bias, left)
        y = functions.gelu_matmul(left, w, bias, approximate=self.approximate, transpose_w=True)
        y = y if dtype == x.dtype else ops.cast(y, x.dtype)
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


mixed_precision.leave_whole(LayerNorm, RMSNorm)
mixed_precision.narrow(GeluDense)
