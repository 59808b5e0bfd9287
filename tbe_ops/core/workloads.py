"""What an operator's `benchmark.py` describes its timed calls with."""

import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import ml_dtypes
import numpy as np

from tbe_ops.core.arrays import aligned

NamedArrays = dict[str, np.ndarray]

DTYPES = {"fp16": np.dtype(np.float16), "bf16": np.dtype(ml_dtypes.bfloat16), "fp32": np.dtype(np.float32)}
TRAINING_SHAPES = ((512, 768), (2048, 4096))


@dataclass(frozen=True)
class SpeedTarget:
    """For a group of workloads, as ratios of a rival's time to ours."""

    name: str
    target_mean: float | None
    target_minimum: float
    against_peak: bool = False  # the rival is the product at the peak FMA rate

    def judge(self, ratios: Mapping[str, float], is_complete: bool) -> dict[str, Any]:
        """From the cases' ratios, by name. `met` is None unless they are complete."""
        mean = statistics.geometric_mean(ratios.values()) if ratios else None
        met = None
        if mean is not None and is_complete:
            met = mean >= (self.target_mean or 0) and min(ratios.values()) >= self.target_minimum
        return {
            **asdict(self),
            "cases": len(ratios),
            "mean": mean,
            "minimum": min(ratios.values(), default=None),
            "slowest_case": min(ratios, key=ratios.__getitem__, default=None),
            "met": met,
        }


FORMATS = SpeedTarget("formats against ND", None, 1 / 1.5)


@dataclass(frozen=True)
class Workload(ABC):
    operator: str
    shape: tuple[int, ...]
    dtype: str
    transpose_w: bool = False
    format: str = "ND"
    packed: bool = False  # whether w has been through `pack_weight`

    target: ClassVar[SpeedTarget]
    formatted_input: ClassVar[str]  # the one that is stored in `format`
    # The inputs that change from call to call. The others are weights, which a peer may widen or repack beforehand.
    activations: ClassVar[tuple[str, ...]]

    @classmethod
    def grid(
        cls,
        operators: Sequence[str],
        shapes: Sequence[tuple[int, ...]],
        dtypes: Sequence[str] = ("fp16", "fp32"),
        **fields: Any,
    ) -> list["Workload"]:
        return [cls(name, shape, dtype, **fields) for name in operators for shape in shapes for dtype in dtypes]

    @property
    def name(self) -> str:
        parts = [self.operator, "x".join(map(str, self.shape)), self.dtype]
        parts += ["transposed"] * self.transpose_w + ["packed"] * self.packed
        return "-".join(parts + [self.format] * (self.format != "ND"))

    @property
    def group(self) -> SpeedTarget:
        return self.target if self.format == "ND" else FORMATS

    @property
    def product_flops(self) -> int:
        return 0

    @property
    def is_product(self) -> bool:
        return self.product_flops > 0

    @property
    def result_shape(self) -> tuple[int, ...]:
        return self.shape

    @property
    def target_overhead(self) -> float | None:
        """In a framework's graph, it should cost at most so many times its direct call."""
        return None

    @property
    def chain_lengths(self) -> tuple[int, ...]:
        """How many nodes in a row the frameworks suite times."""
        return (1,)

    @property
    @abstractmethod
    def attributes(self) -> dict[str, object]:
        """The public function's keyword arguments."""

    @abstractmethod
    def draw(self, normal: Callable[..., np.ndarray]) -> NamedArrays:
        """The public function's arrays, in its order, in ND. `normal(*shape)` gives random values."""

    def inputs(self) -> NamedArrays:
        generator = np.random.default_rng(0)
        arrays = self.draw(lambda *shape: generator.standard_normal(shape, dtype=np.float32))
        return {name: aligned(array, DTYPES[self.dtype]) for name, array in arrays.items()}
