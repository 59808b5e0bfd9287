"""GELU+MatMul's timed calls, and the speed that they should reach."""

import math
from collections.abc import Callable

import numpy as np

from tbe_ops.core.workloads import NamedArrays, SpeedTarget, Workload

PRODUCTS = SpeedTarget("GELU+MatMul", 1.2, 1.0)


class ProductWorkload(Workload):
    """`shape` is M, K, N."""

    target, formatted_input, activations = PRODUCTS, "w", ("x",)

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
    "frameworks": ProductWorkload.grid(_NAMES, _SHAPES[1:2], ["fp32"]),
}
