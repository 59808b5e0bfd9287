"""Keras layers. They extend the stock ones, so arguments, weights and configurations are the same."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tbe_ops.core.binding import checked, finite
from tbe_ops.core.declarations import Attribute
from tbe_ops.core.errors import ArgumentError, ToolchainError
from tbe_ops.tensorflow import functions

Shape = tuple[int | None, ...]

_serializable = keras.saving.register_keras_serializable(package="tbe_ops")


def require_tensorflow_backend() -> None:
    if (backend := keras.config.backend()) != "tensorflow":
        raise ToolchainError(f"Keras runs on {backend}; these layers need KERAS_BACKEND=tensorflow")


class _Fused(keras.layers.Layer):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        require_tensorflow_backend()
        super().__init__(*arguments, **options)
        self.supports_jit = False  # XLA has no kernels for our nodes


class _WithResidual(_Fused):
    """Called as `layer(x, residual)`; returns the normalised sum and the sum."""

    def build(self, x_shape: Shape, residual_shape: Shape | None = None) -> None:
        super().build(x_shape)

    def compute_output_shape(self, x_shape: Shape, residual_shape: Shape | None = None) -> tuple[Shape, Shape]:
        return x_shape, x_shape

    def compute_mask(self, x: Any, previous_mask: Any) -> tuple[Any, Any]:
        return previous_mask, previous_mask


class _LayerNormalization(_Fused, keras.layers.LayerNormalization):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        if options.get("rms_scaling"):
            raise ArgumentError(f"{type(self).__name__}: rms_scaling is True; use RMSNorm instead")
        super().__init__(*arguments, **options)

    def _parameters_for(self, x: tf.Tensor) -> list[tf.Tensor | None]:
        """Keras does not cast this layer's input, so its dtype may be neither the weights' nor float32."""
        weights = (None if weight is None else tf.convert_to_tensor(weight) for weight in (self.gamma, self.beta))
        return [each if each is None or each.dtype == x.dtype else tf.cast(each, tf.float32) for each in weights]


@_serializable
class LayerNorm(_LayerNormalization):
    """`keras.layers.LayerNormalization` as one node."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        y = functions.layer_norm(inputs, *self._parameters_for(inputs), axis=self.axis, epsilon=self.epsilon)
        return tf.cast(y, self.compute_dtype)


@_serializable
class AddLayerNorm(_WithResidual, _LayerNormalization):
    """`y, total = layer(x, residual)`: a sum and its `keras.layers.LayerNormalization`, as one node."""

    def call(self, x: tf.Tensor, residual: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        x, residual = tf.cast(x, self.compute_dtype), tf.cast(residual, self.compute_dtype)
        return functions.add_layer_norm(x, residual, *self._parameters_for(x), axis=self.axis, epsilon=self.epsilon)


@_serializable
class RMSNorm(_Fused, keras.layers.RMSNormalization):
    """`keras.layers.RMSNormalization` as one node."""

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return functions.rms_norm(x, self.scale, axis=self.axis, epsilon=self.epsilon)


@_serializable
class AddRMSNorm(_WithResidual, keras.layers.RMSNormalization):
    """`y, total = layer(x, residual)`: a sum and its `keras.layers.RMSNormalization`, as one node."""

    def call(self, x: tf.Tensor, residual: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return functions.add_rms_norm(x, residual, self.scale, axis=self.axis, epsilon=self.epsilon)


@_serializable
class GeluDense(_Fused, keras.layers.Dense):
    """GELU and then `keras.layers.Dense`, as one node. `approximate` is that of `keras.activations.gelu`."""

    def __init__(self, *arguments: Any, approximate: bool = False, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.approximate = checked(Attribute("GeluDense: approximate", bool), approximate)

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        y = functions.gelu_matmul(inputs, self.kernel, self.bias, approximate="tanh" if self.approximate else "none")
        return self.activation(y)

    def quantized_call(self, inputs: tf.Tensor, **options: Any) -> tf.Tensor:
        """Keras calls this instead once the layer is quantized. There is no fused kernel for that."""
        return super().quantized_call(keras.activations.gelu(inputs, self.approximate), **options)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "approximate": self.approximate}


@_serializable
class RotaryEmbedding(_Fused):
    """`rope` of [B, S, N, D], or of [B, N, S, D] with `sequence_axis=2`. Its tables are computed, so any length suits.

    The first three arguments and those of a call are as in KerasHub's layer; `mode` and `rotary_dim` are `rope`'s.
    """

    def __init__(
        self,
        max_wavelength: float = 10000,
        scaling_factor: float = 1.0,
        sequence_axis: int = 1,
        *,
        mode: str = "half",
        rotary_dim: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        for name, value in (("max_wavelength", max_wavelength), ("scaling_factor", scaling_factor)):
            if not finite(f"RotaryEmbedding: {name}", value):
                raise ArgumentError(f"RotaryEmbedding: {name} is 0; it must be positive")
        if sequence_axis not in (1, 2):
            raise ArgumentError(f"RotaryEmbedding: sequence_axis is {sequence_axis!r}; it must be 1 or 2")
        self.max_wavelength, self.scaling_factor, self.sequence_axis = max_wavelength, scaling_factor, sequence_axis
        self.mode, self.rotary_dim = mode, rotary_dim
        self.input_spec = keras.InputSpec(ndim=4)
        self.supports_masking = True
        self.autocast = False  # float16 would round the positions

    def call(self, inputs: tf.Tensor, start_index: Any = 0, positions: Any = None) -> tf.Tensor:
        """The tokens are at `positions`, [S] or [B, S], or else at `start_index`, `start_index` + 1, …"""
        rotated = self.rotary_dim or inputs.shape[-1]
        if rotated is None:
            raise ArgumentError(f"RotaryEmbedding: inputs has shape {inputs.shape}; its head size must be known")
        if positions is None:
            positions = tf.range(tf.shape(inputs)[self.sequence_axis]) + tf.cast(start_index, tf.int32)
        frequencies = float(self.max_wavelength) ** (-np.arange(0, rotated, 2) / rotated) / self.scaling_factor
        angles = tf.cast(positions, tf.float32)[..., None] * frequencies.astype(np.float32)
        if angles.shape.rank == 2:
            angles = angles[None]  # a 2-D table may have rows to spare, which would let too many positions pass
        return functions.rope(
            tf.cast(inputs, self.compute_dtype),
            tf.cos(angles),
            tf.sin(angles),
            mode=self.mode,
            layout="BSND" if self.sequence_axis == 1 else "BNSD",
            rotary_dim=self.rotary_dim,
        )

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return inputs_shape

    def get_config(self) -> dict[str, Any]:
        names = ("max_wavelength", "scaling_factor", "sequence_axis", "mode", "rotary_dim")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}


# The layer that has the same weights.
STOCK_CLASSES = {
    **dict.fromkeys((LayerNorm, AddLayerNorm), keras.layers.LayerNormalization),
    **dict.fromkeys((RMSNorm, AddRMSNorm), keras.layers.RMSNormalization),
    GeluDense: keras.layers.Dense,
}
