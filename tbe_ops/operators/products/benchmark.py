"""The timed calls of the activations and their products, and the speed that they should reach."""

import math
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from tbe_ops.core.workloads import TRAINING_SHAPES, NamedArrays, SpeedTarget, Workload

PRODUCTS = SpeedTarget("GELU+MatMul", 1.25, 1.0)
GATED_ACTIVATIONS = SpeedTarget("gated activation", 1.5, 1.0)
GATED_PRODUCTS = SpeedTarget("gated product", 1.15, 1.0)
PACKED = SpeedTarget("packed weights", None, 1.0)
PACKED_AT_PEAK = SpeedTarget("packed weights against the peak", None, 0.9, against_peak=True)
_ROWS_AT_PEAK = 1024


class ProductWorkload(Workload):
    """`shape` is M, K, N."""

    target, formatted_input = PRODUCTS, "w"
    activations: ClassVar[tuple[str, ...]] = ("x",)

    @property
    def group(self) -> SpeedTarget:
        if self.packed:
            return PACKED_AT_PEAK if self.shape[0] >= _ROWS_AT_PEAK else PACKED
        return super().group

    @property
    def product_flops(self) -> int:
        return 2 * math.prod(self.shape)

    @property
    def result_shape(self) -> tuple[int, ...]:
        return self.shape[0], self.shape[2]

    @property
    def attributes(self) -> dict[str, object]:
        return {"approximate": "tanh", "transpose_w": self.transpose_w}

    def draw(self, normal: Callable[..., np.ndarray]) -> NamedArrays:
        m, k, n = self.shape
        w = normal(n, k) if self.transpose_w else normal(k, n)
        return {"x": normal(m, k), "w": w / math.sqrt(k), "bias": normal(n)}


class GatedProductWorkload(ProductWorkload):
    """Without a bias, as in the models that have a gate."""

    target, activations = GATED_PRODUCTS, ("gate", "up")

    @property
    def attributes(self) -> dict[str, object]:
        return {"activation": "silu", "transpose_w": self.transpose_w}

    def draw(self, normal: Callable[..., np.ndarray]) -> NamedArrays:
        arrays = super().draw(normal)
        return {"gate": arrays["x"], "up": normal(*self.shape[:2]), "w": arrays["w"]}


class GatedWorkload(Workload):
    """`shape` is that of gate and up."""

    target, formatted_input, activations = GATED_ACTIVATIONS, "gate", ("gate", "up")

    @property
    def attributes(self) -> dict[str, object]:
        return {"activation": "silu"}

    def draw(self, normal: Callable[..., np.ndarray]) -> NamedArrays:
        return {"gate": normal(*self.shape), "up": normal(*self.shape)}


# The down projections of SmolLM-135M and Llama-2-7B. The largest takes a second a call, so they are a suite apart.
_GATED_SHAPES = [(m, k, n) for k, n in ((1536, 576), (11008, 4096)) for m in (128, 2048)]
_NAMES = ["gelu_matmul"]
_SHAPES = ((1, 4096, 4096), (128, 3072, 768), (1024, 4096, 4096))
SUITES = {
    "core": ProductWorkload.grid(_NAMES, _SHAPES),
    "general": [
        *ProductWorkload.grid(_NAMES, _SHAPES, ["bf16"]),
        *ProductWorkload.grid(_NAMES, [(128, 5120, 1000)]),
        *ProductWorkload.grid(_NAMES, _SHAPES, transpose_w=True),
        *ProductWorkload.grid(_NAMES, _SHAPES[:2], format="FRACTAL_NZ"),
    ],
    "gated": [
        *GatedWorkload.grid(["gated_activation"], [shape[:2] for shape in _GATED_SHAPES]),
        *GatedProductWorkload.grid(["gated_matmul"], _GATED_SHAPES),
    ],
    "packed": ProductWorkload.grid(_NAMES, sorted([*_SHAPES, (32, 4096, 4096)]), packed=True),
    "frameworks": ProductWorkload.grid(_NAMES, _SHAPES[1:2], ["fp32"]),
    "training": GatedWorkload.grid(["gated_activation"], TRAINING_SHAPES, ["fp32", "bf16"]),
}
