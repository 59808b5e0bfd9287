"""The norms' timed calls, and the speed that they should reach."""

from collections.abc import Callable

import numpy as np

from tbe_ops.core.workloads import TRAINING_SHAPES, NamedArrays, SpeedTarget, Workload

EPSILON = 1e-5
ROW_WISE = SpeedTarget("norms and RoPE", 2.3, 1.0)
TARGET_SHAPE, TARGET_OVERHEAD = (2048, 4096), 1.15  # in a framework's graph


class NormWorkload(Workload):
    """`shape` is x's, which is normalised along its last axis."""

    target, formatted_input, activations = ROW_WISE, "x", ("x", "residual")

    @property
    def target_overhead(self) -> float | None:
        return TARGET_OVERHEAD if self.shape == TARGET_SHAPE else None

    @property
    def chain_lengths(self) -> tuple[int, ...]:
        return (1, 8) if (self.operator, self.shape) == ("rms_norm", TARGET_SHAPE) else (1,)

    @property
    def attributes(self) -> dict[str, object]:
        return {"epsilon": EPSILON}

    def draw(self, normal: Callable[..., np.ndarray]) -> NamedArrays:
        arrays = {"x": normal(*self.shape) + 0.5}
        if self.operator.startswith("add_"):
            arrays["residual"] = normal(*self.shape)
        arrays["gamma"] = 1 + normal(self.shape[-1]) / 4
        if self.operator.endswith("layer_norm"):
            arrays["beta"] = normal(self.shape[-1])
        return arrays


_NORMS, _ADD_NORMS = ("layer_norm", "rms_norm"), ("add_layer_norm", "add_rms_norm")
_SHAPES = ((1, 4096), (128, 768), (2048, 4096))
SUITES = {
    "core": NormWorkload.grid(_NORMS, _SHAPES),
    "general": [
        *NormWorkload.grid(_NORMS, _SHAPES, ["bf16"]),
        *NormWorkload.grid(_NORMS, [(128, 1000), (2048, 5120)]),
        *NormWorkload.grid(_ADD_NORMS, _SHAPES),
        *NormWorkload.grid(_NORMS, [(8, 56, 56, 256)], format="NC1HWC0"),  # N, H, W, C
        *NormWorkload.grid(_NORMS, _SHAPES[1:], format="FRACTAL_NZ"),
    ],
    "frameworks": NormWorkload.grid(_NORMS, _SHAPES[1:], ["fp32"]),
    "training": NormWorkload.grid([*_NORMS, *_ADD_NORMS], TRAINING_SHAPES, ["fp32", "bf16"]),
    "small calls": NormWorkload.grid(["layer_norm"], _SHAPES[1:2], ["fp32"]),
}
