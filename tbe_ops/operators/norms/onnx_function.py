"""The norms in standard ONNX operators."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from tbe_ops.patterns.onnx.body import Body, Names, TensorTypes


def _norm(op: Body, inputs: Names, given: TensorTypes, attributes: Mapping[str, Any], centre: bool) -> list[str]:
    axes = list(attributes["axes"])  # counted from the end
    total = op("Add", inputs["x"], inputs["residual"]) if "residual" in inputs else inputs["x"]
    x = op("Sub", total, op("ReduceMean", total, axes=axes)) if centre else total
    variance = op("ReduceMean", op("Pow", x, 2.0), axes=axes)
    y = op("Div", x, op("Sqrt", op("Add", variance, attributes["epsilon"])))
    skipped = [axis - axes[0] for axis in range(axes[0], 0) if axis not in axes]
    for name, op_type in (("gamma", "Mul"), ("beta", "Add")):
        if name in inputs:
            y = op(op_type, y, op("Unsqueeze", inputs[name], axes=skipped) if skipped else inputs[name])
    return [y, total]


layer_norm = add_layer_norm = partial(_norm, centre=True)
rms_norm = add_rms_norm = partial(_norm, centre=False)
