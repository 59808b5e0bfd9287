"""What the operators' fusion patterns are written with.

graph.py    a model in a small vocabulary that is neither ONNX's nor TensorFlow's; onnx/ and tensorflow/ translate
algebra.py  a tensor as a polynomial of others, so that every order and grouping of a formula looks the same
match.py    what a pattern reports
"""

from collections.abc import Sequence
from typing import NamedTuple

LARGEST_FOLDED = 1 << 16  # elements of a constant whose value is worked out
FOLDING_BUDGET = 1 << 24  # elements of all those in a model


class TensorType(NamedTuple):
    dtype: str  # NumPy's name
    shape: Sequence[int] | None  # -1 for an unknown size; None for an unknown rank
