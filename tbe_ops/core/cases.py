"""What seeded cases are made of."""

from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy the name "bfloat16")
import numpy as np
from numpy.typing import DTypeLike

from tbe_ops.core.formats import Tensor, to_format

DTYPES = ("float16", "bfloat16", "float32")


@dataclass(frozen=True)
class Case:
    label: str
    arguments: dict[str, Any]  # of the public function, by name


def normal(
    rng: np.random.Generator, shape: tuple[int, ...], dtype: DTypeLike, mean: float = 0.0, deviation: float = 1.0
) -> np.ndarray:
    return rng.normal(mean, deviation, shape).astype(dtype)


def padding(tensor: Tensor) -> np.ndarray:
    """A mask of the stored elements that belong to no logical one."""
    return to_format(np.ones(tensor.ori_shape, np.float16), tensor.format, ori_format=tensor.ori_format).data == 0


def stored(x: np.ndarray, format: str, ori_format: str = "ND", fill: float = np.nan) -> Any:
    """`x` in a storage format, with `fill` in the padding. In ND it stays an array."""
    if format == "ND":
        return x
    tensor = to_format(x, format, ori_format=ori_format)
    data = tensor.data.copy()
    data[padding(tensor)] = fill
    return replace(tensor, data=data)
