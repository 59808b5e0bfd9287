"""Rotary position embedding in standard ONNX operators."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tbe_ops.patterns.onnx.body import Body, Names, TensorTypes


def rope(op: Body, inputs: Names, given: TensorTypes, attributes: Mapping[str, Any]) -> list[str]:
    head, width = ((given[name].shape or ())[-1] for name in ("x", "cos"))
    rotated = attributes["rotary_dim"] or head
    distance = rotated // 2 if attributes["mode"] == "half" else 1  # between the two elements of a pair
    element = np.arange(rotated)
    is_second = element // distance % 2

    def table(name: str) -> str:
        rows = op("Gather", inputs[name], "positions") if "positions" in inputs else inputs[name]
        if "positions" not in inputs and len(given[name].shape or ()) == 2:  # it may be longer than the sequence
            axis = attributes["layout"].index("S")
            rows = op("Slice", rows, [0], op("Slice", op("Shape", inputs["x"]), [axis], [axis + 1]), [0])
        if width < rotated:
            rows = op("Gather", rows, element // (2 * distance) * distance + element % distance, axis=-1)
        return op("Unsqueeze", rows, axes=[attributes["layout"].index("N") - 4])

    x = inputs["x"] if rotated == head else op("Slice", inputs["x"], [0], [rotated], [3])
    partner = op("Gather", x, element + distance - 2 * distance * is_second, axis=3)
    signed_sin = op("Mul", table("sin"), 2.0 * is_second - 1)
    y = op("Add", op("Mul", x, table("cos")), op("Mul", partner, signed_sin))
    return [y if rotated == head else op("Concat", y, op("Slice", inputs["x"], [rotated], [head], [3]), axis=3)]
