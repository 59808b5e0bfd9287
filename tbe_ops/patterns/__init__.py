"""What the operators' fusion patterns are written with: views of a graph, and records of what was found in it."""

from collections.abc import Sequence
from typing import NamedTuple


class TensorType(NamedTuple):
    dtype: str  # NumPy's name
    shape: Sequence[int] | None  # -1 for an unknown size; None for an unknown rank
