"""RoPE's timed calls. It shares the norms' target."""

from collections.abc import Callable

import numpy as np

from tbe_ops.core.workloads import NamedArrays, Workload
from tbe_ops.operators.norms.benchmark import ROW_WISE
from tbe_ops.operators.rope.tables import rope_tables


class RopeWorkload(Workload):
    """`shape` is x's: B, S, N, D."""

    target, formatted_input, activations = ROW_WISE, "x", ("x",)

    @property
    def attributes(self) -> dict[str, object]:
        return {"mode": "half", "layout": "BSND"}

    def draw(self, normal: Callable[..., np.ndarray]) -> NamedArrays:
        _, length, _, head_size = self.shape
        cos, sin = rope_tables(length + 1, head_size)
        # Position 0 rotates nothing, so any result that copied x would pass there.
        return {"x": normal(*self.shape), "cos": cos[1:], "sin": sin[1:]}


_SHAPES = ((1, 1, 32, 128), (1, 2048, 32, 128))
SUITES = {
    "core": RopeWorkload.grid(["rope"], _SHAPES),
    "general": RopeWorkload.grid(["rope"], _SHAPES, ["bf16"]),
    "frameworks": RopeWorkload.grid(["rope"], _SHAPES[1:], ["fp32"]),
}
