"""The profile of a TIK kernel that has no tiles to choose, built as for any call."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tbe_ops.core.binding import Layout
from tbe_ops.emulator.aicore.trace import Trace
from tbe_ops.emulator.cycles.budget import Budget, check_tensors
from tbe_ops.emulator.cycles.profile import Profile, beside_bandwidth
from tbe_ops.operators.registry import packaged_operators


def profile_call(
    name: str, soc: str, inputs: Sequence[Layout | None], options: Mapping[str, Any], budget: Budget | None = None
) -> Profile:
    """The report has the shape of the first input."""
    given = [layout for layout in inputs if layout]
    check_tensors(*(math.prod(layout.shape) * np.dtype(layout.dtype).itemsize for layout in given))
    built = packaged_operators()[name].build(inputs, options, soc)
    names = (tensor.name for tensor in (*built.program.inputs, *built.program.outputs))
    sizes = dict(zip(names, built.tensor_bytes, strict=True))
    return beside_bandwidth(name, given[0].shape, Trace(built.program, built.flowtable), sizes, budget)
